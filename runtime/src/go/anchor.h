// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// A goroutine that has gone over to the scheduler's stack has saved where it was.
#pragma once
#include "goroutine.h"
#include <stepper.h>

#define SCHEDULE_IN_G 56
#define GO_RETURN 0xc3

// The scheduler's `g` comes first in a thread's `m`, and a `g` starts with the bounds of its stack. A signal
// handler has a `g` of its own, so then it counts where the walk has got to.
INLINE bool go_is_with_scheduler(const struct walk *walk, u64 running, u64 m) {
    u64 scheduler = user_word(m), sp = walk->cursor.registers[SP];
    return scheduler == running || (user_word(scheduler) <= sp && sp <= user_word(scheduler + 8));
}

GLOBAL int go_anchor(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct go_layout *go = LAYOUT(walk, go_layout);
    u64 running = go_running(walk, go->g), m = user_word(running + M_IN_G);
    struct {
        u64 sp, pc, g, context, links[2];
    } saved;
    if (!m || !go_is_with_scheduler(walk, running, m) ||
        read_user(&saved, sizeof(saved), user_word(m + go->current_g_in_m) + SCHEDULE_IN_G) || !saved.sp)
        return 0;
#ifdef ARCH_x86_64
    // Before 1.21, `systemstack` saves the address of a function that only returns.
    if ((u8)user_word(saved.pc) == GO_RETURN)
        saved.pc = user_word(saved.sp), saved.sp += 8;
    walk->anchor = (struct anchor){.pc = saved.pc, .sp = saved.sp};
#else
    // `systemstack` and `asmcgocall` save the address of a function that stands for their frame.
    u32 code = user_word(saved.pc);
    if (GO_UNDEFINED(code))
        saved.pc = user_word(saved.sp), saved.sp += 16;
    // Go 1.25 has dropped a word before the link register, here and in the `m`.
    walk->anchor =
        (struct anchor){saved.pc, saved.sp, 0, go->current_g_in_m < 192 ? saved.links[0] : saved.links[1]};
#endif
    return 1;
}
