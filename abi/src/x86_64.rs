//! What a [`crate::Rule`] holds on x86-64.

use bytemuck::{Pod, Zeroable};

/// The position of the stack pointer in a cursor.
pub const X86_SP: usize = 7;

/// They follow the last [`crate::RuleKind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum X86Kind {
    AfterClone = 5,
    Offset,
    Loaded,
    Indexed,
    Plt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum X86Saved {
    Unchanged,
    AtCfa,
    AtBp,
    Lost,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct X86Rule {
    pub kind: u8,
    /// The base in the low half, the index in the high one.
    pub registers: u8,
    /// Two bits each for bp and bx.
    pub saved: u8,
    pub return_in_register: u8,
    pub cfa_offset: i32,
    /// What is added after a load, or the PLT's threshold.
    pub cfa_extra: i16,
    /// An offset from the CFA, or a register.
    pub return_address: i16,
    pub bp_offset: i16,
    pub bx_offset: i16,
}
