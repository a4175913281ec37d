// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
#pragma once
#include <stepper.h>

#define M_IN_G 48
#define GO_G_REGISTER 28
// What `UNDEF` has been on arm64.
#define GO_UNDEFINED(word) ((word) == 0 || (word) == 0xbea71700)

// On arm64 only a program with cgo has it in a thread-local variable, and C may use its register for
// anything.
INLINE u64 go_running(const struct walk *walk, s32 g_from_thread) {
#ifdef ARCH_aarch64
    u64 g = walk->cursor.registers[GO_G_REGISTER], m = user_word(g + M_IN_G);
    if (m && user_word(user_word(m) + M_IN_G) == m)
        return g;
#endif
    return user_word(walk->thread_pointer + g_from_thread);
}

// Gives the user's `g`, or 0. The running one may be the scheduler's or a signal handler's.
INLINE u64 go_goroutine(const struct walk *walk, s32 g_from_thread, u64 current_g_in_m) {
    u64 g = go_running(walk, g_from_thread);
    u64 m = g ? user_word(g + M_IN_G) : 0;
    return m ? user_word(m + current_g_in_m) : 0;
}
