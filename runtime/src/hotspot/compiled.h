// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The frames of HotSpot's compiled methods.
#pragma once
#include "code_cache.h"

#define FRAME_WORDS_BITS 12

// The VM has replaced the return address of a frame that it has deoptimised, and keeps the first in the
// frame.
INLINE u64 hotspot_original_pc(struct walk *walk, u64 blob) {
    const struct hotspot_offsets *offsets = &HOTSPOT(walk)->offsets;
    u64 stubs = IN_OBJECT(u32, offsets->nmethod_stubs);
    u64 pc = walk->cursor.pc;
    if (walk->cursor.after_call && pc - blob >= stubs) {
        u64 original;
        u64 at = walk->cursor.registers[SP] + IN_OBJECT(s32, offsets->nmethod_original_pc);
        if (!read_stack(&original, sizeof(original), at) && original - blob <= stubs)
            return original;
    }
    return pc;
}

// Most of a stack is calls that have been seen before. Confirming one touches two cache lines of the process,
// and finding its blob seven. A freed method's header can outlast its code, so both are checked.
INLINE bool hotspot_step_known_call(struct walk *walk) {
    const u32 *notes = notes_in(&walk->found);
    u64 pc = walk->cursor.pc;
    u32 offset = notes[0] >> FRAME_WORDS_BITS;
    u32 compile_id;
    if (!notes[0] || read_user(&compile_id, 4, pc - offset + HOTSPOT(walk)->offsets.nmethod_compile_id) ||
        compile_id != notes[1] || (u32)mix(0, user_word(pc - 8)) != notes[2] ||
        !hotspot_leave_frame(walk,
                             walk->cursor.registers[SP] + 8ULL * (notes[0] % (1 << FRAME_WORDS_BITS)) - 8))
        return 0;
    add_raw_frame(walk, (pc - offset) | HOTSPOT_OBJECT_COMPILED, offset - 1, compile_id);
    return 1;
}

INLINE void hotspot_note_call(struct walk *walk, u64 offset, u64 frame_words, u32 compile_id) {
    if (CACHES_RULES && !(offset >> (32 - FRAME_WORDS_BITS)) && !(frame_words >> FRAME_WORDS_BITS))
        note_call_site(walk, offset << FRAME_WORDS_BITS | frame_words, compile_id,
                       mix(0, user_word(walk->cursor.pc - 8)));
}

// Whether the look ahead has ended where the method has no frame.
INLINE bool hotspot_has_seen_exit(u32 slot, const struct walk *walk, int verdict, bool has_frame) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    if (ahead->pops_fp || !has_frame)
        return verdict > AHEAD_BUILDS_FRAME;
    if (ahead->sp_at_call || walk->cursor.after_call)
        return 0;
    return verdict == AHEAD_BUILDS_FRAME || verdict == AHEAD_RETURNS ||
           (verdict == AHEAD_JUMPS_OUT && hotspot_is_return_address(slot, ahead->top));
}

// For a frame that may be partly built, or have registers pushed on it.
GLOBAL int hotspot_step_unsteady(u32 slot, u64 blob, s64 frame_bytes, int verdict) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    const struct hotspot_offsets *offsets = &HOTSPOT(walk)->offsets;
    const struct lookahead *ahead = LOOKAHEAD(walk);
    if (hotspot_has_seen_exit(slot, walk, verdict, frame_bytes > 0) &&
        hotspot_enter(walk, ahead->top, ahead->caller_sp, ahead->registers[R_FP]))
        return STEPPED;
    u64 sp = ahead->pops_fp ? walk->cursor.registers[SP] : ahead->highest_sp;
    // The code that calls through a method handle has no frame.
    if (frame_bytes <= 0) {
        u64 pc = bare_return_address(walk, sp);
        if (!hotspot_is_return_address(slot, pc))
            return hotspot_guess_caller(slot, walk, sp);
        enter_caller_with(walk, pc, sp + RETURN_ADDRESS_BYTES, walk->cursor.registers[FP]);
        return STEPPED;
    }
    u64 code = IN_OBJECT(u32, offsets->blob_code) - (offsets->code_is_address ? (u32)blob : 0);
    if (walk->cursor.pc < blob + (u32)code + IN_OBJECT(s16, offsets->blob_frame_complete) && !ahead->pops_fp)
        sp = ahead->sp_at_call ? ahead->sp_at_call : ahead->registers[R_SP];
    if (hotspot_leave_frame_ahead(walk, sp + frame_bytes - 8))
        return STEPPED;
    return hotspot_guess_caller(slot, walk, sp + frame_bytes);
}

// `is_steady` says that the frame is in a call that pushes nothing.
INLINE int hotspot_step_compiled(u32 slot, struct walk *walk, u64 blob, s64 frame_bytes, bool is_steady) {
    const struct hotspot_offsets *offsets = &HOTSPOT(walk)->offsets;
    u64 offset = walk->cursor.pc - blob;
    u32 after_call = walk->cursor.after_call;
    u32 compile_id = IN_OBJECT(u32, offsets->nmethod_compile_id);
    u64 stubs = IN_OBJECT(u32, offsets->nmethod_stubs);
    u64 handler = IN_OBJECT(u32, offsets->nmethod_exception_handler);
    bool is_in_handler = !after_call && frame_bytes > 0 && handler >= stubs && stubs && offset >= handler;
    int verdict = AHEAD_UNKNOWN;
    if (!is_steady && !is_in_handler)
        verdict = look_ahead(slot, blob, blob + IN_OBJECT(u32, offsets->blob_size), INSTRUCTIONS_AHEAD, 1);
    if (verdict == AHEAD_JUMPS_OUT && stubs && offset >= stubs && !after_call) {
        // A method calls the interpreter through a stub of its own.
        add_raw_frame(walk, HOTSPOT_OBJECT_INTERPRETED, 0, 0);
    } else {
        bool is_entered =
            is_in_handler || (verdict == AHEAD_BUILDS_FRAME && !LOOKAHEAD(walk)->sp_at_call && !after_call);
        add_raw_frame(walk, blob | (is_entered ? HOTSPOT_OBJECT_ENTERED : HOTSPOT_OBJECT_COMPILED),
                      hotspot_original_pc(walk, blob) - after_call - blob, compile_id);
        wake_if_new(walk, compile_id);
    }
    if (!is_steady && !is_in_handler)
        return hotspot_step_unsteady(slot, blob, frame_bytes, verdict);
    if (offset < stubs)
        hotspot_note_call(walk, offset, (u64)frame_bytes / 8, compile_id);
    u64 end = walk->cursor.registers[SP] + frame_bytes;
    if (hotspot_leave_frame(walk, end - 8))
        return STEPPED;
    // The entry of a virtual thread has its callee's arguments below its frame.
    return handler ? hotspot_guess_caller(slot, walk, end) : hotspot_search_caller(slot, end);
}
