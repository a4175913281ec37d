// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// From an address to its rule. The searches have no branches: neither the CPU nor the verifier could
// predict them.
#pragma once
#include "maps.h"

INLINE void *page_at(u32 id) {
    u32 slab_index = id / SLAB_PAGES;
    u32 page_index = id % SLAB_PAGES;
    void *slab = map_lookup(&slabs, &slab_index);
    return slab ? map_lookup(slab, &page_index) : 0;
}

// Gives `step` if `start <= address`, else 0. Both are below 2^63.
INLINE u64 step_if_reached(u64 start, u64 address, u64 step) {
    u64 difference = start - address - 1;
    OPAQUE(difference);
    // Not a mask of all ones: recent verifiers follow its two values as two paths.
    u64 is_reached = difference >> 63;
    OPAQUE(is_reached);
    step *= is_reached;
    // Or the compiler turns the caller's addition into an `or`, whose bounds Linux 6.1 does not track.
    OPAQUE(step);
    return step;
}

INLINE const struct extent *search_extents(const struct extent *extents, u64 address) {
    u64 at = 0;
#pragma unroll
    for (u64 step = EXTENTS / 2; step; step /= 2)
        at += step_if_reached(extents[at + step].start, address, step);
    return &extents[at];
}

INLINE const struct rule *search_leaf(const struct leaf *leaf, u64 address) {
    u64 key = address < 0xffff ? address : 0xffff;
    u64 at = 0;
#pragma unroll
    for (u64 step = LEAF_ROWS / 2; step; step /= 2)
        at += step_if_reached(leaf->keys[at + step], key, step);
    return &leaf->rules[leaf->rule_of_row[at] % LEAF_RULES];
}

// Leaves the rule in `found`, or says why there is none.
GLOBAL int find_rule(u32 slot, u64 address) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    u32 id = walk->root;
    u32 kind = EXTENT_KIND_BRANCH;
#pragma nounroll
    for (int level = 0; level < MAX_LEVELS && kind == EXTENT_KIND_BRANCH; level++) {
        const struct extent *extents = page_at(id);
        if (!extents)
            return END_NOT_LOADED;
        const struct extent *extent = search_extents(extents, address);
        if (address < extent->start || address >= extent->end)
            return END_NOT_LOADED;
        address -= extent->bias;
        // User space fills in a pending extent meanwhile. Two loads could be done in either order on arm64.
        u64 target_and_kind = *(const volatile u64 *)&extent->target;
        id = target_and_kind, kind = target_and_kind >> 32;
    }
    if (kind == EXTENT_KIND_LEAF) {
        const struct leaf *leaf = page_at(id);
        if (!leaf)
            return END_NOT_LOADED;
        walk->found = *search_leaf(leaf, address);
        return GO_ON;
    }
    if (kind == EXTENT_KIND_RUNTIME) {
        walk->found = (struct rule){.kind = RULE_KIND_RUNTIME, .detail = {id, id >> 8}};
        return GO_ON;
    }
    if (kind == EXTENT_KIND_FRAME_POINTERS) {
        walk->found = (struct rule){.kind = RULE_KIND_FRAME_POINTER, .detail = {0, 1}};
        return GO_ON;
    }
    if (kind == EXTENT_KIND_UNREADABLE)
        return END_FILE_UNREADABLE;
    return kind == EXTENT_KIND_NO_MEMORY ? END_NO_TABLE_MEMORY : END_NOT_LOADED;
}
