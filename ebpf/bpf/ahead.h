// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Tells how much of its frame a function has, where no table does, from what its next instructions will do.
//
// The look follows the path on which no conditional branch is taken, and tracks only moves between registers
// and the stack. One that reaches a return shows exactly where the caller is. This is what the architectures
// share of it.
#pragma once

#define INSTRUCTIONS_AHEAD 48
// Enough for a compiler's prologue and epilogue.
#define FEW_INSTRUCTIONS_AHEAD 14
// To finish an epilogue that has begun.
#define SPARE_INSTRUCTIONS 16
#define STORED_WORDS 16

// Why the look has ended.
enum ahead {
    AHEAD_UNKNOWN = 1,
    AHEAD_CALLS,
    // From here on, there is no frame at that point unless it is a jump within the function.
    AHEAD_BUILDS_FRAME,
    AHEAD_RETURNS,
    AHEAD_JUMPS_OUT,
    AHEAD_JUMPS_INDIRECTLY,
};

enum frame_state { FRAME_BUILT, FRAME_LEFT, FRAME_UNSURE };

struct lookahead {
    u64 pc;
    // Direct jumps are followed within these bounds.
    u64 start;
    u64 end;
    // By their numbers in the encoding. One whose value is not known is 0.
    u64 registers[REGISTERS_AHEAD];
    // The words that will be stored on the stack, by the low bits of their addresses.
    struct {
        u64 address, word;
    } stored[STORED_WORDS];
    // sp at the first call that was passed, or 0.
    u64 sp_at_call;
    u64 highest_sp;
    u64 last_sp;
    // The value that sp was loaded with from another register than the frame pointer, or 0.
    u64 loaded_sp;
    // The return address and the caller's sp, if there is no frame where the look has ended.
    u64 top;
    u64 caller_sp;
    u64 code_start;
    struct instruction instruction;
    s16 instructions_left;
    u8 passes_calls;
    u8 prefixes;
    u8 pops_fp;
    u8 uses_bp;
    u8 code[CODE_BYTES_AHEAD + 4] __attribute__((aligned(4)));
};
_Static_assert(sizeof(struct lookahead) <= sizeof(((struct walk *)0)->lookahead), "room for the state");

#define LOOKAHEAD(walk) ((struct lookahead *)(walk)->lookahead)

INLINE void begin_look(struct walk *walk, u64 start, u64 end, int instructions, int passes_calls) {
    struct lookahead *ahead = LOOKAHEAD(walk);
    ahead->pc = walk->cursor.pc, ahead->start = start, ahead->end = end;
    ahead->highest_sp = ahead->last_sp = walk->cursor.registers[SP];
    ahead->instructions_left = instructions, ahead->passes_calls = passes_calls;
    ahead->sp_at_call = ahead->loaded_sp = ahead->code_start = 0;
    ahead->pops_fp = ahead->uses_bp = 0;
#pragma unroll
    for (u32 index = 0; index < STORED_WORDS; index++)
        ahead->stored[index].address = 0;
}

INLINE u64 word_ahead(struct walk *walk, u64 address) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    u64 word = 0;
    u64 index = address / 8;
    OPAQUE(index);
    if (ahead->stored[index % STORED_WORDS].address == address)
        return ahead->stored[index % STORED_WORDS].word;
    read_stack(&word, sizeof(word), address);
    return word;
}

INLINE u64 *register_ahead(struct lookahead *ahead, u64 number) {
    OPAQUE(number);
    return &ahead->registers[number % REGISTERS_AHEAD];
}

INLINE int store_ahead(struct lookahead *ahead, u64 address, u64 word) {
    u64 index = address / 8;
    OPAQUE(index);
    ahead->stored[index % STORED_WORDS].address = address;
    ahead->stored[index % STORED_WORDS].word = word;
    return GO_ON;
}

// Says whether the look goes on. In the loop itself, Linux 6.12's verifier would follow each count of its
// own.
GLOBAL int judge_progress(u32 slot, int verdict) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return AHEAD_UNKNOWN;
    struct lookahead *ahead = LOOKAHEAD(walk);
    u64 sp = ahead->registers[R_SP];
    bool is_rising = sp > ahead->last_sp;
    ahead->last_sp = sp;
    if (sp > ahead->highest_sp)
        ahead->highest_sp = sp;
    if (verdict == AHEAD_CALLS && ahead->passes_calls) {
        ahead->sp_at_call = ahead->sp_at_call ? ahead->sp_at_call : sp;
        verdict = GO_ON;
    }
    return verdict || --ahead->instructions_left >= 0 || is_rising || ahead->pops_fp ? verdict
                                                                                     : AHEAD_UNKNOWN;
}
