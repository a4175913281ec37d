// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The size of a frame is in the header of its code.
#pragma once
#include <stepper.h>

GLOBAL int toy_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    u64 offset = walk->cursor.pc % TOY_BLOCK_BYTES;
    u64 block = walk->cursor.pc - offset;
    struct toy_header header;
    if (read_user(&header, sizeof(header), block))
        return END_NO_RULE;
    add_raw_frame(walk, block, offset, header.serial);
    u32 bytes = offset >= header.body_start && offset < header.body_end ? header.frame_bytes : 0;
    leave_offset_rule(walk, SP, (s32)bytes + 8, bytes ? X86_SAVED_LOST : 0);
    return GO_ON;
}
