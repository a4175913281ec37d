// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What a probe or a counted event is attached for, and which of its hits get a sample.
#pragma once
#include "maps.h"

#define SECOND_NS 1000000000
// Larger weights are cut, so that sums and periods cannot overflow.
#define MAX_WEIGHT (1LL << 44)
#define MAX_THROTTLE_LEVEL 8
#define HITS_PER_NOTICE 1024

// By the attachment's cookie.
struct {
    MAP_NUMBER(type, MAP_ARRAY);
    MAP_NUMBER(max_entries, MAX_SITES);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, struct site);
} sites SECTION(".maps");

struct {
    MAP_NUMBER(type, MAP_PER_CPU_ARRAY);
    MAP_NUMBER(max_entries, MAX_SITES);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, struct site_state);
} site_states SECTION(".maps");

GLOBAL u64 read_argument(u64 context, u32 number, u64 position) {
    const struct site *site = map_lookup(&sites, &number);
    if (!site || position >= EVENT_WORDS)
        return 0;
    const struct argument *argument = &site->arguments[position];
    u64 word = 0, bytes = argument->bytes;
    OPAQUE(bytes);
    if (argument->kind == ARGUMENT_KIND_CONSTANT || bytes > sizeof(word))
        return argument->value;
    const void *place = (void *)(context + argument->offset);
    if (argument->kind == ARGUMENT_KIND_INDIRECT) {
        u64 base;
        read_kernel(&base, sizeof(base), place);
        read_user(&word, bytes, base + argument->value);
    } else {
        read_kernel(&word, bytes, place);
    }
    u64 unused_bits = 64 - 8 * bytes;
    return argument->is_signed ? (u64)((s64)(word << unused_bits) >> unused_bits) : word;
}

// A hit costs its thread time even without a sample, and only user space can take the probe away.
INLINE void count_hit(const struct site *site, struct site_state *state, u32 number) {
    u64 now = monotonic_ns();
    if (now - state->second_began >= SECOND_NS) {
        state->second_began = now;
        state->hits = state->weighed_hits = state->weight = state->samples = state->throttle_level = 0;
        state->period = site->period;
    }
    if (++state->hits > site->hits_per_second && state->hits % HITS_PER_NOTICE == 0) {
        struct notice notice = {RECORD_KIND_TOO_FAST, number, 0, 0};
        ring_output(&records, &notice, sizeof(notice), RING_FORCE_WAKEUP);
    }
}

INLINE void draw_next_point(struct site_state *state, u64 period) {
    u64 point = ((u64)random_number() << 32 | random_number()) % period + 1;
    state->before_point += state->after_point + point;
    state->after_point = period - point;
    state->stratum = period;
}

// Gives the weight that a hit's sample stands for, or 0 if it gets none. Each stack's sum is unbiased, and
// that of all is off by at most a period.
GLOBAL u64 weigh(u32 number, u64 weight) {
    const struct site *site = map_lookup(&sites, &number);
    struct site_state *state = map_lookup(&site_states, &number);
    if (!site || !state)
        return 0;
    state->weight += weight, state->weighed_hits++;
    // Past the limit, each eighth of it again makes samples four times rarer.
    u64 limit = site->samples_per_second, level = state->throttle_level;
    if (state->samples >= limit + level * (limit / 8) && level < MAX_THROTTLE_LEVEL) {
        u64 mean = state->weight / state->weighed_hits;
        state->period = (mean > site->period ? mean : site->period) << 2 * ++state->throttle_level;
    }
    u64 period = state->period;
    if (weight >= period)
        return weight;
    if (state->stratum != period) {
        state->before_point = state->after_point = 0;
        draw_next_point(state, period);
    }
    state->before_point -= weight;
    if (state->before_point > 0) {
        state->throttled += state->throttle_level != 0;
        return 0;
    }
    draw_next_point(state, period);
    return period;
}
