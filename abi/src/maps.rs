//! What user space tells the programs, and what they count.

use std::path::PathBuf;

use bytemuck::{Pod, Zeroable};

pub const MAX_TRIGGERS: usize = 32;
pub const MAX_LAYOUTS: usize = 16;
pub const LAYOUT_WORDS: usize = 31;

/// Constant once the programs are loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ProgramSettings {
    pub namespace_device: u64,
    pub namespace_inode: u64,
    pub ring_bytes: u64,
    pub min_age: u64,
    /// The bits of a return address that are no signature.
    pub address_mask: u64,
    pub page_bytes: u64,
    /// How far apart the buffers of one CPU lie.
    pub cpu_slots: u64,
    pub only_pid: u32,
    pub own_pid: u32,
    pub cross_check: u16,
    pub idle: u16,
    /// The trigger that each program's samples carry.
    pub clock_trigger: u16,
    pub switch_trigger: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct SharedState {
    /// By trigger: samples that the ring had no room for, the same of ends of pairs, and pairs past the limit.
    pub lost: [u64; MAX_TRIGGERS],
    pub lost_ends: [u64; MAX_TRIGGERS],
    pub untracked: [u64; MAX_TRIGGERS],
    /// Events that got no buffer, and those that other samples stand for because they came too often.
    pub busy: [u64; MAX_TRIGGERS],
    pub throttled: [u64; MAX_TRIGGERS],
    pub last_wakeup: u64,
    /// One more than the depth of our PID namespace, once a task in it has been seen.
    pub namespace_depth: u64,
}

/// A sample whose end has not come yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct OpenPair {
    pub since: u64,
    pub tid: u64,
}

/// What one runtime's C code needs to know of one process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    /// The runtime's position in the list of all.
    pub runtime: u32,
    /// A hash of the rest. What the runtime finds carries it, so that it is never read under another layout.
    pub fingerprint: u32,
    pub words: [u64; LAYOUT_WORDS],
}

const _: () = assert!(size_of::<[Layout; MAX_LAYOUTS]>() == crate::PAGE_BYTES);

/// A page of layouts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct LayoutList {
    pub page: u32,
    pub count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum ProcessState {
    /// Its samples are dropped.
    Excluded,
    /// It has no mapping list, so user space walks its stacks.
    HandedOver,
    Mapped,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ProcessEntry {
    pub start_time: u64,
    /// 0 unless it is mapped.
    pub generation: u64,
    /// Until then, the layouts of the last process that ran the same program stand in for its own.
    pub guess_until: u64,
    pub layouts: LayoutList,
    pub exec_id: u32,
    pub root: u32,
    /// As last seen. A change means new code, which may bring a runtime.
    pub code_pages: u32,
    pub state: u32,
}

/// Numbers the mapping lists from 1, and is never used twice. A walk without a list has the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(pub u64);

/// The sizes of a program's code and data. They tell programs apart well enough for a guess.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProgramKey(pub u64);

impl ProgramKey {
    pub fn of_sizes([code, data]: [u64; 2]) -> Self {
        Self(code << 32 | u64::from(data as u32))
    }
}

/// The key of the guess for programs that have none of their own.
pub const ANY_PROGRAM: u64 = 0;

/// A map that is shared with another program, through the BPF file system at `root`.
#[derive(Clone, Debug)]
pub struct PinnedMap {
    pub name: &'static str,
    pub entries: u32,
    pub root: PathBuf,
    pub directory: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum TlsKind {
    Static = 1,
    GlibcVector,
    MuslVector,
}

/// Where a thread-local variable is, for every thread of a process. All zeros are nowhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct TlsPlace {
    /// From the thread pointer, or from the module's block.
    pub offset: i32,
    pub module: u16,
    pub kind: u16,
    /// A thread's vector that is older than this does not know the module.
    pub generation: u32,
}
