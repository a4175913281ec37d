// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Each frame of PyPy's generated code has one size. It holds a note for PyPy's own profiler, with the frame's
// address and then its kind, and helpers have small frames below it.
#pragma once
#include <stepper.h>

#define PYPY_MAX_WORDS_BELOW 32
#define PYPY_IS_COMPILED 3

GLOBAL int pypy_has_frame_at(u32 slot, u64 address, u64 own_address) {
    return word_on_stack(slot, address + own_address) == address &&
           word_on_stack(slot, address + own_address + 8) == PYPY_IS_COMPILED;
}

// Gives -1 if there is no frame.
GLOBAL int pypy_bytes_below_frame(u32 slot, u64 own_address) {
    struct walk *walk = walk_of(slot);
#pragma nounroll
    for (s32 below = 0; walk && below < 8 * PYPY_MAX_WORDS_BELOW; below += 8)
        if (pypy_has_frame_at(slot, walk->cursor.registers[SP] + below, own_address))
            return below;
    return -1;
}
