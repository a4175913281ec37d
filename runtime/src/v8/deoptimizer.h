// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// While a frame is deoptimised it is off the stack.
#pragma once
#include "frame.h"

#define V8_DEOPTIMIZER_BYTES 192
#define V8_MAX_FRAME_BYTES (1 << 20)

// The builtin has pushed the `Deoptimizer`. That has the frame's function and then, side by side, its
// caller's frame pointer and return address.
GLOBAL int v8_leave_deoptimizer(u32 slot, u64 pushed_at) {
    struct walk *walk = walk_of(slot);
    u64 deoptimizer;
    if (!walk || read_stack(&deoptimizer, 8, pushed_at))
        return END_NO_FRAME_POINTER;
    u64 sp = walk->cursor.registers[SP];
#pragma nounroll
    for (u64 offset = 0; offset < V8_DEOPTIMIZER_BYTES; offset += 8) {
        u64 caller[2];
        if (read_user(caller, sizeof(caller), deoptimizer + offset))
            break;
        if (caller[0] - sp < V8_MAX_FRAME_BYTES && caller[1] - sp > V8_MAX_FRAME_BYTES &&
            follows_call(without_signature(caller[1]))) {
            v8_add_function(slot, user_word(deoptimizer + 8), 0, V8_OBJECT_LIKELY);
            enter_caller_with(walk, caller[1], sp + 8, caller[0]);
            return STEPPED;
        }
    }
    return END_NO_FRAME_POINTER;
}
