// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// `morestack`, and before 1.21 `systemstack`, go over to the scheduler's stack and keep no frame pointer.
#pragma once
#include <stepper.h>

#ifdef __BPF__
#include "../anchor.h"
#endif

GLOBAL int go_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    // It has not changed stacks yet, or has changed back.
    if (!walk->cursor.after_call && follows_call(word_on_stack(slot, walk->cursor.registers[SP]))) {
        leave_offset_rule(walk, SP, 8, 0);
        return GO_ON;
    }
#ifdef __BPF__
    go_anchor(slot);
#endif
    // A goroutine that is preempted here leaves the thread, and the scheduler goes on.
    if (!walk->anchor.pc)
        return END_OUTERMOST;
    enter_anchor(walk);
    return STEPPED;
}
