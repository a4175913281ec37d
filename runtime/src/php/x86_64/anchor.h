// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// PHP runs each script under a `setjmp`, to which a fatal error returns. A walk that fails resumes there.
#pragma once
#include <stepper.h>

#define GLIBC_POINTER_GUARD 0x30
#define GLIBC_POINTER_ROTATION 17

INLINE u64 php_saved_pointer(const struct php_layout *php, u64 word, u64 guard) {
    return php->uses_musl ? word
                          : (word >> GLIBC_POINTER_ROTATION | word << (64 - GLIBC_POINTER_ROTATION)) ^ guard;
}

GLOBAL int php_anchor(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk || walk->sample.tid != walk->sample.pid)
        return 0;
    const struct php_layout *php = LAYOUT(walk, php_layout);
    struct {
        u64 bx, bp, others[4], sp, pc;
    } saved;
    if (read_user(&saved, sizeof(saved), user_word(php->globals + PHP_BAILOUT)))
        return 0;
    u64 guard = user_word(walk->thread_pointer + GLIBC_POINTER_GUARD);
    walk->anchor =
        (struct anchor){php_saved_pointer(php, saved.pc, guard), php_saved_pointer(php, saved.sp, guard),
                        php_saved_pointer(php, saved.bp, guard), 0};
    return 1;
}
