// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Runs on each tick of each CPU's clock, and writes one sample to the ring.
#include "runtime/all.h"
#include "snapshot.h"

#define WAKEUP_INTERVAL_NS 5000000

// The kernel lends its memory-reading helpers only to programs under a GPL-compatible licence.
char program_license[] SECTION("license") = "GPL and additional rights";

GLOBAL int walk_user_stack(u32 slot) {
#pragma nounroll
    for (int frame = 0; frame < MAX_FRAMES; frame++) {
        int end = step(slot);
        if (end)
            return end;
    }
    return END_TOO_DEEP;
}

INLINE int unwind(u32 slot, struct walk *walk) {
    walk->bp_at = walk->bx_at = walk->window_len = 0;
    if (walk->cursor.pc >> USER_ADDRESS_BITS)
        return END_BAD_FRAME;
    read_user(&walk->cursor.code, sizeof(walk->cursor.code), walk->cursor.pc);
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
            walk->frame_count++;
        }
    }
    return end;
}

// User space reads on a timer. It is woken early only to learn of new code or to make room.
INLINE void send_sample(struct walk *walk, int end, bool has_new_code) {
    struct shared *state = shared_state();
    u64 count = walk->frame_count;
    if (!state || count > MAX_WORDS)
        return;
    walk->sample.end = end;
    u64 flags = RING_NO_WAKEUP;
    bool urgent = end == END_NOT_LOADED || ring_query(&records, RING_UNREAD_BYTES) > settings.ring_bytes / 4;
    if (has_new_code || (urgent && walk->sample.time - state->last_wakeup > WAKEUP_INTERVAL_NS)) {
        state->last_wakeup = walk->sample.time;
        flags = RING_FORCE_WAKEUP;
    }
    if (ring_output(&records, &walk->sample, sizeof(walk->sample) + count * sizeof(u64), flags))
        __sync_fetch_and_add(&state->lost, 1);
}

SECTION("perf_event")
int on_tick(struct registers *interrupted) {
    u64 ids = current_pid_tgid();
    if (ids)
        ids = visible_ids(ids);
    else if (!settings.idle)
        return 0;
    else
        ids = 1;
    u32 pid = ids >> 32;
    if (!(u32)ids || (settings.only_pid && pid != settings.only_pid))
        return 0;
    u32 slot = current_cpu();
    u32 key = slot;
    struct walk *walk = map_lookup(&walks, &key);
    if (!walk)
        return 0;

    struct sample_header *sample = &walk->sample;
    bool has_user_stack =
        HAS_TYPED_TASK ? read_task(walk, current_typed_task(), 1) : read_task(walk, current_task(), 0);
    sample->generation = 0;
    key = pid;
    bool has_new_code = 0;
    struct process *process = map_lookup(&processes, &key);
    if (process && process->start_time == sample->start_time && process->exec_id == sample->exec_id) {
        if (!process->generation)
            return 0;
        sample->generation = process->generation;
        walk->root = process->root;
        has_new_code = process->code_pages != sample->code_pages;
        if (has_new_code)
 process->code_pages = sample->code_pages;
        walk->hooks = process->hooks;
        walk->thread_pointer = HAS_TYPED_TASK ? current_typed_task()->thread.fsbase : PROBE(current_task(), thread.fsbase);
    } else {
        walk->hooks = (struct hooks){};
    }
    sample->time = monotonic_ns();
    if (settings.min_age && sample->time - sample->start_time < settings.min_age)
        return 0;
    sample->kind = RECORD_SAMPLE;
    sample->cpu = slot;
    sample->pid = pid;
    sample->tid = pid ? (u32)ids : 0;
    current_comm(sample->comm, sizeof(sample->comm));

    int end = END_OUTERMOST;
    long kernel_bytes = 0;
    if ((interrupted->cs & 3) == 0) {
        kernel_bytes = kernel_stack(interrupted, walk->frames, MAX_KERNEL_FRAMES * sizeof(u64), 0);
        if (has_user_stack)
            end = start_from_saved_registers(slot);
    } else {
        start_cursor(&walk->cursor, interrupted, 0);
        end = (u16)interrupted->cs == USER_CS ? GO_ON : END_NOT_64_BIT;
    }
    walk->frame_count = sample->kernel_frames = kernel_bytes > 0 ? (u64)kernel_bytes / sizeof(u64) : 0;
    if (!end)
        end = unwind(slot, walk);
    sample->user_frames = walk->frame_count - sample->kernel_frames;
    if (has_user_stack)
        add_notes(slot, walk);
    send_sample(walk, end, has_new_code);
    return 0;
}
