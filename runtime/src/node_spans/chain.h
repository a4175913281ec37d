// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The active span, from Node's `AsyncContextFrame`. That is a `Map` from each `AsyncLocalStorage` to its
// store. The SDK's store has another, from symbols to values.
#pragma once
#include "objects.h"

#define ODDBALL_KIND 40
#define ODDBALL_TRUE 1
// The description of the span's key is "OpenTelemetry Context Key SPAN", and its end tells it from others.
#define BEFORE_END_OF_KEY 14

GLOBAL u64 node_entries_of_map(u32 slot, u64 object) {
    struct walk *walk = walk_of(slot);
    u64 head[4];
    if (!walk || !node_read(head, sizeof(head), object) ||
        node_type_in(head[0]) != LAYOUT(walk, node_spans_layout)->map_type)
        return 0;
    return node_entries(head[3]);
}

GLOBAL int node_is_key_of_span(u64 symbol) {
    u64 head[3], name[6];
    return node_read(head, sizeof(head), symbol) && node_read(name, sizeof(name), head[2]) &&
           name[1] >> 32 == BEFORE_END_OF_KEY + NAME_BYTES &&
           (name[3] >> 48 | name[4] << 16) == NAME_WORD("Context Key SPAN", 0) &&
           (name[4] >> 48 | name[5] << 16) == NAME_WORD("Context Key SPAN", 8);
}

// Gives the span in a store, or 0.
GLOBAL u64 node_span_in(u32 slot, u64 store) {
    node_open(slot, store, 2);
    u64 entries = node_entries_of_map(slot, node_property(slot, NAME("_currentContext"))), pair[2];
#pragma nounroll
    for (u64 index = 0; index < MAX_MAP_ENTRIES && node_entry(pair, entries, index); index++)
        if (node_is_key_of_span(pair[0]))
            return pair[1];
    return 0;
}

INLINE bool node_is_true(u64 value) {
    return value && user_word(value - 1 + ODDBALL_KIND) >> 32 == ODDBALL_TRUE;
}

GLOBAL int node_add_span(u32 slot, u64 span) {
    node_open(slot, span, MAX_DESCRIPTORS);
    // A timer or a socket keeps the context in which it was made, long after that span has ended.
    if (node_is_true(node_property(slot, NAME("_ended"))))
        return SPAN_RECORD_NONE;
    node_open(slot, node_property(slot, NAME("_spanContext")), MAX_DESCRIPTORS);
    u64 trace_id = node_property(slot, NAME("traceId"));
    u64 span_id = node_property(slot, NAME("spanId"));
    // A remote parent's span runs in another process.
    if (node_is_true(node_property(slot, NAME("isRemote"))))
        return SPAN_RECORD_NONE;
    if (!node_copy_string(slot, trace_id, 0, TRACE_ID_DIGITS) ||
        !node_copy_string(slot, span_id, TRACE_ID_DIGITS, TRACE_ID_DIGITS + SPAN_ID_DIGITS))
        return SPAN_RECORD_INVALID;
    struct walk *walk = walk_of(slot);
    u64 *digits = walk ? next_words(walk, TRACE_ID_DIGITS + SPAN_ID_DIGITS) : 0;
    if (!digits)
        return SPAN_RECORD_NONE;
    __builtin_memcpy(digits, (u64 *)walk->object, TRACE_ID_DIGITS + SPAN_ID_DIGITS);
    add_bytes(walk, TRACE_ID_DIGITS + SPAN_ID_DIGITS);
    return SPAN_RECORD_DIGITS;
}

GLOBAL int node_spans_chain(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return SPAN_RECORD_NONE;
    const struct node_spans_layout *node = LAYOUT(walk, node_spans_layout);
    u64 variable = tls_address(&node->isolate, walk->thread_pointer);
    u64 isolate = variable ? user_word(variable) : 0;
    u64 entries = isolate ? node_entries_of_map(slot, user_word(isolate + node->frame_in_isolate)) : 0,
        pair[2];
#pragma nounroll
    for (u64 index = 0; index < MAX_MAP_ENTRIES && node_entry(pair, entries, index); index++) {
        u64 span = node_span_in(slot, pair[1]);
        if (span)
            return node_add_span(slot, span);
    }
    return SPAN_RECORD_NONE;
}
