// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// A thread that leaves Java code notes its last Java frame. A walk that fails in native code resumes there.
#pragma once
#include "code_cache.h"
#include "thread.h"

struct hotspot_anchor {
    u64 sp, pc, bp;
};

INLINE void hotspot_note_anchor(struct walk *walk, struct hotspot_anchor *last) {
    if (last->sp && !last->pc)
        read_stack(&last->pc, sizeof(last->pc), last->sp - 8);
    walk->anchor = (struct anchor){hotspot_heap_of(walk, last->pc) ? last->pc : 0, last->sp, last->bp, 0};
}

// A call from the VM into Java moves the thread's anchor into a wrapper on the stack.
GLOBAL int hotspot_note_wrapper(u32 slot, u64 wrapper) {
    struct walk *walk = walk_of(slot);
    struct hotspot_anchor last;
    if (walk && !read_stack(&last, sizeof(last), wrapper + HOTSPOT(walk)->offsets.call_wrapper_anchor))
        hotspot_note_anchor(walk, &last);
    return 0;
}

GLOBAL int hotspot_anchor(u32 slot) {
    struct walk *walk = walk_of(slot);
    u64 thread = walk ? hotspot_thread(slot, walk, HOTSPOT(walk)->offsets.thread_stack_base) : 0;
    if (!walk || !thread)
        return 0;
    struct hotspot_anchor last;
    read_user(&last, sizeof(last), thread + HOTSPOT(walk)->offsets.thread_anchor);
    hotspot_note_anchor(walk, &last);
    return 1;
}
