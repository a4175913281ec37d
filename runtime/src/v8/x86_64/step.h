// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The frames of V8 on x86-64. All keep bp, so the work is in code that has no frame of its own.
#pragma once
#include "../deoptimizer.h"

// By DWARF number.
enum { V8_FUNCTION_REGISTER = 5, V8_OFFSET_REGISTER = 9, V8_BYTECODE_REGISTER = 12 };
#define V8_CODE_ALIGNMENT 32

// Baseline code has a builtin build its frame. Before that call it loads the frame's size and its bytecode.
INLINE bool v8_is_in_baseline_prologue(const struct lookahead *ahead, u64 pc) {
    u64 start = pc & ~(V8_CODE_ALIGNMENT - 1ULL);
    return ahead->pc - start <= V8_CODE_ALIGNMENT &&
           (user_word(start) & 0xfdff00000000ff) == 0xbc4900000000bb;
}

// At `pop rbp` the frame is below sp, and still as it was.
INLINE bool v8_is_leaving(const struct walk *walk) {
    return (u8)walk->cursor.code == 0x5d;
}

// Whether interrupted code runs without a frame of its own, with its return address on top of the stack.
INLINE bool v8_is_frameless(u32 slot, struct walk *walk, int verdict, bool is_generated) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    if (ahead->pops_fp)
        return 0;
    if (verdict == AHEAD_BUILDS_FRAME || verdict == AHEAD_RETURNS)
        return ahead->top && follows_call(ahead->top);
    if (is_generated)
        return verdict == AHEAD_CALLS && v8_is_in_baseline_prologue(ahead, walk->cursor.pc);
    // A slot that a stub has not written yet can still hold the return address of an earlier call.
    u64 marker = V8_FRAME(V8_MARKER_SLOT);
    if (verdict == AHEAD_CALLS || (ahead->uses_bp && !(marker & 1)) || ahead->top >> USER_ADDRESS_BITS ||
        find_rule(slot, ahead->top) || walk->found.kind != RULE_KIND_RUNTIME)
        return 0;
    // A caller in generated code would have the frame, and that would not be a stub's.
    bool is_stubs = !(marker & 1) && marker != 2ULL * LAYOUT(walk, v8_layout)->wasm_frame;
    return !(is_stubs && is_generated_code(walk)) && follows_call(ahead->top);
}

// The call to C++ has aligned the stack, and has left the earlier sp on top.
INLINE int v8_step_without_bp(u32 slot, const struct walk *walk) {
    u64 sp = walk->cursor.registers[SP], earlier_sp;
    if (read_stack(&earlier_sp, 8, sp) || earlier_sp - sp > 32)
        return END_NO_FRAME_POINTER;
    return v8_leave_deoptimizer(slot, earlier_sp);
}

GLOBAL int v8_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    const u64 *registers = walk->cursor.registers;
    bool is_generated = is_generated_code(walk);
    bool has_bp = v8_read_frame(walk);
    u64 position = v8_take_position(walk, is_generated);

    if (!walk->cursor.after_call) {
        const struct lookahead *ahead = LOOKAHEAD(walk);
        int verdict =
            look_ahead(slot, 0, ~0ULL, is_generated ? FEW_INSTRUCTIONS_AHEAD : INSTRUCTIONS_AHEAD, 0);
        if (v8_is_frameless(slot, walk, verdict, is_generated)) {
            // The frame that an epilogue has just left is still below the stack.
            u64 function = registers[V8_FUNCTION_REGISTER];
            if (verdict == AHEAD_RETURNS)
                read_stack(&function, sizeof(function), registers[SP] - 8 - V8_FUNCTION_SLOT);
            if (is_generated && (!has_bp || !v8_add_wasm(walk, position, 1)))
                v8_add_function(slot, function, position, V8_OBJECT_LIKELY | V8_GENERATED);
            if (!is_generated)
                v8_note_offset(walk, registers[V8_BYTECODE_REGISTER], registers[V8_OFFSET_REGISTER]);
            // A builtin can drop more arguments than the look ahead has seen it push.
            u64 sp = ahead->registers[R_SP] + 8;
            enter_caller_with(walk, ahead->top, has_bp && sp > registers[BP] ? registers[BP] : sp,
                              registers[BP]);
            return STEPPED;
        }
        if (verdict == AHEAD_BUILDS_FRAME && !ahead->pops_fp)
            add_raw_frame_of(walk, GAP_UNSURE, 0, 0, 0);
    }
    if (!has_bp)
        return is_generated ? END_NO_FRAME_POINTER : v8_step_without_bp(slot, walk);
    u64 bp = registers[BP];
    u64 caller_bp = V8_FRAME(0);
    u64 pc = IN_OBJECT(u64, V8_BYTECODE_OFFSET_SLOT + 8);
    u64 marker = V8_FRAME(V8_MARKER_SLOT);
    if (!walk->cursor.after_call && bp - registers[SP] < V8_FUNCTION_SLOT && !v8_is_leaving(walk)) {
        // The frame is being built. Only JavaScript has its function in a register.
        bool is_stub = bp > registers[SP] && !(marker & 1);
        if (is_generated)
            v8_add_function(slot, is_stub ? 0 : registers[V8_FUNCTION_REGISTER], position,
                            (is_stub ? V8_OBJECT_STUB : V8_OBJECT_LIKELY) | V8_GENERATED);
    } else if (marker & 1) {
        v8_add_frame(slot, walk, position, is_generated ? V8_GENERATED : 0);
    } else if (is_generated && !v8_add_wasm(walk, position, 0)) {
        add_raw_frame(walk, V8_OBJECT_STUB | V8_GENERATED, position, 0);
    }
    if (!pc || pc >> USER_ADDRESS_BITS)
        return END_BAD_FRAME;
    enter_caller_with(walk, pc, bp + 16, caller_bp);
    return STEPPED;
}
