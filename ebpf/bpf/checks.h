// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// A check tells one of a runtime's objects from others that had or will have its address.
#pragma once
#include "platform.h"

// `runtime/src/objects.rs` has the same.
INLINE u64 mix(u64 hash, u64 word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 32;
}

#ifdef __BPF__
#define KNOWN_CODES 16384

struct known_codes {
    u32 checks[KNOWN_CODES];
};

struct {
    MAP_NUMBER(type, MAP_ARRAY);
    MAP_NUMBER(max_entries, 1);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, struct known_codes);
} known_codes SECTION(".maps");

// Wakes user space for a code object that it may not have read yet, since the object can soon be freed.
INLINE void wake_if_new(struct walk *walk, u32 check) {
    u32 only = 0;
    struct known_codes *known = map_lookup(&known_codes, &only);
    check ^= walk->sample.pid;
    if (known && known->checks[check % KNOWN_CODES] != check) {
        known->checks[check % KNOWN_CODES] = check;
        walk->is_urgent = 1;
    }
}
#else
#define wake_if_new(walk, check) (void)(check)
#endif
