// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The look ahead on x86-64. A function that is about to push bp has no frame yet.
#pragma once
#include "instruction.h"
#include "step.h"
// It builds on the others.
#include "../../ahead.h"

#define TRAMPOLINE_INSTRUCTIONS 2

// Gives the offset of the operands in `code`, or 0. The decoding is split so that the verifier does not
// multiply the paths of its parts.
GLOBAL int fetch_opcode(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    struct lookahead *ahead = LOOKAHEAD(walk);
    if (ahead->pc - ahead->code_start > CODE_BYTES_AHEAD - MAX_INSTRUCTION_BYTES) {
        ahead->code_start = ahead->pc;
        if (read_user(ahead->code, CODE_BYTES_AHEAD, ahead->pc)) {
            // The next page may not be mapped.
            ahead->code_start = (ahead->pc | (CODE_BYTES_AHEAD - 1)) - (CODE_BYTES_AHEAD - 1);
            if (read_user(ahead->code, CODE_BYTES_AHEAD, ahead->code_start))
                return 0;
        }
    }
    ahead->instruction = (struct instruction){};
    return (int)decode_opcode(&ahead->instruction, ahead->code, ahead->pc - ahead->code_start,
                              &ahead->prefixes);
}

GLOBAL int fetch_operands(u32 slot, u32 offset) {
    struct walk *walk = walk_of(slot);
    if (!walk || !offset)
        return AHEAD_UNKNOWN;
    struct lookahead *ahead = LOOKAHEAD(walk);
    u64 end = decode_operands(&ahead->instruction, ahead->code, offset, ahead->prefixes);
    ahead->pc = ahead->code_start + end;
    return end && end <= CODE_BYTES_AHEAD ? GO_ON : AHEAD_UNKNOWN;
}

INLINE int push_ahead(struct lookahead *ahead, u64 word) {
    ahead->registers[R_SP] -= 8;
    return store_ahead(ahead, ahead->registers[R_SP], word);
}

// The address of the instruction's operand if that is a fixed distance from sp, or else 0.
INLINE u64 slot_ahead(const struct lookahead *ahead) {
    const struct instruction *next = &ahead->instruction;
    return next->is_memory && next->base == R_SP && !next->has_index
               ? ahead->registers[R_SP] + next->displacement
               : 0;
}

INLINE int write_ahead(struct lookahead *ahead, u8 number, u64 word) {
    *register_ahead(ahead, number) = word;
    return number == R_SP && !word ? AHEAD_UNKNOWN : GO_ON;
}

INLINE int pop_ahead(struct walk *walk, u8 number) {
    struct lookahead *ahead = LOOKAHEAD(walk);
    u64 word = word_ahead(walk, ahead->registers[R_SP]);
    ahead->registers[R_SP] += 8;
    ahead->pops_fp |= number == R_BP;
    return write_ahead(ahead, number, word);
}

INLINE int move_ahead(struct walk *walk, u8 to, u8 from) {
    struct lookahead *ahead = LOOKAHEAD(walk);
    u64 word = ahead->instruction.is_wide ? *register_ahead(ahead, from) : 0;
    if (to == R_BP && from == R_SP && word_ahead(walk, word) == ahead->registers[R_BP]) {
        ahead->registers[R_SP] += 8;
        return AHEAD_BUILDS_FRAME;
    }
    if (to == R_SP && from != R_BP)
        ahead->loaded_sp = word;
    return write_ahead(ahead, to, word);
}

// Does what the instruction that was fetched does.
GLOBAL int follow_instruction(u32 slot) {
    enum { ADD = 0, AND = 4, SUB = 5, CMP = 7, CALL = 2, JUMP = 4, PUSH = 6 };
    struct walk *walk = walk_of(slot);
    if (!walk)
        return AHEAD_UNKNOWN;
    struct lookahead *ahead = LOOKAHEAD(walk);
    const struct instruction *next = &ahead->instruction;
    u64 *sp = &ahead->registers[R_SP];
    u32 opcode = next->opcode;
    u32 group = next->reg & 7;
    if (next->is_memory && next->base == R_BP)
        ahead->uses_bp = 1;
    if ((opcode | 7) == 0x57)
        return next->base == R_BP ? AHEAD_BUILDS_FRAME
                                  : push_ahead(ahead, *register_ahead(ahead, next->base));
    if ((opcode | 7) == 0x5f)
        return pop_ahead(walk, next->base);
    switch (opcode) {
    case 0x68:
    case 0x6a:
    case 0x9c:
        return push_ahead(ahead, 0);
    case 0x8f:
    case 0x9d:
        *sp += 8;
        return GO_ON;
    case 0x81:
    case 0x83:
        if (next->is_memory || next->base != R_SP || group == CMP)
            return GO_ON;
        if (group == AND)
            *sp &= next->immediate;
        else
            *sp += group == ADD ? next->immediate : -(s64)next->immediate;
        return group == ADD || group == AND || group == SUB ? GO_ON : AHEAD_UNKNOWN;
    case 0x01:
    case 0x29:
        return !next->is_memory && next->base == R_SP ? AHEAD_UNKNOWN : GO_ON;
    case 0x03:
    case 0x2b:
        return next->reg == R_SP ? AHEAD_UNKNOWN : GO_ON;
    case 0x89:
        if (!next->is_memory)
            return move_ahead(walk, next->base, next->reg);
        return slot_ahead(ahead) ? store_ahead(ahead, slot_ahead(ahead), *register_ahead(ahead, next->reg))
                                 : GO_ON;
    case 0x8b:
        if (!next->is_memory)
            return move_ahead(walk, next->reg, next->base);
        return write_ahead(ahead, next->reg, slot_ahead(ahead) ? word_ahead(walk, slot_ahead(ahead)) : 0);
    case 0x8d:
        // An index drops arguments, and the return address is pushed again.
        return write_ahead(
            ahead, next->reg,
            next->base == NO_REGISTER ? 0 : *register_ahead(ahead, next->base) + next->displacement);
    case 0xc2:
    case 0xc3:
        return AHEAD_RETURNS;
    case 0xc9:
        *sp = ahead->registers[R_BP];
        return pop_ahead(walk, R_BP);
    case 0xe8:
        return AHEAD_CALLS;
    case 0xe9:
    case 0xeb:
        ahead->pc += next->immediate;
        return ahead->pc >= ahead->start && ahead->pc < ahead->end ? GO_ON : AHEAD_JUMPS_OUT;
    case 0xff:
        if (group == PUSH)
            return push_ahead(ahead, slot_ahead(ahead) ? word_ahead(walk, slot_ahead(ahead)) : 0);
        return group == CALL ? AHEAD_CALLS : group == JUMP ? AHEAD_JUMPS_INDIRECTLY : GO_ON;
    default:
        return GO_ON;
    }
}

// Looks ahead of the cursor, and gives an `enum ahead`. It needs the cursor's bp to have been fetched.
// A call that it passes may never return, and then it goes on in unrelated code of the same function.
GLOBAL int look_ahead(u32 slot, u64 start, u64 end, int instructions, int passes_calls) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return AHEAD_UNKNOWN;
    struct lookahead *ahead = LOOKAHEAD(walk);
    const u64 *by_dwarf_number = walk->cursor.registers;
#pragma unroll
    for (u32 number = 0; number < 16; number++)
        ahead->registers[number] = by_dwarf_number[number < 8 ? 0x54673120 >> 4 * number & 7 : number];
    begin_look(walk, start, end, instructions, passes_calls);
    int verdict = GO_ON;
#pragma nounroll
    for (int count = 0; count < INSTRUCTIONS_AHEAD + SPARE_INSTRUCTIONS && !verdict; count++) {
        verdict = fetch_operands(slot, fetch_opcode(slot));
        if (!verdict)
            verdict = judge_progress(slot, follow_instruction(slot));
    }
    ahead->top = word_ahead(walk, ahead->registers[R_SP]);
    ahead->caller_sp = ahead->registers[R_SP] + 8;
    return verdict ? verdict : AHEAD_UNKNOWN;
}

// The register through which the last instruction jumps.
INLINE u8 jump_register(const struct lookahead *ahead) {
    return ahead->instruction.is_memory ? NO_REGISTER : ahead->instruction.base;
}

// Whether the last instruction in eight bytes of code can be a call.
INLINE bool ends_in_call(u64 code) {
    // An indirect one has its opcode 2, 3, 4, 6 or 7 bytes before its end.
    return (u8)(code >> 24) == 0xe8 || (code >> 48 & 0xf8ff) == 0xd0ff || (code >> 48 & 0xf8ff) == 0x10ff ||
           (code >> 40 & 0xf8ff) == 0x50ff || (code >> 40 & 0xffff) == 0x14ff ||
           (code >> 32 & 0xffff) == 0x54ff || (code >> 16 & 0x78ff) == 0x10ff ||
           (code >> 8 & 0xffff) == 0x94ff;
}

INLINE bool has_call_before(u64 address) {
    return ends_in_call(user_word(address - 8));
}

GLOBAL int follows_call(u64 address) {
    return has_call_before(address);
}

// Of a function that has no frame, and whose stack ends at `sp`.
INLINE u64 bare_return_address(struct walk *walk, u64 sp) {
    return word_ahead(walk, sp);
}

// Compilers have always described their epilogues here.
#define leaves_by_epilogue(slot, walk, rule) 0

// For code that has no rule but its frame pointer. Without a frame of its own, it is stepped
// here.
INLINE enum frame_state leave_if_frameless(u32 slot, struct walk *walk) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    bool has_called = walk->cursor.after_call;
    int verdict = look_ahead(slot, 0, ~0ULL, has_called ? TRAMPOLINE_INSTRUCTIONS : INSTRUCTIONS_AHEAD, 1);
    // Of the code that makes calls, only a trampoline is likely to have no frame pointer.
    if ((has_called || ahead->sp_at_call) && verdict != AHEAD_RETURNS)
        return FRAME_BUILT;
    if (ahead->pops_fp || ahead->top >> USER_ADDRESS_BITS || !follows_call(ahead->top))
        return FRAME_BUILT;
    if (verdict != AHEAD_BUILDS_FRAME && verdict != AHEAD_RETURNS)
        return FRAME_UNSURE;
    enter_caller_with(walk, ahead->top, ahead->caller_sp, walk->cursor.registers[BP]);
    return FRAME_LEFT;
}
