// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The parts of taking a sample that a tick and a wait share.
#pragma once
#include "runtime/all.h"
#include "snapshot.h"

#define WAKEUP_INTERVAL_NS 5000000
#define MAX_JUMPS 4

enum { NEAR_JUMP = 0xe9, SHORT_JUMP = 0xeb };

enum subject { LEFT_OUT, WITHOUT_USER_STACK, WITH_USER_STACK };

GLOBAL int walk_user_stack(u32 slot) {
#pragma nounroll
    for (int frame = 0; frame < MAX_FRAMES; frame++) {
        int end = step(slot);
        if (end)
            return end;
    }
    return END_TOO_DEEP;
}

// A jump leaves the frame as it is, so its target tells as well whether there is one. Tail calls end in
// jumps.
GLOBAL u32 next_instruction(u64 address) {
    u64 code = 0;
#pragma nounroll
    for (int jump = 0; jump < MAX_JUMPS; jump++) {
        code = user_word(address);
        if ((u8)code == SHORT_JUMP)
            address += 2 + (s8)(code >> 8);
        else if ((u8)code == NEAR_JUMP)
            address += 5 + (s64)(s32)(code >> 8);
        else
            break;
    }
    return code;
}

INLINE int unwind(u32 slot, struct walk *walk) {
    walk->bp_at = walk->bx_at = walk->window_len = 0;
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
        u64 count = walk->frame_count;
        if (count == walk->sample.kernel_frames && count <= MAX_KERNEL_FRAMES) {
            walk->frames[count] = walk->cursor.pc - walk->cursor.after_call;
            walk->stack_pointers[0] = walk->cursor.registers[SP];
            walk->frame_count++;
        }
    }
    return end;
}

// Fills in the header for the current task, which has the `ids` in our namespace.
INLINE enum subject begin_sample(struct walk *walk, u32 slot, u64 ids, u8 kind) {
    u32 pid = ids >> 32;
    if (!(u32)ids || (settings.only_pid && pid != settings.only_pid))
        return LEFT_OUT;
    struct sample_header *sample = &walk->sample;
    bool has_user_stack =
        HAS_TYPED_TASK ? read_task(walk, current_typed_task(), 1) : read_task(walk, current_task(), 0);
    sample->generation = 0;
    walk->has_new_code = walk->is_urgent = 0;
    u32 key = pid;
    struct process *process = map_lookup(&processes, &key);
    if (process && process->start_time == sample->start_time && process->exec_id == sample->exec_id) {
        if (!process->generation)
            return LEFT_OUT;
        sample->generation = process->generation;
        walk->root = process->root;
        if (process->code_pages != sample->code_pages) {
            process->code_pages = sample->code_pages;
            walk->has_new_code = 1;
        }
        walk->hooks = process->hooks;
        walk->thread_pointer =
            HAS_TYPED_TASK ? current_typed_task()->thread.fsbase : PROBE(current_task(), thread.fsbase);
    } else {
        walk->hooks = (struct hooks){};
    }
    sample->time = monotonic_ns();
    if (settings.min_age && sample->time - sample->start_time < settings.min_age)
        return LEFT_OUT;
    sample->kind = kind;
    sample->cpu = slot;
    sample->pid = pid;
    sample->tid = pid ? (u32)ids : 0;
    current_comm(sample->comm, sizeof(sample->comm));
    return has_user_stack ? WITH_USER_STACK : WITHOUT_USER_STACK;
}

INLINE void add_kernel_frames(struct walk *walk, void *context) {
    long bytes = kernel_stack(context, walk->frames, MAX_KERNEL_FRAMES * sizeof(u64), 0);
    walk->sample.kernel_frames = bytes > 0 ? (u64)bytes / sizeof(u64) : 0;
}

// Walks on from the cursor unless there is an `end` already, and tells whether the ring had room.
GLOBAL int finish_sample(u32 slot, int end, int subject) {
    u32 key = slot;
    struct walk *walk = map_lookup(&walks, &key);
    struct shared *state = shared_state();
    if (!walk || !state)
        return 0;
    walk->frame_count = walk->sample.kernel_frames;
    walk->sample.end = end ? end : unwind(slot, walk);
    walk->sample.user_frames = walk->frame_count - walk->sample.kernel_frames;
    if (subject == WITH_USER_STACK)
        add_notes(slot, walk);

    // User space reads on a timer. It is woken early only to learn of new code or to make room.
    u64 flags = RING_NO_WAKEUP;
    bool is_urgent = walk->is_urgent || walk->sample.end == END_NOT_LOADED ||
                     ring_query(&records, RING_UNREAD_BYTES) > settings.ring_bytes / 4;
    if (walk->has_new_code || (is_urgent && walk->sample.time - state->last_wakeup > WAKEUP_INTERVAL_NS)) {
        state->last_wakeup = walk->sample.time;
        flags = RING_FORCE_WAKEUP;
    }
    u64 count = walk->frame_count;
    OPAQUE(count);
    if (count <= MAX_WORDS && !ring_output(&records, &walk->sample, sizeof(walk->sample) + count * 8, flags))
        return 1;
    __sync_fetch_and_add(walk->sample.kind == RECORD_WAIT ? &state->lost_waits : &state->lost, 1);
    return 0;
}
