// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// CPython's strings, dictionaries, attributes and integers.
#pragma once
#include <spans.h>

#define PYTHON_OBJECTS(walk) (&LAYOUT(walk, python_spans_layout)->objects)
#define MAX_DICT_ENTRIES 32
#define INLINE_VALUES (1 << 2)
#define MANAGED_DICT (1 << 4)
#define TYPE_FLAGS 152
#define TYPE_DICT_OFFSET 272
#define DIGIT_BITS 30

struct python_dict {
    u64 used, version, keys, values;
};

// Whether a string is a `NAME`, followed by as many characters as the upper half of `lengths` says.
GLOBAL int python_is_named(u32 slot, u64 string, u64 lengths, u64 first, u64 second) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    u64 words[6] = {}, length = (u32)lengths, text = PYTHON_OBJECTS(walk)->text;
    u64 bytes = text + length;
    OPAQUE(bytes);
    if (bytes > sizeof(words) || read_user(words, bytes, string + PYTHON_OBJECTS(walk)->header_bytes) ||
        words[0] != length + (lengths >> 32))
        return 0;
    u64 start[2] = {text == 32 ? words[4] : words[3], text == 32 ? words[5] : words[4]};
    OPAQUE(start[0]);
    return starts_with(start, length, first, second);
}

// Gives the value under a name, or 0. A dictionary that shares its keys has `values` of its own, whose
// address is in the scratch space.
GLOBAL u64 python_look_up(u32 slot, u64 keys, u64 lengths, u64 first, u64 second) {
    struct walk *walk = walk_of(slot);
    if (!walk || read_user(walk->object, 40, keys))
        return 0;
    u64 *head = (u64 *)walk->object;
    // An entry is a hash, a key and a value. From 3.11 it has no hash if all keys are strings.
    u64 count = head[4], entry = keys + 40 + head[1] + 8, entry_bytes = 24;
    if (PYTHON_OBJECTS(walk)->minor >= 11) {
        u64 has_hashes = !(u8)(head[1] >> 16);
        count = head[3], entry_bytes = 16 + 8 * has_hashes;
        entry = keys + 32 + (1ULL << (head[1] >> 8 & 31)) + 8 * has_hashes;
    }
    volatile u64 *state = walk->scratch;
    volatile u64 *hint = hint_for(walk, first, second);
    state[1] = count < MAX_DICT_ENTRIES ? count : MAX_DICT_ENTRIES, state[2] = entry, state[3] = entry_bytes;
#pragma nounroll
    for (u64 tried = 0; tried < MAX_DICT_ENTRIES && tried < state[1]; tried++) {
        u64 index = ((u8)*hint + tried) % state[1], *pair = head;
        if (read_user(pair, 16, state[2] + index * state[3]))
            break;
        if (*hint == hint_of(walk, first, pair[0], index) ||
            python_is_named(slot, pair[0], lengths, first, second)) {
            *hint = hint_of(walk, first, pair[0], index);
            return state[0] ? user_word(state[0] + 8 * index) : pair[1];
        }
    }
    return 0;
}

// Gives a dictionary's keys, and leaves its values for `python_look_up`.
INLINE u64 python_open_dict(struct walk *walk, u64 address) {
    struct python_dict dict;
    read_user(&dict, sizeof(dict), address + PYTHON_OBJECTS(walk)->header_bytes);
    walk->scratch[0] = dict.values && PYTHON_OBJECTS(walk)->minor >= 13 ? dict.values + 8 : dict.values;
    return dict.keys;
}

// The same for the attributes of an instance.
GLOBAL u64 python_open_instance(u32 slot, u64 instance) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct python_objects *python = PYTHON_OBJECTS(walk);
    u64 fields = instance + python->header_bytes;
    u64 type = user_word(fields - 8) + python->header_bytes;
    if (python->minor <= 10)
        return python_open_dict(walk, user_word(instance + user_word(type + TYPE_DICT_OFFSET)));
    u64 flags = user_word(type + TYPE_FLAGS), before[2];
    if (!(flags & MANAGED_DICT) || read_user(before, sizeof(before), instance - python->managed_dict - 8))
        return 0;
    u64 dict = before[1];
    if (python->minor == 11 ? dict : python->minor == 12 ? !(dict & 1) : dict || !(flags & INLINE_VALUES))
        return python_open_dict(walk, dict);
    walk->scratch[0] = python->minor == 11 ? before[0] : python->minor == 12 ? dict + 1 : fields + 8;
    return user_word(type + python->cached_keys);
}

// Writes an integer of up to 128 bits, with its first byte first. Gives false for anything else.
INLINE bool python_read_id(const struct python_objects *python, u64 integer, u64 *high, u64 *low) {
    struct {
        u64 size;
        u32 digits[6];
    } number = {};
    u64 fields = integer + python->header_bytes;
    // A short number can end with its page.
    if (read_user(&number, 28, fields))
        read_user(&number, 20, fields);
    u64 count = python->minor >= 12 ? number.size >> 3 : number.size;
    u64 digits[5];
#pragma unroll
    for (u64 index = 0; index < 5; index++)
        digits[index] = number.digits[index] & (s64)(index - count) >> 63;
    *low = __builtin_bswap64(digits[0] | digits[1] << DIGIT_BITS | digits[2] << 60);
    *high = __builtin_bswap64(digits[2] >> 4 | digits[3] << 26 | digits[4] << 56);
    return count <= 5 && !((digits[0] | digits[1] | digits[2] | digits[3]) >> DIGIT_BITS | digits[4] >> 8);
}
