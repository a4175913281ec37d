use bytemuck::{Pod, Zeroable};

use super::Register;

/// How to get from a frame to its caller's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// The code has call frame information that cannot be read or expressed.
    Unsupported,
    Outermost,
    FramePointer,
    /// The kernel saved the interrupted registers on the stack.
    Signal,
    /// The instructions after `clone`: a leaf in the parent, the outermost frame in the child.
    AfterClone,
    Call {
        cfa: Cfa,
        return_address: ReturnAddress,
        bp: Saved,
        bx: Saved,
    },
}

/// Where the caller's stack pointer comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cfa {
    Offset {
        base: Register,
        offset: i32,
    },
    /// `*(base + offset + index * 8) + then_add`
    Loaded {
        base: Register,
        offset: i32,
        index: Option<Register>,
        then_add: i16,
    },
    /// A PLT entry has pushed one word from this byte of its 16 on.
    Plt {
        pushed_from: u8,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReturnAddress {
    AtCfa(i16),
    In(Register),
}

/// Where the caller's value of a callee-saved register is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saved {
    Unchanged,
    AtCfa(i16),
    AtBp(i16),
    Lost,
}

impl Rule {
    /// The rule at a function's first instruction.
    pub const LEAF: Self = Self::leaf_with(8);

    pub(crate) const fn leaf_with(offset: i32) -> Self {
        let cfa = Cfa::Offset { base: Register::SP, offset };
        Self::Call {
            cfa,
            return_address: ReturnAddress::AtCfa(-8),
            bp: Saved::Unchanged,
            bx: Saved::Unchanged,
        }
    }
}

/// A rule as it is stored in a page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PackedRule {
    cfa_offset: i32,
    /// What is added after a load, or the PLT's threshold.
    cfa_extra: i16,
    /// An offset from the CFA, or a register.
    return_address: i16,
    bp_offset: i16,
    bx_offset: i16,
    kind: u8,
    /// The base in the low half, the index in the high one.
    registers: u8,
    /// Two bits each for bp and bx.
    saved: u8,
    return_in_register: u8,
}

const UNSUPPORTED: u8 = 0;
const OUTERMOST: u8 = 1;
const FRAME_POINTER: u8 = 2;
const SIGNAL: u8 = 3;
const AFTER_CLONE: u8 = 4;
const OFFSET: u8 = 5;
const LOADED: u8 = 6;
const INDEXED: u8 = 7;
const PLT: u8 = 8;

impl Saved {
    fn pack(self) -> (u8, i16) {
        match self {
            Self::Unchanged => (0, 0),
            Self::AtCfa(offset) => (1, offset),
            Self::AtBp(offset) => (2, offset),
            Self::Lost => (3, 0),
        }
    }

    fn unpack(bits: u8, offset: i16) -> Self {
        [Self::Unchanged, Self::AtCfa(offset), Self::AtBp(offset), Self::Lost][usize::from(bits & 3)]
    }
}

impl From<Rule> for PackedRule {
    fn from(rule: Rule) -> Self {
        let bare = |kind| Self { kind, ..Self::default() };
        let (cfa, return_address, bp, bx) = match rule {
            Rule::Unsupported => return bare(UNSUPPORTED),
            Rule::Outermost => return bare(OUTERMOST),
            Rule::FramePointer => return bare(FRAME_POINTER),
            Rule::Signal => return bare(SIGNAL),
            Rule::AfterClone => return bare(AFTER_CLONE),
            Rule::Call { cfa, return_address, bp, bx } => (cfa, return_address, bp.pack(), bx.pack()),
        };
        let (kind, registers, cfa_offset, cfa_extra) = match cfa {
            Cfa::Offset { base, offset } => (OFFSET, base.0, offset, 0),
            Cfa::Loaded { base, offset, index: None, then_add } => (LOADED, base.0, offset, then_add),
            Cfa::Loaded { base, offset, index: Some(index), then_add } => {
                (INDEXED, base.0 | index.0 << 4, offset, then_add)
            }
            Cfa::Plt { pushed_from } => (PLT, Register::SP.0, 8, pushed_from.into()),
        };
        let (return_in_register, return_address) = match return_address {
            ReturnAddress::AtCfa(offset) => (0, offset),
            ReturnAddress::In(register) => (1, register.0.into()),
        };
        let (bp_offset, bx_offset, saved) = (bp.1, bx.1, bp.0 | bx.0 << 2);
        Self {
            cfa_offset,
            cfa_extra,
            return_address,
            bp_offset,
            bx_offset,
            kind,
            registers,
            saved,
            return_in_register,
        }
    }
}

impl From<PackedRule> for Rule {
    fn from(packed: PackedRule) -> Self {
        let (base, offset, then_add) = (Register(packed.registers & 15), packed.cfa_offset, packed.cfa_extra);
        let cfa = match packed.kind {
            OUTERMOST => return Self::Outermost,
            FRAME_POINTER => return Self::FramePointer,
            SIGNAL => return Self::Signal,
            AFTER_CLONE => return Self::AfterClone,
            OFFSET => Cfa::Offset { base, offset },
            LOADED => Cfa::Loaded { base, offset, index: None, then_add },
            INDEXED => Cfa::Loaded { base, offset, index: Some(Register(packed.registers >> 4)), then_add },
            PLT => Cfa::Plt { pushed_from: packed.cfa_extra as u8 },
            _ => return Self::Unsupported,
        };
        let return_address = match packed.return_in_register {
            0 => ReturnAddress::AtCfa(packed.return_address),
            _ => ReturnAddress::In(Register(packed.return_address as u8 & 15)),
        };
        let bp = Saved::unpack(packed.saved, packed.bp_offset);
        Self::Call { cfa, return_address, bp, bx: Saved::unpack(packed.saved >> 2, packed.bx_offset) }
    }
}
