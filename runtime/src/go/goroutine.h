// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
#pragma once
#include <stepper.h>

#define M_IN_G 48

// Gives the user's `g`, or 0. The running one may be the scheduler's or a signal handler's.
INLINE u64 go_goroutine(const struct walk *walk, s32 g_from_thread, u64 current_g_in_m) {
    u64 g = user_word(walk->thread_pointer + g_from_thread);
    u64 m = g ? user_word(g + M_IN_G) : 0;
    return m ? user_word(m + current_g_in_m) : 0;
}
