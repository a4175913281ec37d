// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// A frame of V8, which is the same on each architecture.
#pragma once
#include "function.h"

#define V8_MAX_BYTECODE_BYTES (1 << 20)
#define V8_FRAME(slot) IN_OBJECT(u64, V8_BYTECODE_OFFSET_SLOT - (slot))
enum { V8_FUNCTION_DATA = 8, V8_INSTANCE_TYPE = 12 };

INLINE bool v8_read_frame(struct walk *walk) {
    return has_frame_pointer(walk) && read_frame(walk, walk->cursor.registers[FP] - V8_BYTECODE_OFFSET_SLOT,
                                                 V8_BYTECODE_OFFSET_SLOT + 16);
}

// A bytecode handler keeps the offset in a register, and the frame has that of its last call.
INLINE void v8_note_offset(struct walk *walk, u64 bytecode, u64 offset) {
    if (bytecode == V8_FRAME(V8_BYTECODE_SLOT) && offset < V8_MAX_BYTECODE_BYTES)
        V8_WALK(walk)->live_offset = offset;
}

// For the raw frame, as `V8Object` says.
INLINE u64 v8_take_position(struct walk *walk, bool is_generated) {
    u64 position = V8_FRAME(V8_BYTECODE_OFFSET_SLOT) >> 32;
    if (V8_WALK(walk)->live_offset)
        position = V8_WALK(walk)->live_offset;
    V8_WALK(walk)->live_offset = 0;
    return is_generated
               ? mix(0, user_word((walk->cursor.pc - walk->cursor.after_call) & ~(V8_BLOCK_BYTES - 1ULL)))
               : position;
}

// Adds the function of the frame that has been read.
INLINE void v8_add_frame(u32 slot, struct walk *walk, u32 position, u32 flags) {
    u64 function = V8_FRAME(V8_FUNCTION_SLOT);
    u32 kind = V8_OBJECT_FUNCTION;
    // By now the collector may have moved the function, and put another in its place. Bytecode seldom moves.
    if (READS_LATE) {
        const struct v8_layout *v8 = LAYOUT(walk, v8_layout);
        u64 bytecode = V8_FRAME(V8_BYTECODE_SLOT);
        u64 data = user_word(user_word(function - 1 + v8->function_shared) - 1 + V8_FUNCTION_DATA);
        bool is_bytecode =
            (u16)user_word(user_word(bytecode - 1) - 1 + V8_INSTANCE_TYPE) == v8->bytecode_type;
        bool seems_interpreted = bytecode % 8 == 1 && !(u32)V8_FRAME(V8_BYTECODE_OFFSET_SLOT);
        if (!is_bytecode && flags)
            kind = V8_OBJECT_LIKELY;
        else if (!is_bytecode && !seems_interpreted)
            return;
        else if (data != bytecode && user_word(data - 1 + v8->baseline_bytecode) != bytecode)
            function = 0;
    }
    v8_add_function(slot, function, position, kind | flags);
}

// Tells whether the frame that has been read is WebAssembly's.
INLINE bool v8_add_wasm(struct walk *walk, u32 position, bool is_frameless) {
    if (V8_FRAME(V8_MARKER_SLOT) != 2ULL * LAYOUT(walk, v8_layout)->wasm_frame)
        return 0;
    add_raw_frame(walk, (V8_FRAME(V8_FUNCTION_SLOT) & ~7ULL) | V8_OBJECT_WASM | V8_GENERATED, position,
                  is_frameless);
    return 1;
}
