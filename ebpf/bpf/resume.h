// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Gets a walk past native code that cannot be unwound, where a runtime knows of a frame beyond it.
#pragma once
#include "stepper.h"
// It is generated from the list of runtimes.
#include "anchors.h"

// Only BPF sees the thread as it was at the sample, so it asks before a hand-over too.
GLOBAL int find_anchor(u32 slot) {
#ifdef __BPF__
    struct walk *walk = walk_of(slot);
    if (!walk || walk->anchor.pc)
        return 0;
#pragma nounroll
    for (u64 position = 0; position < MAX_LAYOUTS && position < walk->layouts.count; position++)
        if (load_layout(walk, position) && call_anchor(slot, walk->layout.runtime))
            break;
#endif
    (void)slot;
    return 0;
}

// Gives `GO_ON`, or `end` if the walk is over.
GLOBAL int resume(u32 slot, int end) {
    struct walk *walk = walk_of(slot);
    if (!walk || !walk->layouts.count || walk->word_count == walk->sample.kernel_frames)
        return end;
    if ((end < END_NO_RULE || end > END_FILE_UNREADABLE) && end != END_UNKNOWN_CODE)
        return end;
    find_anchor(slot);
    const struct anchor *anchor = &walk->anchor;
    // On arm64 a function that makes no call can share its caller's sp.
    u64 least_frame = RETURN_ADDRESS_BYTES || walk->cursor.after_call;
    if (!anchor->pc || anchor->sp < walk->cursor.registers[SP] + least_frame)
        return end;
    add_raw_frame_of(walk, GAP_UNWALKED, 0, 0, 0);
    enter_anchor(walk);
    return GO_ON;
}
