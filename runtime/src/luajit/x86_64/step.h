// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// LuaJIT on x86-64, where the interpreter and traces use bp as any other register.
#pragma once
#include "../frames.h"

#define LUA_C_FRAME_BYTES 80
// A trace's spills, and the registers that are saved when it exits.
#define LUA_MAX_WORDS_BELOW 320
#define LUA_START_IN_TRACE 72

enum { LUA_BASE_REGISTER = 1 };
// In a C frame.
enum { LUA_RESULT_COUNT = 8, LUA_COROUTINE = 16, LUA_OUTER_C_FRAME = 32 };
// Gives 1 if a C frame is at `address`, and -1 if the interpreter is building or leaving one there.
GLOBAL int luajit_look_at(u32 slot, u64 address) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return -1;
    u64 word = word_on_stack(slot, address);
    const struct luajit_layout *lua = LAYOUT(walk, luajit_layout);
    if (address == ((struct lua_walk *)walk->scratch)->outer_c_frame)
        return 1;
    bool is_in_interpreter = word - lua->interpreter_start < lua->interpreter_end - lua->interpreter_start;
    bool returns_to_c = !is_in_interpreter && word - lua->text_start < lua->text_end - lua->text_start;
    word = word_on_stack(slot, address + LUA_COROUTINE);
    if (word >> 16 && !(word & 7) && (user_word(word + LUA_LAST_C_FRAME) & ~3ULL) == address)
        return 1;
    return -(returns_to_c && !is_generated_code(walk) && !walk->cursor.after_call &&
             address - walk->cursor.registers[SP] < LUA_C_FRAME_BYTES);
}

// The interpreter keeps the frame in dx, and in bp across a call that
// does not store it.
GLOBAL int luajit_start_entry(u32 slot, u64 address) {
    struct walk *walk = walk_of(slot);
    struct lua_coroutine coroutine;
    if (!walk || read_user(&coroutine, sizeof(coroutine), address))
        return 0;
    const struct luajit_layout *lua = LAYOUT(walk, luajit_layout);
    const u64 *registers = walk->cursor.registers;
    struct lua_walk *state = (void *)walk->scratch;
    state->instruction = registers[BX], state->is_sure = 0;
    if (address == state->coroutine)
        return 1;
    u64 in_trace = state->coroutine ? 0 : user_word(coroutine.global + lua->trace_base);
    u64 bytes = coroutine.stack_end - coroutine.stack;
    state->coroutine = address, state->is_innermost = !walk->cursor.after_call;
    if (in_trace) {
        u32 number = user_word(coroutine.global + lua->trace_number);
        u64 trace = user_word(user_word(coroutine.global + lua->traces) + 8ULL * number);
        state->base = in_trace, state->instruction = user_word(trace + LUA_START_IN_TRACE) + 4;
    } else if (state->is_innermost && registers[LUA_BASE_REGISTER] - coroutine.stack < bytes) {
        state->base = registers[LUA_BASE_REGISTER];
    } else {
        state->base = registers[BP] - coroutine.stack < bytes ? registers[BP] : coroutine.base;
    }
    return 1;
}

// Before an entry is linked to its coroutine and after it has been unlinked, it runs no Lua frame.
GLOBAL int luajit_leave_empty_entry(u32 slot, u64 return_address_at) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    const struct lookahead *ahead = LOOKAHEAD(walk);
    int verdict = look_ahead(slot, 0, ~0ULL, FEW_INSTRUCTIONS_AHEAD, 0);
    if (verdict == AHEAD_RETURNS || verdict == AHEAD_BUILDS_FRAME) {
        enter_caller_with(walk, ahead->top, ahead->registers[R_SP] + 8, ahead->registers[R_BP]);
        return STEPPED;
    }
    if (return_address_at + 8 != ahead->registers[R_SP] + LUA_C_FRAME_BYTES)
        return END_NO_RULE;
    leave_offset_rule(walk, SP, return_address_at + 8 - walk->cursor.registers[SP],
                      X86_SAVED_LOST | X86_SAVED_LOST << 2);
    return GO_ON;
}

GLOBAL int luajit_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk || !IS_AT_THE_SAMPLE)
        return END_BEYOND_COPY;
    u64 c_frame = walk->cursor.registers[SP] - 8;
    int verdict = 0;
#pragma nounroll
    for (int word = 0; word < LUA_MAX_WORDS_BELOW && !verdict; word++)
        verdict = luajit_look_at(slot, c_frame += 8);
    if (verdict <= 0)
        return verdict ? luajit_leave_empty_entry(slot, c_frame) : END_NO_RULE;
    // Other generated code, such as that of a regular expression, has native callers in between.
    u64 global = is_generated_code(walk) ? user_word(word_on_stack(slot, c_frame + LUA_COROUTINE) + 16) : 0;
    if (global && !user_word(global + LAYOUT(walk, luajit_layout)->trace_base))
        return END_NO_RULE;
    int end =
        luajit_add_entry(slot, user_word(c_frame + LUA_RESULT_COUNT), user_word(c_frame + LUA_COROUTINE));
    if (end != STEPPED)
        return end;
    ((struct lua_walk *)walk->scratch)->outer_c_frame = user_word(c_frame + LUA_OUTER_C_FRAME) & ~3ULL;
    leave_offset_rule(walk, SP, c_frame + LUA_C_FRAME_BYTES - walk->cursor.registers[SP],
                      X86_SAVED_AT_CFA | X86_SAVED_AT_CFA << 2);
    ((struct x86_rule *)&walk->found)->bx_offset = -24;
    return GO_ON;
}
