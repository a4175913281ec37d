// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The chain of CPython frames of the running thread. `reader.rs` names them.
#pragma once
#include "thread.h"
#include <interpreter.h>

#define FRAME_BYTES 112
#define CODE_BYTES 160
#define OWNED_BY_C 3
#define PYTHON_NEXT_STATE 8
#define PYTHON_INTERPRETER_IN_STATE 16
#define PYTHON_MAX_VISITS 512

struct python_walk {
    u64 c_frame;
    struct cycle_finder cycle;
    u64 last_filename;
    u64 last_filename_hash;
    u64 end;
};
_Static_assert(sizeof(struct python_walk) <= sizeof(((struct walk *)0)->scratch), "room for the state");

struct python_search {
    u64 own_state;
    // Those that come next.
    u64 interpreter, thread_state;
    u64 visits_left;
};

#define PYTHON_OFFSETS(walk) (&LAYOUT(walk, python_layout)->offsets)
// The offsets are bytes, so the verifier sees that they stay inside their buffers.
#define AT(type, object, offset) (*(const type *)((object) + (offset)))
#define LONGEST_OFFSET (255 + 8)

// The hashes that this walk has taken, by the low bits of the address. Stacks repeat their functions.
#define PYTHON_HASHES 16
struct python_buffers {
    u64 codes[PYTHON_HASHES];
    u32 hashes[PYTHON_HASHES];
    // The code or frame that was read last.
    u8 last[LONGEST_OFFSET + 1];
};
_Static_assert(sizeof(struct python_buffers) <= OBJECT_BUFFER_BYTES, "room for the buffers");
#define PYTHON_BUFFERS(walk) ((struct python_buffers *)(walk)->object)

// Of the length and the first 32 bytes of a string of Python 3.11 or older. It is 0 if they cannot be read.
GLOBAL u64 python_text_hash(u64 string) {
    u64 words[8];
    if (read_user(words, sizeof(words), string + 16))
        return 0;
    u64 hash = mix(0, words[0]);
#pragma unroll
    for (u64 index = 0; index < 4; index++) {
        u64 left = words[0] - 8 * index;
        if (words[0] > 8 * index)
            hash = mix(hash, left < 8 ? words[4 + index] & ((1ULL << 8 * left) - 1) : words[4 + index]);
    }
    return hash | 1;
}

// Tells the code object from others that had or will have its address.
GLOBAL u64 python_code_hash(u32 slot, u64 code) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    u8 *object = PYTHON_BUFFERS(walk)->last;
    if (read_user(object, CODE_BYTES, code))
        return 0;
    const struct python_offsets *python = PYTHON_OFFSETS(walk);
    struct python_walk *state = (void *)walk->scratch;
    u64 filename = AT(u64, object, python->code_filename);
    u64 name = AT(u64, object, python->code_name);
    u64 numbers = (u64)AT(u32, object, python->code_first_line) << 32 | AT(u32, object, python->code_version);
    u64 hash = mix(mix(mix(mix(0, numbers), filename), name), AT(u64, object, python->code_lines));
    if (python->style == PYTHON_STYLE_SHIMS)
        return hash;
    // Without a version number, even the addresses of its strings can all be the same.
    if (filename != state->last_filename) {
        state->last_filename = filename;
        state->last_filename_hash = python_text_hash(filename);
    }
    name = python_text_hash(name);
    return name && state->last_filename_hash ? mix(mix(hash, state->last_filename_hash), name) : hash;
}

INLINE void python_add(struct walk *walk, u64 address, u32 position, u32 check) {
    struct python_entry *entry = (void *)next_words(walk, sizeof(*entry));
    if (entry) {
        *entry = (struct python_entry){address, position, check};
        add_bytes(walk, sizeof(*entry));
    }
}

// A frame keeps its code alive, so a hash holds for the whole walk.
INLINE u32 python_known_hash(u32 slot, struct walk *walk, u64 code) {
    u64 place = (code >> 4 ^ code >> 9) % PYTHON_HASHES;
    struct python_buffers *known = PYTHON_BUFFERS(walk);
    if (known->codes[place] != code) {
        known->codes[place] = code;
        known->hashes[place] = python_code_hash(slot, code);
        wake_if_new(walk, known->hashes[place]);
    }
    return known->hashes[place];
}

// From 3.11 on most frames lie right above their callers, so one read serves several. It stays within a page,
// because the one before may not be mapped.
INLINE const u8 *python_frame_fields(struct walk *walk, u64 frame) {
    const u64 reach = WINDOW_BYTES / 2;
    const struct python_offsets *python = PYTHON_OFFSETS(walk);
    u64 offset = frame - walk->window_start, bytes = python->frame_bytes;
    OPAQUE(bytes);
    if (bytes > FRAME_BYTES)
        return 0;
    if (offset >= walk->window_len) {
        u32 innermost = walk->stack_pointers[0];
        bool is_on_c_stack = (u32)frame - innermost <= (u32)walk->cursor.registers[SP] - innermost;
        u8 *alone = PYTHON_BUFFERS(walk)->last;
        if (is_on_c_stack || python->style == PYTHON_STYLE_CALL_PER_FRAME)
            return read_user(alone, bytes, frame) ? 0 : alone;
        offset = frame % CHUNK_BYTES;
        OPAQUE(offset);
        if (offset >= reach)
            offset = reach - 1;
        walk->window_len = 0;
        if (read_user(walk->window, offset + bytes, frame - offset))
            return 0;
        walk->window_start = frame - offset, walk->window_len = offset + 1;
    }
    OPAQUE(offset);
    return walk->window + offset % reach;
}

// Adds one frame, and gives the one before it or 0.
GLOBAL u64 python_add_frame(u32 slot, u64 frame) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct python_offsets *python = PYTHON_OFFSETS(walk);
    struct python_walk *state = (void *)walk->scratch;
    if (is_cycle(&state->cycle, frame)) {
        state->end = PYTHON_END_CYCLIC;
        return 0;
    }

    const u8 *fields = next_words(walk, 32) ? python_frame_fields(walk, frame) : 0;
    if (!fields)
        return 0;
    u64 previous = AT(u64, fields, python->previous);
    u64 code = AT(u64, fields, python->code) & ~3ULL;
    u64 position = AT(u64, fields, python->instruction);
    u8 owner = AT(u8, fields, python->owner);
    if (!previous)
        state->end = PYTHON_END_WHOLE;
    if (python->style == PYTHON_STYLE_SHIMS && owner >= OWNED_BY_C) {
        python_add(walk, frame, PYTHON_ON_C_STACK, PYTHON_ON_C_STACK);
        return previous;
    }
    // Without the GIL, each thread runs its own copy of the bytecode.
    u64 copy = python->copy_index ? AT(u32, fields, python->copy_index) : 0;
    if (copy)
        position -= user_word(user_word(code + python->code_copies) + 8 + 8 * copy);
    else if (python->style != PYTHON_STYLE_CALL_PER_FRAME)
        position -= code + python->code_start;
    python_add(walk, code, position, python_known_hash(slot, walk, code));
    if (python->style == PYTHON_STYLE_C_FRAMES && owner) {
        python_add(walk, state->c_frame, PYTHON_ON_C_STACK, PYTHON_ON_C_STACK);
        state->c_frame = user_word(state->c_frame + 16);
    }
    return previous;
}

GLOBAL u64 python_own_thread_state(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct python_layout *python = LAYOUT(walk, python_layout);
    return python_thread_state(walk, python->key, &python->variable, python->offsets.thread_id,
                               python->may_use_musl);
}

// Gives the innermost frame of a thread's state, or 0.
GLOBAL u64 python_start_chain(u32 slot, u64 thread_state) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct python_offsets *python = PYTHON_OFFSETS(walk);
    struct python_walk *state = (void *)walk->scratch;
    u64 c_frame = user_word(thread_state + python->current_frame), frame = c_frame;
    if (python->through_c_frame)
        frame = user_word(c_frame + (python->style == PYTHON_STYLE_C_FRAMES ? 8 : 0));
    if (frame)
        *state = (struct python_walk){.c_frame = c_frame, .end = PYTHON_END_CUT};
    return frame;
}

// Takes one state from the lists of all interpreters. Gives its innermost frame if it is this thread's, or 0.
GLOBAL u64 python_visit(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct python_offsets *python = PYTHON_OFFSETS(walk);
    struct python_search *search = (void *)walk->lookahead;
    u64 thread_state = search->thread_state, interpreter = search->interpreter;
    search->visits_left = thread_state || interpreter ? search->visits_left - 1 : 0;
    if (thread_state) {
        search->thread_state = user_word(thread_state + PYTHON_NEXT_STATE);
        return python_if_own(walk, python->thread_id, thread_state) ? python_start_chain(slot, thread_state)
                                                                    : 0;
    }
    search->interpreter = user_word(interpreter + python->next_interpreter);
    if (interpreter == user_word(search->own_state + PYTHON_INTERPRETER_IN_STATE))
        return python_start_chain(slot, search->own_state);
    search->thread_state = user_word(interpreter + python->first_thread);
    return 0;
}

// A thread has a chain in each interpreter that it has entered. Gives the innermost frame of the next, or 0.
GLOBAL u64 python_next_chain(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const volatile struct python_search *search = (void *)walk->lookahead;
#pragma nounroll
    for (int visit = 0; visit < PYTHON_MAX_VISITS && search->visits_left; visit++) {
        u64 frame = python_visit(slot);
        if (frame)
            return frame;
    }
    return 0;
}

GLOBAL u64 python_step(u32 slot, u64 frame) {
    frame = python_add_frame(slot, frame);
    struct walk *walk = frame ? 0 : walk_of(slot);
    return walk && ((struct python_walk *)walk->scratch)->end == PYTHON_END_WHOLE ? python_next_chain(slot)
                                                                                  : frame;
}

GLOBAL int python_chain(u32 slot) {
    u64 thread_state = python_own_thread_state(slot);
    struct walk *walk = walk_of(slot);
    if (!walk || !thread_state)
        return PYTHON_END_NO_THREAD;
    u64 list = LAYOUT(walk, python_layout)->interpreters;
    *(struct python_search *)walk->lookahead =
        (struct python_search){thread_state, list ? user_word(list) : 0, 0, list ? PYTHON_MAX_VISITS : 0};
    u64 frame = list ? python_next_chain(slot) : python_start_chain(slot, thread_state);
    if (!frame)
        return PYTHON_END_NO_FRAMES;
    walk->wants_stack_pointers = 1;
    walk->window_len = 0;
#pragma unroll
    for (int place = 0; place < PYTHON_HASHES; place++)
        ((volatile u64 *)PYTHON_BUFFERS(walk)->codes)[place] = ~0ULL;
#pragma nounroll
    for (int step = 0; step < MAX_FRAMES && frame; step++)
        frame = python_step(slot, frame);
    walk->window_len = 0;
    return ((struct python_walk *)walk->scratch)->end;
}
