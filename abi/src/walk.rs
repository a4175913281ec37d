//! The state of one walk.

use bytemuck::{Pod, Zeroable};

use crate::{EVENT_WORDS, Layout, LayoutList, RawFrame, Rule, SampleHeader};

/// A thousand of the program's own, with room for those of its runtime.
pub const MAX_FRAMES: usize = 1280;
pub const MAX_KERNEL_FRAMES: usize = 127;
/// For spans and labels, stack pointers, and three words for each frame of a runtime.
pub const SECTION_WORDS: usize = 320 + (1 + MAX_FRAMES / 2) + 3 * MAX_FRAMES;
pub const MAX_WORDS: usize = MAX_KERNEL_FRAMES + MAX_FRAMES + 1 + SECTION_WORDS;
pub const WINDOW_BYTES: usize = 1024;
pub const OBJECT_BYTES: usize = 512;
/// A word may start at any of its bytes.
pub const OBJECT_BUFFER_BYTES: usize = OBJECT_BYTES + 8;
pub const CACHED_RULES: usize = 1024;
pub const NAME_HINTS: usize = 256;

/// The frame that a walk has reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Cursor {
    pub pc: u64,
    /// By DWARF number.
    pub registers: [u64; 32],
    /// A bit for each register that holds this frame's value. Without its bit, sp is a lower bound.
    pub known: u32,
    /// 1 if `pc` follows a call. A return address can lie in the next function, or under the next rule, so
    /// the frame is looked up one byte before it.
    pub after_call: u16,
    /// A bit for each of the last steps, the latest lowest, that followed no unwind rule of a file.
    pub guesses: u16,
    /// The first bytes at the interrupted `pc`, or 0.
    pub code: u64,
}

/// A frame further out, which a runtime has noted. A walk that fails before it resumes there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Anchor {
    /// 0 if there is none.
    pub pc: u64,
    pub sp: u64,
    pub frame_pointer: u64,
    /// On arm64, the return address of a frame that has not saved it, or 0.
    pub link: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct CachedRule {
    pub address: u64,
    pub generation: u64,
    pub rule: Rule,
}

/// Everything that one walk needs, since global functions cannot be given pointers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Walk {
    pub cursor: Cursor,
    /// Where some callee-saved registers were saved, or 0 if the cursor has them. Few frames need them, so
    /// they are read late.
    pub saved_at: [u64; 3],
    pub window_start: u64,
    pub window_len: u64,
    pub thread_pointer: u64,
    /// On arm64, what glibc's `pthread_self` gives. On x86-64 that is the thread pointer.
    pub glibc_thread: u64,
    pub anchor: Anchor,
    pub found: Rule,
    pub root: u32,
    /// Counts all of `words`.
    pub word_count: u32,
    pub raw_frame_count: u32,
    pub has_new_code: u8,
    pub is_urgent: u8,
    pub wants_stack_pointers: u8,
    /// One more than the position of the layout that `layout` is a copy of, or 0.
    pub loaded_layout: u8,
    pub layouts: LayoutList,
    pub layout: Layout,
    /// For the runtime that is running. It is zeroed when its layout is loaded.
    pub scratch: [u64; 6],
    /// The object or frame that a stepper has read last.
    pub object: [u8; OBJECT_BUFFER_BYTES],
    /// For the architecture's look at the instructions ahead, and after the walk for chains.
    pub lookahead: [u64; 136],
    /// Where names were found last, by their hash. They outlast the walk.
    pub name_hints: [u64; NAME_HINTS],
    /// How many programs of events hold this buffer, or are trying to.
    pub users: u64,
    pub event: [u64; EVENT_WORDS],
    pub sample: SampleHeader,
    /// Kernel frames, user frames, and then sections.
    pub words: [u64; MAX_WORDS],
    /// The low half of each user frame's.
    pub stack_pointers: [u32; MAX_FRAMES],
    pub raw_frames: [RawFrame; MAX_FRAMES],
    pub window: [u8; WINDOW_BYTES],
    pub cache: [CachedRule; CACHED_RULES],
}
