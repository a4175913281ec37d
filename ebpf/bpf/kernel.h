// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The parts of the kernel's interface that the programs use, so that building needs only clang.
#pragma once
#include "types.h"

#define SECTION(name) __attribute__((section(name), used))
#define MAP_NUMBER(name, value) int(*name)[value]
#define MAP_TYPE(name, ...) __typeof__(__VA_ARGS__) *name

enum {
    MAP_HASH = 1,
    MAP_ARRAY = 2,
    MAP_PER_CPU_ARRAY = 6,
    MAP_LRU_HASH = 9,
    MAP_ARRAY_OF_MAPS = 12,
    MAP_RINGBUF = 27
};
enum { MAP_NO_PREALLOCATION = 1 };
enum { RING_NO_WAKEUP = 1, RING_FORCE_WAKEUP = 2 };
enum { RING_UNREAD_BYTES = 0 };

struct namespace_ids {
    u32 tid;
    u32 pid;
};

static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const map_delete)(void *map, const void *key) = (void *)3;
static u64 (*const monotonic_ns)(void) = (void *)5;
static u32 (*const random_number)(void) = (void *)7;
static u32 (*const current_cpu)(void) = (void *)8;
static u64 (*const current_pid_tgid)(void) = (void *)14;
static long (*const current_comm)(void *into, u32 size) = (void *)16;
static struct task_struct *(*const current_task)(void) = (void *)35;
static long (*const kernel_stack)(void *context, void *into, u32 size, u64 flags) = (void *)67;
static long (*const read_user)(void *into, u32 size, u64 address) = (void *)112;
static long (*const read_kernel)(void *into, u32 size, const void *address) = (void *)113;
static long (*const read_user_text)(void *into, u32 size, u64 address) = (void *)114;
static long (*const current_ids_in)(u64 device, u64 inode, struct namespace_ids *into,
                                    u32 size) = (void *)120;
static long (*const ring_output)(void *ring, void *data, u64 size, u64 flags) = (void *)130;
static void *(*const ring_reserve)(void *ring, u64 size, u64 flags) = (void *)131;
static void (*const ring_submit)(void *data, u64 flags) = (void *)132;
static u64 (*const ring_query)(void *ring, u64 what) = (void *)134;
static struct task_struct *(*const current_typed_task)(void) = (void *)158;
static u64 (*const attach_cookie)(void *context) = (void *)174;
static void *(*const task_registers)(struct task_struct *task) = (void *)175;

// The loader fits these to the running kernel's BTF.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct ns_common {
    u32 inum;
};
struct pid_namespace {
    struct ns_common ns;
};
struct upid {
    int nr;
    struct pid_namespace *ns;
};
struct pid {
    u32 level;
    struct upid numbers[1];
};
struct mm_struct {
    unsigned long exec_vm;
    unsigned long start_code;
    unsigned long end_code;
    unsigned long start_data;
    unsigned long end_data;
    unsigned long start_stack;
};
struct thread_struct {
    unsigned long fsbase;
    struct {
        unsigned long tp_value;
    } uw;
};
struct pt_regs {
    u64 orig_x0;
};
struct return_instance {
    unsigned long stack;
    unsigned long orig_ret_vaddr;
    struct return_instance *next;
};
struct uprobe_task {
    unsigned long vaddr;
    void *active_uprobe;
    unsigned long xol_vaddr;
    struct return_instance *return_instances;
};
struct signal_struct {
    struct mm_struct *oom_mm;
};
struct task_struct {
    struct signal_struct *signal;
    struct uprobe_task *utask;
    void *stack;
    void *robust_list;
    struct mm_struct *mm;
    struct task_struct *group_leader;
    struct pid *thread_pid;
    u64 start_time;
    u64 self_exec_id;
    struct thread_struct thread;
};
#pragma clang attribute pop

enum bpf_func_id { BPF_FUNC_task_pt_regs = 175 };
// From Linux 5.15, the task's fields can be loaded without a helper call each.
#define HAS_TYPED_TASK                                                                                       \
    __builtin_preserve_enum_value(*(__typeof__(enum bpf_func_id) *)BPF_FUNC_task_pt_regs, 0)

#define HAS_FIELD(field) __builtin_preserve_field_info(field, 2)

#define PROBE(pointer, field)                                                                                \
    ({                                                                                                       \
        __typeof__((pointer)->field) probed;                                                                 \
        read_kernel(&probed, sizeof(__typeof__(probed)), &(pointer)->field);                                 \
        probed;                                                                                              \
    })
#define FIELD(typed, pointer, field) ((typed) ? (pointer)->field : PROBE(pointer, field))
