// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// LuaJIT on arm64, where the interpreter and traces leave the frame pointer at the end of their C frame.
#pragma once
#include "../frames.h"

#define LUA_BELOW_RECORD 192
enum { LUA_BASE_REGISTER = 19, LUA_INSTRUCTION_REGISTER = 21 };

struct lua_c_frame {
    u64 outer, saved_instruction, coroutine, unused[2], result_count;
};

// A trace does not tell where it is.
GLOBAL int luajit_start_entry(u32 slot, u64 address) {
    struct walk *walk = walk_of(slot);
    struct lua_coroutine coroutine;
    if (!walk || read_user(&coroutine, sizeof(coroutine), address))
        return 0;
    struct lua_walk *state = (void *)walk->scratch;
    state->is_sure = 0;
    if (address == state->coroutine)
        return 1;
    u64 in_trace =
        state->coroutine ? 0 : user_word(coroutine.global + LAYOUT(walk, luajit_layout)->trace_base);
    u64 base = is_known(walk, LUA_BASE_REGISTER) ? walk->cursor.registers[LUA_BASE_REGISTER] : 0;
    state->coroutine = address, state->is_innermost = !walk->cursor.after_call;
    if (in_trace)
        state->base = in_trace, state->instruction = 0;
    else
        state->base = base - coroutine.stack < coroutine.stack_end - coroutine.stack ? base : coroutine.base;
    return 1;
}

GLOBAL int luajit_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk || !IS_AT_THE_SAMPLE)
        return END_BEYOND_COPY;
    struct lua_walk *state = (void *)walk->scratch;
    bool is_generated = is_generated_code(walk);
    if (!is_generated && !walk->cursor.after_call) {
        int verdict = look_ahead(slot, 0, ~0ULL, FEW_INSTRUCTIONS_AHEAD, 0);
        if ((verdict == AHEAD_RETURNS || verdict == AHEAD_BUILDS_FRAME) && leave_ahead(walk))
            return STEPPED;
    }
    u64 address = walk->cursor.registers[FP] - LUA_BELOW_RECORD;
    struct lua_c_frame frame;
    if (!has_frame_pointer(walk) || read_stack(&frame, sizeof(frame), address))
        return END_NO_RULE;
    bool is_linked =
        address == state->outer_c_frame || (user_word(frame.coroutine + LUA_LAST_C_FRAME) & ~3ULL) == address;
    // Other generated code, such as that of a regular expression, has native callers in between.
    if (is_generated &&
        (!is_linked || !user_word(user_word(frame.coroutine + 16) + LAYOUT(walk, luajit_layout)->trace_base)))
        return END_NO_RULE;
    // Before an entry is linked to its coroutine and after it has been unlinked, it runs no Lua frame.
    if (is_linked) {
        state->instruction = walk->cursor.after_call ? frame.saved_instruction
                                                     : walk->cursor.registers[LUA_INSTRUCTION_REGISTER];
        state->outer_c_frame = frame.outer & ~3ULL;
        int end = luajit_add_entry(slot, frame.result_count, frame.coroutine);
        if (end != STEPPED)
            return end;
    }
    leave_record_rule(walk, -2, -3);
    return GO_ON;
}
