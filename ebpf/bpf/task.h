// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Who was interrupted, and where in user space.
#pragma once
#include "walk.h"

#define INITIAL_PID_NAMESPACE 0xeffffffc
#define MAX_NAMESPACE_DEPTH 32
#define KERNEL_STACK_BYTES 16384
#define USER_CS 0x33
#define USER_SS 0x2b

struct registers {
    u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di, syscall, ip, cs, flags, sp, ss;
};

// Gives the task's number in our namespace, if that is the one at `depth`.
INLINE u32 number_at(struct pid *pid, u64 depth) {
    struct upid *entry = (void *)&pid->numbers[0] + depth * sizeof(struct {
                                                        int nr;
                                                        void *ns;
                                                    });
    struct pid_namespace *namespace = PROBE(entry, ns);
    return PROBE(namespace, ns.inum) == settings.namespace_inode ? PROBE(entry, nr) : 0;
}

// For a task of another namespace: its ids in ours, packed as the kernel packs them, or 0 for an outsider.
GLOBAL u64 nested_ids(void) {
    struct shared *state = shared_state();
    struct task_struct *task = current_task();
    struct pid *thread = PROBE(task, thread_pid);
    if (!state || !thread)
        return 0;
    u64 level = PROBE(thread, level);
#pragma nounroll
    for (u64 depth = 0; !state->namespace_depth && depth <= level && depth <= MAX_NAMESPACE_DEPTH; depth++)
        if (number_at(thread, depth))
            state->namespace_depth = depth + 1;
    u64 depth = state->namespace_depth - 1;
    if (depth >= level)
        return 0;
    struct task_struct *leader = PROBE(task, group_leader);
    return (u64)number_at(PROBE(leader, thread_pid), depth) << 32 | number_at(thread, depth);
}

INLINE u64 visible_ids(u64 global_ids) {
    if (settings.namespace_inode == INITIAL_PID_NAMESPACE)
        return global_ids;
    struct namespace_ids ids;
    if (!current_ids_in(settings.namespace_device, settings.namespace_inode, &ids, sizeof(ids)))
        return (u64)ids.pid << 32 | ids.tid;
    return nested_ids();
}

// Fills in which run of which program this is. Gives false if the task has no user stack: it is a kernel
// thread, or it is in the middle of exec or exit.
INLINE bool read_task(struct walk *walk, struct task_struct *task, bool typed) {
    struct task_struct *leader = FIELD(typed, task, group_leader);
    struct mm_struct *mm = FIELD(typed, task, mm);
    walk->sample.start_time = FIELD(typed, leader, start_time);
    walk->sample.exec_id = FIELD(typed, task, self_exec_id);
    walk->sample.code_pages = mm ? FIELD(typed, mm, exec_vm) : 0;
    return mm && FIELD(typed, mm, end_code);
}

INLINE void start_cursor(struct cursor *cursor, const struct registers *from, bool in_kernel) {
    u64 *to = cursor->registers;
    to[0] = from->ax, to[1] = from->dx, to[2] = from->cx, to[3] = from->bx;
    to[4] = from->si, to[5] = from->di, to[6] = from->bp, to[7] = from->sp;
    to[8] = from->r8, to[9] = from->r9, to[10] = from->r10, to[11] = from->r11;
    to[12] = from->r12, to[13] = from->r13, to[14] = from->r14, to[15] = from->r15;
    cursor->pc = from->ip;
    cursor->known = 0xffff;
    // `syscall` copies ip to cx. They differ once the kernel has sent the task elsewhere: exec, a signal.
    cursor->after_call = in_kernel && from->syscall != ~0ULL && from->cx == from->ip;
    cursor->code = 0;
}

INLINE int check_segments(u64 cs, u64 ss) {
    // An io_uring worker has the address space of a process and never runs in it.
    if ((u16)ss != USER_SS)
        return END_OUTERMOST;
    return (u16)cs == USER_CS ? GO_ON : END_NOT_64_BIT;
}

// Starts the cursor from the registers that the task saved on entering the kernel.
GLOBAL int start_from_saved_registers(u32 slot) {
    struct walk *walk = map_lookup(&walks, &slot);
    struct registers saved;
    const void *address;
    if (HAS_TYPED_TASK)
        address = task_registers(current_typed_task());
    else
        address = PROBE(current_task(), stack) + KERNEL_STACK_BYTES - sizeof(saved);
    if (!walk || read_kernel(&saved, sizeof(saved), address))
        return END_REGISTER_UNKNOWN;
    start_cursor(&walk->cursor, &saved, 1);
    return saved.ip ? check_segments(saved.cs, saved.ss) : END_OUTERMOST;
}
