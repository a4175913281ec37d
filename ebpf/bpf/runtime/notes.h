// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What the runtimes share: writing notes after a sample's frames, and finding thread-local variables.
#pragma once
#include "../maps.h"

// Gives room for a note of at most `most_bytes`, or 0. The note counts only from `end_note`.
INLINE u64 *begin_note(struct walk *walk, const u64 most_bytes) {
    u64 count = walk->frame_count;
    OPAQUE(count);
    if (count >= MAX_WORDS - 1 - most_bytes / 8)
        return 0;
    // Or the compiler works out the address before the check.
    OPAQUE(count);
    return &walk->frames[count + 1];
}

INLINE void end_note(struct walk *walk, u64 *note, u64 kind, u64 detail, u64 bytes) {
    note[-1] = kind | detail << 16 | bytes << 32;
    walk->frame_count += 1 + (bytes + 7) / 8;
}

// For a runtime that tells by addresses on the stack which native frame runs which of its own.
GLOBAL int note_stack_pointers(u32 slot) {
    struct walk *walk = map_lookup(&walks, &slot);
    u64 *note = walk ? begin_note(walk, sizeof(walk->stack_pointers)) : 0;
    u64 bytes = note ? sizeof(u32) * walk->sample.user_frames : 0;
    OPAQUE(bytes);
    if (note && bytes <= sizeof(walk->stack_pointers) && !read_kernel(note, bytes, walk->stack_pointers))
        end_note(walk, note, NOTE_STACK_POINTERS, 0, bytes);
    return 0;
}

// Gives 0 where the memory cannot be read.
INLINE u64 user_word(u64 address) {
    u64 word;
    read_user(&word, sizeof(word), address);
    return word;
}

// Gives 0 if this thread has no such variable yet.
INLINE u64 tls_address(const struct tls_place *place, u64 thread_pointer) {
    if (place->kind == TLS_STATIC)
        return thread_pointer + place->offset;
    u64 vector = user_word(thread_pointer + 8);
    // Before glibc's vector stands its length, and its first entry is its generation. musl's is its length.
    u64 head[3];
    u64 entry = vector + 8ULL * place->module;
    if (place->kind == TLS_GLIBC_VECTOR) {
        if (read_user(head, sizeof(head), vector - 16) || head[2] < place->generation)
            return 0;
        entry += 8ULL * place->module;
    } else {
        head[0] = user_word(vector);
    }
    u64 block = place->module <= head[0] ? user_word(entry) : 0;
    return block && block != ~0ULL ? block + place->offset : 0;
}
