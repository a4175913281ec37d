//! What BPF finds of an interpreter's frames.

use bytemuck::{Pod, Zeroable};

/// A frame, or with no object and no owner a boundary: one native frame runs those since the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ChainEntry {
    /// The addresses from which user space reads the name.
    pub object: u64,
    pub owner: u64,
    pub position: u32,
    /// Tells them from others that had or will have those addresses.
    pub check: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum ChainEnd {
    Whole,
    /// It is whole, and the runtime is collecting garbage.
    Collecting,
    Cut,
    Cyclic,
    /// The thread runs none of the runtime's code.
    NoThread,
}
