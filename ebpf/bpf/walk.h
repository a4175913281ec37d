// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The walk of a user stack, the same in BPF and in user space.
#pragma once
#include "resume.h"
// It is generated from the list of runtimes.
#include "steppers.h"
#ifdef __BPF__
#include "uprobes.h"
#endif

// Has the runtime that `found` names step the frame.
GLOBAL int run_stepper(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk || !load_layout(walk, walk->found.detail[0]))
        return END_NO_RULE;
    fetch_callee_saved(slot);
    int end = call_stepper(slot, walk->layout.runtime);
    if (end)
        return end == STEPPED ? GO_ON : end;
    return apply_rule(slot);
}

GLOBAL int step_without_rule(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    fetch_callee_saved(slot);
    enum frame_state state = leave_if_frameless(slot, walk);
    if (state == FRAME_UNSURE)
        add_raw_frame_of(walk, GAP_UNSURE, 0, 0, 0);
    if (state == FRAME_LEFT)
        return GO_ON;
    if (!IS_AT_THE_SAMPLE || !is_generated_code(walk) || has_frame_pointer(walk))
        return apply_rule(slot);
    // User space can follow its instructions to their return. It adds the frame again.
    walk->word_count--, walk->cursor.guesses >>= 1;
    return END_NOT_LOADED;
}

// Only a rule that no caller would have is worth a look at the code.
GLOBAL int is_planted(u32 slot) {
    struct walk *walk = walk_of(slot);
    u64 code;
    return walk && walk->cursor.after_call && !(walk->cursor.guesses & 1) && suits_no_caller(&walk->found) &&
           !read_user(&code, sizeof(code), walk->cursor.pc - sizeof(code)) && !ends_in_call(code);
}

// Adds the cursor's frame to the sample, and moves the cursor to the caller.
GLOBAL int step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    u64 count = walk->word_count;
    u64 depth = count - walk->sample.kernel_frames;
    if (count > MAX_KERNEL_FRAMES + MAX_FRAMES || depth >= MAX_FRAMES)
        return END_TOO_DEEP;
    walk->stack_pointers[depth] = walk->cursor.registers[SP];
#ifdef __BPF__
    if (walk->cursor.pc % PAGE_BYTES == 0 && walk->cursor.after_call)
        undo_return_probe(slot);
#endif
    u64 address = walk->cursor.pc - walk->cursor.after_call;
    struct cached_rule *cached = cache_entry(walk, address);
    const struct rule *rule;
    if (cached->address == address && cached->generation == walk->sample.generation && CACHES_RULES) {
        rule = &cached->rule;
    } else {
        int end = find_rule(slot, address);
        if (end) {
            // A walk that is handed over gets its frame then, and a wild return address is none.
            walk->words[count] = address;
            walk->word_count += end != END_NOT_LOADED && (end != END_UNKNOWN_CODE || !depth);
            return end;
        }
        rule = &walk->found;
        if (depth && is_planted(slot))
            walk->found.kind = RULE_KIND_PLANTED;
        // Interrupted addresses rarely repeat, and would push out the call sites, which do.
        if (CACHES_RULES && walk->cursor.after_call)
            *cached = (struct cached_rule){address, walk->sample.generation, *rule};
    }
    walk->words[count] = address;
    walk->word_count = count + 1;
    walk->cursor.guesses <<= 1;

    if (leaves_by_epilogue(slot, walk, rule))
        return GO_ON;
    if (is_common(walk, rule))
        return apply_common_rule(walk, rule);
    walk->found = *rule;
    if (rule->kind == RULE_KIND_FRAME_POINTER || rule->kind == RULE_KIND_RUNTIME) {
        walk->cursor.guesses |= 1;
        return rule->kind == RULE_KIND_RUNTIME ? run_stepper(slot) : step_without_rule(slot);
    }
    // No call led to these: the frame is the instruction that will run.
    if (depth && (rule->kind == RULE_KIND_SIGNAL || rule->kind == RULE_KIND_PLANTED))
        walk->words[count] = walk->cursor.pc;
    return apply_rule(slot);
}

// Older kernels allow calls eight deep, and the steppers need the rest.
INLINE int walk_user_stack(u32 slot) {
#pragma nounroll
    for (int frame = 0; frame < MAX_FRAMES; frame++) {
        int end = step(slot);
        if (end > END_TOO_DEEP)
            end = resume(slot, end);
        if (end)
            return end;
    }
    return END_TOO_DEEP;
}
