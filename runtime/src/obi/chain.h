// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The active span, from OBI's map.
#pragma once
#include <spans.h>

struct obi_ids {
    u64 words[3];
};

// By the ids of the task in the first PID namespace. The loader puts OBI's pinned map in its place.
struct {
    MAP_NUMBER(type, MAP_LRU_HASH);
    MAP_NUMBER(max_entries, 1);
    MAP_TYPE(key, u64);
    MAP_TYPE(value, struct obi_ids);
} traces_ctx_v1 SECTION(".maps");

GLOBAL int obi_chain(u32 slot) {
    u64 task = current_pid_tgid();
    struct walk *walk = walk_of(slot);
    const struct obi_ids *ids = map_lookup(&traces_ctx_v1, &task);
    struct obi_ids *copy = walk && ids ? (void *)next_words(walk, sizeof(*ids)) : 0;
    if (!copy)
        return SPAN_RECORD_NONE;
    *copy = *ids;
    add_bytes(walk, sizeof(*ids));
    return SPAN_RECORD_IDS;
}
