// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The frames of HotSpot's interpreter on arm64.
#pragma once
#include "../method.h"

enum { METHOD_REGISTER = 12, BYTECODE_REGISTER = 22 };

// It holds the caller's sp until the frame is built.
INLINE u64 hotspot_sender_sp(const struct walk *walk, const u64 *registers) {
    return HOTSPOT(walk)->offsets.sender_register == 13 ? registers[13] : registers[19];
}

// Steps an interrupted method whose frame is not built yet, or is gone. Otherwise it gives `GO_ON`.
INLINE int hotspot_step_frameless_method(u32 slot, struct walk *walk) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    int verdict = look_ahead(slot, HOTSPOT(walk)->interpreter_start, HOTSPOT(walk)->interpreter_end,
                             INSTRUCTIONS_AHEAD, 0);
    // An entry first checks for an overflow of the stack, and leaves with the caller's sp if it finds one.
    if (verdict == AHEAD_JUMPS_OUT && is_jump(ahead->instruction.word) &&
        ahead->instruction.written >> R_SP &&
        ahead->caller_sp == (hotspot_sender_sp(walk, ahead->registers) & ~15ULL))
        verdict = AHEAD_BUILDS_FRAME;
    u64 sp = verdict == AHEAD_BUILDS_FRAME ? hotspot_sender_sp(walk, ahead->registers) : ahead->caller_sp;
    if ((verdict != AHEAD_BUILDS_FRAME && verdict != AHEAD_RETURNS) || ahead->pops_fp || !sp ||
        !hotspot_is_return_address(slot, ahead->top))
        return GO_ON;
    if (verdict == AHEAD_RETURNS || !hotspot_add_method(slot, ahead->registers[METHOD_REGISTER], 0, 0))
        add_raw_frame(walk, HOTSPOT_OBJECT_INTERPRETED, 0, 0);
    enter_caller_with(walk, ahead->top, sp, ahead->registers[R_FP]);
    return STEPPED;
}

INLINE int hotspot_step_interpreter(u32 slot, struct walk *walk) {
    bool is_interrupted = !walk->cursor.after_call;
    if (is_interrupted && hotspot_step_frameless_method(slot, walk))
        return STEPPED;
    u64 fp = walk->cursor.registers[FP], bytecode_slot = HOTSPOT(walk)->offsets.bytecode_pointer;
    if (!has_frame_pointer(walk) || !read_frame(walk, fp - bytecode_slot, bytecode_slot + 16))
        return END_NO_FRAME_POINTER;
    // The caller's sp is the last thing that a new frame gets. It can lie below the callee's.
    u64 sp = is_interrupted ? word_ahead(walk, fp - SENDER_SP_SLOT)
                            : IN_OBJECT(u64, bytecode_slot - SENDER_SP_SLOT);
    u64 caller_fp = IN_OBJECT(u64, bytecode_slot), pc = without_signature(IN_OBJECT(u64, bytecode_slot + 8));
    if (!hotspot_heap_of(walk, pc) ||
        !hotspot_add_method(slot, IN_OBJECT(u64, bytecode_slot - METHOD_SLOT), IN_OBJECT(u64, 0),
                            is_interrupted ? walk->cursor.registers[BYTECODE_REGISTER] : 0))
        return END_BAD_FRAME;
    enter_caller_with(walk, pc, sp, caller_fp);
    return STEPPED;
}
