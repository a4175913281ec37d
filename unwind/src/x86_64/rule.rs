use profcol_abi::RuleKind;
use profcol_abi::x86_64::{X86Kind, X86Rule, X86Saved};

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

impl Saved {
    fn pack(self) -> (u8, i16) {
        let (how, offset) = match self {
            Self::Unchanged => (X86Saved::Unchanged, 0),
            Self::AtCfa(offset) => (X86Saved::AtCfa, offset),
            Self::AtBp(offset) => (X86Saved::AtBp, offset),
            Self::Lost => (X86Saved::Lost, 0),
        };
        (how as u8, offset)
    }

    fn unpack(bits: u8, offset: i16) -> Self {
        [Self::Unchanged, Self::AtCfa(offset), Self::AtBp(offset), Self::Lost][usize::from(bits & 3)]
    }
}

impl From<Rule> for profcol_abi::Rule {
    fn from(rule: Rule) -> Self {
        let (cfa, return_address, bp, bx) = match rule {
            Rule::Unsupported => return RuleKind::Unsupported.into(),
            Rule::Outermost => return RuleKind::Outermost.into(),
            Rule::FramePointer => return RuleKind::FramePointer.into(),
            Rule::Signal => return RuleKind::Signal.into(),
            Rule::AfterClone => return Self { kind: X86Kind::AfterClone as u8, ..Self::default() },
            Rule::Call { cfa, return_address, bp, bx } => (cfa, return_address, bp.pack(), bx.pack()),
        };
        let (kind, registers, cfa_offset, cfa_extra) = match cfa {
            Cfa::Offset { base, offset } => (X86Kind::Offset, base.0, offset, 0),
            Cfa::Loaded { base, offset, index: None, then_add } => {
                (X86Kind::Loaded, base.0, offset, then_add)
            }
            Cfa::Loaded { base, offset, index: Some(index), then_add } => {
                (X86Kind::Indexed, base.0 | index.0 << 4, offset, then_add)
            }
            Cfa::Plt { pushed_from } => (X86Kind::Plt, Register::SP.0, 8, pushed_from.into()),
        };
        let (return_in_register, return_address) = match return_address {
            ReturnAddress::AtCfa(offset) => (0, offset),
            ReturnAddress::In(register) => (1, register.0.into()),
        };
        bytemuck::cast(X86Rule {
            kind: kind as u8,
            registers,
            saved: bp.0 | bx.0 << 2,
            return_in_register,
            cfa_offset,
            cfa_extra,
            return_address,
            bp_offset: bp.1,
            bx_offset: bx.1,
        })
    }
}

impl From<profcol_abi::Rule> for Rule {
    fn from(rule: profcol_abi::Rule) -> Self {
        let bare = [Self::Outermost, Self::FramePointer, Self::Signal, Self::AfterClone];
        if let Some(bare) = bare.into_iter().find(|bare| profcol_abi::Rule::from(*bare) == rule) {
            return bare;
        }
        let packed: X86Rule = bytemuck::cast(rule);
        let (base, offset, then_add) = (Register(packed.registers & 15), packed.cfa_offset, packed.cfa_extra);
        let kinds = [
            (X86Kind::Offset, Cfa::Offset { base, offset }),
            (X86Kind::Loaded, Cfa::Loaded { base, offset, index: None, then_add }),
            (
                X86Kind::Indexed,
                Cfa::Loaded { base, offset, index: Some(Register(packed.registers >> 4)), then_add },
            ),
            (X86Kind::Plt, Cfa::Plt { pushed_from: packed.cfa_extra as u8 }),
        ];
        let Some((_, cfa)) = kinds.into_iter().find(|(kind, _)| *kind as u8 == packed.kind) else {
            return Self::Unsupported;
        };
        let return_address = match packed.return_in_register {
            0 => ReturnAddress::AtCfa(packed.return_address),
            _ => ReturnAddress::In(Register(packed.return_address as u8 & 15)),
        };
        let bp = Saved::unpack(packed.saved, packed.bp_offset);
        Self::Call { cfa, return_address, bp, bx: Saved::unpack(packed.saved >> 2, packed.bx_offset) }
    }
}
