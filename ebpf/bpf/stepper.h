// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// For runtimes that step the frames of the code that they claim.
//
// Such a runtime's `step.h` has `GLOBAL int NAME_step(u32 slot)`. It finds the frame in `walk->cursor`. It
// leaves a rule and gives `GO_ON`, or calls `enter_caller` and gives `STEPPED`, or says why the walk ends.
// It runs in user space too, so it reads the stack only with `read_stack` or `stack_word`.
//
// It may also have an `anchor.h`, whose `GLOBAL int NAME_anchor(u32 slot)` fills in `walk->anchor` from what
// the running thread has noted.
#pragma once
#include "checks.h"
#include "layouts.h"

// A walk that has been handed over has only a copy of the stack. The thread has gone on since.
#ifdef __BPF__
#define IS_AT_THE_SAMPLE 1
#else
#define IS_AT_THE_SAMPLE 0
#endif

// The offset is bounded for the verifier.
#define IN_OBJECT(type, offset) (*(const type *)object_at(walk, offset))

INLINE const u8 *object_at(const struct walk *walk, u64 offset) {
    OPAQUE(offset);
    return walk->object + offset % OBJECT_BYTES;
}

INLINE bool read_object(struct walk *walk, u64 address, u64 bytes) {
    OPAQUE(bytes);
    return bytes <= OBJECT_BYTES && !read_user(walk->object, bytes, address);
}

INLINE bool read_frame(struct walk *walk, u64 address, u64 bytes) {
    OPAQUE(bytes);
    return bytes <= OBJECT_BYTES && !read_stack(walk->object, bytes, address);
}

// Gives 0 where the stack cannot be read. Old verifiers lose track of several `stack_word`s in one function.
GLOBAL u64 word_on_stack(u32 slot, u64 address) {
    struct walk *walk = walk_of(slot);
    u64 word;
    return walk && stack_word(walk, address, &word) ? word : 0;
}

// Whether the frame that is being stepped lies outside any file. `find_rule` overwrites the answer.
INLINE bool is_generated_code(const struct walk *walk) {
    return walk->found.detail[1];
}

INLINE struct cached_rule *cache_entry(struct walk *walk, u64 address) {
    return &walk->cache[(address ^ address >> 10) % CACHED_RULES];
}

// A runtime's rule has three words to spare. They are 0, or what its stepper has noted of this call site.
// Generated code is replaced without notice, so the stepper has to confirm them.
INLINE u32 *notes_in(struct rule *rule) {
    return (u32 *)rule + 1;
}

INLINE void note_call_site(struct walk *walk, u32 first, u32 second, u32 third) {
    struct cached_rule *cached = cache_entry(walk, walk->cursor.pc - 1);
    u32 *notes = notes_in(&cached->rule);
    if (cached->address == walk->cursor.pc - 1)
        notes[0] = first, notes[1] = second, notes[2] = third;
}

INLINE void add_raw_frame_of(struct walk *walk, u32 fingerprint, u64 object, u32 position, u32 check) {
    u32 frame = walk->word_count - walk->sample.kernel_frames - 1;
    u64 count = walk->raw_frame_count;
    OPAQUE(count);
    if (count >= MAX_FRAMES)
        return;
    walk->raw_frames[count] = (struct raw_frame){object, position, check, fingerprint, frame};
    walk->raw_frame_count++;
}

// Notes what user space needs to name the frame that is being stepped.
INLINE void add_raw_frame(struct walk *walk, u64 object, u32 position, u32 check) {
    add_raw_frame_of(walk, walk->layout.fingerprint, object, position, check);
}
