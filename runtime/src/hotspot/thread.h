// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Finds the VM's `Thread` of the running thread.
#pragma once
#include <layouts.h>
#include <thread_keys.h>

#define FIRST_KEYS 32

GLOBAL u64 hotspot_thread_under(u32 slot, u64 key_at, u64 stack_base) {
    struct walk *walk = walk_of(slot);
    u64 thread = user_word(key_at);
    u64 base_and_size[2];
    if (!walk || !thread)
        return 0;
    read_user(base_and_size, sizeof(base_and_size), thread + stack_base);
    return base_and_size[0] - walk->cursor.registers[SP] < base_and_size[1] && !(base_and_size[1] >> 32)
               ? thread
               : 0;
}

// It is under one of the first keys. The bounds of the stack, which it holds, tell which.
INLINE u64 hotspot_thread(u32 slot, const struct walk *walk, u64 stack_base) {
    u64 of_musl = user_word(MUSL_THREAD(walk) + MUSL_KEYS), thread = 0;
#pragma nounroll
    for (u64 key = 0; key < FIRST_KEYS && !thread; key++) {
        thread = hotspot_thread_under(slot, GLIBC_THREAD(walk) + GLIBC_FIRST_KEYS + 16 * key + 8, stack_base);
        if (!thread && of_musl)
            thread = hotspot_thread_under(slot, of_musl + 8 * key, stack_base);
    }
    return thread;
}
