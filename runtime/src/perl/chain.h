// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Perl's contexts. They lie on several stacks, since sorts, ties and signal handlers each get their own.
#pragma once
#include <interpreter.h>

enum { PERL_CX_SORT = 0, PERL_CX_SUB = 9, PERL_CX_FORMAT = 10, PERL_CX_EVAL = 11 };

#define PERL_EVAL_IS_BLOCK 0x40
#define PERL_SUB_IS_IN_PATTERN 0x80
#define PERL_OP_FLAGS 34
// Of the instructions that push or pop a subroutine, only a call takes its operand from the stack.
#define PERL_OP_IS_CALL 0x40
#define PERL_CALLERS_STATEMENT 16
// "(eval "
#define PERL_EVAL_FILE 0x206c61766528
#define PERL_RETURN_OP 48
#define PERL_CONTEXT_BYTES 80
// Loops and blocks have contexts too.
#define PERL_MAX_CONTEXTS (3 * MAX_FRAMES)

struct perl_walk {
    // That of the frame that is added next.
    u64 statement;
    u64 contexts;
    u64 outer_info;
    s32 index;
    u32 has_frames;
    struct cycle_finder cycle;
};
_Static_assert(sizeof(struct perl_walk) <= sizeof(((struct walk *)0)->scratch), "room for the state");

// Of the length and the last 16 bytes. `file_hash` in `names.rs` has the same. It is 0 for a string that is
// evaluated, whose name is soon freed.
GLOBAL u64 perl_file_hash(u32 slot, u64 file) {
    struct walk *walk = walk_of(slot);
    if (!walk || !LAYOUT(walk, perl_layout)->has_threads)
        return file;
    u64 *text = (u64 *)walk->window;
    text[0] = text[1] = 0;
    u64 length = read_user_text(text + 2, PERL_FILE_BYTES, file) - 1;
    OPAQUE(length);
    if (length >= PERL_FILE_BYTES || (text[2] & 0xffffffffffff) == PERL_EVAL_FILE)
        return 0;
    text = (u64 *)(walk->window + length);
    return mix(mix(length, text[0]), text[1]);
}

// Adds a frame at the current statement.
GLOBAL int perl_add_frame(u32 slot, u64 object, u64 hash) {
    struct walk *walk = walk_of(slot);
    struct {
        u32 line;
        u32 unused[2];
        u32 file[2];
    } statement;
    if (!walk)
        return 0;
    struct perl_walk *state = (void *)walk->scratch;
    if (read_user(&statement, sizeof(statement), state->statement + PERL_COP_LINE))
        return 0;
    u64 file = (u64)statement.file[1] << 32 | statement.file[0];
    u64 of_file = perl_file_hash(slot, file);
    return add_entry(slot, object, of_file ? file : 0, statement.line, mix(hash, of_file));
}

// A closure is a new subroutine each time, so the frame has its glob, which outlives it.
GLOBAL int perl_add_sub(u32 slot, u64 code) {
    u64 body[(PERL_CV_FLAGS + 4 - PERL_CV_STASH) / 8], name_and_stash[2];
    read_user(body, sizeof(body), user_word(code) + PERL_CV_STASH);
    u64 object = body[(PERL_CV_NAME - PERL_CV_STASH) / 8];
    if (body[(PERL_CV_FLAGS - PERL_CV_STASH) / 8] >> 32 & PERL_CV_IS_NAMED)
        name_and_stash[0] = object, name_and_stash[1] = body[0], object = code + 1;
    else
        read_user(name_and_stash, sizeof(name_and_stash), user_word(object) + PERL_GV_NAME);
    // A name starts with its hash and its length.
    return perl_add_frame(slot, object, mix(user_word(name_and_stash[0]), name_and_stash[1]));
}

// The last call of a sort block has no instruction to return to either.
GLOBAL int perl_is_in_sort(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct perl_walk *state = (void *)walk->scratch;
    return state->index == 0 && (user_word(state->contexts) & 15) == PERL_CX_SORT;
}

// Takes one context, or goes on to the next stack. Gives one more than a `ChainEnd`, or 0.
GLOBAL int perl_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 1 + CHAIN_END_CUT;
    const struct perl_layout *perl = LAYOUT(walk, perl_layout);
    struct perl_walk *state = (void *)walk->scratch;
    if (state->index < 0) {
        struct {
            u64 values, contexts, outer, inner;
            s32 top, most;
        } info;
        if (!state->outer_info)
            return 1 + (perl_add_frame(slot, PERL_CODE_MAIN, 0) && add_boundary(slot) ? CHAIN_END_WHOLE
                                                                                      : CHAIN_END_CUT);
        if (is_cycle(&state->cycle, state->outer_info))
            return 1 + CHAIN_END_CYCLIC;
        if (read_user(&info, sizeof(info), state->outer_info) || info.top > info.most)
            return 1 + CHAIN_END_CUT;
        state->contexts = info.contexts, state->outer_info = info.outer, state->index = info.top;
        return 0;
    }
    u64 context[PERL_CONTEXT_BYTES / 8];
    if (read_user(context, sizeof(context), state->contexts + (u64)state->index-- * perl->context_bytes))
        return 1 + CHAIN_END_CUT;
    u8 type = context[0] & 15;
    if ((type != PERL_CX_SORT && (type < PERL_CX_SUB || type > PERL_CX_EVAL)) ||
        (type == PERL_CX_EVAL && context[0] & PERL_EVAL_IS_BLOCK))
        return 0;
    u64 caller = context[PERL_CALLERS_STATEMENT / 8];
    // A call that has not reached its first statement, or has left its last, may be half written.
    if (!state->has_frames++ && caller == state->statement)
        return 0;
    u64 code = perl->code_in_context == 72 ? context[9] : context[8];
    // A context has no subroutine just after it is pushed, when its caller is a stale one, and just before it
    // is popped.
    if (type == PERL_CX_SUB && !code) {
        if (!(user_word(user_word(walk->lookahead[0]) + PERL_OP_FLAGS) & PERL_OP_IS_CALL))
            state->statement = caller;
        return 0;
    }
    bool is_sub = type == PERL_CX_SUB && !(context[0] & PERL_SUB_IS_IN_PATTERN);
    u64 object = type == PERL_CX_SORT   ? PERL_CODE_SORT
                 : type == PERL_CX_SUB  ? PERL_CODE_PATTERN
                 : type == PERL_CX_EVAL ? PERL_CODE_EVAL
                                        : PERL_CODE_FORMAT;
    bool is_added = is_sub ? perl_add_sub(slot, code) : perl_add_frame(slot, object, 0);
    state->statement = caller;
    bool is_called_from_c = type == PERL_CX_SORT || (!context[PERL_RETURN_OP / 8] && !perl_is_in_sort(slot));
    return is_added && (!is_called_from_c || add_boundary(slot)) ? 0 : 1 + CHAIN_END_CUT;
}

GLOBAL int perl_chain(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return CHAIN_END_NO_THREAD;
    const struct perl_layout *perl = LAYOUT(walk, perl_layout);
    u64 interpreter = perl->has_threads ? thread_specific(walk, perl->key, perl->uses_musl) : 0;
    if (perl->has_threads ? !interpreter : walk->sample.tid != walk->sample.pid)
        return CHAIN_END_NO_THREAD;
    struct perl_walk *state = (void *)walk->scratch;
    *state = (struct perl_walk){.statement = user_word(interpreter + perl->statement),
                                .outer_info = user_word(interpreter + perl->stack_info),
                                .index = -1};
    walk->lookahead[0] = interpreter + perl->op;
    if (!state->statement || !state->outer_info)
        return CHAIN_END_NO_THREAD;
#pragma nounroll
    for (int step = 0; step < PERL_MAX_CONTEXTS; step++) {
        int end = perl_step(slot);
        if (end)
            return end - 1;
    }
    return CHAIN_END_CUT;
}
