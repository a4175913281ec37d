// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The step from an arm64 frame to its caller's.
//
// The record of a frame pointer and a return address can lie anywhere in a frame. So a step by frame pointers
// leaves only a lower bound of the caller's sp, and the next rule starts from the caller's own record.
#pragma once
#include "memory.h"

enum { FP = 29, LR = ARM_LINK, SP = ARM_SP };
// From the frame that the kernel pushes for a signal handler to x0. sp and pc follow x30.
#define SIGNAL_REGISTERS 312
#define USER_ADDRESS_BITS 56
#define RETURN_ADDRESS_BYTES 0
#define KEPT_REGISTER(position) ((position) ? 18 + (position) : FP)
#define CALLEE_SAVED (1U << FP | 1U << 19 | 1U << 20)
// A rule needs one of these at a call only in assembly, whose helpers leave it alone.
#define SCRATCH 0xffff

INLINE u64 without_signature(u64 address) {
    return address & ADDRESS_MASK;
}

INLINE bool is_known(const struct walk *walk, u32 number) {
    return walk->cursor.known >> number & 1;
}

// Reads a register that a callee has saved.
GLOBAL int fetch_saved(u32 slot, u64 position) {
    struct walk *walk = walk_of(slot);
    if (!walk || position >= ARM_KEPT || !walk->saved_at[position])
        return 0;
    u64 number = KEPT_REGISTER(position), address = walk->saved_at[position];
    OPAQUE(number);
    walk->saved_at[position] = 0;
    u64 *value = &walk->cursor.registers[number % 32];
    if (!stack_word(walk, address, value))
        walk->cursor.known &= ~(1U << number % 32);
    return 0;
}

// Makes the cursor hold this frame's frame pointer, x19 and x20, where they can be known.
INLINE void fetch_callee_saved(u32 slot) {
#pragma unroll
    for (u64 position = 0; position < ARM_KEPT; position++)
        fetch_saved(slot, position);
}

INLINE void note_saved(struct walk *walk, u32 position, bool is_kept, u64 address) {
    walk->saved_at[position] = is_kept ? address : 0;
    walk->cursor.known =
        (walk->cursor.known & ~(1U << KEPT_REGISTER(position))) | (u32)is_kept << KEPT_REGISTER(position);
}

INLINE int enter_caller(struct walk *walk, u64 pc, u64 sp, u16 after_call) {
    if (!pc || pc % 4)
        return END_BAD_FRAME;
    walk->cursor.pc = without_signature(pc);
    walk->cursor.registers[SP] = sp;
    walk->cursor.known =
        (walk->cursor.known & (walk->cursor.after_call ? CALLEE_SAVED : CALLEE_SAVED | SCRATCH)) | 1U << SP;
    walk->cursor.after_call = after_call;
    walk->cursor.code = 0;
    return GO_ON;
}

// For a caller whose frame pointer has been read. Generated code keeps no other register for its caller.
INLINE void enter_caller_with(struct walk *walk, u64 pc, u64 sp, u64 fp) {
    struct cursor *cursor = &walk->cursor;
    walk->saved_at[0] = walk->saved_at[1] = walk->saved_at[2] = cursor->code = 0;
    cursor->pc = without_signature(pc), cursor->registers[SP] = sp, cursor->registers[FP] = fp;
    cursor->known = 1U << SP | 1U << FP;
    cursor->after_call = 1;
}

// From now on the cursor's sp is a lower bound.
INLINE void doubt_sp(struct walk *walk) {
    walk->cursor.known &= ~(1U << SP);
}

// For a frame that has its return address in the link register.
INLINE void set_link(struct walk *walk, u64 link) {
    walk->cursor.registers[LR] = link;
    walk->cursor.known |= 1U << LR;
}

INLINE void enter_anchor(struct walk *walk) {
    enter_caller_with(walk, walk->anchor.pc, walk->anchor.sp, walk->anchor.frame_pointer);
    if (walk->anchor.link)
        set_link(walk, walk->anchor.link);
}

// The rules of padding, of code without unwind data, and of a function that makes no call.
INLINE bool suits_no_caller(const struct rule *opaque) {
    const struct arm_rule *rule = (void *)opaque;
    return rule->kind == RULE_KIND_UNSUPPORTED || rule->kind == RULE_KIND_FRAME_POINTER ||
           (rule->kind == ARM_KIND_CALL && rule->link == ARM_UNCHANGED);
}

// Whether the frame pointer, which has been fetched, can point to a frame. Go has its record below sp.
INLINE bool has_frame_pointer(const struct walk *walk) {
    const u64 *registers = walk->cursor.registers;
    return is_known(walk, FP) && registers[FP] + 8 >= registers[SP] && registers[FP] % 8 == 0;
}

// Leaves the rule for a frame that ends with its record. `x19` and `x20` count words from its return address.
INLINE void leave_record_rule(struct walk *walk, s8 x19, s8 x20) {
    *(struct arm_rule *)&walk->found = (struct arm_rule){
        .kind = ARM_KIND_CALL, .base = FP, .cfa_offset = 16, .save_area = -8, .kept = {-1, x19, x20}};
}

INLINE int leave_signal_frame(struct walk *walk) {
    u64 saved = walk->cursor.registers[SP] + SIGNAL_REGISTERS;
    struct {
        u64 link, sp, pc;
    } interrupted;
    if (!is_known(walk, SP))
        return END_REGISTER_UNKNOWN;
    if (read_stack(&interrupted, sizeof(interrupted), saved + 8ULL * LR))
        return END_STACK_UNREADABLE;
#pragma unroll
    for (u32 position = 0; position < ARM_KEPT; position++)
        note_saved(walk, position, 1, saved + 8ULL * KEPT_REGISTER(position));
    walk->cursor.after_call = 1;
    int end = enter_caller(walk, interrupted.pc, interrupted.sp, 0);
    set_link(walk, interrupted.link);
    return end;
}

// A thread's first frame, and a fiber's, has a zero for its return address. A wrong rule could find a zero on
// the stack too, so that counts only where the rules have been confirmed.
INLINE int leave_at(struct walk *walk, const struct arm_rule *rule, u64 cfa) {
    u64 pc = walk->cursor.registers[LR], area = cfa + rule->save_area;
    bool is_saved = rule->link != ARM_UNCHANGED;
    if (!is_saved && !is_known(walk, LR))
        return END_REGISTER_UNKNOWN;
    if (is_saved && !stack_word(walk, area + 8LL * rule->link, &pc))
        return END_STACK_UNREADABLE;
    if (!without_signature(pc))
        return !is_saved || (walk->cursor.after_call && !(walk->cursor.guesses & 3)) ? END_OUTERMOST
                                                                                     : END_BAD_FRAME;
#pragma unroll
    for (u32 position = 0; position < ARM_KEPT; position++)
        if (rule->kept[position] != ARM_UNCHANGED)
            note_saved(walk, position, rule->kept[position] != ARM_LOST, area + 8LL * rule->kept[position]);
    return enter_caller(walk, pc, cfa, 1);
}

GLOBAL int leave_frame_at(u32 slot, u64 cfa) {
    struct walk *walk = walk_of(slot);
    return walk ? leave_at(walk, (void *)&walk->found, cfa) : END_NO_RULE;
}

// Gives 0 if a register that it needs is not known.
INLINE u64 find_cfa(const struct walk *walk, const struct arm_rule *rule) {
    u64 base = rule->base;
    OPAQUE(base);
    if (is_known(walk, base % 32))
        return walk->cursor.registers[base % 32] + rule->cfa_offset;
    if (base != SP || rule->kept[0] + 1 != rule->link || !has_frame_pointer(walk))
        return 0;
    u64 cfa = walk->cursor.registers[FP] - rule->save_area - 8LL * rule->kept[0];
    return cfa - rule->cfa_offset >= walk->cursor.registers[SP] ? cfa : 0;
}

// Applies `found`, whatever its kind.
GLOBAL int apply_rule(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk || walk->found.kind == RULE_KIND_UNSUPPORTED)
        return END_NO_RULE;
    const struct arm_rule *rule = (void *)&walk->found;
    u8 kind = rule->kind;
    if (kind == RULE_KIND_OUTERMOST || kind == RULE_KIND_PLANTED)
        return END_OUTERMOST;
    if (kind == RULE_KIND_SIGNAL)
        return leave_signal_frame(walk);

    fetch_saved(slot, rule->base == 19 || rule->base == 20 ? rule->base - 18 : 0);
    if (kind == RULE_KIND_FRAME_POINTER) {
        fetch_saved(slot, 0);
        if (!has_frame_pointer(walk))
            return END_NO_FRAME_POINTER;
        leave_record_rule(walk, ARM_LOST, ARM_LOST);
    }
    u64 cfa = find_cfa(walk, rule), link = 0;
    if (!cfa)
        return END_REGISTER_UNKNOWN;
    if (cfa == walk->cursor.registers[SP] && rule->link != ARM_UNCHANGED)
        return END_BAD_FRAME;
    int end = leave_frame_at(slot, cfa);
    if (!end && kind == RULE_KIND_FRAME_POINTER)
        doubt_sp(walk);
    if (end || kind != ARM_KIND_INJECTED)
        return end;
    read_stack(&link, sizeof(link), cfa);
    walk->cursor.registers[SP] += 16, walk->cursor.after_call = 0;
    set_link(walk, link);
    return GO_ON;
}

// Nearly every frame of GCC's and Go's is a fixed distance from sp.
INLINE bool is_common(const struct walk *walk, const struct rule *opaque) {
    const struct arm_rule *rule = (void *)opaque;
    return rule->kind == ARM_KIND_CALL && rule->base == SP && rule->cfa_offset && is_known(walk, SP);
}

INLINE int apply_common_rule(struct walk *walk, const struct rule *opaque) {
    const struct arm_rule *rule = (void *)opaque;
    return leave_at(walk, rule, walk->cursor.registers[SP] + rule->cfa_offset);
}
