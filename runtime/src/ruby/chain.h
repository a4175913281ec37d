// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The control frames of Ruby's running thread or fiber.
#pragma once
#include <interpreter.h>

#define RUBY_MAGIC_MASK 0x7fff0001
#define RUBY_C_FUNCTION 0x55550001
#define RUBY_DUMMY 0x79990001
#define RUBY_C_BLOCK 0x66660001
#define RUBY_CALLED_FROM_C 0x20
#define RUBY_IS_LOCAL 2
#define RUBY_MAX_SCOPES 16
#define RUBY_FRAMES_PER_READ 16
// Of an internal object's flags: its type, and its kind.
#define RUBY_KIND_MASK 0xf01f
#define RUBY_METHOD 0x601a
#define RUBY_VARIABLES 0x201a

struct ruby_frame {
    u64 pc, sp, code, self, scope;
};

// The three words that end at a scope's address.
struct ruby_scope {
    u64 method, outer, flags;
};

struct ruby_walk {
    u64 frame, end;
    // Of what `ruby_method_in` has found.
    u64 method_hash;
    u64 bytes_left;
    u64 offset;
};
_Static_assert(sizeof(struct ruby_walk) <= sizeof(((struct walk *)0)->scratch), "room for the state");

// Gives the method entry that a scope's slot leads to, or 0. A frame's special variables can lie between.
GLOBAL u64 ruby_method_in(u32 slot, u64 object) {
    struct walk *walk = walk_of(slot);
    u64 words[RUBY_OWNER / 8 + 1];
    if (!walk || !object || read_user(words, sizeof(words), object))
        return 0;
    if ((words[0] & RUBY_KIND_MASK) == RUBY_VARIABLES) {
        object = words[1];
        read_user(words, sizeof(words), object);
    }
    if ((words[0] & RUBY_KIND_MASK) != RUBY_METHOD)
        return 0;
    ((struct ruby_walk *)walk->scratch)->method_hash =
        mix(mix(0, words[RUBY_CALLED_ID / 8]), words[RUBY_OWNER / 8]);
    return object;
}

// A block has the method in which it was written.
GLOBAL u64 ruby_method_of(u32 slot, u64 object, u64 outer, u64 flags) {
    struct ruby_scope scope = {object, outer, flags};
#pragma nounroll
    for (int depth = 0; depth < RUBY_MAX_SCOPES; depth++) {
        u64 method = ruby_method_in(slot, scope.method);
        if (method || scope.flags & RUBY_IS_LOCAL ||
            read_user(&scope, sizeof(scope), (scope.outer & ~3ULL) - 16))
            return method;
    }
    return 0;
}

// Gives false if the frame cannot be added.
GLOBAL int ruby_add_frame(u32 slot, u64 pc, u64 code, u64 scope_address) {
    struct walk *walk = walk_of(slot);
    struct ruby_scope scope;
    if (!walk || read_user(&scope, sizeof(scope), scope_address - 16))
        return 0;
    u64 magic = scope.flags & RUBY_MAGIC_MASK;
    if (magic == RUBY_DUMMY || magic == RUBY_C_BLOCK)
        return 1;
    struct ruby_walk *state = (void *)walk->scratch;
    state->method_hash = 0;
    u64 method = ruby_method_of(slot, scope.method, scope.outer, scope.flags);
    if (magic == RUBY_C_FUNCTION)
        return method && add_entry(slot, 0, method, 0, state->method_hash);
    u64 *body = (u64 *)walk->object;
    if (read_user(body, RUBY_FIRST_LINE + 8, user_word(code + RUBY_BODY)))
        return 0;
    u64 hash = mix(mix(state->method_hash, body[0]), body[RUBY_BYTECODE / 8]);
    hash = mix(mix(mix(hash, body[RUBY_PATH / 8]), body[RUBY_LABEL / 8]), (u32)body[RUBY_FIRST_LINE / 8]);
    // Compiled code saves its pc only before a call.
    u64 position = (pc - body[RUBY_BYTECODE / 8]) / 8;
    return add_entry(slot, code, method, position <= body[0] >> 32 ? position : 0, hash) &&
           (!(scope.flags & RUBY_CALLED_FROM_C) || add_boundary(slot));
}

// Gives one more than a `ChainEnd`, or 0. One read serves several frames.
GLOBAL int ruby_next_frame(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 1 + CHAIN_END_CUT;
    struct ruby_walk *state = (void *)walk->scratch;
    u64 frame_bytes = LAYOUT(walk, ruby_layout)->frame_bytes;
    if (state->frame >= state->end)
        return 1 + CHAIN_END_WHOLE;
    if (state->bytes_left < frame_bytes) {
        u64 bytes = state->end - state->frame;
        bytes = bytes < RUBY_FRAMES_PER_READ * frame_bytes ? bytes : RUBY_FRAMES_PER_READ * frame_bytes;
        OPAQUE(bytes);
        if (bytes > WINDOW_BYTES || bytes < frame_bytes || read_user(walk->window, bytes, state->frame))
            return 1 + CHAIN_END_CUT;
        state->bytes_left = bytes, state->offset = 0;
    }
    u64 offset = state->offset;
    OPAQUE(offset);
    if (offset > WINDOW_BYTES - sizeof(struct ruby_frame))
        return 1 + CHAIN_END_CUT;
    const struct ruby_frame *frame = (void *)(walk->window + offset);
    state->frame += frame_bytes, state->offset += frame_bytes, state->bytes_left -= frame_bytes;
    return ruby_add_frame(slot, frame->pc, frame->code, frame->scope) ? 0 : 1 + CHAIN_END_CUT;
}

GLOBAL int ruby_chain(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return CHAIN_END_NO_THREAD;
    const struct ruby_layout *ruby = LAYOUT(walk, ruby_layout);
    struct {
        u64 stack, words, frame;
    } context;
    u64 variable = tls_address(&ruby->context, walk->thread_pointer);
    if (!variable || read_user(&context, sizeof(context), user_word(variable)) || !context.frame)
        return CHAIN_END_NO_THREAD;
    if (context.frame - context.stack > 8 * context.words)
        return CHAIN_END_CUT;
    *(struct ruby_walk *)walk->scratch =
        (struct ruby_walk){.frame = context.frame, .end = context.stack + 8 * context.words};
    int end = 0;
#pragma nounroll
    for (int step = 0; step < MAX_FRAMES && !end; step++)
        end = ruby_next_frame(slot);
    if (end != 1 + CHAIN_END_WHOLE)
        return CHAIN_END_CUT;
    // Threads that wait go on meanwhile.
    bool is_collecting =
        !walk->sample.kernel_frames && user_word(ruby->collector_flags) & ruby->collecting_mask;
    return is_collecting ? CHAIN_END_COLLECTING : CHAIN_END_WHOLE;
}
