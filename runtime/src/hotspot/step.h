// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The frames of HotSpot on x86-64. Compiled code uses bp as any other register, so sizes come from the blobs.
#pragma once
#include "anchor.h"
#include "interpreter.h"

// How far below the call stub's bp.
#define CALL_WRAPPER_SLOT 48
#define FRAME_WORDS_BITS 12

// Steps to where the look ahead has ended, with sp at the return address.
INLINE bool hotspot_follow_look(struct walk *walk) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    return hotspot_enter(walk, ahead->top, ahead->registers[R_SP] + 8, ahead->registers[R_BP]);
}

INLINE int hotspot_step_by_size(u32 slot, struct walk *walk, u64 return_at) {
    return hotspot_leave_frame(walk, return_at) ? STEPPED : hotspot_search_caller(slot, return_at + 8);
}

// For a frame of a known size that may be partly built, or have more pushed on it.
INLINE int hotspot_step_unsteady(u32 slot, struct walk *walk, u64 blob, u64 frame_bytes, int verdict) {
    const struct hotspot_offsets *offsets = &HOTSPOT(walk)->offsets;
    const struct lookahead *ahead = LOOKAHEAD(walk);
    u64 code = IN_OBJECT(u32, offsets->blob_code) - (offsets->code_is_address ? (u32)blob : 0);
    u64 complete = blob + (u32)code + IN_OBJECT(s16, offsets->blob_frame_complete);
    u64 sp = ahead->pops_bp ? walk->cursor.registers[SP] : ahead->highest_sp;
    if (!walk->cursor.after_call) {
        bool leaves = verdict == AHEAD_JUMPS_OUT || (verdict == AHEAD_JUMPS_INDIRECTLY && !frame_bytes);
        bool is_exact = verdict == AHEAD_BUILDS_FRAME || verdict == AHEAD_RETURNS;
        if ((is_exact || (leaves && (ahead->pops_bp || hotspot_is_return_address(slot, ahead->top)))) &&
            hotspot_follow_look(walk))
            return STEPPED;
        if (walk->cursor.pc < complete && !ahead->pops_bp)
            sp = ahead->registers[R_SP];
    }
    u64 return_at = sp + frame_bytes - 8;
    u64 pc;
    if (ahead->bp_stored_at == return_at - 8 && stack_word(walk, return_at, &pc) &&
        hotspot_enter(walk, pc, return_at + 8, walk->cursor.registers[BP]))
        return STEPPED;
    return hotspot_step_by_size(slot, walk, return_at);
}

// For stubs that keep a frame pointer, or have no frame at all.
INLINE int hotspot_step_stub(u32 slot, struct walk *walk, int verdict) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    const u64 *registers = walk->cursor.registers;
    // The VM calls a few stubs itself.
    bool is_exact = verdict == AHEAD_BUILDS_FRAME || verdict == AHEAD_RETURNS;
    if (verdict >= AHEAD_BUILDS_FRAME &&
        (hotspot_is_return_address(slot, ahead->top) || (is_exact && follows_call(ahead->top)))) {
        // The adapter from compiled code to the interpreter makes room for arguments, and keeps sp in r13.
        bool is_adapter = verdict == AHEAD_JUMPS_INDIRECTLY && jump_register(ahead) == R_CX;
        u64 sp = is_adapter ? ahead->registers[R_13] : ahead->registers[R_SP] + 8;
        if (verdict == AHEAD_JUMPS_INDIRECTLY && sp - registers[SP] > CHUNK_BYTES)
            sp = registers[SP] + 8;
        enter_caller_with(walk, ahead->top, sp, ahead->registers[R_BP]);
        return STEPPED;
    }
    // The barrier at a method's entry pushes one word before bp.
    if (has_frame_pointer(walk) && registers[BP] - registers[SP] < 4 * CHUNK_BYTES &&
        (hotspot_leave_frame(walk, registers[BP] + 8) || hotspot_leave_frame(walk, registers[BP] + 16)))
        return STEPPED;
    return hotspot_search_caller(slot, registers[SP]);
}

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

GLOBAL int hotspot_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    const struct hotspot_offsets *offsets = &HOTSPOT(walk)->offsets;
    struct hotspot_walk *state = (void *)walk->scratch;
    u64 pc = walk->cursor.pc;
    u32 after_call = walk->cursor.after_call;
    // Calls into native code and into stubs without a size can have registers saved around them.
    bool is_steady = after_call && state->last_sized_frame + 1 == walk->word_count;
    state->last_sized_frame = walk->word_count;
    if (is_steady && hotspot_step_known_call(walk))
        return STEPPED;
    if (hotspot_is_interpreter(walk, pc))
        return hotspot_step_interpreter(slot, walk);

    u64 blob = hotspot_read_blob(slot, pc - after_call);
    if (!blob)
        return END_NO_RULE;
    u64 size = IN_OBJECT(u32, offsets->blob_size);
    s64 frame_bytes = 8LL * IN_OBJECT(s32, offsets->blob_frame_size);
    bool is_method = IN_OBJECT(u16, offsets->blob_header_size) == offsets->nmethod_bytes;
    bool has_size = is_method || frame_bytes > 0;
    is_steady |= after_call && !is_method;
    int verdict = is_steady ? AHEAD_UNKNOWN : look_ahead(slot, blob, blob + size, INSTRUCTIONS_AHEAD);
    if (is_method && verdict == AHEAD_JUMPS_OUT && pc - blob >= IN_OBJECT(u32, offsets->nmethod_stubs)) {
        // A method calls the interpreter through a stub of its own.
        add_raw_frame(walk, HOTSPOT_OBJECT_INTERPRETED, 0, 0);
    } else if (is_method) {
        u32 compile_id = IN_OBJECT(u32, offsets->nmethod_compile_id);
        bool is_frameless = verdict == AHEAD_BUILDS_FRAME && !after_call;
        add_raw_frame(walk, blob | (is_frameless ? HOTSPOT_OBJECT_ENTERED : HOTSPOT_OBJECT_COMPILED),
                      hotspot_original_pc(walk, blob) - after_call - blob, compile_id);
        wake_if_new(walk, compile_id);
        if (is_steady && pc - blob < IN_OBJECT(u32, offsets->nmethod_stubs))
            hotspot_note_call(walk, pc - blob, (u64)frame_bytes / 8, compile_id);
    } else if (!has_size && after_call && !follows_call(pc)) {
        // Only the barrier that thaws more frames is returned to without a call. The carrier's frame is next.
        add_raw_frame(walk, HOTSPOT_OBJECT_UNMOUNTED, 0, 0);
        return hotspot_search_caller(slot, walk->cursor.registers[SP]);
    } else {
        add_raw_frame(walk, blob | HOTSPOT_OBJECT_STUB, pc - after_call - blob,
                      mix(size, IN_OBJECT(u64, offsets->blob_name)));
    }
    if (has_size && is_steady)
        return hotspot_step_by_size(slot, walk, walk->cursor.registers[SP] + frame_bytes - 8);
    if (has_size)
        return hotspot_step_unsteady(slot, walk, blob, frame_bytes, verdict);

    state->last_sized_frame = 0;
    // The call stub is shorter than this on either side of its call. Its caller is the VM.
    if (pc - HOTSPOT(walk)->call_stub_return + 160 > 2 * 160)
        return hotspot_step_stub(slot, walk, verdict);
    u64 wrapper;
    if (pc == HOTSPOT(walk)->call_stub_return &&
        !read_stack(&wrapper, sizeof(wrapper), walk->cursor.registers[BP] - CALL_WRAPPER_SLOT))
        hotspot_note_wrapper(slot, wrapper);
    walk->found = (struct rule){.kind = RULE_KIND_FRAME_POINTER};
    return GO_ON;
}
