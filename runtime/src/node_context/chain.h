// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The record of the thread context, where Node.js has it in an `AsyncLocalStorage` of the publisher's.
#pragma once
#include <node_spans/objects.h>

struct node_context {
    // Both are addresses of pointers.
    u64 frame, storage;
    u64 hash, undefined;
};

// The store's only internal field, which stands before any property, points to the record.
GLOBAL int node_add_record_of(u32 slot, u64 store) {
    u64 map;
    struct node_shape shape;
    u64 address = node_read(&map, sizeof(map), store);
    if (!address || !node_read(&shape, sizeof(shape), map) || shape.first_field < 4)
        return SPAN_RECORD_INVALID;
    return add_span_record(slot, user_word(address + 8 * shape.first_field - 8));
}

GLOBAL int node_context_chain(u32 slot) {
    struct walk *walk = walk_of(slot);
    u64 variable = walk ? tls_address(LAYOUT(walk, tls_place), walk->thread_pointer) : 0;
    struct node_context published;
    if (!variable || read_user(&published, sizeof(published), variable) || !published.frame ||
        !published.storage)
        return SPAN_RECORD_NONE;
    u64 frame = user_word(published.frame), head[4], pair[2];
    u64 storage = node_read(pair, 8, user_word(published.storage));
    u64 entries = storage && frame != published.undefined && node_read(head, sizeof(head), frame)
                      ? node_entries(head[3])
                      : 0;
#pragma nounroll
    for (u64 index = 0; index < MAX_MAP_ENTRIES && node_entry(pair, entries, index); index++)
        if (node_read(head, 8, pair[0]) == storage)
            return pair[1] == published.undefined ? SPAN_RECORD_NONE : node_add_record_of(slot, pair[1]);
    return SPAN_RECORD_NONE;
}
