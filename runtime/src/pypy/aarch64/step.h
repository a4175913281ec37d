// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// On arm64, a frame of PyPy's generated code starts with its return address and its caller's frame pointer.
#pragma once
#include "../frame.h"

#define PYPY_FRAME_BYTES 80
#define PYPY_OWN_ADDRESS 40
// `stp x30, x29, [sp, #-80]!`, with which a frame is made. The note is whole so many instructions later.
#define PYPY_PROLOGUE 0xa9bb77fe
#define PYPY_PROLOGUE_INSTRUCTIONS 8

GLOBAL int pypy_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    u64 pc = walk->cursor.pc;
    u32 next = walk->cursor.code;
    struct arm_rule *rule = (void *)&walk->found;
    *rule = (struct arm_rule){.kind = ARM_KIND_CALL,
                              .base = SP,
                              .link = ARM_UNCHANGED,
                              .kept = {ARM_UNCHANGED, ARM_LOST, ARM_LOST}};
    if (next == PYPY_PROLOGUE || is_return(next))
        return GO_ON;
    s32 below = pypy_bytes_below_frame(slot, PYPY_OWN_ADDRESS);
#pragma nounroll
    for (u64 back = 1; next && back < PYPY_PROLOGUE_INSTRUCTIONS; back++)
        if ((u32)user_word(pc - 4 * back) == PYPY_PROLOGUE)
            below = 0;
    rule->cfa_offset = below + PYPY_FRAME_BYTES, rule->save_area = -PYPY_FRAME_BYTES;
    rule->link = 0, rule->kept[0] = 1;
    return below < 0 ? END_NO_RULE : GO_ON;
}
