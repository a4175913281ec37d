// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// .NET's code keeps frame pointers, with two exceptions. Stubs and small methods do not, and their next
// instructions show how large their frame is. And the optimized code that takes over in a loop saves the
// pointer of its method's caller, so the chain leads past the method's first frame.
#pragma once
#include <stepper.h>

#define DOTNET_MAX_FRAME_WORDS 1024
// What the runtime sets a loop's counter to before it replaces the method.
#define DOTNET_FRESH_COUNTER 1000
#define DOTNET_RETURN 0xc3
#define DOTNET_TRAP 0xcc

// Any other kind of frame is its size.
enum { DOTNET_HAS_POINTER = 1, DOTNET_AT_PATCHPOINT, DOTNET_THROWS };

// A `switch` adds up its target just before it jumps through a register, and a stub does not.
GLOBAL int dotnet_is_switch(u64 after_jump) {
    u64 code = user_word(after_jump - 8);
    return (u8)(code >> ((u8)(code >> 40) == 0x41 ? 24 : 32)) == 0x03;
}

// Gives the size of a frame without a pointer, or 0. Such code never touches bp.
INLINE int dotnet_size_of_frame(u32 slot, struct walk *walk) {
    const struct lookahead *ahead = LOOKAHEAD(walk);
    int verdict = look_ahead(slot, 0, ~0ULL, INSTRUCTIONS_AHEAD, 1);
    u64 bytes = ahead->registers[R_SP] - walk->cursor.registers[SP];
    bool may_stay = verdict == AHEAD_JUMPS_INDIRECTLY && !ahead->instruction.is_memory && !bytes &&
                    dotnet_is_switch(ahead->pc);
    if (verdict < AHEAD_BUILDS_FRAME || may_stay || ahead->pops_fp || ahead->uses_bp || bytes >> 16 ||
        (!bytes && walk->cursor.after_call))
        return 0;
    // A call that does not return can be followed by the next method.
    return follows_call(ahead->top) ? bytes + 8 : 0;
}

INLINE bool dotnet_ends_in_throw(const struct lookahead *ahead) {
    return ahead->instruction.opcode == DOTNET_TRAP && !ahead->uses_bp && !ahead->pops_fp;
}

// A method that only throws has no return to show its frame, and has pushed at most a few registers.
GLOBAL int dotnet_size_of_thrower(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    u64 sp = walk->cursor.registers[SP], below_frame_pointer = walk->cursor.registers[BP] - sp;
    if (below_frame_pointer >= 16 && follows_call(word_on_stack(slot, sp + 8)))
        return 16;
    return below_frame_pointer >= 32 && follows_call(word_on_stack(slot, sp + 24)) ? 32 : 0;
}

// `jg past; lea di, [bp + counter]; mov si, offset; call`, with an offset from bp of one byte or four.
GLOBAL int dotnet_kind_of_call(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk || !read_object(walk, walk->cursor.pc - 19, 19))
        return DOTNET_HAS_POINTER;
    wake_if_new(walk, mix(walk->cursor.pc, IN_OBJECT(u64, 11)));
    bool counts = (IN_OBJECT(u64, 3) & 0xffffffffff) == 0x7d8d480e7f ||
                  (IN_OBJECT(u64, 0) & 0xffffffffff) == 0xbd8d48117f;
    int kind = counts && walk->object[9] == 0xbe && walk->object[14] == 0xe8
                   ? DOTNET_AT_PATCHPOINT
                   : dotnet_size_of_frame(slot, walk);
    if (!kind)
        kind = dotnet_ends_in_throw(LOOKAHEAD(walk)) ? DOTNET_THROWS : DOTNET_HAS_POINTER;
    note_call_site(walk, kind, 0, 0);
    return kind;
}

// Points bp to the first frame of the method, if that is at `address`. Old copies of bp can lie below it.
// While the runtime decides whether to replace the method, bp points there already.
GLOBAL int dotnet_finds_frame(u32 slot, u64 address, s64 counter_offset) {
    struct walk *walk = walk_of(slot);
    if (!walk || address >= walk->cursor.registers[BP])
        return 1;
    if (word_on_stack(slot, address) != walk->cursor.registers[BP] ||
        (u32)word_on_stack(slot, address + counter_offset) != DOTNET_FRESH_COUNTER)
        return 0;
    walk->cursor.registers[BP] = address;
    return 1;
}

GLOBAL int dotnet_kind_of_interrupted(u32 slot) {
    struct walk *walk = walk_of(slot);
    int bytes = walk ? dotnet_size_of_frame(slot, walk) : 0;
    if (!walk || bytes)
        return bytes;
    // The return of a short method shows where its frame is, also while bp does not point there yet.
    const struct lookahead *ahead = LOOKAHEAD(walk);
    if (ahead->instruction.opcode == DOTNET_RETURN && ahead->pops_fp && !ahead->sp_at_call &&
        follows_call(ahead->top)) {
        walk->cursor.registers[BP] = ahead->registers[R_SP] - 8;
        return DOTNET_HAS_POINTER;
    }
    bool throws = dotnet_ends_in_throw(ahead);
    // A prologue pushes bp first, and points it there last.
    look_ahead(slot, 0, 0, FEW_INSTRUCTIONS_AHEAD, 0);
    if (!LOOKAHEAD(walk)->pops_fp && LOOKAHEAD(walk)->registers[R_BP] - walk->cursor.registers[SP] < 64)
        walk->cursor.registers[BP] = LOOKAHEAD(walk)->registers[R_BP];
    return throws ? DOTNET_THROWS : DOTNET_HAS_POINTER;
}

GLOBAL int dotnet_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    u32 kind = notes_in(&walk->found)[0];
    walk->found = (struct rule){.kind = RULE_KIND_FRAME_POINTER};
    if (!walk->cursor.after_call)
        kind = dotnet_kind_of_interrupted(slot);
    else if (!kind)
        kind = dotnet_kind_of_call(slot);
    bool is_guess = kind == DOTNET_THROWS;
    if (is_guess)
        kind = dotnet_size_of_thrower(slot);
    if (kind > DOTNET_AT_PATCHPOINT) {
        // User space checks that each method without a pointer has been known as one.
        add_raw_frame(walk, 0, is_guess, 0);
        leave_offset_rule(walk, SP, kind, X86_SAVED_LOST << 2);
    }
    if (kind != DOTNET_AT_PATCHPOINT)
        return GO_ON;
    u64 address = walk->cursor.registers[SP];
    u64 lea = user_word(walk->cursor.pc - 18);
    s64 counter_offset = (u8)(lea >> 24) == 0xbd ? (s64)lea >> 32 : (s64)lea >> 56;
#pragma nounroll
    for (int word = 0; word < DOTNET_MAX_FRAME_WORDS; word++, address += 8)
        if (dotnet_finds_frame(slot, address, counter_offset))
            return GO_ON;
    return END_NO_FRAME_POINTER;
}
