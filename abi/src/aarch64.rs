//! What a [`crate::Rule`] holds on arm64.

use bytemuck::{Pod, Zeroable};

/// Positions in a cursor.
pub const ARM_LINK: usize = 30;
pub const ARM_SP: usize = 31;
/// The frame pointer, x19 and x20. The last two serve LuaJIT and Erlang.
pub const ARM_KEPT: usize = 3;
/// In place of where a register is saved.
pub const ARM_UNCHANGED: i8 = 127;
pub const ARM_LOST: i8 = 126;

/// They follow the last [`crate::RuleKind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum ArmKind {
    Call = 5,
    /// A signal handler of Go has made it look as if the interrupted code had called this, and has pushed its link
    /// register.
    Injected,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct ArmRule {
    pub kind: u8,
    /// The register that the CFA is a fixed distance from.
    pub base: u8,
    pub unused: u16,
    pub cfa_offset: i32,
    /// From the CFA. Registers are saved near one another, so their places count in words from here.
    pub save_area: i32,
    pub link: i8,
    pub kept: [i8; ARM_KEPT],
}
