// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The chain of CPython frames of the running thread. `runtime/src/python/` names them.
#pragma once
#include "notes.h"

#define GLIBC_KEY_BLOCKS 0x510
#define GLIBC_KEYS_PER_BLOCK 32
#define MUSL_KEYS 0x80
#define FRAME_BYTES 112
#define CODE_BYTES 160
#define OWNED_BY_C 3
#define ON_C_STACK (~0ULL)
#define KNOWN_CODES 16384

enum chain_end { CHAIN_WHOLE, CHAIN_CUT, CHAIN_CYCLIC };

struct python_walk {
    u64 c_frame;
    u64 steps;
    // Brent's method: a chain that meets this frame again is a cycle.
    u64 marked_frame;
    u64 last_filename;
    u64 last_filename_print;
    u64 end;
};
_Static_assert(sizeof(struct python_walk) <= sizeof(((struct walk *)0)->runtime_state), "room for the state");

struct known_codes {
    u32 prints[KNOWN_CODES];
};

// What is not in here wakes user space, which must read a code object before it is freed.
struct {
    MAP_NUMBER(type, MAP_ARRAY);
    MAP_NUMBER(max_entries, 1);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, struct known_codes);
} python_codes SECTION(".maps");

// The offsets are bytes, so the verifier sees that they stay inside the window.
#define IN_WINDOW(type, offset) (*(type *)(walk->window + (offset)))

INLINE u64 mix(u64 print, u64 word) {
    print = (print ^ word) * 0x9e3779b97f4a7c15;
    return print ^ print >> 32;
}

// Of the length and the first 32 bytes of a string of Python 3.11 or older. It is 0 if they cannot be read.
GLOBAL u64 text_print(u64 string) {
    u64 words[8];
    if (read_user(words, sizeof(words), string + 16))
        return 0;
    u64 print = mix(0, words[0]);
#pragma unroll
    for (u64 index = 0; index < 4; index++) {
        u64 left = words[0] - 8 * index;
        if (words[0] > 8 * index)
            print = mix(print, left < 8 ? words[4 + index] & ((1ULL << 8 * left) - 1) : words[4 + index]);
    }
    return print | 1;
}

// Tells the code object from others that had or will have its address.
GLOBAL u64 code_print(u32 slot, u64 code) {
    struct walk *walk = map_lookup(&walks, &slot);
    if (!walk || read_user(walk->window, CODE_BYTES, code))
        return 0;
    const struct python_layout *python = &walk->hooks.python;
    struct python_walk *state = (void *)walk->runtime_state;
    u64 filename = IN_WINDOW(u64, python->code_filename);
    u64 name = IN_WINDOW(u64, python->code_name);
    u64 numbers = (u64)IN_WINDOW(u32, python->code_first_line) << 32 | IN_WINDOW(u32, python->code_version);
    u64 print = mix(mix(mix(mix(0, numbers), filename), name), IN_WINDOW(u64, python->code_lines));
    if (python->style == PYTHON_SHIMS)
        return print;
    // Without a version number, even the addresses of its strings can all be the same.
    if (filename != state->last_filename) {
        state->last_filename = filename;
        state->last_filename_print = text_print(filename);
    }
    name = text_print(name);
    return name && state->last_filename_print ? mix(mix(print, state->last_filename_print), name) : print;
}

INLINE void add_pair(struct walk *walk, u64 first, u64 second) {
    u64 *note = begin_note(walk, 16);
    if (note) {
        note[-1] = first;
        note[0] = second;
        walk->frame_count += 2;
    }
}

INLINE void note_if_new(struct walk *walk, u32 print) {
    u32 only = 0;
    struct known_codes *known = map_lookup(&python_codes, &only);
    print ^= walk->sample.pid;
    if (known && known->prints[print % KNOWN_CODES] != print) {
        known->prints[print % KNOWN_CODES] = print;
        walk->is_urgent = 1;
    }
}

// Notes one frame, and gives the one before it or 0.
GLOBAL u64 note_python_frame(u32 slot, u64 frame) {
    u32 key = slot;
    struct walk *walk = map_lookup(&walks, &key);
    if (!walk)
        return 0;
    const struct python_layout *python = &walk->hooks.python;
    struct python_walk *state = (void *)walk->runtime_state;
    if (frame == state->marked_frame) {
        state->end = CHAIN_CYCLIC;
        return 0;
    }
    state->steps++;
    if (!(state->steps & (state->steps - 1)))
        state->marked_frame = frame;
    u64 bytes = python->frame_bytes;
    OPAQUE(bytes);
    if (bytes > FRAME_BYTES || !begin_note(walk, 32) || read_user(walk->window, bytes, frame))
        return 0;
    u64 previous = IN_WINDOW(u64, python->previous);
    u64 code = IN_WINDOW(u64, python->code) & ~3ULL;
    u64 position = IN_WINDOW(u64, python->instruction);
    u8 owner = IN_WINDOW(u8, python->owner);
    if (!previous)
        state->end = CHAIN_WHOLE;
    if (python->style == PYTHON_SHIMS && owner >= OWNED_BY_C) {
        add_pair(walk, frame, ON_C_STACK);
        return previous;
    }
    // Without the GIL, each thread runs its own copy of the bytecode.
    u64 copy = python->copy_index ? IN_WINDOW(u32, python->copy_index) : 0;
    if (copy)
        position -= user_word(user_word(code + python->code_copies) + 8 + 8 * copy);
    else if (python->style != PYTHON_CALL_PER_FRAME)
        position -= code + python->code_start;
    u32 print = code_print(slot, code);
    add_pair(walk, code, (u64)print << 32 | (u32)position);
    note_if_new(walk, print);
    if (python->style == PYTHON_C_FRAMES && owner) {
        add_pair(walk, state->c_frame, ON_C_STACK);
        state->c_frame = user_word(state->c_frame + 16);
    }
    return previous;
}

// Python's id of a thread is its thread pointer, which rules out whatever else a guess may lead to.
INLINE u64 if_own(const struct walk *walk, u64 state) {
    return state && user_word(state + walk->hooks.python.thread_id) == walk->thread_pointer ? state : 0;
}

// Takes the variable that stays set while the thread has released the GIL.
GLOBAL u64 python_thread_state(u32 slot) {
    struct walk *walk = map_lookup(&walks, &slot);
    if (!walk)
        return 0;
    const struct python_layout *python = &walk->hooks.python;
    u64 thread = walk->thread_pointer;
    if (python->variable.kind)
        return if_own(walk, user_word(tls_address(&python->variable, thread)));
    u64 key = (u32)user_word(python->key_address);
    u64 block = user_word(thread + GLIBC_KEY_BLOCKS + key / GLIBC_KEYS_PER_BLOCK * 8);
    u64 state = block ? if_own(walk, user_word(block + key % GLIBC_KEYS_PER_BLOCK * 16 + 8)) : 0;
    // musl moved its array in 1.2.2.
#pragma nounroll
    for (u64 place = MUSL_KEYS; !state && python->may_use_musl && place <= MUSL_KEYS + 16; place += 8)
        state = if_own(walk, user_word(user_word(thread + place) + 8 * key));
    return state;
}

GLOBAL int note_python_frames(u32 slot) {
    u64 thread_state = python_thread_state(slot);
    u32 key = slot;
    struct walk *walk = map_lookup(&walks, &key);
    if (!walk || !thread_state)
        return 0;
    const struct python_layout *python = &walk->hooks.python;
    struct python_walk *state = (void *)walk->runtime_state;
    u64 frame = user_word(thread_state + python->current_frame);
    *state = (struct python_walk){.c_frame = frame, .end = CHAIN_CUT};
    if (python->through_c_frame)
        frame = user_word(frame + (python->style == PYTHON_C_FRAMES ? 8 : 0));
    u64 *note = begin_note(walk, 0);
    if (!note || !frame)
        return 0;
    u64 start = ++walk->frame_count;
#pragma nounroll
    for (int step = 0; step < MAX_RUNTIME_FRAMES && frame; step++)
        frame = note_python_frame(slot, frame);
    u64 words = walk->frame_count - start;
    walk->frame_count = start - 1;
    end_note(walk, note, NOTE_PYTHON, state->end, 8 * words);
    return 0;
}
