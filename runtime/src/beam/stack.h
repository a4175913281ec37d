// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Erlang code runs on its process's stack, which holds terms and return addresses, and no term points to
// code. C functions run on the scheduler's stack, so the walk changes stacks at the first generated frame.
#pragma once
#include <stepper.h>
#include <thread_keys.h>

// A function has at most 1024 variables.
#define BEAM_WORDS_PER_FRAME 1026
#define BEAM_WORDS_PER_SAMPLE 32768
#define BEAM_SEARCH_STEPS 20
#define BEAM_TAG_MASK 3

// These depend on the architecture.
INLINE bool beam_is_veneer(const struct walk *walk);
GLOBAL int beam_bytes_of_new_frame(u32 slot, u64 bytes_into_function);

struct beam_walk {
    u64 words;
    u64 has_function;
};

// Gives the last of a table's entries that starts with at most `address`.
GLOBAL u64 beam_search(u64 table, u64 count, u64 entry_bytes, u64 address) {
#pragma nounroll
    for (int step = 0; step < BEAM_SEARCH_STEPS && count > 1; step++) {
        u64 half = count / 2;
        if (user_word(table + half * entry_bytes) <= address)
            table += half * entry_bytes;
        count -= half;
    }
    return table;
}

// `check_of` in `names.rs` has the same.
GLOBAL u32 beam_check(u64 function) {
    u64 name[3];
    read_user(name, sizeof(name), function + BEAM_NAME);
    return mix(mix(mix(0, name[0]), name[1]), name[2]);
}

// Gives the header of the function around `pc`, or 0 for the runtime's own code.
GLOBAL u64 beam_function_at(u32 slot, u64 pc) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct beam_layout *beam = LAYOUT(walk, beam_layout);
    u64 pair[2];
    read_user(pair, sizeof(pair), beam->ranges + BEAM_RANGES_BYTES * (user_word(beam->code_index) & 3));
    read_user(pair, sizeof(pair), beam_search(pair[0], pair[1], sizeof(pair), pc));
    if (pc - pair[0] >= pair[1] - pair[0] || beam_is_veneer(walk))
        return 0;
    u64 entry = beam_search(pair[0] + beam->functions_in_module, user_word(pair[0]), 8, pc);
    read_user(pair, sizeof(pair), entry);
    return pc - pair[0] < pair[1] - pair[0] ? pair[0] : 0;
}

// Gives how much of the stack cannot hold its return address.
GLOBAL int beam_note_function(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const u32 *notes = notes_in(&walk->found);
    u64 pc = walk->cursor.pc - walk->cursor.after_call, function = pc - notes[0];
    u32 check = notes[1];
    if (!notes[0] || beam_check(function) != check) {
        function = beam_function_at(slot, pc);
        if (!function)
            return 0;
        check = beam_check(function);
        note_call_site(walk, pc - function, check, 0);
    }
    add_raw_frame(walk, function, pc - function, check);
    wake_if_new(walk, check);
    return ((struct beam_walk *)walk->scratch)->has_function++ ? 0
                                                               : beam_bytes_of_new_frame(slot, pc - function);
}

// Finds where the scheduler's process has saved its stack pointer. A scheduler without a process is a root.
INLINE int beam_find_saved_stack(const struct walk *walk, u64 *address) {
    const struct beam_layout *beam = LAYOUT(walk, beam_layout);
    u64 scheduler = thread_specific(walk, beam->key, beam->uses_musl);
    u64 process = user_word(scheduler + beam->process_in_scheduler);
    *address = process + beam->stack_in_process;
    return !scheduler ? END_NO_RULE : process ? GO_ON : END_OUTERMOST;
}

// Looks at the word that the cursor's sp points to. Gives `GO_ON` if it is no return address.
GLOBAL int beam_take_word(u32 slot, int is_first) {
    struct walk *walk = walk_of(slot);
    u64 word;
    if (!walk || !stack_word(walk, walk->cursor.registers[SP], &word))
        return END_STACK_UNREADABLE;
    walk->cursor.registers[SP] += 8;
    if (word == LAYOUT(walk, beam_layout)->normal_exit)
        return END_OUTERMOST;
    if (++((struct beam_walk *)walk->scratch)->words > BEAM_WORDS_PER_SAMPLE)
        return END_TOO_DEEP;
    // Only the runtime's own code is called from addresses that are not aligned. As in Erlang's backtraces, a
    // call that repeats counts once: recursion over a list is as deep as the list is long.
    if ((word & BEAM_TAG_MASK && !is_first) || word == walk->cursor.pc || word < PAGE_BYTES)
        return GO_ON;
    const struct cached_rule *cached = cache_entry(walk, word - 1);
    if (cached->address != word - 1 || cached->rule.kind != RULE_KIND_RUNTIME) {
        int end = find_rule(slot, word - 1);
        bool may_be_new_code = end == END_NOT_LOADED && !(word & BEAM_TAG_MASK) &&
                               (word ^ walk->cursor.pc) >> 32 == 0 && has_call_before(word);
        if (end ? !may_be_new_code : walk->found.kind != RULE_KIND_RUNTIME)
            return GO_ON;
    }
    walk->cursor.pc = word;
    return STEPPED;
}

INLINE int beam_find_caller(u32 slot, struct walk *walk, u32 unset_bytes) {
    const struct cursor *cursor = &walk->cursor;
    walk->cursor.registers[SP] += unset_bytes;
    int end = beam_take_word(slot, 1);
#pragma nounroll
    for (int word = 0; word < BEAM_WORDS_PER_FRAME && !end; word++)
        end = beam_take_word(slot, 0);
    // A long recursion goes on from the same address.
    if (end > 0)
        return end;
    enter_caller_with(walk, cursor->pc, cursor->registers[SP], 0);
    return STEPPED;
}
