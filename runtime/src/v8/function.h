// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Tells which function a frame of V8 runs, in a way that outlasts the collector's moves.
#pragma once
#include <stepper.h>

// How far below bp.
enum { V8_MARKER_SLOT = 8, V8_FUNCTION_SLOT = 16, V8_BYTECODE_SLOT = 32, V8_BYTECODE_OFFSET_SLOT = 40 };

struct v8_walk {
    u64 last_script;
    u64 last_script_id;
    u64 check;
    // Of the interpreted frame whose handler was interrupted, or 0.
    u64 live_offset;
};
_Static_assert(sizeof(struct v8_walk) <= sizeof(((struct walk *)0)->scratch), "room for the state");

#define V8_WALK(walk) ((struct v8_walk *)(walk)->scratch)

// Gives the `SharedFunctionInfo` of a `JSFunction` or 0, and leaves its check. `function.rs` works out the
// same.
GLOBAL u64 v8_identify(u32 slot, u64 function) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct v8_layout *v8 = LAYOUT(walk, v8_layout);
    struct v8_walk *state = V8_WALK(walk);
    u64 shared = function % 8 == 1 ? user_word(function - 1 + v8->function_shared) - 1 : 1;
    state->check = 0;
    if (shared % 8 || !read_object(walk, shared, v8->shared_literal_id + 4))
        return 0;
    u64 script = IN_OBJECT(u64, v8->shared_script);
    if (script != state->last_script) {
        state->last_script = script;
        state->last_script_id = user_word(script - 1 + v8->script_id);
    }
    state->check = mix(mix(mix(mix(0, script), state->last_script_id), IN_OBJECT(u64, v8->shared_name)),
                       IN_OBJECT(u32, v8->shared_literal_id));
    return shared;
}

GLOBAL int v8_add_function(u32 slot, u64 function, u32 position, u32 kind) {
    u64 shared = v8_identify(slot, function);
    struct walk *walk = walk_of(slot);
    if (walk) {
        add_raw_frame(walk, shared | kind, position, V8_WALK(walk)->check);
        wake_if_new(walk, V8_WALK(walk)->check);
    }
    return 0;
}
