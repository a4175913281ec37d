// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The frames of HotSpot's interpreter on x86-64.
#pragma once
#include "../method.h"

// By DWARF number. The second holds the caller's sp until the frame is built.
enum { METHOD_REGISTER = 3, BYTECODE_REGISTER = 13 };

// Steps an interrupted method whose frame is not built yet, or is gone. Otherwise it gives `GO_ON`.
INLINE int hotspot_step_frameless_method(u32 slot, struct walk *walk) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    const u64 *registers = walk->cursor.registers;
    int verdict = look_ahead(slot, HOTSPOT(walk)->interpreter_start, HOTSPOT(walk)->interpreter_end,
                             INSTRUCTIONS_AHEAD, 0);
    u8 through = verdict == AHEAD_JUMPS_INDIRECTLY ? jump_register(ahead) : NO_REGISTER;
    u64 pc = ahead->top;
    u64 sp = ahead->loaded_sp;
    if (verdict == AHEAD_BUILDS_FRAME)
        sp = registers[BYTECODE_REGISTER];
    else if (!sp && (through == R_13 || through == R_DI))
        sp = ahead->registers[R_SP];
    if (through != NO_REGISTER)
        pc = ahead->registers[through % 16];
    if (ahead->pops_fp || !sp || !hotspot_is_return_address(slot, pc))
        return GO_ON;
    if (sp != registers[BYTECODE_REGISTER] || !hotspot_add_method(slot, registers[METHOD_REGISTER], 0, 0))
        add_raw_frame(walk, HOTSPOT_OBJECT_INTERPRETED, 0, 0);
    enter_caller_with(walk, pc, sp, registers[BP]);
    return STEPPED;
}

INLINE int hotspot_step_interpreter(u32 slot, struct walk *walk) {
    bool is_interrupted = !walk->cursor.after_call;
    if (is_interrupted && hotspot_step_frameless_method(slot, walk))
        return STEPPED;
    const u64 *registers = walk->cursor.registers;
    u64 bp = registers[BP];
    u64 built = bp - registers[SP];
    u64 bytecode_slot = HOTSPOT(walk)->offsets.bytecode_pointer;
    if (!has_frame_pointer(walk) || !read_frame(walk, bp - bytecode_slot, bytecode_slot + 16))
        return END_NO_FRAME_POINTER;
    u64 method =
        built < METHOD_SLOT ? registers[METHOD_REGISTER] : IN_OBJECT(u64, bytecode_slot - METHOD_SLOT);
    u64 sp = built ? IN_OBJECT(u64, bytecode_slot - SENDER_SP_SLOT) : registers[BYTECODE_REGISTER];
    u64 caller_bp = IN_OBJECT(u64, bytecode_slot);
    u64 pc = IN_OBJECT(u64, bytecode_slot + 8);
    if (!hotspot_add_method(slot, method, IN_OBJECT(u64, 0),
                            is_interrupted ? registers[BYTECODE_REGISTER] : 0))
        return END_BAD_FRAME;
    return hotspot_enter(walk, pc, sp, caller_bp) ? STEPPED : END_BAD_FRAME;
}
