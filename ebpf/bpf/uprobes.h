// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// While the kernel handles a uprobe, ours or another tracer's, a thread's registers do not say where it is.
#pragma once
#include "arch.h"

#define LONGEST_INSTRUCTION 16
#define INT3 0xcc
// The kernel nests no more.
#define MAX_PROBED_RETURNS 64

INLINE struct return_instance *innermost_probed_return(void) {
    struct task_struct *task = current_task();
    struct uprobe_task *probes = HAS_FIELD(task->utask) ? PROBE(task, utask) : 0;
    return probes ? PROBE(probes, return_instances) : 0;
}

// A return probe replaces a return address with that of its trampoline, which starts a page.
GLOBAL int undo_return_probe(u32 slot) {
    struct return_instance *probe = innermost_probed_return();
    struct walk *walk = walk_of(slot);
#pragma nounroll
    for (int depth = 0; walk && probe && depth < MAX_PROBED_RETURNS; depth++) {
        if (PROBE(probe, stack) + RETURN_ADDRESS_BYTES == walk->cursor.registers[SP]) {
            walk->cursor.pc = without_signature(PROBE(probe, orig_ret_vaddr));
            break;
        }
        probe = PROBE(probe, next);
    }
    return 0;
}

GLOBAL int see_through_uprobe(u32 slot) {
    struct task_struct *task = current_task();
    if (!HAS_FIELD(task->utask))
        return 0;
    struct uprobe_task *probes = PROBE(task, utask);
    struct walk *walk = probes ? walk_of(slot) : 0;
    if (!walk)
        return 0;
    // The instruction that the breakpoint has replaced runs from a copy.
    u64 pc = walk->cursor.pc, into_copy = pc - PROBE(probes, xol_vaddr);
    if (into_copy <= LONGEST_INSTRUCTION && PROBE(probes, active_uprobe))
        walk->cursor.pc = PROBE(probes, vaddr) + into_copy;
#ifdef ARCH_x86_64
    // The trap leaves pc after the breakpoint, as if a `push` at a function's entry had run. The stack's
    // alignment tells that it has not. Before an aligned function, the byte is padding.
    else if (walk->sample.kernel_frames && !walk->cursor.after_call && pc % 16 &&
             walk->cursor.registers[SP] % 16 && (u8)user_word(pc - 1) == INT3)
        walk->cursor.pc--;
#endif
    return 0;
}
