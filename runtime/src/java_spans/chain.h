// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The active span, from the `ThreadLocal` in which the SDK keeps its context. Objects move, so each sample
// starts from the VM's roots.
#pragma once
#include "objects.h"
#include <hotspot/thread.h>

#define MAX_PROBES 32
#define MAX_CONTEXT_ENTRIES 32

// Gives the value of the SDK's `ThreadLocal`, or 0. A thread has its own in a table with linear probing.
GLOBAL u64 java_context_of(u32 slot, u64 thread) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct java_spans_layout *java = LAYOUT(walk, java_spans_layout);
    u64 table = FOLLOW(FOLLOW(thread, java->locals), java->table);
    u64 local = table ? java_static(slot, &java->storage) : 0;
    if (!java_open(slot, walk, local, java->hash.klass, java->hash.offset + 4))
        return 0;
    walk->scratch[1] = IN_OBJECT(u32, java->hash.offset);
    table = java_open_array(slot, table);
#pragma nounroll
    for (u64 probe = 0; probe < MAX_PROBES; probe++) {
        volatile u64 *state = walk->scratch;
        u64 entry = java_load(slot, table + (state[1]++ & (state[0] - 1)) * java->heap.reference_bytes);
        if (!entry || !state[0])
            break;
        if (java_identity(slot, FOLLOW(entry, java->referent)) == local)
            return FOLLOW(entry, java->value);
    }
    return 0;
}

// Gives the span in a context, whose entries are keys and values in turn, or 0.
GLOBAL u64 java_span_in(u32 slot, u64 entries) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct java_spans_layout *java = LAYOUT(walk, java_spans_layout);
    u64 key = java_static(slot, &java->key);
    walk->scratch[1] = java_open_array(slot, entries);
#pragma nounroll
    for (u64 index = 0; key && index < 2 * MAX_CONTEXT_ENTRIES; index += 2) {
        volatile u64 *state = walk->scratch;
        u64 pair = state[1] + index * java->heap.reference_bytes;
        if (index >= state[0])
            break;
        if (java_load(slot, pair) == key)
            return java_load(slot, pair + java->heap.reference_bytes);
    }
    return 0;
}

GLOBAL int java_add_span(u32 slot, u64 span) {
    struct walk *walk = walk_of(slot);
    if (!walk || !java_read(slot, span, 16))
        return SPAN_RECORD_UNREADABLE;
    const struct java_spans_layout *java = LAYOUT(walk, java_spans_layout);
    u32 class = java_class(walk);
    u64 context = 0;
#pragma nounroll
    for (u64 index = 0; index < JAVA_SPAN_CLASSES && !context; index++) {
        u32 end_time = java->end_times[index];
        if (java->span_contexts[index].klass != class || !class)
            continue;
        // A task can keep the context of a span that has ended.
        if (end_time && java_open(slot, walk, span, class, end_time + 8) && IN_OBJECT(u64, end_time))
            return SPAN_RECORD_NONE;
        context = FOLLOW(span, java->span_contexts[index]);
    }
    if (!java_open(slot, walk, context, java->is_remote.klass, java->is_remote.offset + 1))
        return SPAN_RECORD_INVALID;
    // A remote parent's span runs in another process.
    if (IN_OBJECT(u8, java->is_remote.offset))
        return SPAN_RECORD_NONE;
    bool is_whole = java_add_string(slot, FOLLOW(context, java->trace_id), TRACE_ID_DIGITS) &&
                    java_add_string(slot, FOLLOW(context, java->span_id), SPAN_ID_DIGITS);
    return is_whole ? SPAN_RECORD_DIGITS : SPAN_RECORD_INVALID;
}

INLINE bool java_is_collecting(const struct java_heap *heap) {
    return (u8)user_word(heap->is_collecting);
}

GLOBAL int java_spans_chain(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return SPAN_RECORD_NONE;
    const struct java_spans_layout *java = LAYOUT(walk, java_spans_layout);
    // A thread in native code runs on while the collector moves its objects.
    u64 thread = java_is_collecting(&java->heap) ? 0 : hotspot_thread(slot, walk, java->heap.stack_base);
    thread = thread ? user_word(thread + java->heap.thread_object) : 0;
    u64 context = java_context_of(slot, thread && java->heap.thread_is_handle ? user_word(thread) : thread);
    if (!context)
        return SPAN_RECORD_NONE;
    u64 entries = FOLLOW(context, java->entries);
    u64 span = entries ? java_span_in(slot, entries) : 0;
    int record = span ? java_add_span(slot, span) : entries ? SPAN_RECORD_NONE : SPAN_RECORD_INVALID;
    return java_is_collecting(&java->heap) ? SPAN_RECORD_UNREADABLE : record;
}
