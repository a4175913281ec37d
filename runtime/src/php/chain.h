// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The chain of PHP's frames.
#pragma once
#include <interpreter.h>

#define PHP_CALLED_FROM_C (1 << 17)
#define PHP_IS_CLOSURE (1 << 22)
#define PHP_LINE_IN_OP 24
#define PHP_MAX_DELEGATES 32
#define PHP_FUNCTION_BYTES 184

// The interpreter keeps the innermost frame and its instruction in these.
#ifdef ARCH_x86_64
enum { PHP_FRAME_REGISTER = 14, PHP_OP_REGISTER = 15 };
#else
enum { PHP_FRAME_REGISTER = 27, PHP_OP_REGISTER = 28 };
#endif

struct php_frame {
    u64 op, call, result, function, self;
    u32 call_info, argument_count;
    u64 previous;
};

struct php_walk {
    struct cycle_finder cycle;
    u64 end;
    u64 delegates;
};

// Without opcache, each request puts its functions at the addresses of the last one's. So the check has the
// hashes of their names.
INLINE u64 php_hash(u64 string) {
    return string ? user_word(string + PHP_HASH) : 0;
}

// Gives the function's type, or 0 if it has not been added.
GLOBAL int php_add_function(u32 slot, u64 frame, u64 function, u64 op, u32 call_info) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    u64 filename = LAYOUT(walk, php_layout)->offsets.filename;
    // An internal function is shorter.
    if (read_user(walk->window, PHP_FUNCTION_BYTES, function) &&
        read_user(walk->window, PHP_SCOPE + 8, function))
        return 0;
    u8 type = walk->window[0];
    u64 name = *(u64 *)(walk->window + PHP_NAME), scope = *(u64 *)(walk->window + PHP_SCOPE);
    u64 hash = mix(php_hash(name), scope ? php_hash(user_word(scope + PHP_NAME)) : 0);
    if (type == PHP_INTERNAL)
        return add_entry(slot, function, 0, 0, hash) ? type : 0;
    u32 first = *(u32 *)(walk->window + filename + 8), last = *(u32 *)(walk->window + filename + 12),
        line = 0;
    const u64 *registers = walk->cursor.registers;
    if (registers[PHP_FRAME_REGISTER] == frame)
        line = user_word(registers[PHP_OP_REGISTER] + PHP_LINE_IN_OP);
    // A frame that has not saved its instruction yet has an earlier frame's.
    if (line - first > last - first)
        line = user_word(op + PHP_LINE_IN_OP);
    line = line - first > last - first ? first : line;
    u64 file = *(u64 *)(walk->window + filename);
    // A closure's copy of its function is soon freed, and so is a file's code. Their strings last.
    if (call_info & PHP_IS_CLOSURE || !name)
        return add_entry(slot, name, file, line, mix(php_hash(name), php_hash(file))) ? type : 0;
    return add_entry(slot, function, 0, line, mix(mix(hash, php_hash(file)), first)) ? type : 0;
}

// One frame stands for the generators that wait in a `yield from`. Each points to the one that it waits for.
GLOBAL int php_add_delegators(u32 slot, u64 placeholder) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    const struct php_offsets *php = &LAYOUT(walk, php_layout)->offsets;
    volatile struct php_walk *state = (void *)walk->scratch;
    u64 generator = placeholder - php->placeholder;
    state->delegates = 0;
#pragma nounroll
    for (u64 index = 0; index <= PHP_MAX_DELEGATES; index++) {
        u64 inner = user_word(generator + php->delegate);
        if (!inner)
            break;
        walk->lookahead[index] = user_word(generator + php->frame);
        state->delegates++, generator = inner;
    }
    if (state->delegates > PHP_MAX_DELEGATES)
        return 0;
#pragma nounroll
    for (u64 index = 0; index < PHP_MAX_DELEGATES && state->delegates; index++) {
        struct php_frame frame;
        u64 address = walk->lookahead[--state->delegates % PHP_MAX_DELEGATES];
        if (read_user(&frame, sizeof(frame), address) ||
            !php_add_function(slot, address, frame.function, frame.op, frame.call_info))
            return 0;
    }
    return 1;
}

// Adds one frame, and gives the one before it or 0.
GLOBAL u64 php_add_frame(u32 slot, u64 address) {
    struct walk *walk = walk_of(slot);
    struct php_frame frame;
    if (!walk || read_user(&frame, sizeof(frame), address))
        return 0;
    struct php_walk *state = (void *)walk->scratch;
    if (is_cycle(&state->cycle, address)) {
        state->end = CHAIN_END_CYCLIC;
        return 0;
    }
    if (frame.function) {
        u32 words = walk->word_count;
        int type = php_add_function(slot, address, frame.function, frame.op, frame.call_info);
        if (!type || (type != PHP_INTERNAL && frame.call_info & PHP_CALLED_FROM_C && !add_boundary(slot)))
            return 0;
        // A fiber's first frame has no name, and leads to the frames of another stack.
        if (type == PHP_INTERNAL && !*(u64 *)(walk->window + PHP_NAME))
            walk->word_count = words, frame.previous = 0;
    } else if (frame.self + LAYOUT(walk, php_layout)->offsets.placeholder == address) {
        // They belong to the native frame that runs the innermost generator, whose boundary has just been
        // added.
        walk->word_count -= state->cycle.steps > 1 ? sizeof(struct chain_entry) / 8 : 0;
        if (!php_add_delegators(slot, address) || !add_boundary(slot))
            return 0;
    }
    if (!frame.previous)
        state->end = CHAIN_END_WHOLE;
    return frame.previous;
}

GLOBAL int php_chain(u32 slot) {
    struct walk *walk = walk_of(slot);
    // Extensions can start threads, which run no PHP.
    if (!walk || walk->sample.tid != walk->sample.pid)
        return CHAIN_END_NO_THREAD;
    const struct php_layout *php = LAYOUT(walk, php_layout);
    struct php_walk *state = (void *)walk->scratch;
    u64 frame = user_word(php->globals + php->offsets.current_frame);
    *state = (struct php_walk){.end = frame ? CHAIN_END_CUT : CHAIN_END_WHOLE};
#pragma nounroll
    for (int step = 0; step < MAX_FRAMES && frame; step++)
        frame = php_add_frame(slot, frame);
    return state->end;
}
