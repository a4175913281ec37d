// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The two programs. Each runs with interrupts off, so they can share a CPU's buffers.
#include "sample.h"

// The kernel lends its memory-reading helpers only to programs under a GPL-compatible licence.
char program_license[] SECTION("license") = "GPL and additional rights";

// Runs on each tick of each CPU's clock.
SECTION("perf_event")
int on_tick(struct registers *interrupted) {
    u64 ids = current_pid_tgid();
    ids = ids ? visible_ids(ids) : settings.idle;
    u32 slot = current_cpu();
    u32 key = slot;
    struct walk *walk = ids ? map_lookup(&walks, &key) : 0;
    enum subject subject = walk ? begin_sample(walk, slot, ids, RECORD_SAMPLE) : LEFT_OUT;
    if (subject == LEFT_OUT)
        return 0;
    int end = END_OUTERMOST;
    if ((interrupted->cs & 3) == 0) {
        add_kernel_frames(walk, interrupted);
        if (subject == WITH_USER_STACK)
            end = start_from_saved_registers(slot);
    } else {
        walk->sample.kernel_frames = 0;
        start_cursor(&walk->cursor, interrupted, 0);
        end = (u16)interrupted->cs == USER_CS ? GO_ON : END_NOT_64_BIT;
    }
    finish_sample(slot, end, subject);
    return 0;
}

struct task_switch {
    u64 is_preempted;
    u64 leaving;
    u64 arriving;
};

INLINE void end_wait(struct shared *state, u64 task) {
    const struct wait *wait = map_lookup(&waits, &task);
    if (!wait)
        return;
    struct wake wake = {RECORD_WAKE, wait->tid, wait->since, monotonic_ns()};
    if (ring_output(&records, &wake, sizeof(wake), RING_NO_WAKEUP))
        __sync_fetch_and_add(&state->lost_wakes, 1);
    map_delete(&waits, &task);
}

// Runs while the task that leaves the CPU is still the current one, which is when its memory can be read.
SECTION("raw_tracepoint/sched_switch")
int on_switch(struct task_switch *tasks) {
    u32 key = 0;
    struct shared *state = shared_state();
    const u64 *chance = map_lookup(&wait_chance, &key);
    if (!state || !chance)
        return 0;
    end_wait(state, tasks->arriving);

    u64 ids = random_number() < *chance ? current_pid_tgid() : 0;
    ids = ids ? visible_ids(ids) : 0;
    u32 slot = key = current_cpu();
    // Reading a wait makes the profiler wait, which would never end.
    struct walk *walk = ids && ids >> 32 != settings.own_pid ? map_lookup(&walks, &key) : 0;
    if (!walk || begin_sample(walk, slot, ids, RECORD_WAIT) != WITH_USER_STACK)
        return 0;
    u64 task = tasks->leaving;
    struct wait wait = {walk->sample.time, walk->sample.tid};
    if (map_update(&waits, &task, &wait, 0)) {
        __sync_fetch_and_add(&state->untracked_waits, 1);
        return 0;
    }
    add_kernel_frames(walk, tasks);
    if (!finish_sample(slot, start_from_saved_registers(slot), WITH_USER_STACK))
        map_delete(&waits, &task);
    return 0;
}
