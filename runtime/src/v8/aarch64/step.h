// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The frames of V8 on arm64. All keep the frame pointer, so the work is in code that has no frame of its own.
#pragma once
#include "../deoptimizer.h"

enum { V8_FUNCTION_REGISTER = 1, V8_OFFSET_REGISTER = 19, V8_BYTECODE_REGISTER = 20 };
// `br x16`, as a switch ends. `ldp x29, x30, [sp], #16`. `stp x1, x27, [sp, #16]`, for the function and its
// context.
#define V8_SWITCH 0xd61f0200
#define V8_POPS_RECORD 0xa8c17bfd
#define V8_STORES_FUNCTION 0xa9016fe1
#define V8_MAX_BUILTIN_BYTES (64ULL << 10)

// Whether interrupted code runs without a frame of its own, with its return address in the link register.
INLINE bool v8_is_frameless(struct walk *walk, int verdict, bool is_generated) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    if (ahead->pops_fp || !ahead->top || !follows_call(ahead->top))
        return 0;
    if (verdict != AHEAD_UNKNOWN && ahead->instruction.word != V8_SWITCH)
        return 1;
    // A builtin with a frame has the link register in it, or has returned to itself since.
    return !is_generated && ahead->top != without_signature(IN_OBJECT(u64, V8_BYTECODE_OFFSET_SLOT + 8)) &&
           ahead->top - walk->cursor.pc + V8_MAX_BUILTIN_BYTES > 2 * V8_MAX_BUILTIN_BYTES;
}

// Arguments and padding lie between frames, and the entry from C++ has its record at its lower end.
INLINE int v8_enter(struct walk *walk, u64 pc, u64 least_sp, u64 fp) {
    enter_caller_with(walk, pc, least_sp, fp);
    doubt_sp(walk);
    return STEPPED;
}

GLOBAL int v8_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    const u64 *registers = walk->cursor.registers;
    const struct lookahead *ahead = LOOKAHEAD(walk);
    bool is_generated = is_generated_code(walk), has_fp = v8_read_frame(walk);
    u64 position = v8_take_position(walk, is_generated), function = registers[V8_FUNCTION_REGISTER];
    if (!walk->cursor.after_call) {
        int verdict =
            look_ahead(slot, 0, ~0ULL, is_generated ? FEW_INSTRUCTIONS_AHEAD : INSTRUCTIONS_AHEAD, 0);
        if (v8_is_frameless(walk, verdict, is_generated)) {
            // The frame that an epilogue has just left is still below the stack.
            if (verdict == AHEAD_RETURNS)
                read_stack(&function, sizeof(function), registers[SP] - 16 - V8_FUNCTION_SLOT);
            if (!is_generated)
                v8_note_offset(walk, registers[V8_BYTECODE_REGISTER], registers[V8_OFFSET_REGISTER]);
            else if (!has_fp || !v8_add_wasm(walk, position, 1))
                v8_add_function(slot, function, position, V8_OBJECT_LIKELY | V8_GENERATED);
            return v8_enter(walk, ahead->top, registers[SP], registers[FP]);
        }
    }
    if (!has_fp) {
        if (is_generated || !is_known(walk, SP))
            return END_NO_FRAME_POINTER;
        int end = v8_leave_deoptimizer(slot, registers[SP]);
        doubt_sp(walk);
        return end;
    }
    u64 fp = registers[FP], caller_fp = V8_FRAME(0), pc = IN_OBJECT(u64, V8_BYTECODE_OFFSET_SLOT + 8);
    u32 next = walk->cursor.code;
    // Baseline code has a builtin fill its frame, which has the function in its register too.
    if (next == V8_STORES_FUNCTION || (fp - registers[SP] < V8_FUNCTION_SLOT && next != V8_POPS_RECORD)) {
        if (is_generated)
            v8_add_function(slot, function, position, V8_OBJECT_LIKELY | V8_GENERATED);
    } else if (V8_FRAME(V8_MARKER_SLOT) & V8_FRAME(V8_FUNCTION_SLOT) & 1) {
        v8_add_frame(slot, walk, position, is_generated ? V8_GENERATED : 0);
    } else if (is_generated && !v8_add_wasm(walk, position, 0)) {
        add_raw_frame(walk, V8_OBJECT_STUB | V8_GENERATED, position, 0);
    }
    return pc && pc % 4 == 0 ? v8_enter(walk, pc, fp + 16, caller_fp) : END_BAD_FRAME;
}
