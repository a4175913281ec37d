use profcol_abi::aarch64::{ARM_KEPT, ARM_LOST, ARM_UNCHANGED, ArmKind, ArmRule};
use profcol_abi::{Rule, RuleKind};
use profcol_executable::aarch64::{FP, LR, SP};

/// The registers whose values a walk follows from frame to frame.
pub(super) const FOLLOWED: [u8; 1 + ARM_KEPT] = [LR, FP, 19, 20];

/// Where the caller's value of a register is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saved {
    Unchanged,
    AtCfa(i32),
    Lost,
}

/// How to get from a frame to its caller's, whose stack pointer is `base + offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub base: u8,
    pub offset: i32,
    /// The link register, the frame pointer, x19 and x20.
    pub saved: [Saved; FOLLOWED.len()],
}

impl Call {
    /// The rule at a function's first instruction.
    pub const LEAF: Self = Self { base: SP, offset: 0, saved: [Saved::Unchanged; _] };

    pub(super) fn packed(self, kind: ArmKind) -> Rule {
        let mut places = self.saved.iter().filter_map(|saved| match saved {
            Saved::AtCfa(offset) => Some(*offset),
            _ => None,
        });
        let save_area = places.next().unwrap_or(0);
        let [link, kept @ ..] = self.saved.map(|saved| match saved {
            Saved::Unchanged => ARM_UNCHANGED,
            Saved::AtCfa(offset) => Some(i64::from(offset) - i64::from(save_area))
                .filter(|bytes| bytes % 8 == 0)
                .and_then(|bytes| i8::try_from(bytes / 8).ok())
                .map_or(ARM_LOST, |words| words.min(ARM_LOST)),
            Saved::Lost => ARM_LOST,
        });
        let Self { base, offset: cfa_offset, .. } = self;
        if link == ARM_LOST || base > SP || (base == SP && cfa_offset < 0) {
            return RuleKind::Unsupported.into();
        }
        bytemuck::cast(ArmRule { kind: kind as u8, base, unused: 0, cfa_offset, save_area, link, kept })
    }
}

impl From<Call> for Rule {
    fn from(call: Call) -> Self {
        call.packed(ArmKind::Call)
    }
}
