// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The frames of the code that HotSpot generates for itself, on x86-64.
#pragma once
#include "../code_cache.h"

// How far below the call stub's bp.
#define CALL_WRAPPER_SLOT 48
// The call stub is shorter than this on either side of its call.
#define CALL_STUB_BYTES 160ULL

// For a stub that will jump on through a register.
INLINE bool hotspot_follow_jump(u32 slot, struct walk *walk, bool has_size) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    u64 sp = ahead->registers[R_SP];
    // On the way to an exception's handler, the return address has been popped.
    u64 pc = has_size ? word_ahead(walk, sp - 8) : 0;
    if (!hotspot_is_return_address(slot, pc)) {
        pc = ahead->top;
        if (!hotspot_is_return_address(slot, pc))
            return 0;
        // The adapter from compiled code to the interpreter makes room for arguments, and keeps sp in r13.
        sp = !has_size && jump_register(ahead) == R_CX ? ahead->registers[R_13] : sp + 8;
        if (!has_size && sp - walk->cursor.registers[SP] > CHUNK_BYTES)
            sp = walk->cursor.registers[SP] + 8;
    }
    enter_caller_with(walk, pc, sp, ahead->registers[R_BP]);
    return 1;
}

INLINE bool hotspot_step_interrupted_stub(u32 slot, struct walk *walk, u64 blob, s64 frame_bytes) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    u64 end = blob + IN_OBJECT(u32, HOTSPOT(walk)->offsets.blob_size);
    int verdict = look_ahead(slot, blob, end, INSTRUCTIONS_AHEAD, 0);
    if (verdict == AHEAD_JUMPS_INDIRECTLY)
        return hotspot_follow_jump(slot, walk, frame_bytes > 0);
    // The adapter to the interpreter first asks whether its caller needs patching, and the look goes that
    // way. There it keeps the sp of its entry in r13.
    u64 sp = walk->cursor.registers[SP];
    if (frame_bytes <= 0 && ahead->registers[R_13] == sp) {
        u64 pc = word_on_stack(slot, sp);
        if (hotspot_is_return_address(slot, pc)) {
            enter_caller_with(walk, pc, sp + 8, walk->cursor.registers[FP]);
            return 1;
        }
    }
    // At its call, a stub's frame has its size.
    if (verdict == AHEAD_CALLS && frame_bytes > 0 && !ahead->pops_fp)
        return hotspot_leave_frame_ahead(walk, ahead->registers[R_SP] + frame_bytes - 8);
    // The VM calls a few stubs itself.
    bool is_exact = verdict == AHEAD_BUILDS_FRAME || verdict == AHEAD_RETURNS;
    if (verdict < AHEAD_BUILDS_FRAME ||
        !(hotspot_is_return_address(slot, ahead->top) || (is_exact && follows_call(ahead->top))))
        return 0;
    enter_caller_with(walk, ahead->top, ahead->registers[R_SP] + 8, ahead->registers[R_BP]);
    return 1;
}

// A stub without a size has 0 or less.
GLOBAL int hotspot_step_stub(u32 slot, u64 blob, s64 frame_bytes) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    u64 sp = walk->cursor.registers[SP];
    if (walk->cursor.after_call ? frame_bytes > 0 && hotspot_leave_frame(walk, sp + frame_bytes - 8)
                                : hotspot_step_interrupted_stub(slot, walk, blob, frame_bytes))
        return STEPPED;
    if (hotspot_leave_by_frame_pointer(walk, frame_bytes > 0 ? (u64)frame_bytes : MAX_STUB_FRAME_BYTES))
        return STEPPED;
    return hotspot_guess_caller(slot, walk,
                                frame_bytes > 0 && walk->cursor.after_call ? sp + frame_bytes : sp);
}
