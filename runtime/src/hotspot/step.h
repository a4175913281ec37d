// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The frames of HotSpot. Compiled code uses the frame pointer as any other register, so sizes come from the
// blobs.
#pragma once
#include "anchor.h"
#include "compiled.h"
#ifdef ARCH_x86_64
#include "x86_64/interpreter.h"
#include "x86_64/stub.h"
#else
#include "aarch64/interpreter.h"
#include "aarch64/stub.h"
#endif

GLOBAL int hotspot_step(u32 slot) {
    struct walk *walk = walk_of(slot);
    if (!walk)
        return END_NO_RULE;
    const struct hotspot_offsets *offsets = &HOTSPOT(walk)->offsets;
    struct hotspot_walk *state = (void *)walk->scratch;
    u64 pc = walk->cursor.pc;
    u32 after_call = walk->cursor.after_call;
    // Calls into native code and into stubs without a size can have registers saved around them.
    bool is_steady = after_call && state->last_sized_frame + 1 == walk->word_count;
    state->last_sized_frame = walk->word_count;
    if (is_steady && hotspot_step_known_call(walk))
        return STEPPED;
    if (hotspot_is_interpreter(walk, pc))
        return hotspot_step_interpreter(slot, walk);

    u64 blob = hotspot_read_blob(slot, pc - after_call);
    if (!blob)
        return END_NO_RULE;
    s64 frame_bytes = 8LL * IN_OBJECT(s32, offsets->blob_frame_size);
    if (frame_bytes > 0 && !(walk->cursor.known >> SP & 1))
        return END_REGISTER_UNKNOWN;
    if (IN_OBJECT(u16, offsets->blob_header_size) == offsets->nmethod_bytes)
        return hotspot_step_compiled(slot, walk, blob, frame_bytes, is_steady);

    if (frame_bytes <= 0)
        state->last_sized_frame = 0;
    if (frame_bytes <= 0 && after_call && !follows_call(pc)) {
        // Only the barrier that thaws more frames is returned to without a call. The carrier's frame is next.
        add_raw_frame(walk, HOTSPOT_OBJECT_UNMOUNTED, 0, 0);
        return hotspot_search_caller(slot, walk->cursor.registers[SP]);
    }
    add_raw_frame(walk, blob | HOTSPOT_OBJECT_STUB, pc - after_call - blob,
                  mix(IN_OBJECT(u32, offsets->blob_size), IN_OBJECT(u64, offsets->blob_name)));
    if (pc - HOTSPOT(walk)->call_stub_return + CALL_STUB_BYTES > 2 * CALL_STUB_BYTES)
        return hotspot_step_stub(slot, blob, frame_bytes);
    u64 wrapper;
    if (pc == HOTSPOT(walk)->call_stub_return &&
        !read_stack(&wrapper, sizeof(wrapper), walk->cursor.registers[FP] - CALL_WRAPPER_SLOT))
        hotspot_note_wrapper(slot, wrapper);
    walk->found = (struct rule){.kind = RULE_KIND_FRAME_POINTER};
    return GO_ON;
}
