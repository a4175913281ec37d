// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Hands an unfinished walk to user space, with a copy of the stack.
#pragma once
#include "resume.h"
#include "task.h"
#include "uprobes.h"

#define MAX_STACK_BYTES (64 << 20)
// A copy of the usual size has this many chunks of each end.
#define INNER_CHUNKS 17
#define OUTER_CHUNKS 15

// Return probes have replaced these return addresses. As many of the innermost as a snapshot holds go to
// `lookahead`.
GLOBAL int find_probed_returns(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return 0;
    struct return_instance *probe = innermost_probed_return();
#pragma nounroll
    for (u64 word = 0; word < PROBED_WORDS; word += 2) {
        walk->lookahead[word] = 0;
        if (!probe)
            break;
        walk->lookahead[word] = PROBE(probe, stack);
        walk->lookahead[word + 1] = PROBE(probe, orig_ret_vaddr);
        probe = PROBE(probe, next);
    }
    return 0;
}

// The chunks after the `inner` ones end with the one that holds `last`.
INLINE int copy_stack(struct walk *walk, u64 address, u64 last, const u32 inner, const u32 chunks) {
    const u64 bytes = sizeof(struct snapshot_header) + (u64)chunks * CHUNK_BYTES;
    // The other half of the ring stays free for samples, and large copies leave room for others.
    if (ring_query(&records, RING_UNREAD_BYTES) + bytes >
        settings.ring_bytes / 8 * (chunks == MAX_CHUNKS ? 3 : 4))
        return 0;
    struct snapshot_header *snapshot = ring_reserve(&records, bytes, 0);
    if (!snapshot)
        return 0;
    snapshot->kind = RECORD_KIND_SNAPSHOT;
    snapshot->slot = walk->sample.slot;
    snapshot->frames_before = walk->word_count - walk->sample.kernel_frames;
    snapshot->time = walk->sample.time;
    snapshot->address = address;
    snapshot->outer_address = (last & ~(CHUNK_BYTES - 1ULL)) - (chunks - inner - 1ULL) * CHUNK_BYTES;
    snapshot->inner_chunks = inner;
    snapshot->thread_pointer = walk->thread_pointer;
    snapshot->cursor = walk->cursor;
    snapshot->anchor = walk->anchor;
    read_kernel(snapshot->probed, sizeof(snapshot->probed), walk->lookahead);
    u8(*copy)[CHUNK_BYTES] = (void *)(snapshot + 1);
#pragma nounroll
    for (u64 chunk = 0; chunk < chunks; chunk++) {
        address = chunk == inner ? snapshot->outer_address : address;
        snapshot->unreadable[chunk] = (s8)read_user(&copy[chunk], CHUNK_BYTES, address);
        address += CHUNK_BYTES;
    }
    ring_submit(snapshot, RING_NO_WAKEUP);
    return 1;
}

GLOBAL int send_snapshot(u32 slot) {
    fetch_callee_saved(slot);
    find_anchor(slot);
    find_probed_returns(slot);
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
    u64 last = address + bytes;
    // The walk will go on in another stack, as from Go's scheduler to a goroutine.
    if (walk->anchor.pc && (walk->anchor.sp - address > bytes || bytes > MAX_STACK_BYTES))
        last = walk->anchor.sp + (OUTER_CHUNKS - 1ULL) * CHUNK_BYTES;
    // The ring takes only sizes that are known when the program is loaded.
    else if (bytes <= 3ULL * CHUNK_BYTES)
        return copy_stack(walk, address, 0, 3, 3);
    else if (bytes <= 6ULL * CHUNK_BYTES)
        return copy_stack(walk, address, 0, 6, 6);
    else if (bytes <= 10ULL * CHUNK_BYTES)
        return copy_stack(walk, address, 0, 10, 10);
    else if (bytes <= (u64)INNER_CHUNKS * CHUNK_BYTES || bytes > MAX_STACK_BYTES)
        return copy_stack(walk, address, 0, INNER_CHUNKS, INNER_CHUNKS);
    // A stack is seldom deep for its many frames. One is huge, as in rustc, and its callers lie at the far
    // end.
    else if (bytes >= (INNER_CHUNKS + OUTER_CHUNKS - 1ULL) * CHUNK_BYTES &&
             copy_stack(walk, address, last, MAX_CHUNKS - OUTER_CHUNKS, MAX_CHUNKS))
        return 1;
    return copy_stack(walk, address, last, INNER_CHUNKS, INNER_CHUNKS + OUTER_CHUNKS);
}
