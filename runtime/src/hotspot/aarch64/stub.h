// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The frames of the code that HotSpot generates for itself, on arm64.
#pragma once
#include "interpreter.h"

// How far below the call stub's frame pointer. Away from its call, it is stepped as any stub.
#define CALL_WRAPPER_SLOT 64
#define CALL_STUB_BYTES 0ULL
// The interpreter's pointer to its operands.
#define OPERAND_REGISTER 20

// The adapter from compiled code to the interpreter makes room for arguments, and has the earlier sp in a
// register. It ends by handing over the operands, and then loads the entry and jumps.
INLINE u64 hotspot_sp_before_jump(const struct walk *walk) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    u64 sp = ahead->caller_sp, sender = hotspot_sender_sp(walk, ahead->registers);
    bool is_adapter =
        ahead->registers[OPERAND_REGISTER] == sp && sender - sp < CHUNK_BYTES &&
        (ahead->instruction.written >> OPERAND_REGISTER & 1 || ahead->pc - walk->cursor.pc <= 8);
    return is_adapter ? sender : sp;
}

// Many stubs make no call and have no frame. One that has a frame has the link register in it, or has
// returned to itself since.
INLINE bool hotspot_leave_by_link(u32 slot, struct walk *walk, u64 blob, u64 end) {
    u64 link = bare_return_address(walk, 0);
    if (link - blob < end - blob ||
        without_signature(word_on_stack(slot, walk->cursor.registers[FP] + 8)) == link ||
        !hotspot_is_return_address(slot, link))
        return 0;
    enter_caller_with(walk, link, LOOKAHEAD(walk)->highest_sp, walk->cursor.registers[FP]);
    return 1;
}

// A stub without a size has 0 or less.
GLOBAL int hotspot_step_stub(u32 slot, u64 blob, s64 frame_bytes) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    const struct lookahead *ahead = LOOKAHEAD(walk);
    u64 end = blob + IN_OBJECT(u32, HOTSPOT(walk)->offsets.blob_size), sp = walk->cursor.registers[SP];
    bool after_call = walk->cursor.after_call;
    // Some calls have two words pushed around them, which the next instruction drops.
    int verdict = look_ahead(slot, blob, end, after_call ? 0 : INSTRUCTIONS_AHEAD, 0);
    if (after_call && frame_bytes > 0 &&
        hotspot_leave_frame(walk, (ahead->pops_fp || ahead->highest_sp != sp + 16 ? sp : sp + 16) +
                                      frame_bytes - 8))
        return STEPPED;
    // The VM calls a few stubs itself.
    if (verdict >= AHEAD_BUILDS_FRAME && ahead->caller_sp &&
        (hotspot_is_return_address(slot, ahead->top) ||
         (verdict != AHEAD_JUMPS_OUT && follows_call(ahead->top)))) {
        enter_caller_with(walk, ahead->top,
                          verdict == AHEAD_JUMPS_OUT ? hotspot_sp_before_jump(walk) : ahead->caller_sp,
                          ahead->registers[R_FP]);
        return STEPPED;
    }
    if (verdict == AHEAD_UNKNOWN && frame_bytes <= 0 && hotspot_leave_by_link(slot, walk, blob, end))
        return STEPPED;
    if (hotspot_leave_by_frame_pointer(walk, frame_bytes > 0 ? frame_bytes + 16ULL : MAX_STUB_FRAME_BYTES))
        return STEPPED;
    return hotspot_guess_caller(slot, walk, frame_bytes > 0 && after_call ? sp + frame_bytes : sp);
}
