// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The walker, compiled for user space once for each architecture. `ebpf/src/walker.rs` calls it.
#include "walk.h"

int ENTRY(const struct host *given) {
    host = *given;
    return walk_user_stack(0);
}
