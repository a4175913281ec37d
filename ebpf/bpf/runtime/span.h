// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The active span, from OpenTelemetry's thread context or from OBI's map.
#pragma once
#include "notes.h"

#define ID_BYTES 24

struct ids {
    u64 words[ID_BYTES / 8];
};

// By the ids of the task in the first PID namespace. The loader puts OBI's pinned map in its place.
struct {
    MAP_NUMBER(type, MAP_LRU_HASH);
    MAP_NUMBER(max_entries, 1);
    MAP_TYPE(key, u64);
    MAP_TYPE(value, struct ids);
} traces_ctx_v1 SECTION(".maps");

// Tells whether the variable leads to a span.
GLOBAL int note_thread_context(u32 slot, u64 which) {
    struct walk *walk = map_lookup(&walks, &slot);
    if (!walk)
        return 0;
    u64 variable = tls_address(&walk->hooks.thread_context[which & 1], walk->thread_pointer);
    u64 record = variable ? user_word(variable) : 0;
    u64 *note = begin_note(walk, ID_BYTES + 8);
    if (!record || !note)
        return 0;
    if (read_user(note, ID_BYTES + 4, record)) {
        end_note(walk, note, NOTE_UNREADABLE_SPAN, 0, 0);
        return 0;
    }
    u8 valid = note[ID_BYTES / 8];
    if (valid > 1)
        end_note(walk, note, NOTE_INVALID_SPAN, 0, 0);
    // A valid record can have attributes alone.
    if (valid != 1 || !(note[0] | note[1] | note[2]))
        return 0;
    end_note(walk, note, NOTE_IDS, 0, ID_BYTES);
    return 1;
}

INLINE void note_obi_context(struct walk *walk) {
    u64 task = current_pid_tgid();
    const struct ids *ids = map_lookup(&traces_ctx_v1, &task);
    u64 *note = begin_note(walk, ID_BYTES);
    if (ids && note) {
        *(struct ids *)note = *ids;
        end_note(walk, note, NOTE_IDS, 0, ID_BYTES);
    }
}
