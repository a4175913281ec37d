// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// A program for each source of samples. Each runs with interrupts off, so they can share a CPU's buffers.
#include "sample.h"

// The kernel lends its memory-reading helpers only to programs under a GPL-compatible licence.
char program_license[] SECTION("license") = "GPL and additional rights";

// Runs on each tick of each CPU's clock.
SECTION("perf_event")
int on_tick(struct registers *interrupted) {
    u64 ids = current_pid_tgid();
    ids = ids ? visible_ids(ids) : settings.idle;
    u32 slot = current_cpu();
    struct walk *walk = ids ? walk_of(slot) : 0;
    enum subject subject = walk ? begin_sample(slot, ids, settings.clock_trigger) : LEFT_OUT;
    if (subject == LEFT_OUT)
        return 0;
    int end = END_OUTERMOST;
    if (is_in_kernel(interrupted)) {
        add_kernel_frames(walk, interrupted);
        if (subject == WITH_USER_STACK)
            end = start_from_saved_registers(slot);
    } else {
        walk->sample.kernel_frames = 0;
        end = start_from_interrupt(walk, interrupted);
    }
    finish_sample(slot, end, subject);
    return 0;
}

struct task_switch {
    u64 is_preempted;
    u64 leaving;
    u64 arriving;
};

INLINE void end_pair(struct shared_state *state, u64 task, u16 trigger) {
    const struct open_pair *pair = map_lookup(&open_pairs, &task);
    if (!pair)
        return;
    struct pair_end end = {RECORD_KIND_PAIR_END, trigger, pair->tid, pair->since, monotonic_ns()};
    if (ring_output(&records, &end, sizeof(end), RING_NO_WAKEUP))
        __sync_fetch_and_add(&state->lost_ends[trigger % MAX_TRIGGERS], 1);
    map_delete(&open_pairs, &task);
}

// Runs while the task that leaves the CPU is still the current one, which is when its memory can be read.
SECTION("raw_tracepoint/sched_switch")
int on_switch(struct task_switch *tasks) {
    u32 only = 0;
    struct shared_state *state = shared_state();
    const u64 *chance = map_lookup(&switch_chance, &only);
    if (!state || !chance)
        return 0;
    u16 trigger = settings.switch_trigger;
    end_pair(state, tasks->arriving, trigger);

    u64 ids = random_number() < *chance ? current_pid_tgid() : 0;
    ids = ids ? visible_ids(ids) : 0;
    u32 slot = current_cpu();
    // Reading such a sample takes the profiler off the CPU, which would never end.
    struct walk *walk = ids && ids >> 32 != settings.own_pid ? walk_of(slot) : 0;
    if (!walk || begin_sample(slot, ids, trigger) != WITH_USER_STACK)
        return 0;
    u64 task = tasks->leaving;
    struct open_pair pair = {walk->sample.time, walk->sample.tid};
    if (map_update(&open_pairs, &task, &pair, 0)) {
        __sync_fetch_and_add(&state->untracked[trigger % MAX_TRIGGERS], 1);
        return 0;
    }
    add_kernel_frames(walk, tasks);
    if (!finish_sample(slot, start_from_saved_registers(slot), WITH_USER_STACK))
        map_delete(&open_pairs, &task);
    return 0;
}
