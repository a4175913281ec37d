// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What user space tells of a process's runtimes, and the notes that they add to a sample. Mirrors `runtime/`.
#pragma once
#include "../kernel.h"

#define MAX_RUNTIME_FRAMES 1024
// For spans and labels, stack pointers, and two words for each frame of a runtime.
#define NOTE_WORDS (320 + 513 + 2 * MAX_RUNTIME_FRAMES)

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

enum python_style { PYTHON_NONE, PYTHON_CALL_PER_FRAME, PYTHON_C_FRAMES, PYTHON_SHIMS };

struct python_layout {
    // Of the pthread key that leads to the thread state, unless `variable` does.
    u64 key_address;
    struct tls_place variable;
    u8 style;
    u8 thread_id, current_frame, through_c_frame;
    u8 frame_bytes, previous, code, instruction, owner, copy_index;
    u8 code_first_line, code_version, code_filename, code_name, code_lines, code_start, code_copies;
    u8 may_use_musl;
};

struct __attribute__((aligned(8))) hooks {
    struct tls_place thread_context[2];
    struct go_layout go;
    struct python_layout python;
};

enum note_kind {
    NOTE_IDS = 1,
    NOTE_UNREADABLE_SPAN,
    NOTE_INVALID_SPAN,
    NOTE_LABEL,
    NOTE_STACK_POINTERS,
    NOTE_PYTHON
};
