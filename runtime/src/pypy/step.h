// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Each frame of PyPy's generated code has one size. It holds a note for PyPy's own profiler, with the frame's
// address, and helpers have small frames below it.
#pragma once
#include <stepper.h>

#define PYPY_FRAME_BYTES 0xc0
#define PYPY_MAX_WORDS_BELOW 32
#define PYPY_IS_COMPILED 3
// `sub sp, imm32`, with which a frame is made.
#define PYPY_PROLOGUE 0xec8148

enum { PYPY_SAVED_BP = 0x60, PYPY_SAVED_BX = 0x68, PYPY_OWN_ADDRESS = 0xa0, PYPY_KIND = 0xa8 };

GLOBAL int pypy_has_frame_at(u32 slot, u64 address) {
    return word_on_stack(slot, address + PYPY_OWN_ADDRESS) == address &&
           word_on_stack(slot, address + PYPY_KIND) == PYPY_IS_COMPILED;
}

GLOBAL int pypy_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    u32 code = walk->cursor.code;
    if ((code & 0xffffff) == PYPY_PROLOGUE || (u8)code == 0xc3) {
        leave_offset_rule(walk, SP, 8, 0);
        return GO_ON;
    }
#pragma nounroll
    for (s32 below = 0; below < 8 * PYPY_MAX_WORDS_BELOW; below += 8) {
        if (!pypy_has_frame_at(slot, walk->cursor.registers[SP] + below))
            continue;
        leave_offset_rule(walk, SP, below + PYPY_FRAME_BYTES, X86_SAVED_AT_CFA | X86_SAVED_AT_CFA << 2);
        struct x86_rule *rule = (void *)&walk->found;
        rule->bp_offset = PYPY_SAVED_BP - PYPY_FRAME_BYTES,
        rule->bx_offset = PYPY_SAVED_BX - PYPY_FRAME_BYTES;
        return GO_ON;
    }
    return END_NO_RULE;
}
