// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// A walk that is handed over goes on later, when the collector may have moved its functions. So BPF notes the
// function of each frame that it can reach through frame pointers.
#pragma once
#include "function.h"
#include <chain.h>

// Gives the next frame pointer, or 0.
GLOBAL u64 v8_note_frame(u32 slot, u64 bp) {
    struct {
        u64 function, marker, caller_bp;
    } frame;
    if (read_user(&frame, sizeof(frame), bp - V8_FUNCTION_SLOT))
        return 0;
    u64 shared = frame.marker & 1 ? v8_identify(slot, frame.function) : 0;
    struct walk *walk = walk_of(slot);
    struct v8_noted *noted = walk && shared ? (void *)next_words(walk, sizeof(*noted)) : 0;
    if (noted) {
        *noted = (struct v8_noted){shared, bp + 16, V8_WALK(walk)->check};
        add_bytes(walk, sizeof(*noted));
    }
    return frame.caller_bp > bp ? frame.caller_bp : 0;
}

GLOBAL int v8_chain(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk || walk->sample.end != END_NOT_LOADED)
        return 0;
    u64 bp = walk->cursor.registers[FP];
#pragma nounroll
    for (int frame = 0; frame < MAX_FRAMES && bp; frame++)
        bp = v8_note_frame(slot, bp);
    return 0;
}
