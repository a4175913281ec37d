// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The active span, from the thread's record.
#pragma once
#include <spans.h>

INLINE int add_elastic_record(struct walk *walk, u64 record) {
    struct {
        u16 version;
        u8 is_valid, has_trace, flags;
    } head;
    u64 *ids = next_words(walk, TRACE_AND_SPAN_BYTES);
    if (!ids || !record)
        return SPAN_RECORD_NONE;
    if (read_user(&head, 5, record) || read_user(ids, TRACE_AND_SPAN_BYTES, record + 5))
        return SPAN_RECORD_UNREADABLE;
    if (head.is_valid != 1 || head.has_trace != 1)
        return (head.is_valid | head.has_trace) > 1 ? SPAN_RECORD_INVALID : SPAN_RECORD_NONE;
    add_bytes(walk, TRACE_AND_SPAN_BYTES);
    return SPAN_RECORD_IDS;
}

GLOBAL int thread_context_chain(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return SPAN_RECORD_NONE;
    const struct thread_context_layout *layout = LAYOUT(walk, thread_context_layout);
    u64 variable = tls_address(&layout->variable, walk->thread_pointer);
    u64 record = variable ? user_word(variable) : 0;
    return layout->is_elastic ? add_elastic_record(walk, record) : add_span_record(slot, record);
}
