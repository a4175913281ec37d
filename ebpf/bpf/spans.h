// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// For chains that read the active span. Each gives a `SpanRecord`, and `runtime/src/spans.rs` reads the
// words.
#pragma once
#include "chain.h"

#define TRACE_AND_SPAN_BYTES 24
#define TRACE_ID_DIGITS 32
#define SPAN_ID_DIGITS 16
#define NAME_BYTES 16

// Objects of a dynamic language are known by names, which need no address and so hold in every process.
// `NAME` stands for three arguments: a length, and the first 16 bytes of a literal.
#define NAME(text) sizeof(text) - 1, NAME_WORD(text, 0), NAME_WORD(text, 8)
#define NAME_WORD(text, at)                                                                                  \
    (NAME_BYTE(text, at, 0) | NAME_BYTE(text, at, 1) | NAME_BYTE(text, at, 2) | NAME_BYTE(text, at, 3) |     \
     NAME_BYTE(text, at, 4) | NAME_BYTE(text, at, 5) | NAME_BYTE(text, at, 6) | NAME_BYTE(text, at, 7))
#define NAME_BYTE(text, at, byte) ((u64)(text "\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0")[at + byte] << 8 * byte)

// Whether the first `length` bytes of `text`, of at most 16, are those of a `NAME`.
INLINE bool starts_with(const u64 *text, u64 length, u64 first, u64 second) {
    u64 of_first = length < 8 ? (1ULL << 8 * length) - 1 : ~0ULL;
    u64 of_second = length <= 8 ? 0 : length < 16 ? (1ULL << 8 * (length - 8)) - 1 : ~0ULL;
    return !(((text[0] ^ first) & of_first) | ((text[1] ^ second) & of_second));
}

// Reads take nearly all of a chain's time, and comparing a name takes one. So a search starts where the last
// one has ended, and needs no comparison if the same string is still there. A hint has that position in its
// lowest byte.
INLINE volatile u64 *hint_for(struct walk *walk, u64 first, u64 second) {
    u64 index = mix(first, second + walk->sample.pid);
    OPAQUE(index);
    return &walk->name_hints[index % NAME_HINTS];
}

INLINE u64 hint_of(const struct walk *walk, u64 first, u64 string, u64 position) {
    return mix(first + walk->sample.pid, string) << 8 | position;
}

// The record of OpenTelemetry's thread context: a trace id, a span id, and a byte that is 1 if they are
// valid.
GLOBAL int add_span_record(u32 slot, u64 record) {
    struct walk *walk = walk_of(slot);
    u64 *ids = walk && record ? next_words(walk, TRACE_AND_SPAN_BYTES + 8) : 0;
    if (!ids)
        return SPAN_RECORD_NONE;
    if (read_user(ids, TRACE_AND_SPAN_BYTES + 4, record))
        return SPAN_RECORD_UNREADABLE;
    u8 valid = ids[TRACE_AND_SPAN_BYTES / 8];
    if (valid != 1)
        return valid ? SPAN_RECORD_INVALID : SPAN_RECORD_NONE;
    add_bytes(walk, TRACE_AND_SPAN_BYTES);
    return SPAN_RECORD_IDS;
}
