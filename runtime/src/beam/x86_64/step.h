// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Erlang on x86-64, where sp points into the stack of the process while generated code runs.
#pragma once
#include "../stack.h"

// bx points into the scheduler's stack, just above the frames of C functions.
#define BEAM_NEAR_REGISTERS 16384
#define BEAM_BYTES_AHEAD 160
#define BEAM_BYTES_BEHIND 96

// `mov sp, bp` in both spellings, and `mov sp, [r13 + offset]`.
enum { BEAM_FROM_BP = 0xec8948, BEAM_FROM_BP_TOO = 0xe58b48, BEAM_FROM_PROCESS = 0x658b49 };
// `sub sp, imm8` and `add sp, imm8`.
enum { BEAM_ALLOCATES = 0xec8348, BEAM_DEALLOCATES = 0xc48348 };
// With frame pointers `leave` ends a frame. A return or a jump follows it.
enum {
    BEAM_LEAVES = 0xff40c9,
    BEAM_ANY_REX = 0x0f00,
    BEAM_LEAVES_TO_JUMP = 0xe9c9,
    BEAM_SHORT_JUMP = 0x0200
};
// The two forms of a jump to an absolute address, which is of the runtime's own code.
enum { BEAM_NEAR_JUMP = 0xe940, BEAM_FAR_JUMP = 0x25ff };

// The jumps to the runtime's code follow a module's last function, and are no part of it.
INLINE bool beam_is_veneer(const struct walk *walk) {
    u16 code = walk->cursor.after_call ? 0 : user_word(walk->cursor.pc);
    return code == BEAM_NEAR_JUMP || code == BEAM_FAR_JUMP;
}

// The variables of a frame that has just been made still hold what was there, which can be a return address.
GLOBAL int beam_bytes_of_new_frame(u32 slot, u64 bytes_into_function) {
    struct walk *walk = walk_of(slot);
    if (!walk || !read_object(walk, walk->cursor.pc - BEAM_BYTES_BEHIND, BEAM_BYTES_BEHIND + 4))
        return 0;
    u64 code = 0, back = 1;
#pragma nounroll
    for (; back <= BEAM_BYTES_BEHIND; back++) {
        code = IN_OBJECT(u32, BEAM_BYTES_BEHIND - back);
        u32 start = code & 0xffffff;
        if (start == BEAM_ALLOCATES || start == BEAM_DEALLOCATES || (start & ~BEAM_ANY_REX) == BEAM_LEAVES ||
            (u16)(start & ~BEAM_SHORT_JUMP) == BEAM_LEAVES_TO_JUMP)
            break;
    }
    OPAQUE(code);
    return (code & 0xffffff) == BEAM_ALLOCATES && back <= bytes_into_function ? code >> 24 : 0;
}

// The code after a call to C goes back to the process's stack, and so shows where that has been left.
GLOBAL int beam_has_stack_in_bp(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk || !read_object(walk, walk->cursor.pc, BEAM_BYTES_AHEAD))
        return 0;
    u64 code = 0;
#pragma nounroll
    for (u64 offset = 0; offset < BEAM_BYTES_AHEAD - 3; offset++) {
        code = IN_OBJECT(u32, offset) & 0xffffff;
        if (code == BEAM_FROM_BP || code == BEAM_FROM_BP_TOO || code == BEAM_FROM_PROCESS)
            break;
    }
    OPAQUE(code);
    return code == BEAM_FROM_BP || code == BEAM_FROM_BP_TOO;
}

// Moves the cursor's sp to the stack of the scheduler's process.
GLOBAL int beam_change_stacks(u32 slot, int is_generated) {
    struct walk *walk = walk_of(slot);
    if (!walk || !IS_AT_THE_SAMPLE)
        return END_BEYOND_COPY;
    u64 saved_at, *registers = walk->cursor.registers;
    int end = beam_find_saved_stack(walk, &saved_at);
    if (end)
        return end;
    if (!is_generated || !beam_has_stack_in_bp(slot))
        registers[SP] = user_word(saved_at);
    else if (walk->cursor.known & 1 << BP)
        registers[SP] = registers[BP];
    else
        return END_REGISTER_UNKNOWN;
    return GO_ON;
}

GLOBAL int beam_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    const struct cursor *cursor = &walk->cursor;
    bool is_generated = is_generated_code(walk);
    u32 unset_bytes = is_generated ? beam_note_function(slot) : 0;
    bool is_innermost = !((struct beam_walk *)walk->scratch)->words;
    if (is_innermost && is_generated && !(cursor->known & 1 << BX))
        return END_REGISTER_UNKNOWN;
    if (!is_generated ||
        (is_innermost && cursor->registers[BX] - cursor->registers[SP] < BEAM_NEAR_REGISTERS)) {
        int end = beam_change_stacks(slot, is_generated);
        if (end)
            return end;
    }
    return beam_find_caller(slot, walk, unset_bytes);
}
