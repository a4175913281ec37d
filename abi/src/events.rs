//! What the programs for probes and counted events are told, and what they keep.

use bytemuck::{Pod, Zeroable};

pub const MAX_SITES: usize = 256;
/// A weight, and for an allocation its size, address and class.
pub const EVENT_WORDS: usize = 4;
/// The program of a uprobe can be preempted by another, so each CPU has spare buffers.
pub const EVENT_WALKS_PER_CPU: usize = 2;
pub const MAX_LIST_NODES: usize = 8192;
pub const MAX_NODE_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum ArgumentKind {
    Constant,
    /// Among a probe's registers, or a tracepoint's fields.
    InContext,
    /// In the process, at a distance from where a register points.
    Indirect,
}

/// Where a number is when a probe fires. The default is a constant 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Argument {
    /// The constant, or the distance.
    pub value: i64,
    /// In the context.
    pub offset: u32,
    pub kind: u8,
    pub bytes: u8,
    pub is_signed: u16,
}

impl Argument {
    pub fn constant(value: i64) -> Self {
        Self { value, ..Self::default() }
    }

    pub fn in_context(offset: u32) -> Self {
        Self { value: 0, offset, kind: ArgumentKind::InContext as u8, bytes: 8, is_signed: 1 }
    }

    pub fn sized(self, bytes: u8, is_signed: bool) -> Self {
        Self { bytes, is_signed: is_signed.into(), ..self }
    }

    /// By its name in the kernel's `pt_regs`, or on arm64 as `x0`.
    pub fn register(name: &str) -> Option<Self> {
        let position = if cfg!(target_arch = "aarch64") {
            let general = || name.strip_prefix('x')?.parse().ok().filter(|number| *number < 31);
            if name == "sp" { 31 } else { general()? }
        } else {
            let all = "r15 r14 r13 r12 bp bx r11 r10 r9 r8 ax cx dx si di orig_ax ip cs flags sp";
            all.split(' ').position(|it| it == name)?
        };
        Some(Self::in_context(8 * position as u32))
    }

    /// At a function's entry, counted from 0. Only those in registers can be had.
    pub fn parameter(position: usize, is_go: bool) -> Option<Self> {
        let registers = match (cfg!(target_arch = "aarch64"), is_go) {
            (true, _) => "x0 x1 x2 x3 x4 x5 x6 x7",
            (false, true) => "ax bx cx di si r8 r9 r10 r11",
            (false, false) => "di si dx cx r8 r9",
        };
        Self::register(registers.split(' ').nth(position)?)
    }

    pub fn return_value() -> Self {
        Self::register("ax").or(Self::register("x0")).unwrap_or_default()
    }

    pub fn stack_pointer() -> Self {
        Self::register("sp").unwrap_or_default()
    }
}

/// What a probe does with its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Action {
    /// Takes a sample that has them all. The first is its weight.
    Sample,
    /// The same, if the second is a family of the Internet and the flags in the third do not ask for a peek.
    Transfer,
    /// The same, and begins a pair. The second is the stack pointer.
    Call,
    /// Ends that pair.
    Return,
    /// Takes a sample of an object that did not fit in its thread's buffer and gets a new one. The weight is
    /// that buffer's size.
    NewBuffer,
    /// The same, if the object is put elsewhere.
    BesideBuffer,
    /// Reports the first as an address that has been freed.
    Free,
}

/// A place in a file's code, and what is to be done there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UserProbe {
    pub offset: u64,
    /// The offset of a counter that tells the program that it is watched, or 0.
    pub semaphore: u64,
    pub action: Action,
    pub arguments: [Argument; EVENT_WORDS],
}

/// What an attachment's cookie stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Site {
    pub arguments: [Argument; EVENT_WORDS],
    /// One sample is taken for so much weight.
    pub period: u64,
    /// On each CPU. Past the first the period grows, and past the second the site asks to be detached.
    pub samples_per_second: u32,
    pub hits_per_second: u32,
    pub trigger: u32,
    pub action: u16,
    pub is_in_user_space: u16,
}

/// Of one site on one CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct SiteState {
    // These start anew each second.
    pub second_began: u64,
    pub hits: u64,
    pub weighed_hits: u64,
    pub weight: u64,
    /// A sample that takes long counts as several.
    pub samples: u64,
    pub throttle_level: u64,
    pub period: u64,

    /// The weights are laid end to end and cut into strata, with one random point in each.
    pub stratum: u64,
    pub before_point: i64,
    pub after_point: u64,
    /// Since the last sample.
    pub throttled: u64,
}

/// The bytes of a thread's buffer that no sample stands for yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ThreadBuffer {
    pub size: u64,
    pub unweighed: u64,
    pub has_overflowed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct OpenCall {
    /// 0 if the call has no sample.
    pub since: u64,
    pub sp: u64,
}

/// A linked list in a process, which BPF copies as the process ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ListLayout {
    /// The address of the pointer to the first node.
    pub head: u64,
    /// The address of a word that is sent ahead, as if it were a node.
    pub lone_word: u64,
    pub next_offset: u16,
    /// Of the number of words that a node has beyond `fixed_bytes`.
    pub length_offset: u16,
    pub fixed_bytes: u32,
}
