// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Each entry into LuaJIT has one C frame, in which the interpreter, traces and their helpers all run. The
// stepper finds that frame, and these note the Lua frames that belong to it.
#pragma once
#include <stepper.h>

#define LUA_POINTER_MASK ((1ULL << 47) - 1)
#define LUA_FUNCTION_TAG 0x1fff7
#define LUA_FFI_CALLBACK 1
// In a coroutine.
#define LUA_LAST_C_FRAME 80

// The low bits of a frame's link to its caller. Without any of the lowest two, it is a return address.
enum { LUA_FROM_C = 1, LUA_CONTINUATION = 2, LUA_VARARG = 3, LUA_FROM_PROTECTED_C = 5 };

struct lua_coroutine {
    u64 header[2], global, unused, base, top, stack_end, stack;
};

struct lua_walk {
    // Where the last entry has left off.
    u64 coroutine, outer_c_frame, base;
    u64 instruction;
    // Whether the frame at `base` must be running that instruction.
    u64 is_sure;
    u64 is_innermost;
};
_Static_assert(sizeof(struct lua_walk) <= sizeof(((struct walk *)0)->scratch), "room for the state");

// Gives false if the function is not running the instruction that it must be.
GLOBAL int luajit_add_function(u32 slot, u64 value) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct lua_walk *state = (void *)walk->scratch;
    struct {
        u8 header[10], native_id, rest[21];
        u64 bytecode;
    } function;
    // A function that returns writes its results over itself.
    if (value >> 47 != LUA_FUNCTION_TAG || read_user(&function, sizeof(function), value & LUA_POINTER_MASK))
        return state->is_innermost;
    if (function.native_id)
        return 1;
    u64 prototype = function.bytecode - LUA_PROTOTYPE_BYTES,
        position = (state->instruction - function.bytecode) / 4;
    if (!read_object(walk, prototype, LUA_PROTOTYPE_BYTES))
        return 0;
    u32 count = IN_OBJECT(u32, LUA_BYTECODE_COUNT);
    if (position > count && state->is_sure)
        return 0;
    // `read` in `names.rs` has the same.
    u32 check =
        mix(mix(user_word(IN_OBJECT(u64, LUA_CHUNK_NAME) + LUA_HASH), IN_OBJECT(u64, LUA_FIRST_LINE)), count);
    add_raw_frame(walk, prototype, position > count ? 0 : position, check);
    wake_if_new(walk, check);
    return 1;
}

// Notes the frame at `base` and goes to its caller. Gives `STEPPED` if that is C.
GLOBAL int luajit_add_frame(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_INTERPRETER_CUT;
    struct lua_walk *state = (void *)walk->scratch;
    struct {
        u64 continuation, instruction, function, link;
    } frame;
    if (read_user(&frame, sizeof(frame), state->base - sizeof(frame)) || !frame.link)
        return END_INTERPRETER_CUT;
    u64 kind = frame.link & 7;
    if (kind != LUA_VARARG) {
        if (!luajit_add_function(slot, frame.function))
            return END_INTERPRETER_CUT;
        state->is_innermost = 0;
        state->is_sure = !(kind & 3);
        state->instruction = kind == LUA_CONTINUATION ? frame.instruction : frame.link;
    }
    // The operand of a call says how far the caller's frame is.
    state->base -= kind & 3 ? frame.link & ~7ULL : 16 + 8 * (user_word(frame.link - 4) >> 8 & 255);
    bool is_callback = kind == LUA_CONTINUATION && frame.continuation == LUA_FFI_CALLBACK;
    return kind == LUA_FROM_C || kind == LUA_FROM_PROTECTED_C || is_callback ? STEPPED : GO_ON;
}

// Finds the innermost Lua frame of an entry, which depends on the architecture.
GLOBAL int luajit_start_entry(u32 slot, u64 address);

GLOBAL int luajit_add_entry(u32 slot, u64 result_count, u64 coroutine) {
    // Such an entry only catches the errors of a C function.
    if ((s32)result_count < 0)
        return STEPPED;
    int end = luajit_start_entry(slot, coroutine) ? GO_ON : END_INTERPRETER_CUT;
#pragma nounroll
    for (int frame = 0; frame < MAX_FRAMES && !end; frame++)
        end = luajit_add_frame(slot);
    return end ? end : END_TOO_DEEP;
}
