// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// For runtimes that follow a chain of their own after the native walk, such as a VM's frames or a span.
//
// Such a runtime's `chain.h` has `GLOBAL int NAME_chain(u32 slot)`. The words that it adds make a section of
// the sample, and what it gives is the section's detail.
#pragma once
#include "checks.h"
#include "layouts.h"
#include "tls.h"

// Gives room for at most `most_bytes`, or 0. They count only from `add_bytes`.
INLINE u64 *next_words(struct walk *walk, const u64 most_bytes) {
    u64 count = walk->word_count;
    OPAQUE(count);
    if (count > MAX_WORDS - (most_bytes + 7) / 8)
        return 0;
    // Or the compiler works out the address before the check.
    OPAQUE(count);
    return &walk->words[count];
}

INLINE void add_bytes(struct walk *walk, u64 bytes) {
    walk->word_count += (bytes + 7) / 8;
}
