// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Tells which method an interpreted frame runs.
#pragma once
#include "code_cache.h"

// How far below the frame pointer.
enum { SENDER_SP_SLOT = 8, METHOD_SLOT = 24 };

// Adds the raw frame of a method. `method.rs` works out the same check.
GLOBAL int hotspot_add_method(u32 slot, u64 method, u64 saved_bytecode, u64 live_bytecode) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct hotspot_offsets *offsets = &HOTSPOT(walk)->offsets;
    struct hotspot_walk *state = (void *)walk->scratch;
    u64 constant = method % 8 ? 0 : user_word(method + offsets->method_const);
    if (!read_object(walk, constant, offsets->const_method_bytes))
        return 0;
    u64 pool = IN_OBJECT(u64, offsets->const_method_pool);
    // After a class is unloaded, the next one can get all of its addresses. Its name has a random hash.
    // A class from the shared archive is never unloaded, and its name may be in a page that is not mapped
    // yet.
    if (pool != state->last_pool) {
        u64 name = user_word(user_word(pool + offsets->pool_holder) + offsets->klass_name);
        u16 hash;
        bool is_read = !read_user(&hash, sizeof(hash), name + offsets->symbol_hash);
        state->last_pool = pool;
        state->last_class_hash =
            mix(is_read ? mix(mix(0, name), hash) : 0, user_word(pool + offsets->pool_length));
    }
    u64 code_size = IN_OBJECT(u16, offsets->const_method_code_size);
    u32 check = mix(mix(state->last_class_hash, constant),
                    code_size << 16 | IN_OBJECT(u16, offsets->const_method_name));
    u64 code = constant + offsets->const_method_bytes;
    u64 index = (live_bytecode - code < code_size ? live_bytecode : saved_bytecode) - code;
    add_raw_frame(walk, method | HOTSPOT_OBJECT_INTERPRETED, index < code_size ? index : 0, check);
    wake_if_new(walk, check);
    return 1;
}
