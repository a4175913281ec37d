// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What follows the frames of a sample.
#pragma once
#include "chain.h"
// It is generated from the list of runtimes.
#include "chains.h"

GLOBAL int run_chain(u32 slot, u64 position) {
    struct walk *walk = walk_of(slot);
    struct section_head *head = walk ? (void *)next_words(walk, 8) : 0;
    if (!head || !load_layout(walk, position))
        return 0;
    u32 start = ++walk->word_count;
    int detail = call_chain(slot, walk->layout.runtime);
    *head = (struct section_head){walk->layout.fingerprint, detail, walk->word_count - start};
    return 0;
}

INLINE void add_copy(struct walk *walk, u32 owner, const void *from, u64 bytes, const u64 most_bytes) {
    struct section_head *head = (void *)next_words(walk, 8 + most_bytes);
    OPAQUE(bytes);
    if (!head || bytes > most_bytes || read_kernel(head + 1, bytes, from))
        return;
    *head = (struct section_head){owner, 0, (bytes + 7) / 8};
    add_bytes(walk, 8 + bytes);
}

// Older kernels allow calls eight deep, and the chains need the rest.
INLINE void add_sections(u32 slot, struct walk *walk) {
    if (walk->raw_frame_count)
        add_copy(walk, SECTION_RAW_FRAMES, walk->raw_frames, sizeof(struct raw_frame) * walk->raw_frame_count,
                 sizeof(walk->raw_frames));
    walk->wants_stack_pointers = 0;
#pragma nounroll
    for (u64 position = 0; position < MAX_LAYOUTS && position < walk->layouts.count; position++)
        run_chain(slot, position);
    if (walk->wants_stack_pointers)
        add_copy(walk, SECTION_STACK_POINTERS, walk->stack_pointers, sizeof(u32) * walk->sample.user_frames,
                 sizeof(walk->stack_pointers));
}
