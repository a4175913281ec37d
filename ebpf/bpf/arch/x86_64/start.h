// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Where an x86-64 task was in user space, and where its thread-local variables are.
#pragma once
#include "step.h"

#define KERNEL_STACK_BYTES 16384
#define USER_CS 0x33
#define USER_SS 0x2b
// A leaf function may keep saved registers this far below sp.
#define RED_ZONE 128
#define MAX_JUMPS 4
// From the thread pointer to the pointer to the thread's vector of modules.
#define GLIBC_VECTOR 8
#define MUSL_VECTOR 8

enum { NEAR_JUMP = 0xe9, SHORT_JUMP = 0xeb };

struct registers {
    u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di, syscall, ip, cs, flags, sp, ss;
};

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
    cursor->code = cursor->guesses = 0;
}

INLINE int check_segments(u64 cs, u64 ss) {
    // An io_uring worker has the address space of a process and never runs in it.
    if ((u16)ss != USER_SS)
        return END_OUTERMOST;
    return (u16)cs == USER_CS ? GO_ON : END_NOT64_BIT;
}

// Starts the cursor from the registers that the task saved on entering the kernel.
GLOBAL int start_from_saved_registers(u32 slot) {
    struct walk *walk = walk_of(slot);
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

INLINE bool is_in_kernel(const struct registers *interrupted) {
    return (interrupted->cs & 3) == 0;
}

// Starts the cursor from the registers of a task that was interrupted in user space.
INLINE int start_from_interrupt(struct walk *walk, const struct registers *interrupted) {
    start_cursor(&walk->cursor, interrupted, 0);
    return (u16)interrupted->cs == USER_CS ? GO_ON : END_NOT64_BIT;
}

// A jump leaves the frame as it is, so its target tells as well whether there is one. Tail calls end in
// jumps.
GLOBAL u32 next_instruction(u64 address) {
    u64 code = 0;
#pragma nounroll
    for (int jump = 0; jump < MAX_JUMPS; jump++) {
        code = user_word(address);
        if ((u8)code == SHORT_JUMP)
            address += 2 + (s8)(code >> 8);
        else if ((u8)code == NEAR_JUMP)
            address += 5 + (s64)(s32)(code >> 8);
        else
            break;
    }
    return code;
}

INLINE void find_thread(struct walk *walk) {
    walk->thread_pointer =
        HAS_TYPED_TASK ? current_typed_task()->thread.fsbase : PROBE(current_task(), thread.fsbase);
}
