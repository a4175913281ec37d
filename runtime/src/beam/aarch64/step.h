// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Erlang on arm64, where x20 points into the stack of the process. A function pushes its return address
// there, and the runtime's routines put theirs in a record on the scheduler's stack.
#pragma once
#include "../stack.h"

enum { BEAM_STACK_REGISTER = 20, BEAM_PROCESS_REGISTER = 21 };
// `str x30, [x20, #-8]!`, `ldr x30, [x20], #8`, `stp x29, x30, [sp, #-16]!` and `mov x29, sp`.
#define BEAM_PUSHES_LINK 0xf81f8e9e
#define BEAM_POPS_LINK 0xf840869e
#define BEAM_PUSHES_RECORD 0xa9bf7bfd
#define BEAM_LINKS_RECORD 0x910003fd
// The scheduler keeps its registers below its own record.
#define BEAM_MAX_SCHEDULER_FRAME_BYTES (64 << 10)
#define BEAM_INSTRUCTIONS 48
#define BEAM_INSTRUCTIONS_AFTER_POP 6
#define BEAM_NESTED_ROUTINES 4

// `br x14`, which up to four moves of a constant come before.
#define BEAM_VENEER_JUMPS 0xd61f01c0
#define BEAM_VENEER_MOVES 4

INLINE bool beam_moves_to_x14(u32 word) {
    return IS(word, 0x1f80001f, 0x1280000e);
}

// A module reaches the runtime's routines through these. They lie after its last function.
GLOBAL int beam_is_veneer_at(u64 pc) {
#pragma nounroll
    for (int count = 0; count < BEAM_VENEER_MOVES && beam_moves_to_x14(user_word(pc)); count++)
        pc += 4;
    u64 last = user_word(pc - 4);
    return last >> 32 == BEAM_VENEER_JUMPS && beam_moves_to_x14(last);
}

INLINE bool beam_is_veneer(const struct walk *walk) {
    return !walk->cursor.after_call && beam_is_veneer_at(walk->cursor.pc);
}

// By adding or subtracting, or as a side effect of a load.
INLINE bool beam_moves_stack(u32 word) {
    return IS(word, 0xbfc003ff, 0x91000294) || IS(word, 0xffe00fe0, 0xf8400680) ||
           IS(word, 0xffc003e0, 0xa8c00280);
}

// The variables of a frame that has just been made still hold what was there, which can be a return address.
GLOBAL int beam_bytes_of_new_frame(u32 slot, u64 bytes_into_function) {
    struct walk *walk = walk_of(slot);
    if (!walk || !read_object(walk, walk->cursor.pc - 4ULL * BEAM_INSTRUCTIONS, 4ULL * BEAM_INSTRUCTIONS))
        return 0;
    u32 word = 0;
    u64 back = 4;
#pragma nounroll
    for (; back <= 4ULL * BEAM_INSTRUCTIONS; back += 4) {
        word = IN_OBJECT(u32, 4ULL * BEAM_INSTRUCTIONS - back);
        if (beam_moves_stack(word))
            break;
    }
    OPAQUE(word);
    return IS(word, 0xffc003ff, 0xd1000294) && back <= bytes_into_function ? BITS(word, 10, 12) : 0;
}

// After a call that may move the stack, the code loads x20 from the process before it stores it there again.
GLOBAL int beam_reloads_stack(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk || !read_object(walk, walk->cursor.pc, 4ULL * BEAM_INSTRUCTIONS))
        return 0;
    u32 word = 0;
#pragma nounroll
    for (u64 offset = 0; offset < 4ULL * BEAM_INSTRUCTIONS; offset += 4) {
        word = IN_OBJECT(u32, offset);
        if (IS(word, 0xff8003ff, 0xf90002b4) || IS(word, 0xff807fe0, 0xa90052a0))
            break;
        word = 0;
    }
    OPAQUE(word);
    return BITS(word, 22, 1);
}

// Whether interrupted code has not saved its return address yet, or has taken it back.
GLOBAL int beam_has_caller_in_link(u64 pc) {
    u32 word;
#pragma nounroll
    for (int count = 0; count < BEAM_INSTRUCTIONS; count++) {
        word = user_word(pc);
        if (word == BEAM_PUSHES_LINK || word == BEAM_PUSHES_RECORD || word == BEAM_LINKS_RECORD ||
            is_return(word))
            return 1;
        if (word == BEAM_POPS_LINK || IS(word, 0xfe407c1f, 0xa840781d) || is_call(word))
            return 0;
        if (is_indirect_jump(word))
            break;
        pc += is_jump(word) ? 4 * SIGNED_BITS(word, 0, 26) : 4;
    }
    // A tail call through a register has just popped it, and a jump table has not.
#pragma nounroll
    for (u64 back = 1; back <= BEAM_INSTRUCTIONS_AFTER_POP; back++)
        if ((u32)user_word(pc - 4 * back) == BEAM_POPS_LINK)
            return 1;
    return 0;
}

// Gives the return address that the outermost routine has in its record, or 0.
GLOBAL u64 beam_caller_of_routines(u32 slot, u64 fp) {
    struct walk *walk = walk_of(slot);
    u64 caller = 0, record[2];
#pragma nounroll
    for (int depth = 0; walk && depth < BEAM_NESTED_ROUTINES && !read_stack(record, sizeof(record), fp);
         depth++) {
        // The record of the scheduler itself returns to C, and has its registers below it.
        if (record[0] - fp > BEAM_MAX_SCHEDULER_FRAME_BYTES || fp - walk->cursor.registers[SP] > CHUNK_BYTES)
            break;
        fp = record[0], caller = record[1];
    }
    return caller;
}

GLOBAL int beam_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    const u64 *registers = walk->cursor.registers;
    bool is_generated = is_generated_code(walk);
    u32 unset_bytes = is_generated ? beam_note_function(slot) : 0;
    if (is_generated && registers[FP] - registers[SP] > BEAM_MAX_SCHEDULER_FRAME_BYTES)
        return beam_find_caller(slot, walk, unset_bytes);

    u64 saved_at, stack = registers[BEAM_STACK_REGISTER], caller = 0;
    int end = IS_AT_THE_SAMPLE ? beam_find_saved_stack(walk, &saved_at) : END_BEYOND_COPY;
    if (end)
        return end;
    if (!is_generated || beam_reloads_stack(slot))
        stack = user_word(saved_at);
    else if (!is_known(walk, BEAM_STACK_REGISTER))
        return END_REGISTER_UNKNOWN;
    if (is_generated && !walk->cursor.after_call &&
        (beam_is_veneer_at(walk->cursor.pc) || beam_has_caller_in_link(walk->cursor.pc)))
        caller = registers[LR];
    else if (is_generated)
        caller = beam_caller_of_routines(slot, registers[FP]);
    if (caller == LAYOUT(walk, beam_layout)->normal_exit)
        return END_OUTERMOST;
    enter_caller_with(walk, caller ? caller : walk->cursor.pc, stack, 0);
    return caller ? STEPPED : beam_find_caller(slot, walk, unset_bytes);
}
