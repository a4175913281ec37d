// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The open spans that words of the goroutine's stack lead to. Many such words are left over from earlier
// calls, so `live.rs` decides which count. For that it needs the words that point into the stack too.
#pragma once
#include <go/goroutine.h>
#include <stepper.h>

#define MAX_SCANNED_BYTES (32 << 10)
#define MAX_FOREIGN_FRAMES 64
#define MAX_CONTEXTS 32
#define MAX_CONTEXT_WALKS 16
#define KNOWN_CONTEXTS 16
#define MAX_SPAN_KIND 5
#define MAX_CONTEXT_DEPTH 32
#define DEFER_IN_G 40
// It is set in the address of a span that is not sampled.
#define UNSAMPLED 1
#define GO_PAGE_BYTES 8192
// The heap is one range, and stacks lie in it.
#define HEAP_REACH (1ULL << 39)

struct go_scan {
    u64 low, high;
    // Of the window's first word.
    u64 address;
    u64 spans;
    u64 known_tracer;
    // `walk->object` has it.
    u64 known_span;
    u64 context_count;
    u64 context_walks;
    // Frames pass the same few around.
    struct go_known_context {
        u64 context, span;
    } known_contexts[KNOWN_CONTEXTS];
    struct go_context {
        u64 at, methods, address;
    } contexts[MAX_CONTEXTS];
};
_Static_assert(sizeof(struct go_scan) <= sizeof(((struct walk *)0)->lookahead), "room for the state");

#define GO_SCAN(walk) ((struct go_scan *)(walk)->lookahead)
#define GO_SPANS(walk) LAYOUT(walk, go_spans_layout)

// Small objects have no header with their type. But those of one size fill a page, so few pointers have an
// offset in theirs that a span could have.
INLINE bool go_may_be_span(const struct walk *walk, u64 word) {
    const struct go_spans_layout *go = GO_SPANS(walk);
    u32 offset = (word - go->allocation_header) % GO_PAGE_BYTES;
    return (offset * go->size_inverse < go->size_inverse) &
           (word - GO_SCAN(walk)->low + HEAP_REACH < 2 * HEAP_REACH);
}

// Copies a span into `walk->object`, and gives false for anything else. A tracer alone proves nothing, since
// a smaller object can have a neighbour that holds one.
GLOBAL int go_read_span(u32 slot, u64 span) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct go_spans_layout *go = GO_SPANS(walk);
    struct go_scan *scan = GO_SCAN(walk);
    if (span == scan->known_span)
        return 1;
    scan->known_span = 0;
    // It starts with an empty interface, and has the trace id of its parent if it has one.
    if (!read_object(walk, span, go->span_context + 24) || IN_OBJECT(u64, 0) || IN_OBJECT(u64, 8) ||
        IN_OBJECT(u64, go->kind) - 1 >= MAX_SPAN_KIND ||
        (IN_OBJECT(u64, go->parent + 8) &&
         IN_OBJECT(u64, go->parent + 8) != IN_OBJECT(u64, go->span_context + 8)))
        return 0;
    u64 tracer = user_word(span + go->tracer);
    if (!tracer || tracer != scan->known_tracer) {
        u64 provider = tracer ? user_word(tracer + go->provider_in_tracer) : 0;
        u64 methods = provider ? user_word(provider + go->id_generator_in_provider) : 0;
        if (!methods || user_word(methods) != go->id_generator_type)
            return 0;
    }
    scan->known_tracer = tracer;
    scan->known_span = span;
    return 1;
}

// Adds a span if it is one, and is open.
GLOBAL int go_add_span(u32 slot, u32 place, u64 span) {
    struct walk *walk = span & UNSAMPLED || (span && go_read_span(slot, span)) ? walk_of(slot) : 0;
    struct go_pointer *pointer =
        walk ? (void *)next_words(walk, sizeof(*pointer) + sizeof(struct go_open_span)) : 0;
    if (!pointer)
        return 0;
    const struct go_spans_layout *go = GO_SPANS(walk);
    struct go_open_span *open = (void *)(pointer + 1);
    u64 own = go->span_context;
    *pointer = (struct go_pointer){place, 0};
    if (span & UNSAMPLED)
        *open = (struct go_open_span){.ids = {0, 0, span}};
    else if (IN_OBJECT(u64, go->end_time) || IN_OBJECT(u64, go->end_time + 8))
        return 0;
    else
        *open =
            (struct go_open_span){{IN_OBJECT(u64, own), IN_OBJECT(u64, own + 8), IN_OBJECT(u64, own + 16)},
                                  IN_OBJECT(u64, go->parent + 16)};
    add_bytes(walk, sizeof(*pointer) + sizeof(struct go_open_span));
    GO_SCAN(walk)->spans++;
    return 0;
}

INLINE bool go_is_context(const struct go_spans_layout *go, u64 methods) {
    return (methods != 0) & ((methods == go->contexts[0]) | (methods == go->contexts[1]) |
                             (methods == go->contexts[2]) | (methods == go->contexts[3]));
}

// Gives the span of a context, or 0. Each starts with its parent, and a `valueCtx` goes on with a key and a
// value.
GLOBAL u64 go_span_of_context(u32 slot, u64 methods, u64 address) {
    struct walk *walk = walk_of(slot);
    u64 context[6] = {methods, address};
#pragma nounroll
    for (int depth = 0; walk && depth < MAX_CONTEXT_DEPTH && context[0]; depth++) {
        const struct go_spans_layout *go = GO_SPANS(walk);
        u64 is_value = context[0] == go->contexts[0];
        if (!go_is_context(go, context[0]) && user_word(context[0]) != go->context_type)
            break;
        if (read_user(context, is_value ? sizeof(context) : 16, context[1]))
            break;
        if (is_value && context[4] && context[4] == go->unsampled_type)
            return context[5] | UNSAMPLED;
        if (is_value && go_may_be_span(walk, context[5]) && go_read_span(slot, context[5]))
            return context[5];
    }
    return 0;
}

// Adds the span of a `Context` that the scan has found.
GLOBAL int go_add_context(u32 slot, u64 position) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    struct go_scan *scan = GO_SCAN(walk);
    const struct go_context *context = &scan->contexts[position % MAX_CONTEXTS];
    u64 index = mix(0, context->address);
    OPAQUE(index);
    struct go_known_context *known = &scan->known_contexts[index % KNOWN_CONTEXTS];
    if (known->context != context->address) {
        if (++scan->context_walks > MAX_CONTEXT_WALKS)
            return 0;
        u64 span = go_span_of_context(slot, context->methods, context->address);
        *known = (struct go_known_context){context->address, span};
    }
    return go_add_span(slot, (scan->high - context->at - 8) | GO_THROUGH_CONTEXT, known->span);
}

GLOBAL int go_note_word(u32 slot, u64 offset, u64 word) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    struct go_scan *scan = GO_SCAN(walk);
    u64 at = scan->address + offset;
    if (word - scan->low < scan->high - scan->low) {
        struct go_pointer *pointer = (void *)next_words(walk, sizeof(*pointer));
        if (pointer) {
            *pointer = (struct go_pointer){scan->high - at, scan->high - word};
            add_bytes(walk, sizeof(*pointer));
        }
    } else if (!go_is_context(GO_SPANS(walk), word)) {
        if (go_may_be_span(walk, word))
            go_add_span(slot, scan->high - at, word);
    } else {
        u64 next = offset + 8;
        OPAQUE(next);
        bool is_in_window = next <= WINDOW_BYTES - 8 && next < walk->scratch[0];
        u64 address = is_in_window ? *(u64 *)(walk->window + next) : user_word(at + 8);
        u64 count = scan->context_count;
        OPAQUE(count);
        if (count >= MAX_CONTEXTS)
            return 0;
        scan->contexts[count] = (struct go_context){at, word, address};
        scan->context_count += address != 0;
    }
    return 0;
}

// Most words are of no interest, and cost a few comparisons.
GLOBAL int go_scan_window(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct go_spans_layout *go = GO_SPANS(walk);
    struct go_scan *scan = GO_SCAN(walk);
    u64 bytes = scan->high - scan->address;
    if (bytes > WINDOW_BYTES)
        bytes = WINDOW_BYTES;
    OPAQUE(bytes);
    if (!bytes || bytes > WINDOW_BYTES || read_user(walk->window, bytes, scan->address))
        return 0;
    walk->scratch[0] = bytes;
#pragma nounroll
    for (u64 offset = 0; offset < WINDOW_BYTES && offset < *(volatile u64 *)walk->scratch; offset += 8) {
        u64 word = *(u64 *)(walk->window + offset);
        if (!word)
            continue;
        if (word - scan->low + HEAP_REACH >= 2 * HEAP_REACH
                ? go_is_context(go, word)
                : word - scan->low < scan->high - scan->low || go_may_be_span(walk, word))
            go_note_word(slot, offset, word);
    }
    scan->address += walk->scratch[0];
    return 1;
}

// The innermost frames can be on the stack of the scheduler, a signal or C. Gives 0 if none is on this one.
GLOBAL u64 go_first_own_frame(u32 slot) {
    struct walk *walk = walk_of(slot);
#pragma nounroll
    for (u64 frame = 0;
         walk && frame < MAX_FOREIGN_FRAMES && frame < *(volatile u16 *)&walk->sample.user_frames; frame++) {
        u32 offset = walk->stack_pointers[frame] - GO_SCAN(walk)->low;
        if (offset < GO_SCAN(walk)->high - GO_SCAN(walk)->low)
            return GO_SCAN(walk)->low + offset;
    }
    return 0;
}

GLOBAL int go_spans_chain(u32 slot) {
    struct walk *walk = walk_of(slot);
    u64 g = walk ? go_goroutine(walk, GO_SPANS(walk)->g, GO_SPANS(walk)->current_g_in_m) : 0;
    u64 head[DEFER_IN_G / 8 + 1];
    struct go_pointer *first = walk ? (void *)next_words(walk, sizeof(*first)) : 0;
    if (!g || !first || read_user(head, sizeof(head), g))
        return 0;
    volatile struct go_scan *scan = GO_SCAN(walk);
    __builtin_memset(GO_SCAN(walk), 0, __builtin_offsetof(struct go_scan, contexts));
    scan->low = head[0], scan->high = head[1];
    scan->address = go_first_own_frame(slot);
    if (!scan->address)
        return 0;
    u32 start = walk->word_count++;
    u64 deferred = head[DEFER_IN_G / 8];
    *first = (struct go_pointer){head[1], deferred - head[0] < head[1] - head[0] ? head[1] - deferred : 0};
#pragma nounroll
    for (int window = 0; window < MAX_SCANNED_BYTES / WINDOW_BYTES && go_scan_window(slot); window++)
        ;
#pragma nounroll
    for (u64 index = 0; index < MAX_CONTEXTS && index < scan->context_count; index++)
        go_add_context(slot, index);
    if (scan->spans)
        walk->wants_stack_pointers = 1;
    else
        walk->word_count = start;
    return 0;
}
