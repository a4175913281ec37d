// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Splits an x86-64 instruction into its parts.
#pragma once
#include "types.h"

#define CODE_BYTES_AHEAD 128
#define MAX_INSTRUCTION_BYTES 16
#define MAX_PREFIXES 8

#define REGISTERS_AHEAD 16

enum { R_AX, R_CX, R_DX, R_BX, R_SP, R_BP, R_FP = R_BP, R_SI, R_DI, R_13 = 13, NO_REGISTER = 16 };
enum { REX_B = 1, REX_R = 4, REX_W = 8 };

struct instruction {
    s32 displacement;
    s32 immediate;
    // The map is in the high byte: 0 for opcodes of one byte, 1 after 0x0f, and so on.
    u16 opcode;
    u8 is_wide;
    // Registers have the numbers of the encoding. `base` is the operand itself unless `is_memory`.
    u8 reg;
    u8 base;
    u8 is_memory;
    u8 has_index;
};

// What follows each opcode. m: ModRM. 1, 2, 8: an immediate of that size. z: one of 4 bytes, or 2 after 0x66.
// M, Z: ModRM, and an immediate as for 1 or z. !: it is a prefix, a trap, or not known.
// clang-format off
static const char OPERANDS[2][257] = {
    "mmmm1z!!mmmm1z!!" "mmmm1z!!mmmm1z!!" "mmmm1z!!mmmm1z!!" "mmmm1z!!mmmm1z!!"
    "!!!!!!!!!!!!!!!!" "................" "!!!m!!!!zZ1M!!!!" "1111111111111111"
    "MZ!Mmmmmmmmmmmmm" "..........!....." "8888....1z......" "11111111zzzzzzzz"
    "MM2.!!MZ!.!!!!!!" "mmmm!!!.mmmmmmmm" "1111!!!!zz!1!!!!" "!!!!!.MZ..!!..mm",
    "mmmm!.!!!!!!!m!!" "mmmmmmmmmmmmmmmm" "!!!!!!!!mmmmmmmm" "!.!.!!!!!!!!!!!!"
    "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "MMMMmmm.mmmmmmmm"
    "zzzzzzzzzzzzzzzz" "mmmmmmmmmmmmmmmm" "!!.mMm!!!!!mMmmm" "mmmmmmmmm!Mmmmmm"
    "mmMmMMMm........" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmm!"};
// clang-format on

// `code` has 4 bytes to spare after `CODE_BYTES_AHEAD`.
INLINE const u8 *code_at(const u8 *code, u64 offset) {
    OPAQUE(offset);
    return code + offset % CODE_BYTES_AHEAD;
}

INLINE s32 signed_at(const u8 *code, u64 offset, u32 bytes) {
    return bytes == 1 ? (s8)*code_at(code, offset) : *(const s32 *)code_at(code, offset);
}

// Gives the offset after the opcode. The REX bits go to `rex`, with 0x80 for the prefix 0x66.
INLINE u64 decode_opcode(struct instruction *into, const u8 *code, u64 at, u8 *rex) {
    u8 byte = *code_at(code, at);
    *rex = 0;
#pragma nounroll
    for (int count = 0; count < MAX_PREFIXES; count++) {
        if ((byte & 0xfc) != 0x64 && (byte & 0xe7) != 0x26 && (byte & 0xfe) != 0xf2 && byte != 0xf0)
            break;
        *rex |= byte == 0x66 ? 0x80 : 0;
        byte = *code_at(code, ++at);
    }
    if ((byte & 0xf0) == 0x40) {
        *rex |= byte & 15;
        byte = *code_at(code, ++at);
    }
    u8 next = *code_at(code, at + 1);
    u32 map = 0;
    if (byte == 0x0f) {
        map = next == 0x38 ? 2 : next == 0x3a ? 3 : 1;
        at += map == 1 ? 1 : 2;
    } else if (byte == 0xc5) {
        map = 1, at += 2;
    } else if (byte == 0xc4 || byte == 0x62) {
        map = next & 7, at += byte == 0xc4 ? 3 : 4;
    }
    into->opcode = map << 8 | *code_at(code, at);
    return at + 1;
}

// Gives the offset after the operand.
INLINE u64 decode_modrm(struct instruction *into, const u8 *code, u64 at, u8 rex) {
    u8 modrm = *code_at(code, at++);
    u8 mode = modrm >> 6;
    u8 base = modrm & 7;
    into->reg = (modrm >> 3 & 7) | (rex & REX_R) << 1;
    into->is_memory = mode != 3;
    if (mode != 3 && base == 4) {
        u8 sib = *code_at(code, at++);
        into->has_index = (sib >> 3 & 7) != 4 || rex & 2;
        base = sib & 7;
    }
    into->base = base | (rex & REX_B) << 3;
    // It has no base, or is relative to the next instruction.
    if (mode == 0 && base == 5)
        into->base = 16, mode = 2;
    if (mode == 0 || mode == 3)
        return at;
    into->displacement = signed_at(code, at, mode == 1 ? 1 : 4);
    return at + (mode == 1 ? 1 : 4);
}

// Gives the offset after the instruction, or 0 if it is not known.
INLINE u64 decode_operands(struct instruction *into, const u8 *code, u64 at, u8 rex) {
    u64 opcode = into->opcode;
    u64 map = opcode >> 8;
    OPAQUE(map);
    char shape = map == 3 ? 'M' : 'm';
    if (map < 2)
        shape = OPERANDS[map][opcode & 0xff];
    if (shape == '!')
        return 0;
    into->is_wide = rex >> 3 & 1;
    into->base = (opcode & 7) | (rex & REX_B) << 3;
    if (shape == 'm' || shape == 'M' || shape == 'Z')
        at = decode_modrm(into, code, at, rex);
    // Of this group, only `test` has an immediate.
    if (shape == 'm' || shape == '.' || ((opcode | 1) == 0xf7 && (into->reg & 7) > 1))
        return at;
    u32 bytes = (rex & (0x80 | REX_W)) == 0x80 ? 2 : 4;
    if (shape == '8' || ((opcode | 7) == 0xbf && rex & REX_W))
        bytes = 8;
    else if (shape != 'z' && shape != 'Z')
        bytes = shape == '2' ? 2 : 1;
    into->immediate = signed_at(code, at, bytes);
    return at + bytes;
}
