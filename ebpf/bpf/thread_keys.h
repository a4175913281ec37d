// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What `pthread_getspecific` gives.
#pragma once
#include "memory.h"

#define GLIBC_KEY_BLOCKS 0x510
#define GLIBC_KEYS_PER_BLOCK 32
#define MUSL_KEYS 0x80

INLINE u64 thread_specific(u64 thread_pointer, u64 key, bool uses_musl) {
    if (uses_musl)
        return user_word(user_word(thread_pointer + MUSL_KEYS) + 8 * key);
    u64 block = user_word(thread_pointer + GLIBC_KEY_BLOCKS + key / GLIBC_KEYS_PER_BLOCK * 8);
    return block ? user_word(block + key % GLIBC_KEYS_PER_BLOCK * 16 + 8) : 0;
}
