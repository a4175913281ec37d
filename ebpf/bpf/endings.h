// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What has to be seen of a process as it ends, for user space comes too late.
#pragma once
#include "task.h"

#define SIGKILL 9
#define MAX_LISTS 4096

// By process.
struct {
    MAP_NUMBER(type, MAP_HASH);
    MAP_NUMBER(max_entries, MAX_LISTS);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, struct list_layout);
} lists SECTION(".maps");

// Sends the `bytes` at `address`. The buffer's notice names the process already.
INLINE bool send_node(struct walk *walk, u64 address, u64 bytes) {
    struct notice *notice = (void *)walk->words;
    OPAQUE(bytes);
    if (bytes > MAX_NODE_BYTES || read_user(notice + 1, bytes, address))
        return 1;
    notice->address = address;
    return ring_query(&records, RING_UNREAD_BYTES) < settings.ring_bytes / 4 * 3 &&
           !ring_output(&records, notice, sizeof(*notice) + bytes, RING_NO_WAKEUP);
}

// Gives the next node, or 0.
GLOBAL u64 copy_node(u64 node, u64 next_offset, u64 length_offset, u64 fixed_bytes) {
    struct walk *walk = walk_of(current_cpu());
    if (!walk || !send_node(walk, node, fixed_bytes + 8 * user_word(node + length_offset)))
        return 0;
    return user_word(node + next_offset);
}

// Each thread gets SIGKILL when its process is killed, and when another thread exits or runs a new program.
// It still has its memory then. Interrupts are off, so the clock's buffer is free.
SECTION("raw_tracepoint/signal_deliver")
int on_signal(u64 *arguments) {
    if ((int)arguments[0] != SIGKILL)
        return 0;
    u32 pid = visible_ids(current_pid_tgid()) >> 32;
    const struct list_layout *found = map_lookup(&lists, &pid);
    struct walk *walk = walk_of(current_cpu());
    if (!found || !walk)
        return 0;
    struct list_layout list = *found;
    // Only one thread succeeds.
    if (map_delete(&lists, &pid))
        return 0;
    *(struct notice *)walk->words = (struct notice){RECORD_KIND_NODE, 0, pid, 0};
    send_node(walk, list.lone_word, sizeof(u64));
    u64 node = user_word(list.head);
#pragma nounroll
    for (int count = 0; count < MAX_LIST_NODES && node; count++)
        node = copy_node(node, list.next_offset, list.length_offset, list.fixed_bytes);
    return 0;
}

SECTION("raw_tracepoint/sched_process_exit")
int on_exit(void *unused __attribute__((unused))) {
    u64 ids = PROBE(PROBE(current_task(), signal), oom_mm) ? visible_ids(current_pid_tgid()) : 0;
    struct notice notice = {RECORD_KIND_OUT_OF_MEMORY, 0, ids >> 32, 0};
    if (notice.pid)
        ring_output(&records, &notice, sizeof(notice), RING_FORCE_WAKEUP);
    return 0;
}
