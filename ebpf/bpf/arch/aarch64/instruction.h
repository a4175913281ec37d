// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The fields of an arm64 instruction. `executable/src/aarch64.rs` knows more of them.
#pragma once
#include "types.h"

#define CODE_BYTES_AHEAD 128
#define REGISTERS_AHEAD 32

enum { R_FP = 29, R_LR, R_SP };

struct instruction {
    u32 word;
    // A bit for each register that those up to this one have written.
    u32 written;
};

#define IS(word, mask, bits) (((word) & (mask)) == (bits))
#define BITS(word, from, count) ((word) >> (from) & ((1U << (count)) - 1))
#define SIGNED_BITS(word, from, count) ((s64)((u64)(word) << (64 - (from) - (count))) >> (64 - (count)))

INLINE bool is_call(u32 word) {
    return IS(word, 0xfc000000, 0x94000000) || IS(word, 0xfee00000, 0xd6200000);
}

INLINE bool is_jump(u32 word) {
    return IS(word, 0xfc000000, 0x14000000);
}

// Also a jump through the link register.
INLINE bool is_return(u32 word) {
    return IS(word, 0xfee00000, 0xd6400000) || word == 0xd61f03c0;
}

INLINE bool is_indirect_jump(u32 word) {
    return IS(word, 0xfee00000, 0xd6000000);
}

INLINE bool is_pair(u32 word) {
    return IS(word, 0x3a000000, 0x28000000);
}

// A load or a store of one register, at a constant offset.
INLINE bool is_single(u32 word) {
    return IS(word, 0x3b000000, 0x39000000) || IS(word, 0x3b200000, 0x38000000);
}

// Whether the last instruction in eight bytes of code is a call.
INLINE bool ends_in_call(u64 code) {
    return is_call(code >> 32);
}
