// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What `pthread_self` and `pthread_getspecific` give.
#pragma once
#include "memory.h"

#ifdef ARCH_x86_64
#define GLIBC_THREAD(walk) ((walk)->thread_pointer)
#define GLIBC_FIRST_KEYS 0x310
#define MUSL_THREAD(walk) ((walk)->thread_pointer)
#define MUSL_KEYS 0x80
#else
#define GLIBC_THREAD(walk) ((walk)->glibc_thread)
#define GLIBC_FIRST_KEYS 0x110
#define MUSL_THREAD(walk) ((walk)->thread_pointer - 200)
#define MUSL_KEYS 0x70
#endif
#define GLIBC_KEYS_PER_BLOCK 32
#define GLIBC_KEY_BLOCKS (GLIBC_FIRST_KEYS + 16 * GLIBC_KEYS_PER_BLOCK)

INLINE u64 thread_specific(const struct walk *walk, u64 key, bool uses_musl) {
    if (uses_musl)
        return user_word(user_word(MUSL_THREAD(walk) + MUSL_KEYS) + 8 * key);
    u64 block = user_word(GLIBC_THREAD(walk) + GLIBC_KEY_BLOCKS + key / GLIBC_KEYS_PER_BLOCK * 8);
    return block ? user_word(block + key % GLIBC_KEYS_PER_BLOCK * 16 + 8) : 0;
}
