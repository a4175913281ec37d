// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The pprof labels of the running goroutine.
#pragma once
#include "goroutine.h"
#include <chain.h>

#define MAX_KEY_BYTES 64
#define MAX_VALUE_BYTES 128
#define MAX_LABELS 32
#define BUCKET_CELLS 8
#define FIRST_LIVE_HASH 5

struct go_string {
    u64 address;
    u64 length;
};

struct go_label {
    struct go_string key;
    struct go_string value;
};

struct go_bucket {
    u8 hashes[BUCKET_CELLS];
    struct go_string keys[BUCKET_CELLS];
    struct go_string values[BUCKET_CELLS];
    u64 overflow;
};

GLOBAL int go_add_label(u32 slot, u64 key, u64 key_length, u64 value, u64 value_length) {
    struct walk *walk = walk_of(slot);
    struct go_label_head *head = walk ? (void *)next_words(walk, 8 + MAX_KEY_BYTES + MAX_VALUE_BYTES) : 0;
    if (value_length > MAX_VALUE_BYTES)
        value_length = MAX_VALUE_BYTES;
    OPAQUE(value_length);
    key_length &= MAX_KEY_BYTES - 1;
    if (!head || value_length > MAX_VALUE_BYTES || read_user(head + 1, key_length, key) ||
        read_user((u8 *)(head + 1) + key_length, value_length, value))
        return 0;
    *head = (struct go_label_head){key_length, value_length};
    add_bytes(walk, 8 + key_length + value_length);
    return 0;
}

// A key's length tells that most labels are of no interest, and saves reading them.
INLINE void go_add_if_wanted(u32 slot, const struct walk *walk, const struct go_string *key,
                             const struct go_string *value) {
    if (key->length < MAX_KEY_BYTES && LAYOUT(walk, go_layout)->label_lengths >> key->length & 1)
        go_add_label(slot, key->address, key->length, value->address, value->length);
}

// Gives the bucket that continues this one, or 0.
GLOBAL u64 go_add_bucket(u32 slot, u64 address) {
    struct walk *walk = walk_of(slot);
    if (!walk || read_user(walk->window, sizeof(struct go_bucket), address))
        return 0;
    const struct go_bucket *bucket = (void *)walk->window;
#pragma nounroll
    for (u64 cell = 0; cell < BUCKET_CELLS; cell++)
        if (bucket->hashes[cell] >= FIRST_LIVE_HASH)
            go_add_if_wanted(slot, walk, &bucket->keys[cell], &bucket->values[cell]);
    return bucket->overflow;
}

GLOBAL int go_chain(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct go_layout *go = LAYOUT(walk, go_layout);
    u64 g = go_goroutine(walk, go->g, go->current_g_in_m);
    u64 labels = g ? user_word(g + go->labels_in_g) : 0;
    u64 head[3];
    if (!labels)
        return 0;
    if (go->container == GO_CONTAINER_MAP) {
        if (read_user(head, sizeof(head), user_word(labels)))
            return 0;
        u64 buckets = 1ULL << (head[1] >> 8 & 7);
#pragma nounroll
        for (u64 index = 0; index < buckets && index < MAX_LABELS / 4; index++) {
            u64 overflow = go_add_bucket(slot, head[2] + index * sizeof(struct go_bucket));
            if (overflow)
                go_add_bucket(slot, overflow);
        }
        return 0;
    }
    if (read_user(head, 16, labels))
        return 0;
    u64 count = head[1] < MAX_LABELS ? head[1] : MAX_LABELS;
    u64 bytes = count * sizeof(struct go_label);
    OPAQUE(bytes);
    if (bytes > WINDOW_BYTES || read_user(walk->window, bytes, head[0]))
        return 0;
    const struct go_label *all = (void *)walk->window;
#pragma nounroll
    for (u64 index = 0; index < MAX_LABELS; index++) {
        if (index >= count)
            break;
        go_add_if_wanted(slot, walk, &all[index].key, &all[index].value);
        OPAQUE(count);
    }
    return 0;
}
