// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The parts of taking a sample that all triggers share.
#pragma once
#include "sections.h"
#include "snapshot.h"
#include "uprobes.h"
#include "walk.h"

enum subject { LEFT_OUT, WITHOUT_USER_STACK, WITH_USER_STACK };

INLINE int unwind(u32 slot, struct walk *walk) {
    walk->saved_at[0] = walk->saved_at[1] = walk->saved_at[2] = walk->window_len = walk->anchor.pc = 0;
    see_through_uprobe(slot);
    if (walk->cursor.pc >> USER_ADDRESS_BITS)
        return END_BAD_FRAME;
    walk->cursor.code = next_instruction(walk->cursor.pc);
    int end = END_NOT_LOADED;
    if (walk->sample.generation) {
        if (settings.cross_check)
            send_snapshot(slot);
        end = walk_user_stack(slot);
    }
    if (end == END_NOT_LOADED && !send_snapshot(slot)) {
        u64 count = walk->word_count;
        if (count == walk->sample.kernel_frames && count <= MAX_KERNEL_FRAMES) {
            walk->words[count] = walk->cursor.pc - walk->cursor.after_call;
            walk->stack_pointers[0] = walk->cursor.registers[SP];
            walk->word_count++;
        }
    }
    return end;
}

// A process's first samples come before user space knows of it, and a short one has no others. It most
// likely has the runtimes of the last process that ran the same program.
INLINE void guess_layouts(struct walk *walk) {
    u64 key = walk->sample.program = program_key();
    const struct layout_list *guess = map_lookup(&guesses, &key);
    key = ANY_PROGRAM;
    guess = guess ? guess : map_lookup(&guesses, &key);
    if (guess)
        walk->layouts = *guess;
}

// Fills in the header for the current task, which has the `ids` in our namespace, and gives an `enum
// subject`. Inlined, its variables would count against the walk's 512 bytes of stack.
GLOBAL int begin_sample(u32 slot, u64 ids, u32 trigger) {
    struct walk *walk = walk_of(slot);
    u32 pid = ids >> 32;
    if (!walk || !(u32)ids || (settings.only_pid && pid != settings.only_pid))
        return LEFT_OUT;
    struct sample_header *sample = &walk->sample;
    bool has_user_stack =
        HAS_TYPED_TASK ? read_task(walk, current_typed_task(), 1) : read_task(walk, current_task(), 0);
    sample->time = monotonic_ns();
    if (settings.min_age && sample->time - sample->start_time < settings.min_age)
        return LEFT_OUT;
    sample->generation = sample->program = 0;
    walk->has_new_code = walk->is_urgent = walk->loaded_layout = walk->layouts.count = 0;
    u32 key = pid;
    struct process_entry *process = map_lookup(&processes, &key);
    bool guesses = has_user_stack;
    if (process && process->start_time == sample->start_time && process->exec_id == sample->exec_id) {
        if (process->state == PROCESS_STATE_EXCLUDED)
            return LEFT_OUT;
        sample->generation = process->generation;
        walk->root = process->root;
        walk->layouts = process->layouts;
        if (process->code_pages != sample->code_pages) {
            process->code_pages = sample->code_pages;
            walk->has_new_code = 1;
        }
        guesses &= sample->time < process->guess_until;
    }
    if (guesses)
        guess_layouts(walk);
    find_thread(walk);
    sample->kind = RECORD_KIND_SAMPLE;
    sample->trigger = trigger;
    sample->slot = slot;
    sample->pid = pid;
    sample->tid = pid ? (u32)ids : 0;
    current_comm(sample->comm, sizeof(sample->comm));
    return has_user_stack ? WITH_USER_STACK : WITHOUT_USER_STACK;
}

INLINE void add_kernel_frames(struct walk *walk, void *context) {
    long bytes = kernel_stack(context, walk->words, MAX_KERNEL_FRAMES * sizeof(u64), 0);
    walk->sample.kernel_frames = bytes > 0 ? (u64)bytes / sizeof(u64) : 0;
}

// Walks on from the cursor unless there is an `end` already, and tells whether the ring had room.
GLOBAL int finish_sample(u32 slot, int end, int subject) {
    struct walk *walk = walk_of(slot);
    struct shared_state *state = shared_state();
    if (!walk || !state)
        return 0;
    walk->word_count = walk->sample.kernel_frames;
    walk->raw_frame_count = 0;
    walk->sample.end = end ? end : unwind(slot, walk);
    walk->sample.user_frames = walk->word_count - walk->sample.kernel_frames;
#ifdef WITH_EVENTS
    if (slot >= settings.cpu_slots)
        add_copy(walk, SECTION_EVENT, walk->event, sizeof(walk->event), sizeof(walk->event));
#endif
    if (subject == WITH_USER_STACK && (walk->layouts.count || walk->raw_frame_count))
        add_sections(slot, walk);

    // User space reads on a timer. It is woken early only to learn of new code or to make room.
    u64 flags = RING_NO_WAKEUP;
    bool is_urgent = walk->is_urgent || walk->sample.end == END_NOT_LOADED ||
                     ring_query(&records, RING_UNREAD_BYTES) > settings.ring_bytes / 4;
    if (walk->has_new_code || (is_urgent && walk->sample.time - state->last_wakeup > WAKEUP_INTERVAL_NS)) {
        state->last_wakeup = walk->sample.time;
        flags = RING_FORCE_WAKEUP;
    }
    u64 count = walk->word_count;
    OPAQUE(count);
    if (count <= MAX_WORDS && !ring_output(&records, &walk->sample, sizeof(walk->sample) + count * 8, flags))
        return 1;
    __sync_fetch_and_add(&state->lost[walk->sample.trigger % MAX_TRIGGERS], 1);
    return 0;
}
