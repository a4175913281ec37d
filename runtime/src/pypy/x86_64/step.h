// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The frames of PyPy's generated code on x86-64.
#pragma once
#include "../frame.h"

#define PYPY_FRAME_BYTES 0xc0
// `sub sp, imm32`, with which a frame is made.
#define PYPY_PROLOGUE 0xec8148

enum { PYPY_SAVED_BP = 0x60, PYPY_SAVED_BX = 0x68, PYPY_OWN_ADDRESS = 0xa0 };

GLOBAL int pypy_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    u32 code = walk->cursor.code;
    if ((code & 0xffffff) == PYPY_PROLOGUE || (u8)code == 0xc3) {
        leave_offset_rule(walk, SP, 8, 0);
        return GO_ON;
    }
    s32 below = pypy_bytes_below_frame(slot, PYPY_OWN_ADDRESS);
    leave_offset_rule(walk, SP, below + PYPY_FRAME_BYTES, X86_SAVED_AT_CFA | X86_SAVED_AT_CFA << 2);
    struct x86_rule *rule = (void *)&walk->found;
    rule->bp_offset = PYPY_SAVED_BP - PYPY_FRAME_BYTES, rule->bx_offset = PYPY_SAVED_BX - PYPY_FRAME_BYTES;
    return below < 0 ? END_NO_RULE : GO_ON;
}
