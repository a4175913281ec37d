// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The JIT's code has no frame of its own: the interpreter jumps to it. Other generated code, which is that of
// regular expressions, is left to the anchor.
#pragma once
#include <stepper.h>

GLOBAL int php_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    const struct php_layout *php = LAYOUT(walk, php_layout);
    const struct cursor *cursor = &walk->cursor;
    if (cursor->pc - php->compiled_start >= php->compiled_end - php->compiled_start)
        return END_NO_RULE;
    int end = enter_caller(walk, php->in_evaluator, cursor->registers[SP], 1);
#ifdef ARCH_aarch64
    // There it moves sp, and leaves the frame pointer alone.
    doubt_sp(walk);
#endif
    return end ? end : STEPPED;
}
