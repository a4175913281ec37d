//! What the programs write to the ring.

use bytemuck::{Pod, Zeroable};

use crate::{Anchor, Cursor};

/// The stack is copied in pieces of this size, which divides every page size.
pub const CHUNK_BYTES: usize = 4096;
pub const MAX_CHUNKS: usize = 64;
/// Two words for each of the innermost probes.
pub const PROBED_WORDS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum RecordKind {
    Sample = 1,
    Snapshot,
    PairEnd,
    // These are notices.
    Freed,
    TooFast,
    OutOfMemory,
    /// The bytes of a list's node follow.
    Node,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Notice {
    pub kind: u16,
    pub site: u16,
    pub pid: u32,
    pub address: u64,
}

/// Is followed by kernel frames, user frames and sections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct SampleHeader {
    pub kind: u8,
    pub end: u8,
    pub trigger: u8,
    pub kernel_frames: u8,
    pub user_frames: u16,
    /// Of the buffer that it was taken in, which tells its CPU.
    pub slot: u16,
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
    pub start_time: u64,
    pub generation: u64,
    /// A [`crate::ProgramKey`], or 0 if user space knows the process already.
    pub program: u64,
    pub exec_id: u32,
    pub code_pages: u32,
    pub comm: [u8; 16],
}

/// The owners of sections that belong to no runtime. No layout has these as its fingerprint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Section {
    StackPointers = 1,
    RawFrames,
    Event,
}

/// Is followed by whole words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct SectionHead {
    /// A [`Section`], or the fingerprint of a layout.
    pub owner: u32,
    pub detail: u16,
    pub words: u16,
}

/// A frame of generated code, as its runtime's stepper saw it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RawFrame {
    /// What the runtime knows the code by.
    pub object: u64,
    pub position: u32,
    /// Tells the object from others that had or will have its address.
    pub check: u32,
    /// Of the runtime's layout.
    pub fingerprint: u32,
    /// Its position among the user frames.
    pub frame: u32,
}

/// In place of the fingerprint of a raw frame: what the walker itself has to say of the frame's caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Gap {
    /// The walk has resumed at an anchor.
    Unwalked = 1,
    /// The frame pointer may have been the caller's, which would then be missing.
    Unsure,
}

/// Goes ahead of its sample, and is followed by whole chunks of the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct SnapshotHeader {
    pub kind: u16,
    pub slot: u16,
    pub frames_before: u32,
    pub time: u64,
    pub address: u64,
    /// Of the chunks after the inner ones.
    pub outer_address: u64,
    pub inner_chunks: u64,
    pub thread_pointer: u64,
    pub cursor: Cursor,
    pub anchor: Anchor,
    /// Pairs of an address on the stack, and the return address that a uretprobe has taken from there.
    pub probed: [u64; PROBED_WORDS],
    pub unreadable: [i8; MAX_CHUNKS],
}

/// Ends the pair that a thread's sample began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PairEnd {
    pub kind: u16,
    pub trigger: u16,
    pub tid: u32,
    /// The time of the sample.
    pub since: u64,
    pub time: u64,
}

/// BPF wakes user space for urgent samples no more often than this.
pub const WAKEUP_INTERVAL_NS: u64 = 5_000_000;

/// The detail of a section that has the active span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum SpanRecord {
    None,
    /// The bytes of a trace id and a span id.
    Ids,
    /// The same in hexadecimal.
    Digits,
    Unreadable,
    Invalid,
}
