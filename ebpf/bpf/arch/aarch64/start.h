// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Where an arm64 task was in user space, and where its thread-local variables are.
#pragma once
#include "step.h"

#define LEAST_KERNEL_STACK_BYTES 16384
// Go and V8 keep words this far below sp.
#define RED_ZONE 128
// From the thread pointer to the pointer to the thread's vector of modules.
#define GLIBC_VECTOR 0
#define MUSL_VECTOR (-8)
// In glibc's record of a thread, which ends at the thread pointer.
#define GLIBC_ROBUST_LIST 0xe0
#define GLIBC_LEAST_THREAD_BYTES 0x600
#define GLIBC_MOST_THREAD_BYTES 0xc00

enum { MODE_IS_32_BIT = 0x10, MODE_LEVEL = 0x0c };
enum { SYSTEM_CALL_CLONE = 220, SYSTEM_CALL_CLONE3 = 435, FLAGS_OF_VFORK = 0x4111 };

// sp follows x30.
struct registers {
    u64 general[32], pc, mode;
};

INLINE int check_mode(u64 mode) {
    // An io_uring worker has the address space of a process and never runs in it.
    return mode & MODE_IS_32_BIT ? END_NOT64_BIT : mode & MODE_LEVEL ? END_OUTERMOST : GO_ON;
}

INLINE void start_cursor(struct cursor *cursor, u64 pc, bool after_call) {
    cursor->pc = pc, cursor->known = ~0U, cursor->after_call = after_call;
    cursor->code = cursor->guesses = 0;
}

// Starts the cursor from the registers that the task saved on entering the kernel.
GLOBAL int start_from_saved_registers(u32 slot) {
    struct walk *walk = walk_of(slot);
    const struct registers *saved;
    if (HAS_TYPED_TASK)
        saved = task_registers(current_typed_task());
    else
        saved =
            PROBE(current_task(), stack) - __builtin_preserve_type_info(*(struct pt_regs *)0, 1) +
            (settings.page_bytes > LEAST_KERNEL_STACK_BYTES ? settings.page_bytes : LEAST_KERNEL_STACK_BYTES);
    struct {
        u64 pc, mode, first_argument;
        s32 system_call;
    } rest;
    if (!walk || read_kernel(walk->cursor.registers, sizeof(saved->general), saved) ||
        read_kernel(&rest, sizeof(rest), &saved->pc))
        return END_REGISTER_UNKNOWN;
    // The kernel forgets the call once it sends the task elsewhere: exec, a signal.
    start_cursor(&walk->cursor, rest.pc, rest.system_call >= 0);
    // A new thread has the link register of its parent, and none of its frames.
    u64 *registers = walk->cursor.registers;
    bool has_own_stack =
        rest.system_call == SYSTEM_CALL_CLONE3 ||
        (rest.system_call == SYSTEM_CALL_CLONE && registers[1] && rest.first_argument != FLAGS_OF_VFORK);
    if (has_own_stack && !registers[0])
        registers[LR] = 0;
    return rest.pc ? check_mode(rest.mode) : END_OUTERMOST;
}

INLINE bool is_in_kernel(const struct registers *interrupted) {
    return check_mode(interrupted->mode) == END_OUTERMOST;
}

// Starts the cursor from the registers of a task that was interrupted in user space.
INLINE int start_from_interrupt(struct walk *walk, const volatile struct registers *interrupted) {
#pragma unroll
    for (int number = 0; number < 32; number++)
        walk->cursor.registers[number] = interrupted->general[number];
    start_cursor(&walk->cursor, interrupted->pc, 0);
    return check_mode(interrupted->mode);
}

INLINE u32 next_instruction(u64 address) {
    u32 word;
    read_user(&word, sizeof(word), address);
    return word;
}

// Its first word leads to the vector, and the first module's variables follow it.
GLOBAL u64 search_thread_pointer(u64 thread) {
#pragma nounroll
    for (u64 bytes = GLIBC_LEAST_THREAD_BYTES; bytes <= GLIBC_MOST_THREAD_BYTES; bytes += 16) {
        u64 vector = user_word(thread + bytes);
        if (vector && user_word(vector + 16) - (thread + bytes) - 16 < 256)
            return thread + bytes;
    }
    return 0;
}

// A program sets its thread pointer without the kernel, which sees it only when the thread next leaves the
// CPU. glibc has told it of its list of robust mutexes, and that is at the same place in every version.
INLINE void find_thread(struct walk *walk) {
    struct task_struct *task = current_task();
    u64 list = (u64)PROBE(task, robust_list);
    walk->thread_pointer = PROBE(task, thread.uw.tp_value);
    walk->glibc_thread = list - GLIBC_ROBUST_LIST;
    if (list && walk->layouts.count && walk->thread_pointer - walk->glibc_thread > GLIBC_MOST_THREAD_BYTES)
        walk->thread_pointer = search_thread_pointer(walk->glibc_thread);
}
