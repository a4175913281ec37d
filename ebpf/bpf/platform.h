// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The walker runs in BPF and, for walks that are handed over, in user space. This is all that differs.
#pragma once

#ifdef __BPF__
#include "pages.h"

#define CACHES_RULES 1
#define READS_LATE 0
#define read_stack read_user
#define ADDRESS_MASK settings.address_mask

INLINE const struct layout *layouts_of(const struct walk *walk) {
    return page_at(walk->layouts.page);
}
#else
#include "types.h"

// A lookup loads tables and notes their use, so none may be skipped.
#define CACHES_RULES 0
// The process has run on since the sample.
#define READS_LATE 1

typedef long (*read_function)(void *context, void *into, u32 size, u64 address);
typedef int (*find_function)(void *context, u64 address, struct rule *into);

static _Thread_local struct host {
    struct walk *walk;
    const struct layout *layouts;
    void *context;
    read_function read_stack;
    read_function read_user;
    find_function find_rule;
    u64 address_mask;
} host;

#define walk_of(slot) ((void)(slot), host.walk)
#define layouts_of(walk) host.layouts
#define ADDRESS_MASK host.address_mask
// The stack as it was at the sample, and the rest of the process's memory as it is now.
#define read_stack(into, size, address) host.read_stack(host.context, into, size, address)
#define read_user(into, size, address) host.read_user(host.context, into, size, address)
#define find_rule(slot, address) ((void)(slot), host.find_rule(host.context, address, &host.walk->found))
#endif
