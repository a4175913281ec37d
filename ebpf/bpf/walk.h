// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The step from an x86-64 frame to its caller's. `unwind/src/x86_64/walk.rs` takes the same steps.
#pragma once
#include "pages.h"

enum { AX = 0, BX = 3, BP = 6, SP = 7 };
enum { SIGNAL_BP = 120, SIGNAL_BX = 128, SIGNAL_SP = 160, SIGNAL_IP = 168 };
#define USER_ADDRESS_BITS 56
#define CALLEE_SAVED (1 << BX | 1 << BP)
#define ORDINARY_SAVES (SAVED_AT_CFA | SAVED_LOST << 2)

// One helper call serves the return addresses of several frames. A window stays within a page, because
// the next one may not be mapped.
INLINE bool stack_word(struct walk *walk, u64 address, u64 *word) {
    u64 offset = address - walk->window_start;
    if (offset >= walk->window_len) {
        u64 len = PAGE_BYTES - address % PAGE_BYTES;
        OPAQUE(len);
        if (len > WINDOW_BYTES)
            len = WINDOW_BYTES;
        if (len < 8)
            len = 8;
        walk->window_len = 0;
        if (read_user(walk->window, len, address))
            return 0;
        walk->window_start = address;
        // Counts the offsets at which a whole word starts.
        walk->window_len = len - 7;
        offset = 0;
    }
    OPAQUE(offset);
    if (offset > WINDOW_BYTES - 8)
        return 0;
    *word = *(u64 *)(walk->window + offset);
    return 1;
}

INLINE void fetch_saved(struct walk *walk, u32 number, u64 *saved_at) {
    if (*saved_at && read_user(&walk->cursor.registers[number], 8, *saved_at))
        walk->cursor.known &= ~(1 << number);
    *saved_at = 0;
}

// Makes the cursor hold this frame's bp and bx, where they can be known.
GLOBAL int fetch_callee_saved(u32 slot) {
    struct walk *walk = map_lookup(&walks, &slot);
    if (walk) {
        fetch_saved(walk, BP, &walk->bp_at);
        fetch_saved(walk, BX, &walk->bx_at);
    }
    return 0;
}

INLINE bool register_value(struct walk *walk, u64 number, u64 *value) {
    number &= 15;
    *value = walk->cursor.registers[number];
    return walk->cursor.known >> number & 1;
}

INLINE void note_saved(struct walk *walk, u32 number, u64 *saved_at, u32 how, u64 address) {
    if (how == SAVED_UNCHANGED)
        return;
    *saved_at = how == SAVED_LOST ? 0 : address;
    walk->cursor.known = (walk->cursor.known & ~(1 << number)) | (how != SAVED_LOST) << number;
}

INLINE int enter_caller(struct walk *walk, u64 pc, u64 sp, u16 after_call) {
    if (!pc || pc >> USER_ADDRESS_BITS)
        return END_BAD_FRAME;
    walk->cursor.pc = pc;
    walk->cursor.registers[SP] = sp;
    walk->cursor.known = (walk->cursor.known & CALLEE_SAVED) | 1 << SP;
    walk->cursor.after_call = after_call;
    walk->cursor.code = 0;
    return GO_ON;
}

INLINE int leave_signal_frame(struct walk *walk) {
    u64 frame = walk->cursor.registers[SP];
    u64 pc;
    u64 sp;
    if (read_user(&pc, 8, frame + SIGNAL_IP) || read_user(&sp, 8, frame + SIGNAL_SP))
        return END_STACK_UNREADABLE;
    note_saved(walk, BP, &walk->bp_at, SAVED_AT_CFA, frame + SIGNAL_BP);
    note_saved(walk, BX, &walk->bx_at, SAVED_AT_CFA, frame + SIGNAL_BX);
    return enter_caller(walk, pc, sp, 0);
}

INLINE struct rule offset_rule(u8 base, s32 offset, u8 saved) {
    return (struct rule){.kind = RULE_OFFSET,
                         .registers = base,
                         .cfa_offset = offset,
                         .return_address = -8,
                         .bp_offset = -16,
                         .saved = saved};
}

// Turns the rules that depend on more than the address into ordinary ones.
INLINE int specialize(struct walk *walk) {
    u64 value;
    if (walk->found.kind == RULE_AFTER_CLONE) {
        if (!register_value(walk, AX, &value))
            return END_REGISTER_UNKNOWN;
        walk->found = offset_rule(SP, 8, 0);
        return value ? GO_ON : END_OUTERMOST;
    }
    // In a prologue or at a return, bp is still the caller's.
    u32 code = walk->cursor.code;
    if ((code & 0xff) == 0x55 || (code & 0xff) == 0xc3 || code == 0xfa1e0ff3)
        walk->found = offset_rule(SP, 8, 0);
    else if ((code & 0xffffff) == 0xe58948)
        walk->found = offset_rule(SP, 16, 0);
    else if (!register_value(walk, BP, &value) || value < walk->cursor.registers[SP] || value % 8)
        return END_NO_FRAME_POINTER;
    else
        walk->found = offset_rule(BP, 16, ORDINARY_SAVES);
    return GO_ON;
}

// Applies `found`, whatever its kind.
GLOBAL int apply_rule(u32 slot) {
    u32 key = slot;
    struct walk *walk = map_lookup(&walks, &key);
    if (!walk || walk->found.kind == RULE_UNSUPPORTED)
        return END_NO_RULE;
    const struct rule *rule = &walk->found;
    if (rule->kind == RULE_OUTERMOST)
        return END_OUTERMOST;
    if (rule->kind == RULE_SIGNAL)
        return leave_signal_frame(walk);

    fetch_callee_saved(slot);
    if (rule->kind < RULE_OFFSET) {
        int end = specialize(walk);
        if (end)
            return end;
    }
    u64 cfa;
    u64 index = 0;
    if (!register_value(walk, rule->registers, &cfa) ||
        (rule->kind == RULE_INDEXED && !register_value(walk, rule->registers >> 4, &index)))
        return END_REGISTER_UNKNOWN;
    cfa += rule->cfa_offset;
    if (rule->kind == RULE_PLT) {
        cfa += (walk->cursor.pc & 15) >= (u64)rule->cfa_extra ? 8 : 0;
    } else if (rule->kind != RULE_OFFSET) {
        if (read_user(&cfa, 8, cfa + index * 8))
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
    u32 from_bp = register_value(walk, BP, &bp) ? SAVED_AT_BP : SAVED_LOST;
    u32 how = rule->saved & 3;
    note_saved(walk, BP, &walk->bp_at, how == SAVED_AT_BP ? from_bp : how,
               (how == SAVED_AT_BP ? bp : cfa) + rule->bp_offset);
    how = rule->saved >> 2 & 3;
    note_saved(walk, BX, &walk->bx_at, how == SAVED_AT_BP ? from_bp : how,
               (how == SAVED_AT_BP ? bp : cfa) + rule->bx_offset);
    return enter_caller(walk, pc, cfa, 1);
}

// Nearly every frame is a fixed distance from sp, with bp and bx pushed or left alone.
INLINE bool is_common(const struct rule *rule) {
    return rule->kind == RULE_OFFSET && rule->registers == SP && !rule->return_in_register &&
           !(rule->saved & (SAVED_AT_BP | SAVED_AT_BP << 2)) && rule->cfa_offset;
}

// Adds the cursor's frame to the sample, and moves the cursor to the caller.
GLOBAL int step(u32 slot) {
    u32 key = slot;
    struct walk *walk = map_lookup(&walks, &key);
    if (!walk)
        return END_NO_RULE;
    u64 count = walk->frame_count;
    if (count > MAX_KERNEL_FRAMES + MAX_FRAMES)
        return END_TOO_DEEP;
    walk->stack_pointers[(count - walk->sample.kernel_frames) % MAX_FRAMES] = walk->cursor.registers[SP];
    u64 address = walk->cursor.pc - walk->cursor.after_call;
    struct cached_rule *cached = &walk->cache[(address ^ address >> 10) % CACHED_RULES];
    const struct rule *rule = &cached->rule;
    if (cached->address != address || cached->generation != walk->sample.generation) {
        int end = find_rule(slot, address);
        if (end) {
            walk->frames[count] = address;
            walk->frame_count += end != END_NOT_LOADED;
            return end;
        }
        rule = &walk->found;
        // Interrupted addresses rarely repeat, and would push out the call sites, which do.
        if (walk->cursor.after_call)
            *cached = (struct cached_rule){address, walk->sample.generation, *rule};
    }
    bool is_trampoline = rule->kind == RULE_SIGNAL && count != walk->sample.kernel_frames;
    walk->frames[count] = is_trampoline ? walk->cursor.pc : address;
    walk->frame_count = count + 1;

    if (!is_common(rule)) {
        walk->found = *rule;
        return apply_rule(slot);
    }
    u64 cfa = walk->cursor.registers[SP] + rule->cfa_offset;
    u64 pc;
    if (!stack_word(walk, cfa + rule->return_address, &pc))
        return END_STACK_UNREADABLE;
    note_saved(walk, BP, &walk->bp_at, rule->saved & 1, cfa + rule->bp_offset);
    note_saved(walk, BX, &walk->bx_at, rule->saved >> 2 & 1, cfa + rule->bx_offset);
    return enter_caller(walk, pc, cfa, 1);
}
