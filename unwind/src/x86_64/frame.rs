//! What each instruction does to a function's frame.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register as Named};

use super::{Cfa, Register, ReturnAddress, Rule, Saved};

/// Distances count down from the caller's stack pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Frame {
    /// Unknown after an `alloca`, or once the stack has been aligned.
    sp: Option<i32>,
    /// Known while bp is a frame pointer.
    bp: Option<i32>,
    /// Where the caller's bp and bx are.
    saved: [Saved; 2],
    is_outermost: bool,
}

const KEPT: [Named; 2] = [Named::RBP, Named::RBX];

impl Frame {
    pub const AT_ENTRY: Self =
        Self { sp: Some(8), bp: None, saved: [Saved::Unchanged; 2], is_outermost: false };

    pub fn rule(&self) -> Rule {
        let cfa = match (self.sp, self.bp) {
            _ if self.is_outermost => return Rule::Outermost,
            (_, Some(offset)) => Cfa::Offset { base: Register::BP, offset },
            (Some(offset @ 8..), None) => Cfa::Offset { base: Register::SP, offset },
            _ => return Rule::Unsupported,
        };
        Rule::Call { cfa, return_address: ReturnAddress::AtCfa(-8), bp: self.saved[0], bx: self.saved[1] }
    }

    pub fn is_outermost(&self) -> bool {
        self.is_outermost
    }

    pub fn can_return(&self) -> bool {
        self.sp == Some(8) || self.is_outermost
    }

    /// What holds on both of two paths that meet. Nothing if they disagree on where the frame is.
    pub fn joined(self, other: Self) -> Option<Self> {
        let common = |a: Option<i32>, b| a.filter(|_| a == b);
        let (sp, bp) = (common(self.sp, other.sp), common(self.bp, other.bp));
        let saved =
            [0, 1].map(
                |which| if self.saved[which] == other.saved[which] { self.saved[which] } else { Saved::Lost },
            );
        let is_placed = sp.is_some()
            || bp.is_some()
            || (self.sp, self.bp) == (None, None)
            || (other.sp, other.bp) == (None, None);
        (is_placed && self.is_outermost == other.is_outermost).then_some(Self { sp, bp, saved, ..self })
    }

    /// Gives nothing for code that works in a frame which it did not make, as an interpreter's handlers do.
    pub fn after(mut self, instruction: &Instruction, effects: &mut InstructionInfoFactory) -> Option<Self> {
        use Mnemonic::{Add, Call, Lea, Leave, Mov, Pop, Push, Sub, Xor};
        if self.is_outermost {
            return Some(self);
        }
        if instruction.memory_base() == Named::RBP
            && self.bp.is_none()
            && self.saved[0] == Saved::Unchanged
            && instruction.mnemonic() != Lea
        {
            return None;
        }
        let register = |operand| {
            if operand < instruction.op_count() && instruction.op_kind(operand) == OpKind::Register {
                instruction.op_register(operand)
            } else {
                Named::None
            }
        };
        let (target, source) = (register(0), register(1));
        let constant = instruction.try_immediate(1).ok().and_then(|value| i32::try_from(value as i64).ok());
        let moved = |from: Option<i32>, by: i32| from?.checked_add(by);
        let pointed_at = || {
            let base = [(Named::RSP, self.sp), (Named::RBP, self.bp)]
                .into_iter()
                .find(|(name, _)| *name == instruction.memory_base())?
                .1;
            base.filter(|_| instruction.memory_index() == Named::None)?
                .checked_sub(instruction.memory_displacement64() as i32)
        };
        let slot = |distance: Option<i32>| {
            distance
                .and_then(|distance| i16::try_from(distance).ok())
                .map(|distance| Saved::AtCfa(distance.wrapping_neg()))
        };
        let kept = KEPT.iter().position(|name| *name == target);
        match (instruction.mnemonic(), target, source) {
            (Call, ..) => {}
            (Push, ..) => {
                self.sp = moved(self.sp, -instruction.stack_pointer_increment());
                if let Some(which) = kept.filter(|which| self.saved[*which] == Saved::Unchanged) {
                    self.saved[which] = slot(self.sp).unwrap_or(Saved::Lost);
                }
            }
            (Pop, ..) if target != Named::RSP => {
                if let Some(which) = kept {
                    self.overwrite(which, slot(self.sp));
                }
                self.sp = moved(self.sp, -instruction.stack_pointer_increment());
            }
            (Leave, ..) => {
                self.sp = moved(self.bp, -8);
                self.overwrite(0, slot(self.bp));
            }
            (Sub, Named::RSP, _) => self.sp = constant.and_then(|by| moved(self.sp, by)),
            (Add, Named::RSP, _) => self.sp = constant.and_then(|by| self.sp?.checked_sub(by)),
            (Lea, Named::RSP, _) => self.sp = pointed_at(),
            (Mov, Named::RSP, Named::RBP) => self.sp = self.bp,
            (Mov, Named::RBP, Named::RSP) => {
                self.overwrite(0, None);
                self.bp = self.sp;
            }
            // The ABI marks the first frame of a thread in this way.
            (Xor, Named::EBP | Named::RBP, _) if source == target && self.saved[0] == Saved::Unchanged => {
                self.is_outermost = true
            }
            _ => {
                let is_write = |access| {
                    !matches!(
                        access,
                        OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess
                    )
                };
                for used in
                    effects.info(instruction).used_registers().iter().filter(|used| is_write(used.access()))
                {
                    match used.register().full_register() {
                        Named::RSP => {
                            self.sp = moved(self.sp, -instruction.stack_pointer_increment())
                                .filter(|_| instruction.stack_pointer_increment() != 0)
                        }
                        name => KEPT
                            .iter()
                            .position(|kept| *kept == name)
                            .into_iter()
                            .for_each(|which| self.overwrite(which, None)),
                    }
                }
            }
        }
        Some(self)
    }

    /// A register gets a new value, which is the caller's again if it comes `from` where that was saved.
    fn overwrite(&mut self, which: usize, from: Option<Saved>) {
        self.bp = self.bp.filter(|_| which != 0);
        self.saved[which] = match self.saved[which] {
            Saved::Unchanged => Saved::Lost,
            saved if Some(saved) == from => Saved::Unchanged,
            saved => saved,
        };
    }
}
