// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The active span, from the thread's `contextvars`. They are a trie, in which the SDK's variable holds a
// dictionary with the span.
#pragma once
#include "objects.h"
#include <python/thread.h>

#define MAX_TRIE_NODES 64
#define MAX_NAMESAKES 4
#define NODE_SLOTS 32
// The key of the span ends in a UUID.
#define KEY_SUFFIX (36ULL << 32)
#define SPAN_CONTEXT_FIELDS 6

// The nodes that have been found, of which the first have been searched.
struct python_trie {
    u64 count;
    // Other libraries can give a variable the same name.
    u64 namesakes;
    u64 nodes[MAX_TRIE_NODES];
};
_Static_assert(sizeof(struct python_trie) <= sizeof(((struct walk *)0)->lookahead), "room for the trie");

// Adds the ids and the start time, or 0 for that. A span's context is a tuple: the trace id, the span id,
// whether it is remote, and three more.
GLOBAL int python_add_span(u32 slot, u64 span) {
    u64 attributes = python_open_instance(slot, span);
    u64 context = python_look_up(slot, attributes, NAME("_context"));
    u64 end_time = python_look_up(slot, attributes, NAME("_end_time"));
    u64 start_time = python_look_up(slot, attributes, NAME("_start_time"));
    struct walk *walk = walk_of(slot);
    u64 *ids = walk ? next_words(walk, TRACE_AND_SPAN_BYTES + 8) : 0;
    if (!ids || !context)
        return SPAN_RECORD_INVALID;
    const struct python_objects *python = PYTHON_OBJECTS(walk);
    u64 *tuple = (u64 *)walk->object, excess;
    read_user(tuple, 40, context + python->header_bytes);
    const u64 *fields = python->tuple_items == 8 ? tuple + 1 : tuple + 2;
    if (tuple[0] < SPAN_CONTEXT_FIELDS || tuple[0] > 2 * SPAN_CONTEXT_FIELDS ||
        !python_read_id(python, fields[0], &ids[0], &ids[1]) ||
        !python_read_id(python, fields[1], &excess, &ids[2]) || excess)
        return SPAN_RECORD_INVALID;
    // `True` has one digit. A remote parent's span runs in another process.
    if (user_word(fields[2] + python->header_bytes) >> (python->minor >= 12 ? 3 : 0) == 1)
        return SPAN_RECORD_NONE;
    // A thread or a task can keep the context of a span that has ended. Its end is an integer then.
    u64 type = python->header_bytes - 8;
    if (end_time && user_word(end_time + type) == user_word(fields[0] + type))
        return SPAN_RECORD_NONE;
    if (!start_time || !python_read_id(python, start_time, &excess, &ids[3]))
        ids[3] = 0;
    add_bytes(walk, TRACE_AND_SPAN_BYTES + 8);
    return SPAN_RECORD_IDS;
}

// Gives the span if this is the SDK's variable. Without a variable, the value is another node.
GLOBAL u64 python_search_pair(u32 slot, u64 variable, u64 value) {
    struct walk *walk = walk_of(slot);
    if (!walk || !value)
        return 0;
    struct python_trie *trie = (void *)walk->lookahead;
    if (!variable) {
        u64 count = trie->count;
        OPAQUE(count);
        if (count < MAX_TRIE_NODES)
            trie->nodes[count] = value, trie->count++;
        return 0;
    }
    if (!python_is_named(slot, user_word(variable + PYTHON_OBJECTS(walk)->header_bytes),
                         NAME("current_context")) ||
        ++trie->namesakes > MAX_NAMESAKES)
        return 0;
    return python_look_up(slot, python_open_dict(walk, value), KEY_SUFFIX + NAME("current-span-"));
}

// A node has a count, a bitmap and pairs. One with more than 16 children has only pointers to them.
GLOBAL u64 python_search_node(u32 slot, u64 node) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    u64 fields = node + PYTHON_OBJECTS(walk)->header_bytes, count = user_word(fields), span = 0;
    volatile u64 *slots = (u64 *)walk->window;
    if (count - 1 >= NODE_SLOTS) {
        read_user(walk->window, 8 * NODE_SLOTS, fields);
#pragma nounroll
        for (u64 index = 0; index < NODE_SLOTS; index++)
            python_search_pair(slot, 0, slots[index]);
        return 0;
    }
    u64 bytes = 8 * count;
    OPAQUE(bytes);
    if (bytes > 8 * NODE_SLOTS || read_user(walk->window, bytes, fields + 16))
        return 0;
    slots[NODE_SLOTS] = count;
#pragma nounroll
    for (u64 index = 0; index < NODE_SLOTS && index < slots[NODE_SLOTS] && !span; index += 2)
        span = python_search_pair(slot, slots[index], slots[index + 1]);
    return span;
}

GLOBAL int python_spans_chain(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return SPAN_RECORD_NONE;
    const struct python_spans_layout *layout = LAYOUT(walk, python_spans_layout);
    u64 thread =
        python_thread_state(walk, layout->key, &layout->variable, layout->thread_id, layout->may_use_musl);
    u64 context = thread ? user_word(thread + layout->objects.context) : 0;
    u64 variables = context ? user_word(context + layout->objects.header_bytes + 8) : 0;
    struct {
        u64 root, weak_references, count;
    } head;
    if (!variables || read_user(&head, sizeof(head), variables + layout->objects.header_bytes) || !head.count)
        return SPAN_RECORD_NONE;
    volatile struct python_trie *trie = (void *)walk->lookahead;
    trie->nodes[0] = head.root, trie->count = 1, trie->namesakes = 0;
#pragma nounroll
    for (u64 index = 0; index < MAX_TRIE_NODES && index < trie->count; index++) {
        u64 span = python_search_node(slot, trie->nodes[index]);
        if (span)
            return python_add_span(slot, span);
    }
    return SPAN_RECORD_NONE;
}
