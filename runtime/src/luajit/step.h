// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Each entry into LuaJIT has one C frame, in which the interpreter, traces and their helpers all run. The
// stepper finds that frame, and notes the Lua frames that belong to it.
#pragma once
#include <stepper.h>

#define LUA_C_FRAME_BYTES 80
// A trace's spills, and the registers that are saved when it exits.
#define LUA_MAX_WORDS_BELOW 320
#define LUA_POINTER_MASK ((1ULL << 47) - 1)
#define LUA_FUNCTION_TAG 0x1fff7
#define LUA_FFI_CALLBACK 1
#define LUA_START_IN_TRACE 72

enum { LUA_BASE_REGISTER = 1 };
// In a C frame, and in a coroutine.
enum { LUA_RESULT_COUNT = 8, LUA_COROUTINE = 16, LUA_OUTER_C_FRAME = 32, LUA_LAST_C_FRAME = 80 };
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

// Finds the innermost Lua frame of an entry. The interpreter keeps it in dx, and in bp across a call that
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

GLOBAL int luajit_add_entry(u32 slot, u64 c_frame) {
    // Such an entry only catches the errors of a C function.
    if ((s32)user_word(c_frame + LUA_RESULT_COUNT) < 0)
        return STEPPED;
    int end = luajit_start_entry(slot, user_word(c_frame + LUA_COROUTINE)) ? GO_ON : END_INTERPRETER_CUT;
#pragma nounroll
    for (int frame = 0; frame < MAX_FRAMES && !end; frame++)
        end = luajit_add_frame(slot);
    return end ? end : END_TOO_DEEP;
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
    int end = luajit_add_entry(slot, c_frame);
    if (end != STEPPED)
        return end;
    ((struct lua_walk *)walk->scratch)->outer_c_frame = user_word(c_frame + LUA_OUTER_C_FRAME) & ~3ULL;
    leave_offset_rule(walk, SP, c_frame + LUA_C_FRAME_BYTES - walk->cursor.registers[SP],
                      X86_SAVED_AT_CFA | X86_SAVED_AT_CFA << 2);
    ((struct x86_rule *)&walk->found)->bx_offset = -24;
    return GO_ON;
}
