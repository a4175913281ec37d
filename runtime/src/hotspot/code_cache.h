// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// From an address in HotSpot's code cache to the blob that holds it.
#pragma once
#include <stepper.h>

#define HOTSPOT(walk) LAYOUT(walk, hotspot_layout)
#define MAX_SEGMENT_HOPS 32
#define FREE_SEGMENT 0xff
// Beyond a frame's size, for arguments and saved registers.
#define MAX_EXTRA_WORDS 64

struct hotspot_walk {
    // One more than the position of the last frame that had a size of its own.
    u64 last_sized_frame;
    u64 last_pool;
    u64 last_class_hash;
};
_Static_assert(sizeof(struct hotspot_walk) <= sizeof(((struct walk *)0)->scratch), "room for the state");

INLINE const struct hotspot_heap *hotspot_heap_of(const struct walk *walk, u64 address) {
#pragma unroll
    for (int heap = 0; heap < HOTSPOT_HEAPS; heap++)
        if (address - HOTSPOT(walk)->heaps[heap].start < HOTSPOT(walk)->heaps[heap].bytes)
            return &HOTSPOT(walk)->heaps[heap];
    return 0;
}

INLINE bool hotspot_is_interpreter(const struct walk *walk, u64 address) {
    return address >= HOTSPOT(walk)->interpreter_start && address < HOTSPOT(walk)->interpreter_end;
}

// Reads the blob's header into `walk->object`, and gives its address or 0.
GLOBAL u64 hotspot_read_blob(u32 slot, u64 address) {
    struct walk *walk = walk_of(slot);
    const struct hotspot_heap *heap = walk ? hotspot_heap_of(walk, address) : 0;
    if (!heap)
        return 0;
    const struct hotspot_offsets *offsets = &HOTSPOT(walk)->offsets;
    u64 segment = (address - heap->start) >> heap->segment_shift % 32;
    u8 back = FREE_SEGMENT;
#pragma nounroll
    for (int hop = 0; hop < MAX_SEGMENT_HOPS && back; hop++) {
        if (read_user(&back, 1, heap->segment_map + segment) || back == FREE_SEGMENT)
            return 0;
        segment -= back;
    }
    u64 blob = heap->start + (segment << heap->segment_shift % 32) + offsets->heap_block_bytes;
    if (back || !read_object(walk, blob, offsets->nmethod_bytes))
        return 0;
    return address - blob < IN_OBJECT(u32, offsets->blob_size) ? blob : 0;
}

// The interpreter pushes its return addresses itself.
GLOBAL int hotspot_is_return_address(u32 slot, u64 address) {
    struct walk *walk = walk_of(slot);
    address = without_signature(address);
    if (!walk || !hotspot_heap_of(walk, address))
        return 0;
    return hotspot_is_interpreter(walk, address) || has_call_before(address);
}

INLINE bool hotspot_enter(struct walk *walk, u64 pc, u64 sp, u64 bp) {
    if (!hotspot_heap_of(walk, without_signature(pc)) || sp <= walk->cursor.registers[SP] - 8)
        return 0;
    enter_caller_with(walk, pc, sp, bp);
    return 1;
}

// Steps a frame that has its return address at `at`, and its caller's bp below that.
INLINE bool hotspot_leave_frame(struct walk *walk, u64 at) {
    u64 bp;
    u64 pc;
    return stack_word(walk, at - 8, &bp) && stack_word(walk, at, &pc) && hotspot_enter(walk, pc, at + 8, bp);
}

// The same, of the stack as it will be where the look ahead has ended.
INLINE bool hotspot_leave_frame_ahead(struct walk *walk, u64 at) {
    return hotspot_enter(walk, word_ahead(walk, at), at + 8, word_ahead(walk, at - 8));
}

// Steps to the first return address from `at` on.
GLOBAL int hotspot_search_caller(u32 slot, u64 at) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
#pragma nounroll
    for (int word = 0; word < MAX_EXTRA_WORDS; word++, at += 8) {
        u64 pc;
        if (read_stack(&pc, sizeof(pc), at))
            return END_STACK_UNREADABLE;
        if (hotspot_is_return_address(slot, pc)) {
            u64 bp;
            read_stack(&bp, sizeof(bp), at - 8);
            enter_caller_with(walk, pc, at + 8, bp);
            return STEPPED;
        }
    }
    return END_BAD_FRAME;
}

// What it finds can be left over from an earlier call, so the stack is marked.
INLINE int hotspot_guess_caller(u32 slot, struct walk *walk, u64 at) {
    add_raw_frame_of(walk, GAP_UNSURE, 0, 0, 0);
    return hotspot_search_caller(slot, at);
}

// A stub that saves every register has a frame of under 4 KiB.
#define MAX_STUB_FRAME_BYTES (4ULL * CHUNK_BYTES)

// Steps a stub that keeps a frame pointer. Its caller can be native code, as in an upcall.
INLINE bool hotspot_leave_by_frame_pointer(struct walk *walk, u64 most_bytes) {
    u64 bp = walk->cursor.registers[FP];
    u64 caller[2];
    if (!has_frame_pointer(walk) || bp - walk->cursor.registers[SP] >= most_bytes ||
        read_stack(caller, sizeof(caller), bp))
        return 0;
    // The barrier at a method's entry pushes one word before bp.
    if (caller[1] == ~0ULL)
        return hotspot_leave_frame(walk, bp + 16);
    if (!hotspot_heap_of(walk, without_signature(caller[1])) && !follows_call(caller[1]))
        return 0;
    enter_caller_with(walk, caller[1], bp + 16, caller[0]);
    return 1;
}
