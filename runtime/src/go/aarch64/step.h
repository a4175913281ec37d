// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// `morestack`, `asmcgocall`, and before 1.21 `systemstack`, go over to the scheduler's stack and keep no
// frame pointer. The last two have a frame of 16 bytes.
#pragma once
#include "../goroutine.h"

#ifdef __BPF__
#include "../anchor.h"
#endif

// `str x30, [sp, #-16]!` and `blr x1`.
#define GO_CALLS_C 0xd63f0020
#define GO_PUSHES_LINK 0xf81f0ffe
#define STACK_END_IN_G 8
// A function that calls `morestack` has no frame yet, and hands over its own return address.
#define GO_LINK_OF_CALLER 3

GLOBAL int go_leave_frame(u32 slot, u64 frame) {
    struct walk *walk = walk_of(slot);
    u64 record[2];
    if (!walk || read_stack(record, sizeof(record), frame - 8) || !follows_call(record[1]))
        return 0;
    enter_caller_with(walk, record[1], frame + 16, record[0]);
    return 1;
}

GLOBAL int go_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    const u64 *registers = walk->cursor.registers;
    u64 sp = registers[SP], link = bare_return_address(walk, 0);
    u32 next = walk->cursor.code;
    if (next == GO_PUSHES_LINK || is_return(next)) {
        enter_caller_with(walk, link, sp, registers[FP]);
        return STEPPED;
    }
    // Around its call through a register, `asmcgocall` keeps the goroutine and how deep its stack was, or
    // else 0 and its own sp.
    u64 goroutine = word_on_stack(slot, sp), depth = word_on_stack(slot, sp + 8);
    if (walk->cursor.after_call && user_word(walk->cursor.pc - 8) >> 32 == GO_CALLS_C)
        return go_leave_frame(slot, goroutine ? user_word(goroutine + STACK_END_IN_G) - depth : depth)
                   ? STEPPED
                   : END_STACK_UNREADABLE;
#ifdef __BPF__
    go_anchor(slot);
#endif
    if (walk->anchor.pc) {
        enter_anchor(walk);
        return STEPPED;
    }
    // A goroutine that is preempted in `morestack` leaves the thread, and the scheduler goes on.
    u32 code = user_word(walk->cursor.pc);
    if (walk->cursor.after_call && GO_UNDEFINED(code))
        return END_OUTERMOST;
    // It has not changed stacks yet, or has changed back.
    if (!link || !follows_call(registers[GO_LINK_OF_CALLER]))
        return go_leave_frame(slot, sp) ? STEPPED : END_NO_RULE;
    enter_caller_with(walk, link, sp, registers[FP]);
    set_link(walk, registers[GO_LINK_OF_CALLER]);
    return STEPPED;
}
