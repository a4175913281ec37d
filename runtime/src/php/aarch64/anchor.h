// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// PHP runs each script under a `setjmp`, to which a fatal error returns. A walk that fails resumes there.
#pragma once
#include <stepper.h>

// x19 to x28 come first.
#define PHP_FRAME_IN_JUMP_BUFFER 80

GLOBAL int php_anchor(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk || walk->sample.tid != walk->sample.pid)
        return 0;
    const struct php_layout *php = LAYOUT(walk, php_layout);
    struct {
        u64 fp, pc, unused, sp;
    } saved;
    if (read_user(&saved, sizeof(saved), user_word(php->globals + PHP_BAILOUT) + PHP_FRAME_IN_JUMP_BUFFER))
        return 0;
    // glibc hides pc and sp under one secret. The frame's record is at most a few words above sp.
    u64 below = 0;
#pragma nounroll
    for (; !php->uses_musl && below < 256; below += 16)
        if (follows_call(saved.pc ^ saved.sp ^ (saved.fp - below)))
            break;
    u64 secret = php->uses_musl ? 0 : saved.sp ^ (saved.fp - below);
    if (below < 256)
        walk->anchor = (struct anchor){without_signature(saved.pc ^ secret), saved.sp ^ secret, saved.fp, 0};
    return 1;
}
