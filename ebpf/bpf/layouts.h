// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// How a runtime's code finds what user space has told of the process.
#pragma once
#include "arch.h"

// The layout of the runtime that is running.
#define LAYOUT(walk, type) ((const struct type *)(walk)->layout.words)

// A copy saves each of a runtime's functions the two lookups of the page.
INLINE bool load_layout(struct walk *walk, u64 position) {
    if (walk->loaded_layout == position + 1)
        return 1;
    const struct layout *all = position < walk->layouts.count ? layouts_of(walk) : 0;
    if (!all)
        return 0;
    OPAQUE(position);
    walk->layout = all[position % MAX_LAYOUTS];
    walk->loaded_layout = position + 1;
    __builtin_memset(walk->scratch, 0, sizeof(walk->scratch));
    return 1;
}
