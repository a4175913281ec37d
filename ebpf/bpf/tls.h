// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Where a thread-local variable is.
#pragma once
#include "arch.h"

// Gives 0 if this thread has no such variable yet.
INLINE u64 tls_address(const struct tls_place *place, u64 thread_pointer) {
    if (place->kind == TLS_KIND_STATIC)
        return thread_pointer + place->offset;
    // NOLINTNEXTLINE(bugprone-branch-clone): They differ on arm64.
    s64 to_vector = place->kind == TLS_KIND_GLIBC_VECTOR ? GLIBC_VECTOR : MUSL_VECTOR;
    u64 vector = user_word(thread_pointer + to_vector);
    // Before glibc's vector stands its length, and its first entry is its generation. musl's is its length.
    u64 head[3];
    u64 entry = vector + 8ULL * place->module;
    if (place->kind == TLS_KIND_GLIBC_VECTOR) {
        if (read_user(head, sizeof(head), vector - 16) || head[2] < place->generation)
            return 0;
        entry += 8ULL * place->module;
    } else {
        head[0] = user_word(vector);
    }
    u64 block = place->module <= head[0] ? user_word(entry) : 0;
    return block && block != ~0ULL ? block + place->offset : 0;
}
