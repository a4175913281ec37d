// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The look ahead on arm64. A function that is about to save its record has its return address in the link
// register.
#pragma once
#include "instruction.h"
#include "step.h"
// It builds on the others.
#include "../../ahead.h"

#define EPILOGUE_INSTRUCTIONS 4

// 31 is sp in some instructions, and zero in the others.
INLINE u64 value_ahead(struct lookahead *ahead, u32 number) {
    return number == R_SP ? 0 : *register_ahead(ahead, number);
}

INLINE int write_ahead(struct lookahead *ahead, u32 number, u64 word) {
    *register_ahead(ahead, number) = word;
    ahead->instruction.written |= 1U << number;
    return GO_ON;
}

INLINE int add_ahead(struct lookahead *ahead, u32 to, u32 from, u64 amount) {
    u64 value = *register_ahead(ahead, from);
    return write_ahead(ahead, to, value ? value + amount : 0);
}

// Loads or stores one general register. An `address` of 0 is none of the stack's, or the register is not
// whole.
INLINE int transfer_ahead(struct walk *walk, u32 number, u64 address, bool is_load) {
    struct lookahead *ahead = LOOKAHEAD(walk);
    if (!is_load)
        return address ? store_ahead(ahead, address, value_ahead(ahead, number)) : 0;
    ahead->pops_fp |= number == R_FP && address;
    return number == R_SP ? 0 : write_ahead(ahead, number, address ? word_ahead(walk, address) : 0);
}

INLINE int follow_transfer(struct walk *walk, u32 word) {
    struct lookahead *ahead = LOOKAHEAD(walk);
    enum { AFTERWARDS = 1 };
    bool is_vector = BITS(word, 26, 1), is_load = BITS(word, 22, 1);
    u32 scale = BITS(word, 30, 2), base = BITS(word, 5, 5), indexing = 0;
    s64 offset;
    if (is_pair(word)) {
        scale = 2 + (is_vector ? scale : scale >> 1);
        offset = SIGNED_BITS(word, 15, 7) * (1 << scale), indexing = BITS(word, 23, 2);
    } else if (BITS(word, 24, 1)) {
        offset = BITS(word, 10, 12) << scale;
    } else {
        offset = SIGNED_BITS(word, 12, 9), indexing = BITS(word, 10, 2);
    }
    u64 address = *register_ahead(ahead, base);
    address = address && scale == 3 && (base == R_SP || base == R_FP)
                  ? address + (indexing == AFTERWARDS ? 0 : offset)
                  : 0;
    if (IS(word, 0xfe407c1f, 0xa800781d) && base == R_SP) {
        ahead->caller_sp = address + 16;
        return AHEAD_BUILDS_FRAME;
    }
    if (indexing & 1)
        add_ahead(ahead, base, base, offset);
    if (!is_vector)
        transfer_ahead(walk, BITS(word, 0, 5), address, is_load);
    if (!is_vector && is_pair(word))
        transfer_ahead(walk, BITS(word, 10, 5), address ? address + 8 : 0, is_load);
    return GO_ON;
}

INLINE int follow_arithmetic(struct walk *walk, u32 word) {
    struct lookahead *ahead = LOOKAHEAD(walk);
    u32 to = BITS(word, 0, 5), from = BITS(word, 5, 5);
    u64 other = value_ahead(ahead, BITS(word, 16, 5));
    if (IS(word, 0xbf800000, 0x91000000)) {
        u64 amount = BITS(word, 10, 12) << 12 * BITS(word, 22, 1), record = ahead->registers[R_SP] + amount;
        if (IS(word, 0xffc003ff, 0x910003fd) && word_ahead(walk, record + 8) == ahead->registers[R_LR]) {
            ahead->caller_sp = record + 16;
            return AHEAD_BUILDS_FRAME;
        }
        return add_ahead(ahead, to, from, BITS(word, 30, 1) ? -amount : amount);
    }
    // Only these can write sp: an `and` with a constant, which aligns it, and a sum with an extended
    // register.
    if (IS(word, 0xff800000, 0x92000000))
        return write_ahead(ahead, to, to == R_SP ? *register_ahead(ahead, from) & ~15ULL : 0);
    if (IS(word, 0xbfe00000, 0x8b200000)) {
        other <<= BITS(word, 10, 3);
        return other ? add_ahead(ahead, to, from, BITS(word, 30, 1) ? -other : other)
                     : write_ahead(ahead, to, 0);
    }
    if (to == R_SP || IS(word, 0x1fe00000, 0x1a400000))
        return GO_ON;
    if (IS(word, 0xff800000, 0xd2800000))
        return write_ahead(ahead, to, (u64)BITS(word, 5, 16) << 16 * BITS(word, 21, 2));
    return write_ahead(ahead, to, IS(word, 0xffe0ffe0, 0xaa0003e0) ? other : 0);
}

// Does what the next instruction does.
GLOBAL int follow_instruction(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return AHEAD_UNKNOWN;
    struct lookahead *ahead = LOOKAHEAD(walk);
    u64 block = ahead->pc & ~(CODE_BYTES_AHEAD - 1ULL), offset = ahead->pc;
    if (block != ahead->code_start && read_user(ahead->code, CODE_BYTES_AHEAD, block))
        return AHEAD_UNKNOWN;
    OPAQUE(offset);
    u32 word = ahead->instruction.word = *(u32 *)(ahead->code + (offset & (CODE_BYTES_AHEAD - 4)));
    ahead->code_start = block, ahead->pc += 4;
    if (is_pair(word) || is_single(word))
        return follow_transfer(walk, word);
    if (IS(word, 0x1c000000, 0x10000000) || IS(word, 0x0e000000, 0x0a000000))
        return follow_arithmetic(walk, word);
    if (is_jump(word)) {
        ahead->pc += 4 * SIGNED_BITS(word, 0, 26) - 4;
        return ahead->pc >= ahead->start && ahead->pc < ahead->end ? GO_ON : AHEAD_JUMPS_OUT;
    }
    if (is_call(word))
        return ahead->registers[R_LR] = 0, AHEAD_CALLS;
    if (is_return(word))
        return BITS(word, 5, 5) >= R_LR ? AHEAD_RETURNS : AHEAD_UNKNOWN;
    // Far jumps go through a register too, and nothing tells them from those of a switch.
    if (is_indirect_jump(word))
        return AHEAD_JUMPS_OUT;
    // A load at an index or of a literal, and a transfer of vectors that moves its base.
    if (IS(word, 0x3f600c00, 0x38600800) || IS(word, 0xbf000000, 0x18000000))
        return BITS(word, 0, 5) == R_SP ? GO_ON : write_ahead(ahead, BITS(word, 0, 5), 0);
    if (IS(word, 0xbe800000, 0x0c800000))
        return write_ahead(ahead, BITS(word, 5, 5), 0);
    return word >> 16 && !IS(word, 0xff000000, 0xd4000000) ? GO_ON : AHEAD_UNKNOWN;
}

// Looks ahead of the cursor, and gives an `enum ahead`. It needs the cursor's registers to have been fetched.
// A call that it passes may never return, and then it goes on in unrelated code of the same function.
GLOBAL int look_ahead(u32 slot, u64 start, u64 end, int instructions, int passes_calls) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return AHEAD_UNKNOWN;
    struct lookahead *ahead = LOOKAHEAD(walk);
#pragma unroll
    for (u32 number = 0; number < REGISTERS_AHEAD; number++) {
        u64 factor = is_known(walk, number);
        OPAQUE(factor);
        ahead->registers[number] = walk->cursor.registers[number] * factor;
    }
    begin_look(walk, start, end, instructions, passes_calls);
    ahead->caller_sp = ahead->instruction.written = 0;
    int verdict = GO_ON;
#pragma nounroll
    for (int count = 0; count < INSTRUCTIONS_AHEAD + SPARE_INSTRUCTIONS && !verdict; count++)
        verdict = judge_progress(slot, follow_instruction(slot));
    ahead->top = without_signature(ahead->registers[R_LR]);
    if (verdict != AHEAD_BUILDS_FRAME)
        ahead->caller_sp = ahead->registers[R_SP];
    return verdict ? verdict : AHEAD_UNKNOWN;
}

INLINE bool has_call_before(u64 address) {
    return ends_in_call(user_word(without_signature(address) - 8));
}

GLOBAL int follows_call(u64 address) {
    return has_call_before(address);
}

// Of a function that has no frame.
INLINE u64 bare_return_address(struct walk *walk, u64 sp) {
    (void)sp;
    return is_known(walk, LR) ? without_signature(walk->cursor.registers[LR]) : 0;
}

// Steps to the caller that the look has found, if the stack is known there.
INLINE bool leave_ahead(struct walk *walk) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    if (!ahead->caller_sp || !ahead->top || !follows_call(ahead->top))
        return 0;
    enter_caller_with(walk, ahead->top, ahead->caller_sp, ahead->registers[R_FP]);
    walk->cursor.registers[19] = ahead->registers[19], walk->cursor.registers[20] = ahead->registers[20];
    walk->cursor.known |= CALLEE_SAVED;
    return 1;
}

GLOBAL int leave_if_returning(u32 slot) {
    struct walk *walk = walk_of(slot);
    fetch_callee_saved(slot);
    return walk && look_ahead(slot, 0, ~0ULL, EPILOGUE_INSTRUCTIONS, 0) == AHEAD_RETURNS && leave_ahead(walk);
}

// Before version 15, clang describes no epilogue, so its rule would find the caller's record.
INLINE bool leaves_by_epilogue(u32 slot, const struct walk *walk, const struct rule *opaque) {
    const struct arm_rule *rule = (void *)opaque;
    return !walk->cursor.after_call && rule->kind == ARM_KIND_CALL && rule->link != ARM_UNCHANGED &&
           leave_if_returning(slot);
}

// For code that has no rule but its frame pointer. Without a frame of its own, it is stepped here.
INLINE enum frame_state leave_if_frameless(u32 slot, struct walk *walk) {
    u64 link = bare_return_address(walk, 0), saved = 0;
    if (!link)
        return FRAME_BUILT;
    int verdict = look_ahead(slot, 0, ~0ULL, INSTRUCTIONS_AHEAD, 0);
    u64 sp = walk->cursor.registers[SP];
    if ((verdict == AHEAD_RETURNS || verdict == AHEAD_BUILDS_FRAME) && leave_ahead(walk)) {
        if (verdict == AHEAD_BUILDS_FRAME)
            walk->cursor.registers[SP] = sp, doubt_sp(walk);
        return FRAME_LEFT;
    }
    // It may be a leaf in a long loop, unless its record has the same return address.
    read_stack(&saved, sizeof(saved), walk->cursor.registers[FP] + 8);
    return verdict == AHEAD_CALLS || without_signature(saved) == link || !follows_call(link) ? FRAME_BUILT
                                                                                             : FRAME_UNSURE;
}
