// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// V8's maps, properties and strings. A thread collects garbage in the middle of a span, so a sample can find
// objects that have just been moved.
#pragma once
#include <spans.h>

#define MAX_DESCRIPTORS 32
#define MAX_MAP_ENTRIES 32
#define MAP_ENTRY_BYTES 24
#define MAX_STRING_PARTS 33
#define COPIED_WORDS 32
#define IS_DICTIONARY (1 << 21)
#define IS_IN_DESCRIPTOR 32

enum { SEQUENTIAL_STRING = 0, CONS_STRING = 1, SLICED_STRING = 3, THIN_STRING = 5, ONE_BYTE_STRING = 8 };

// The start of a hidden class.
struct node_shape {
    u64 map;
    u8 words, first_field, unused[2];
    u16 type, bits;
    u32 flags, padding;
    u64 prototype, constructor, descriptors;
};

// The object whose properties are looked up.
struct node_open {
    u64 address, words, first_field, count;
    // So many of its words are in `walk->lookahead`.
    u64 copied;
};
_Static_assert(sizeof(struct node_open) <= sizeof(((struct walk *)0)->scratch), "room for the state");

// Reads an object's start, and gives its address or 0. The first word of a moved one is its new address.
INLINE u64 node_read(void *into, const u32 bytes, u64 tagged) {
    if (tagged % 8 != 1 || read_user(into, bytes, tagged - 1))
        return 0;
    u64 moved = *(u64 *)into;
    return moved & 1 ? tagged - 1 : read_user(into, bytes, moved) ? 0 : moved;
}

// Gives the instance type for the first word of an object, or a number that is no type.
GLOBAL u64 node_type_in(u64 map) {
    u64 shape[2];
    return node_read(shape, sizeof(shape), map) ? (u16)(shape[1] >> 32) : ~0ULL;
}

// Gives the address of the entries of a `Map` times 256, plus their number. Deleted ones are among them.
GLOBAL u64 node_entries(u64 table) {
    struct {
        u64 map, length, live, deleted, buckets;
    } head;
    u64 address = node_read(&head, sizeof(head), table);
    if (!address || (u32)(head.live | head.deleted | head.buckets))
        return 0;
    u64 count = (head.live + head.deleted) >> 32;
    return (address + sizeof(head) + 8 * (head.buckets >> 32)) << 8 |
           (count < MAX_MAP_ENTRIES ? count : MAX_MAP_ENTRIES);
}

// Reads a key and its value.
INLINE bool node_entry(u64 *pair, u64 entries, u64 index) {
    OPAQUE(entries);
    return index < (u8)entries && !read_user(pair, 16, (entries >> 8) + index * MAP_ENTRY_BYTES);
}

// Whether a flat string is a `NAME`.
GLOBAL int node_is_named(u64 string, u64 length, u64 first, u64 second) {
    u64 words[4] = {};
    u64 bytes = 16 + length;
    OPAQUE(bytes);
    return bytes <= sizeof(words) && node_read(words, bytes, string) && words[1] >> 32 == length &&
           starts_with(words + 2, length, first, second);
}

// Prepares `node_property`, for the first `most` properties of an object.
GLOBAL int node_open(u32 slot, u64 object, u64 most) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    struct node_open *open = (void *)walk->scratch;
    struct node_shape shape;
    // The next page may not be there.
    u64 *head = walk->lookahead, bytes = (CHUNK_BYTES - (object - 1) % CHUNK_BYTES) & ~7ULL;
    OPAQUE(bytes);
    bytes = bytes > 8 * COPIED_WORDS ? 8 * COPIED_WORDS : bytes < 16 ? 16 : bytes;
    open->count = 0, open->copied = bytes / 8;
    open->address = node_read(head, bytes, object);
    if (!open->address || !node_read(&shape, sizeof(shape), head[0]) || shape.flags & IS_DICTIONARY)
        return 0;
    u64 count = shape.flags >> 10 & 1023;
    bytes = LAYOUT(walk, node_spans_layout)->first_descriptor + 24 * (count = count < most ? count : most);
    OPAQUE(bytes);
    if (bytes <= WINDOW_BYTES && node_read(walk->window, bytes, shape.descriptors))
        open->words = shape.words, open->first_field = shape.first_field, open->count = count;
    return 0;
}

// Gives the value of a property of the open object, or 0.
GLOBAL u64 node_property(u32 slot, u64 length, u64 first, u64 second) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    volatile struct node_open *open = (void *)walk->scratch;
    volatile u64 *hint = hint_for(walk, first, second);
#pragma nounroll
    for (u64 tried = 0; tried < MAX_DESCRIPTORS && tried < open->count; tried++) {
        u64 index = ((u8)*hint + tried) % open->count;
        OPAQUE(index);
        const u64 *descriptor =
            (u64 *)(walk->window + (u8)LAYOUT(walk, node_spans_layout)->first_descriptor / 8 * 8) +
            3 * (index % MAX_DESCRIPTORS);
        u64 found = hint_of(walk, first, descriptor[0], index);
        if (*hint != found && !node_is_named(descriptor[0], length, first, second))
            continue;
        *hint = found;
        u64 details = descriptor[1] >> 32, map;
        u64 word = open->first_field + (details >> 19 & 1023);
        if (details & IS_IN_DESCRIPTOR)
            return 0;
        if (word < open->words)
            return word < open->copied ? walk->lookahead[word % COPIED_WORDS]
                                       : user_word(open->address + 8 * word);
        u64 outside = node_read(&map, sizeof(map), walk->lookahead[1]);
        return outside ? user_word(outside + 16 + 8 * (word - open->words)) : 0;
    }
    return 0;
}

// Copies the last part of a string into `walk->object`, so that it ends at `scratch[0]`, and lowers that.
// Gives the rest of the string, 0 if there is none, and 2 if it cannot be read.
GLOBAL u64 node_copy_last_part(u32 slot, u64 string) {
    struct walk *walk = walk_of(slot);
    struct {
        u64 map;
        u32 hash, length;
        u64 first, second;
    } head;
    u64 address = walk ? node_read(&head, sizeof(head), string) : 0, rest = 0, skipped = 0;
    u64 type = address ? node_type_in(head.map) : ~0ULL;
    if (!walk || type >= 0x80)
        return 2;
    if (type % 8 == CONS_STRING) {
        rest = head.first;
        address = node_read(&head, sizeof(head), head.second);
        type = node_type_in(head.map);
    }
    u64 length = head.length, start = walk->scratch[0] - length;
    if (type % 8 == SLICED_STRING || type % 8 == THIN_STRING) {
        skipped = type % 8 == SLICED_STRING ? head.second >> 32 : 0;
        address = node_read(&head, 16, head.first);
        type = node_type_in(head.map);
    }
    OPAQUE(length);
    OPAQUE(start);
    if (length > TRACE_ID_DIGITS || start > TRACE_ID_DIGITS + SPAN_ID_DIGITS ||
        (type & ~0x70ULL) != (SEQUENTIAL_STRING | ONE_BYTE_STRING) || !address ||
        read_user(walk->object + start, length, address + 16 + skipped))
        return 2;
    walk->scratch[0] = start;
    return rest;
}

// Copies a string of `end - start` characters into `walk->object`.
GLOBAL int node_copy_string(u32 slot, u64 string, u64 start, u64 end) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    walk->scratch[0] = end;
#pragma nounroll
    for (int part = 0; part < MAX_STRING_PARTS && string & 1; part++)
        string = node_copy_last_part(slot, string);
    return !string && walk->scratch[0] == start;
}
