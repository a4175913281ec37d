// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// YJIT's code has one native frame however many methods it enters, and keeps its frame pointer.
#pragma once
#include <stepper.h>

GLOBAL int ruby_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    if (leave_if_frameless(slot, walk) == FRAME_LEFT)
        return STEPPED;
    const struct ruby_layout *ruby = LAYOUT(walk, ruby_layout);
    u64 caller = without_signature(word_on_stack(slot, walk->cursor.registers[FP] + 8));
    if (!has_frame_pointer(walk) || caller - ruby->text_start >= ruby->text_end - ruby->text_start)
        return END_NO_RULE;
    leave_record_rule(walk, ARM_LOST, ARM_LOST);
    return GO_ON;
}
