// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// A thread that leaves Java code notes its last Java frame. A walk that fails in native code resumes there.
#pragma once
#include "code_cache.h"

// The first block of a thread's pthread keys: in glibc's control block, or behind a pointer in musl's.
#define GLIBC_FIRST_KEYS 0x310
#define MUSL_KEY_ARRAY 0x80
#define FIRST_KEYS 32

struct hotspot_anchor {
    u64 sp, pc, bp;
};

INLINE void hotspot_note_anchor(struct walk *walk, struct hotspot_anchor *last) {
    if (last->sp && !last->pc)
        read_stack(&last->pc, sizeof(last->pc), last->sp - 8);
    walk->anchor = (struct anchor){hotspot_heap_of(walk, last->pc) ? last->pc : 0, last->sp, last->bp};
}

// A call from the VM into Java moves the thread's anchor into a wrapper on the stack.
GLOBAL int hotspot_note_wrapper(u32 slot, u64 wrapper) {
    struct walk *walk = walk_of(slot);
    struct hotspot_anchor last;
    if (walk && !read_stack(&last, sizeof(last), wrapper + HOTSPOT(walk)->offsets.call_wrapper_anchor))
        hotspot_note_anchor(walk, &last);
    return 0;
}

// The VM has its `Thread` under one of the first keys. The bounds of the stack, which it holds, tell which.
GLOBAL int hotspot_try_thread(u32 slot, u64 key_at) {
    struct walk *walk = walk_of(slot);
    u64 thread = user_word(key_at);
    u64 base_and_size[2];
    if (!walk || !thread)
        return 0;
    const struct hotspot_offsets *offsets = &HOTSPOT(walk)->offsets;
    read_user(base_and_size, sizeof(base_and_size), thread + offsets->thread_stack_base);
    if (base_and_size[0] - walk->cursor.registers[SP] >= base_and_size[1] || base_and_size[1] >> 32)
        return 0;
    struct hotspot_anchor last;
    read_user(&last, sizeof(last), thread + offsets->thread_anchor);
    hotspot_note_anchor(walk, &last);
    return 1;
}

GLOBAL int hotspot_anchor(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    u64 of_musl = user_word(walk->thread_pointer + MUSL_KEY_ARRAY);
#pragma nounroll
    for (u64 key = 0; key < FIRST_KEYS; key++)
        if (hotspot_try_thread(slot, walk->thread_pointer + GLIBC_FIRST_KEYS + 16 * key + 8) ||
            (of_musl && hotspot_try_thread(slot, of_musl + 8 * key)))
            return 1;
    return 0;
}
