// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The programs for probes and counted events, with all the others. They need the cookies of Linux 5.15.
#define WITH_EVENTS
#include "endings.h"
#include "profiler.c" // NOLINT(bugprone-suspicious-include)
#include "sites.h"

#define NS_PER_USUAL_SAMPLE 4096
// A walk that seems to take longer has been preempted.
#define MAX_SAMPLE_COST 64

enum { AF_INET = 2, AF_INET6 = 10, MSG_PEEK = 2, MSG_ERRQUEUE = 0x2000 };

// By thread and trigger. A call that never returns is pushed out in time.
struct {
    MAP_NUMBER(type, MAP_LRU_HASH);
    MAP_NUMBER(max_entries, 1);
    MAP_TYPE(key, u64);
    MAP_TYPE(value, struct open_call);
} open_calls SECTION(".maps");

// By thread.
struct {
    MAP_NUMBER(type, MAP_LRU_HASH);
    MAP_NUMBER(max_entries, 1);
    MAP_TYPE(key, u64);
    MAP_TYPE(value, struct thread_buffer);
} thread_buffers SECTION(".maps");

struct {
    MAP_NUMBER(type, MAP_ARRAY);
    MAP_NUMBER(max_entries, 1);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, u64);
} on_duty SECTION(".maps");

// The hits of other processes must not use up a site's samples. Our own would feed on themselves.
GLOBAL u64 wanted_ids(void) {
    u64 ids = current_pid_tgid();
    ids = ids ? visible_ids(ids) : 0;
    u32 pid = ids >> 32;
    if (!pid || pid == settings.own_pid || (settings.only_pid && pid != settings.only_pid))
        return 0;
    const struct process_entry *process = map_lookup(&processes, &pid);
    if (!process || process->state != PROCESS_STATE_EXCLUDED)
        return ids;
    struct task_struct *task = current_task();
    bool is_same = process->exec_id == (u32)PROBE(task, self_exec_id) &&
                   process->start_time == PROBE(PROBE(task, group_leader), start_time);
    return is_same ? 0 : ids;
}

// Of recursive calls only the outermost is timed. Tells whether this one has begun.
GLOBAL int follow_call(u64 key, u64 sp, u32 action) {
    struct shared_state *shared = shared_state();
    const struct open_call *outer = map_lookup(&open_calls, &key);
    if (!shared || (outer && sp < outer->sp))
        return 0;
    if (action == ACTION_CALL) {
        struct open_call call = {0, sp};
        return !map_update(&open_calls, &key, &call, 0);
    }
    if (outer && outer->since) {
        struct pair_end end = {RECORD_KIND_PAIR_END, key >> 32, key, outer->since, monotonic_ns()};
        if (ring_output(&records, &end, sizeof(end), RING_NO_WAKEUP))
            __sync_fetch_and_add(&shared->lost_ends[(key >> 32) % MAX_TRIGGERS], 1);
    }
    map_delete(&open_calls, &key);
    return 0;
}

// An object is the first not to fit in a buffer with a chance of its size over the buffer's. So that one
// weighs as much as all that has been allocated since the last. Those that follow it beside the buffer are
// mostly of its kind, and would count twice if they weighed too.
GLOBAL u64 weigh_overflow(u64 ids, u64 bytes, u32 action) {
    struct thread_buffer *buffer = map_lookup(&thread_buffers, &ids);
    if (!buffer) {
        struct thread_buffer first = {bytes, bytes, 0};
        if (action == ACTION_NEW_BUFFER)
            map_update(&thread_buffers, &ids, &first, 0);
        return bytes;
    }
    if (action == ACTION_BESIDE_BUFFER && bytes > buffer->size / 2)
        return bytes;
    u64 weight = !buffer->has_overflowed || buffer->unweighed >= buffer->size ? buffer->unweighed : 0;
    buffer->unweighed += bytes - weight;
    buffer->has_overflowed = action == ACTION_BESIDE_BUFFER;
    if (action == ACTION_NEW_BUFFER)
        buffer->size = bytes;
    return weight;
}

// Does what the site's action asks for before a sample, and tells whether there may be one.
GLOBAL int act(u64 context, u32 number, u64 ids) {
    const struct site *site = map_lookup(&sites, &number);
    struct shared_state *shared = shared_state();
    if (!site || !shared)
        return 0;
    if (site->action == ACTION_SAMPLE || site->action == ACTION_NEW_BUFFER ||
        site->action == ACTION_BESIDE_BUFFER)
        return 1;
    if (site->action == ACTION_FREE) {
        struct notice notice = {RECORD_KIND_FREED, number, ids >> 32, read_argument(context, number, 0)};
        if (ring_output(&records, &notice, sizeof(notice), RING_NO_WAKEUP))
            __sync_fetch_and_add(&shared->lost_ends[site->trigger % MAX_TRIGGERS], 1);
        return 0;
    }
    u64 second = read_argument(context, number, 1);
    if (site->action != ACTION_TRANSFER)
        return follow_call((u64)site->trigger << 32 | (u32)ids, second, site->action);
    return (second == AF_INET || second == AF_INET6) &&
           !(read_argument(context, number, 2) & (MSG_PEEK | MSG_ERRQUEUE));
}

// Gives the slot of a free buffer, or 0. Whoever else wants it is on this CPU, so nothing needs ordering.
GLOBAL int claim_walk(void) {
#pragma nounroll
    for (u64 spare = 1; spare <= EVENT_WALKS_PER_CPU; spare++) {
        u32 slot = current_cpu() + spare * settings.cpu_slots;
        struct walk *walk = current_cpu() < settings.cpu_slots ? walk_of(slot) : 0;
        if (!walk)
            return 0;
        __sync_fetch_and_add(&walk->users, 1);
        if (*(volatile u64 *)&walk->users == 1)
            return slot;
        __sync_fetch_and_add(&walk->users, -1);
    }
    return 0;
}

// Gives the slot of a buffer that has the event's words, or 0 if the hit gets no sample.
GLOBAL int choose_hit(u64 context, u32 number) {
    u32 only = 0;
    const struct site *site = map_lookup(&sites, &number);
    struct site_state *state = map_lookup(&site_states, &number);
    const u64 *is_on_duty = map_lookup(&on_duty, &only);
    struct shared_state *shared = shared_state();
    if (!site || !state || !is_on_duty || !shared)
        return 0;
    count_hit(site, state, number);
    u64 ids = wanted_ids();
    if (!ids || !act(context, number, ids) || !*is_on_duty)
        return 0;
    s64 weight = read_argument(context, number, 0);
    // An `int` that is -1 or an errno leaves the upper half of its register empty.
    if (weight >> 12 == 0xfffff)
        return 0;
    if (site->action == ACTION_NEW_BUFFER || site->action == ACTION_BESIDE_BUFFER)
        weight = weigh_overflow(ids, weight, site->action);
    weight = weight > 0 ? weigh(number, weight < MAX_WEIGHT ? weight : MAX_WEIGHT) : 0;
    if (!weight)
        return 0;
    u64 trigger = site->trigger % MAX_TRIGGERS;
    state->samples++;
    if (state->throttled)
        __sync_fetch_and_add(&shared->throttled[trigger], state->throttled), state->throttled = 0;
    // The rest of the ring is for the clock's samples, and for frees, whose loss would look like a leak.
    if (ring_query(&records, RING_UNREAD_BYTES) > settings.ring_bytes / 4 * 3) {
        __sync_fetch_and_add(&shared->lost[trigger], 1);
        return 0;
    }
    u32 slot = claim_walk();
    struct walk *walk = slot ? walk_of(slot) : 0;
    if (!walk) {
        __sync_fetch_and_add(&shared->busy[trigger], 1);
        return 0;
    }
    walk->event[0] = weight;
#pragma unroll
    for (u64 position = 1; position < EVENT_WORDS; position++)
        walk->event[position] = read_argument(context, number, position);
    return slot;
}

// Gives an `enum subject`. The count of kernel frames is 1 if there are any to be read.
GLOBAL int begin_event(u32 slot, u32 number) {
    const struct site *site = map_lookup(&sites, &number);
    struct walk *walk = walk_of(slot);
    if (!site || !walk)
        return LEFT_OUT;
    walk->sample.kernel_frames = !site->is_in_user_space;
    int subject = begin_sample(slot, visible_ids(current_pid_tgid()), site->trigger);
    u64 key = (u64)site->trigger << 32 | walk->sample.tid;
    struct open_call *call = subject && site->action == ACTION_CALL ? map_lookup(&open_calls, &key) : 0;
    if (call)
        call->since = walk->sample.time;
    return subject;
}

GLOBAL int end_event(u32 slot, u32 number, int subject) {
    struct site_state *state = map_lookup(&site_states, &number);
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    u64 cost = (monotonic_ns() - walk->sample.time) / NS_PER_USUAL_SAMPLE;
    if (state && subject != LEFT_OUT)
        state->samples += cost < MAX_SAMPLE_COST ? cost : MAX_SAMPLE_COST;
    __sync_fetch_and_add(&walk->users, -1);
    return 0;
}

// A global function takes only numbers, and a pointer becomes one by being copied.
INLINE u64 address_of(void *context) {
    u64 address;
    read_kernel(&address, sizeof(address), &context);
    return address;
}

// `interrupted` is there if the event can come while the thread is in user space.
INLINE void take_event(void *context, struct registers *interrupted, const bool can_interrupt) {
    u32 slot = choose_hit(address_of(context), attach_cookie(context));
    if (!slot)
        return;
    int subject = begin_event(slot, attach_cookie(context));
    struct walk *walk = walk_of(slot);
    if (walk && subject != LEFT_OUT) {
        int end = END_OUTERMOST;
        if (can_interrupt && !is_in_kernel(interrupted)) {
            walk->sample.kernel_frames = 0;
            end = start_from_interrupt(walk, interrupted);
        } else {
            if (walk->sample.kernel_frames)
                add_kernel_frames(walk, context);
            if (subject == WITH_USER_STACK)
                end = start_from_saved_registers(slot);
        }
        finish_sample(slot, end, subject);
    }
    end_event(slot, attach_cookie(context), subject);
}

SECTION("perf_event")
int on_counter(struct registers *interrupted) {
    take_event(interrupted, interrupted, 1);
    return 0;
}

// It serves uprobes too.
SECTION("kprobe")
int on_probe(void *registers) {
    take_event(registers, 0, 0);
    return 0;
}

SECTION("tracepoint")
int on_tracepoint(void *fields) {
    take_event(fields, 0, 0);
    // With 0, `perf` and every other user of the tracepoint would lose the event.
    return 1;
}
