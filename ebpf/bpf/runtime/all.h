// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The list of runtimes. Each runs after the native walk, and adds notes.
#pragma once
#include "go.h"
#include "python.h"
#include "span.h"

// Sources of the span come in order of trust.
INLINE void add_notes(u32 slot, struct walk *walk) {
    const struct hooks *hooks = &walk->hooks;
    if (hooks->thread_context[0].kind && !note_thread_context(slot, 0) && hooks->thread_context[1].kind)
        note_thread_context(slot, 1);
    if (hooks->go.container)
        note_go_labels(slot);
    if (settings.obi)
        note_obi_context(walk);
    if (hooks->python.style) {
        note_stack_pointers(slot);
        note_python_frames(slot);
    }
}
