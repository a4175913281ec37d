// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The step from an x86-64 frame to its caller's.
#pragma once
#include "memory.h"

enum { AX = 0, BX = 3, BP = 6, FP = BP, SP = 7 };
// Offsets in the `ucontext` that the kernel pushes for a signal handler.
enum { SIGNAL_BP = 120, SIGNAL_BX = 128, SIGNAL_SP = 160, SIGNAL_IP = 168 };
#define USER_ADDRESS_BITS 56
#define RETURN_ADDRESS_BYTES 8
#define CALLEE_SAVED (1 << BX | 1 << BP)
// A rule needs one of these at a call only in assembly, whose helpers leave it alone.
#define SCRATCH 0x0f37
#define ORDINARY_SAVES (X86_SAVED_AT_CFA | X86_SAVED_LOST << 2)

INLINE u64 without_signature(u64 address) {
    return address;
}

INLINE void fetch_saved(struct walk *walk, u32 number, u64 *saved_at) {
    if (*saved_at && read_stack(&walk->cursor.registers[number], 8, *saved_at))
        walk->cursor.known &= ~(1 << number);
    *saved_at = 0;
}

// Makes the cursor hold this frame's bp and bx, where they can be known.
GLOBAL int fetch_callee_saved(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (walk) {
        fetch_saved(walk, BP, &walk->saved_at[0]);
        fetch_saved(walk, BX, &walk->saved_at[1]);
    }
    return 0;
}

INLINE bool register_value(struct walk *walk, u64 number, u64 *value) {
    number &= 15;
    *value = walk->cursor.registers[number];
    return walk->cursor.known >> number & 1;
}

INLINE void note_saved(struct walk *walk, u32 number, u64 *saved_at, u32 how, u64 address) {
    if (how == X86_SAVED_UNCHANGED)
        return;
    *saved_at = how == X86_SAVED_LOST ? 0 : address;
    walk->cursor.known = (walk->cursor.known & ~(1 << number)) | (how != X86_SAVED_LOST) << number;
}

INLINE int enter_caller(struct walk *walk, u64 pc, u64 sp, u16 after_call) {
    if (!pc || pc >> USER_ADDRESS_BITS)
        return END_BAD_FRAME;
    walk->cursor.pc = pc;
    walk->cursor.registers[SP] = sp;
    walk->cursor.known =
        (walk->cursor.known & (walk->cursor.after_call ? CALLEE_SAVED : CALLEE_SAVED | SCRATCH)) | 1 << SP;
    walk->cursor.after_call = after_call;
    walk->cursor.code = 0;
    return GO_ON;
}

// Libraries that give a fiber a stack of its own leave a zero in place of its first return address. A wrong
// rule for the innermost frame could find a zero too, so it counts only where the rules have been confirmed.
INLINE int enter_caller_by_rule(struct walk *walk, u64 pc, u64 sp) {
    if (!pc && walk->cursor.after_call && !(walk->cursor.guesses & 3) && sp % 16 == 0)
        return END_OUTERMOST;
    return enter_caller(walk, pc, sp, 1);
}

// The rules of padding, of code without unwind data, and of a function without a frame.
INLINE bool suits_no_caller(const struct rule *opaque) {
    const struct x86_rule *rule = (void *)opaque;
    return rule->kind == RULE_KIND_UNSUPPORTED || rule->kind == RULE_KIND_FRAME_POINTER ||
           (rule->kind == X86_KIND_OFFSET && rule->registers == SP && rule->cfa_offset == 8 &&
            rule->saved >> 2 != X86_SAVED_LOST);
}

// For a caller whose bp has been read. Generated code keeps no other register for its caller.
INLINE void enter_caller_with(struct walk *walk, u64 pc, u64 sp, u64 bp) {
    struct cursor *cursor = &walk->cursor;
    walk->saved_at[0] = walk->saved_at[1] = cursor->code = 0;
    cursor->pc = pc, cursor->registers[SP] = sp, cursor->registers[BP] = bp;
    cursor->known = 1 << SP | 1 << BP;
    cursor->after_call = 1;
}

INLINE void enter_anchor(struct walk *walk) {
    enter_caller_with(walk, walk->anchor.pc, walk->anchor.sp, walk->anchor.frame_pointer);
}

// Whether bp, which has been fetched, can point to a frame.
INLINE bool has_frame_pointer(const struct walk *walk) {
    const struct cursor *cursor = &walk->cursor;
    return cursor->known & 1 << BP && cursor->registers[BP] >= cursor->registers[SP] &&
           cursor->registers[BP] % 8 == 0;
}

INLINE int leave_signal_frame(struct walk *walk) {
    u64 frame = walk->cursor.registers[SP];
    u64 pc;
    u64 sp;
    if (read_stack(&pc, 8, frame + SIGNAL_IP) || read_stack(&sp, 8, frame + SIGNAL_SP))
        return END_STACK_UNREADABLE;
    note_saved(walk, BP, &walk->saved_at[0], X86_SAVED_AT_CFA, frame + SIGNAL_BP);
    note_saved(walk, BX, &walk->saved_at[1], X86_SAVED_AT_CFA, frame + SIGNAL_BX);
    return enter_caller(walk, pc, sp, 0);
}

// Leaves the rule for a frame whose caller's sp is `base + offset`.
INLINE void leave_offset_rule(struct walk *walk, u8 base, s32 offset, u8 saved) {
    *(struct x86_rule *)&walk->found = (struct x86_rule){.kind = X86_KIND_OFFSET,
                                                         .registers = base,
                                                         .cfa_offset = offset,
                                                         .return_address = -8,
                                                         .bp_offset = -16,
                                                         .saved = saved};
}

// Turns the rules that depend on more than the address into ordinary ones.
INLINE int specialize(struct walk *walk) {
    u64 value;
    if (walk->found.kind == X86_KIND_AFTER_CLONE) {
        if (!register_value(walk, AX, &value))
            return END_REGISTER_UNKNOWN;
        leave_offset_rule(walk, SP, 8, 0);
        return value ? GO_ON : END_OUTERMOST;
    }
    // In a prologue or at a return, bp is still the caller's.
    u32 code = walk->cursor.code;
    if ((code & 0xff) == 0x55 || (code & 0xff) == 0xc3 || code == 0xfa1e0ff3)
        leave_offset_rule(walk, SP, 8, 0);
    else if ((code & 0xffffff) == 0xe58948)
        leave_offset_rule(walk, SP, 16, 0);
    else if (!has_frame_pointer(walk))
        return END_NO_FRAME_POINTER;
    else
        leave_offset_rule(walk, BP, 16, ORDINARY_SAVES);
    return GO_ON;
}

// Applies `found`, whatever its kind.
GLOBAL int apply_rule(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk || walk->found.kind == RULE_KIND_UNSUPPORTED)
        return END_NO_RULE;
    const struct x86_rule *rule = (void *)&walk->found;
    if (rule->kind == RULE_KIND_OUTERMOST || rule->kind == RULE_KIND_PLANTED)
        return END_OUTERMOST;
    if (rule->kind == RULE_KIND_SIGNAL)
        return leave_signal_frame(walk);

    fetch_callee_saved(slot);
    if (rule->kind < X86_KIND_OFFSET) {
        int end = specialize(walk);
        if (end)
            return end;
    }
    u64 cfa;
    u64 index = 0;
    if (!register_value(walk, rule->registers, &cfa) ||
        (rule->kind == X86_KIND_INDEXED && !register_value(walk, rule->registers >> 4, &index)))
        return END_REGISTER_UNKNOWN;
    cfa += rule->cfa_offset;
    if (rule->kind == X86_KIND_PLT) {
        cfa += (walk->cursor.pc & 15) >= (u64)rule->cfa_extra ? 8 : 0;
    } else if (rule->kind != X86_KIND_OFFSET) {
        if (read_stack(&cfa, 8, cfa + index * 8))
            return END_STACK_UNREADABLE;
        cfa += rule->cfa_extra;
    }

    u64 pc;
    if (rule->return_in_register) {
        if (!register_value(walk, rule->return_address, &pc))
            return END_REGISTER_UNKNOWN;
    } else if (cfa == walk->cursor.registers[SP]) {
        return END_BAD_FRAME;
    } else if (!stack_word(walk, cfa + rule->return_address, &pc)) {
        return END_STACK_UNREADABLE;
    }

    u64 bp;
    u32 from_bp = register_value(walk, BP, &bp) ? X86_SAVED_AT_BP : X86_SAVED_LOST;
    u32 how = rule->saved & 3;
    note_saved(walk, BP, &walk->saved_at[0], how == X86_SAVED_AT_BP ? from_bp : how,
               (how == X86_SAVED_AT_BP ? bp : cfa) + rule->bp_offset);
    how = rule->saved >> 2 & 3;
    note_saved(walk, BX, &walk->saved_at[1], how == X86_SAVED_AT_BP ? from_bp : how,
               (how == X86_SAVED_AT_BP ? bp : cfa) + rule->bx_offset);
    return enter_caller_by_rule(walk, pc, cfa);
}

// Nearly every frame is a fixed distance from sp, with bp and bx pushed or left alone.
INLINE bool is_common(const struct walk *walk, const struct rule *opaque) {
    (void)walk;
    const struct x86_rule *rule = (void *)opaque;
    return rule->kind == X86_KIND_OFFSET && rule->registers == SP && !rule->return_in_register &&
           !(rule->saved & (X86_SAVED_AT_BP | X86_SAVED_AT_BP << 2)) && rule->cfa_offset;
}

INLINE int apply_common_rule(struct walk *walk, const struct rule *opaque) {
    const struct x86_rule *rule = (void *)opaque;
    u64 cfa = walk->cursor.registers[SP] + rule->cfa_offset;
    u64 pc;
    if (!stack_word(walk, cfa + rule->return_address, &pc))
        return END_STACK_UNREADABLE;
    note_saved(walk, BP, &walk->saved_at[0], rule->saved & 1, cfa + rule->bp_offset);
    note_saved(walk, BX, &walk->saved_at[1], rule->saved >> 2 & 1, cfa + rule->bx_offset);
    return enter_caller_by_rule(walk, pc, cfa);
}
