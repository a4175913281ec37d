// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Hands an unfinished walk to user space, with a copy of the stack.
#pragma once
#include "resume.h"
#include "task.h"

#define MAX_STACK_BYTES (64 << 20)

INLINE int copy_stack(struct walk *walk, u64 address, u64 outer_address, const u32 chunks) {
    const u64 bytes = sizeof(struct snapshot_header) + (u64)chunks * CHUNK_BYTES;
    // The other half of the ring stays free for samples.
    if (ring_query(&records, RING_UNREAD_BYTES) + bytes > settings.ring_bytes / 2)
        return 0;
    struct snapshot_header *snapshot = ring_reserve(&records, bytes, 0);
    if (!snapshot)
        return 0;
    snapshot->kind = RECORD_KIND_SNAPSHOT;
    snapshot->cpu = walk->sample.cpu;
    snapshot->frames_before = walk->word_count - walk->sample.kernel_frames;
    snapshot->time = walk->sample.time;
    snapshot->address = address;
    snapshot->outer_address = outer_address;
    snapshot->thread_pointer = walk->thread_pointer;
    snapshot->cursor = walk->cursor;
    snapshot->anchor = walk->anchor;
    u8(*copy)[CHUNK_BYTES] = (void *)(snapshot + 1);
#pragma nounroll
    for (u64 chunk = 0; chunk < chunks; chunk++) {
        address = chunk == INNER_CHUNKS ? outer_address : address;
        snapshot->unreadable[chunk] = (s8)read_user(&copy[chunk], CHUNK_BYTES, address);
        address += CHUNK_BYTES;
    }
    ring_submit(snapshot, RING_NO_WAKEUP);
    return 1;
}

GLOBAL int send_snapshot(u32 slot) {
    fetch_callee_saved(slot);
    find_anchor(slot);
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    u64 sp = walk->cursor.registers[SP];
    u64 address = (sp - RED_ZONE) & ~(CHUNK_BYTES - 1ULL);

    // The main stack ends at the program's arguments, and a thread's at its control block.
    struct task_struct *task = current_task();
    u64 to_arguments = PROBE(PROBE(task, mm), start_stack) - address;
    u64 to_thread_block = walk->thread_pointer - address;
    u64 bytes = to_arguments < to_thread_block ? to_arguments : to_thread_block;
    // The ring takes only sizes that are known when the program is loaded.
    if (bytes <= 3ULL * CHUNK_BYTES)
        return copy_stack(walk, address, 0, 3);
    if (bytes <= 6ULL * CHUNK_BYTES)
        return copy_stack(walk, address, 0, 6);
    if (bytes <= 10ULL * CHUNK_BYTES)
        return copy_stack(walk, address, 0, 10);
    if (bytes <= (u64)INNER_CHUNKS * CHUNK_BYTES || bytes > MAX_STACK_BYTES)
        return copy_stack(walk, address, 0, INNER_CHUNKS);
    // A stack is seldom deep for its many frames. One is huge, as in rustc, and its callers lie at the far
    // end.
    u64 last_chunk = (address + bytes) & ~(CHUNK_BYTES - 1ULL);
    return copy_stack(walk, address, last_chunk - (OUTER_CHUNKS - 1ULL) * CHUNK_BYTES,
                      INNER_CHUNKS + OUTER_CHUNKS);
}
