// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The frames of HotSpot's interpreter on x86-64.
#pragma once
#include "code_cache.h"

// How far below bp.
enum { SENDER_SP_SLOT = 8, METHOD_SLOT = 24 };
// By DWARF number. The second holds the caller's sp until the frame is built.
enum { METHOD_REGISTER = 3, BYTECODE_REGISTER = 13 };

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

// Steps an interrupted method whose frame is not built yet, or is gone. Otherwise it gives `GO_ON`.
INLINE int hotspot_step_frameless_method(u32 slot, struct walk *walk) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    const u64 *registers = walk->cursor.registers;
    int verdict = look_ahead(slot, HOTSPOT(walk)->interpreter_start, HOTSPOT(walk)->interpreter_end,
                             INSTRUCTIONS_AHEAD, 0);
    u8 through = verdict == AHEAD_JUMPS_INDIRECTLY ? jump_register(ahead) : NO_REGISTER;
    u64 pc = ahead->top;
    u64 sp = ahead->loaded_sp;
    if (verdict == AHEAD_BUILDS_FRAME)
        sp = registers[BYTECODE_REGISTER];
    else if (!sp && (through == R_13 || through == R_DI))
        sp = ahead->registers[R_SP];
    if (through != NO_REGISTER)
        pc = ahead->registers[through % 16];
    if (ahead->pops_bp || !sp || !hotspot_is_return_address(slot, pc))
        return GO_ON;
    if (sp != registers[BYTECODE_REGISTER] || !hotspot_add_method(slot, registers[METHOD_REGISTER], 0, 0))
        add_raw_frame(walk, HOTSPOT_OBJECT_INTERPRETED, 0, 0);
    enter_caller_with(walk, pc, sp, registers[BP]);
    return STEPPED;
}

INLINE int hotspot_step_interpreter(u32 slot, struct walk *walk) {
    bool is_interrupted = !walk->cursor.after_call;
    if (is_interrupted && hotspot_step_frameless_method(slot, walk))
        return STEPPED;
    const u64 *registers = walk->cursor.registers;
    u64 bp = registers[BP];
    u64 built = bp - registers[SP];
    u64 bytecode_slot = HOTSPOT(walk)->offsets.bytecode_pointer;
    if (!has_frame_pointer(walk) || !read_frame(walk, bp - bytecode_slot, bytecode_slot + 16))
        return END_NO_FRAME_POINTER;
    u64 method =
        built < METHOD_SLOT ? registers[METHOD_REGISTER] : IN_OBJECT(u64, bytecode_slot - METHOD_SLOT);
    u64 sp = built ? IN_OBJECT(u64, bytecode_slot - SENDER_SP_SLOT) : registers[BYTECODE_REGISTER];
    u64 caller_bp = IN_OBJECT(u64, bytecode_slot);
    u64 pc = IN_OBJECT(u64, bytecode_slot + 8);
    if (!hotspot_add_method(slot, method, IN_OBJECT(u64, 0),
                            is_interrupted ? registers[BYTECODE_REGISTER] : 0))
        return END_BAD_FRAME;
    return hotspot_enter(walk, pc, sp, caller_bp) ? STEPPED : END_BAD_FRAME;
}
