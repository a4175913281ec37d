// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Finds the state of the running thread.
#pragma once
#include <chain.h>
#include <thread_keys.h>

// Python's id of a thread is that of the C library, which rules out whatever else a guess may lead to.
INLINE u64 python_if_own(const struct walk *walk, u64 thread_id, u64 state) {
    u64 id = state ? user_word(state + thread_id) : 0;
    // NOLINTNEXTLINE(misc-redundant-expression): They differ on arm64.
    return id && (id == GLIBC_THREAD(walk) || id == MUSL_THREAD(walk)) ? state : 0;
}

// Takes the variable that stays set while the thread has released the GIL.
INLINE u64 python_thread_state(const struct walk *walk, u64 key, const struct tls_place *variable,
                               u64 thread_id, bool may_use_musl) {
    if (variable->kind)
        return python_if_own(walk, thread_id, user_word(tls_address(variable, walk->thread_pointer)));
    u64 state = python_if_own(walk, thread_id, thread_specific(walk, key, 0));
    // musl moved its array in 1.2.2.
#pragma nounroll
    for (u64 place = MUSL_KEYS; !state && may_use_musl && place <= MUSL_KEYS + 16; place += 8)
        state = python_if_own(walk, thread_id, user_word(user_word(MUSL_THREAD(walk) + place) + 8 * key));
    return state;
}
