// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What user space tells of a process's runtimes, and the notes that they add to a sample. Mirrors `runtime/`.
#pragma once
#include "../kernel.h"

#define NOTE_WORDS 320

enum tls_kind { TLS_NONE, TLS_STATIC, TLS_GLIBC_VECTOR, TLS_MUSL_VECTOR };

struct tls_place {
    s32 offset;
    u16 module;
    u16 kind;
    u32 generation;
};

enum go_container { GO_NONE, GO_SLICE, GO_MAP };

struct go_layout {
    s32 g;
    u16 labels_in_g;
    u8 current_g_in_m;
    u8 container;
};

struct __attribute__((aligned(8))) hooks {
    struct tls_place thread_context[2];
    struct go_layout go;
};

enum note_kind { NOTE_IDS = 1, NOTE_UNREADABLE_SPAN, NOTE_INVALID_SPAN, NOTE_LABEL };
