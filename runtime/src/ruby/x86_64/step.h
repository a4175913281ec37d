// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// YJIT's code has one native frame however many methods it enters, and that holds only registers that it has
// pushed. So the first word that returns into the VM is its return address.
#pragma once
#include <stepper.h>

#define RUBY_MAX_PUSHED_WORDS 24

GLOBAL int ruby_returns_to_vm(u32 slot, u64 address) {
    struct walk *walk = walk_of(slot);
    u64 word;
    if (!walk || !stack_word(walk, address, &word))
        return 0;
    const struct ruby_layout *ruby = LAYOUT(walk, ruby_layout);
    return word - ruby->text_start < ruby->text_end - ruby->text_start && has_call_before(word);
}

GLOBAL int ruby_step(u32 slot) {
    struct walk *walk = walk_of(slot);
#pragma nounroll
    for (s32 bytes = 0; walk && bytes < 8 * RUBY_MAX_PUSHED_WORDS; bytes += 8) {
        u64 address = walk->cursor.registers[SP] + bytes;
        if (!ruby_returns_to_vm(slot, address))
            continue;
        u8 bp = walk->cursor.registers[BP] == address - 8 ? X86_SAVED_AT_CFA : X86_SAVED_UNCHANGED;
        leave_offset_rule(walk, SP, bytes + 8, bp | X86_SAVED_LOST << 2);
        return GO_ON;
    }
    return END_NO_RULE;
}
