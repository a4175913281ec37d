// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// For chains of an interpreter's frames. They add `ChainEntry`s from the innermost on, and give a `ChainEnd`.
// `runtime/src/interpreted/` names them.
#pragma once
#include "chain.h"
#include "thread_keys.h"

// Gives false if there is no room.
GLOBAL int add_entry(u32 slot, u64 object, u64 owner, u32 position, u32 check) {
    struct walk *walk = walk_of(slot);
    struct chain_entry *entry = walk ? (void *)next_words(walk, sizeof(*entry)) : 0;
    if (!entry)
        return 0;
    *entry = (struct chain_entry){object, owner, position, check};
    add_bytes(walk, sizeof(*entry));
    if (object | owner)
        wake_if_new(walk, check);
    return 1;
}

INLINE bool add_boundary(u32 slot) {
    return add_entry(slot, 0, 0, 0, 0);
}

// Brent's method: a chain that meets the marked frame again is a cycle.
struct cycle_finder {
    u64 marked;
    u64 steps;
};

INLINE bool is_cycle(struct cycle_finder *finder, u64 frame) {
    if (frame == finder->marked)
        return 1;
    finder->steps++;
    if (!(finder->steps & (finder->steps - 1)))
        finder->marked = frame;
    return 0;
}
