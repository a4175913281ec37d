//! What each instruction does to a function's frame.

use profcol_abi::{Rule, RuleKind};
use profcol_executable::aarch64::{FP, Instruction, LR, NONE, SP, Transfer};

use super::rule::{Call, FOLLOWED, Saved};

/// The number of the system call is in x8.
const CLONE: (u8, u64) = (8, 220);

/// Distances count down from the caller's stack pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Frame {
    /// Unknown after an `alloca`, or once the stack has been aligned.
    sp: Option<i32>,
    fp: Option<i32>,
    /// Another register that points into the stack.
    copy: Option<(u8, i32)>,
    /// The size of a large frame comes in a register.
    constant: Option<(u8, u64)>,
    saved: [Saved; FOLLOWED.len()],
    has_cloned: bool,
    is_outermost: bool,
}

fn common<T: PartialEq>(first: Option<T>, second: Option<T>) -> Option<T> {
    first.filter(|it| Some(it) == second.as_ref())
}

impl Frame {
    pub const AT_ENTRY: Self = Self {
        sp: Some(0),
        fp: None,
        copy: None,
        constant: None,
        saved: Call::LEAF.saved,
        has_cloned: false,
        is_outermost: false,
    };

    fn call(&self) -> Option<Call> {
        let (base, offset) = self.sp.map(|it| (SP, it)).or(self.fp.map(|it| (FP, it))).or(self.copy)?;
        Some(Call { base, offset, saved: self.saved })
    }

    pub fn rule(&self) -> Rule {
        match self.call() {
            _ if self.is_outermost => RuleKind::Outermost.into(),
            call => call.map_or(RuleKind::Unsupported.into(), Rule::from),
        }
    }

    pub fn can_leave(&self) -> bool {
        (self.sp == Some(0) && self.saved[0] == Saved::Unchanged) || self.is_outermost
    }

    /// What holds on both of two paths that meet. Nothing if they disagree on where the frame is.
    pub fn joined(self, other: Self) -> Option<Self> {
        let joined = Self {
            sp: common(self.sp, other.sp),
            fp: common(self.fp, other.fp),
            copy: common(self.copy, other.copy),
            constant: common(self.constant, other.constant),
            saved: std::array::from_fn(|at| {
                if self.saved[at] == other.saved[at] { self.saved[at] } else { Saved::Lost }
            }),
            ..self
        };
        let agrees = self.saved[0] == other.saved[0] && self.is_outermost == other.is_outermost;
        (agrees && (joined.call().is_some() || self.call().and(other.call()).is_none())).then_some(joined)
    }

    pub fn after(mut self, instruction: Instruction) -> Self {
        let constant_in =
            |register| self.constant.filter(|(held, _)| *held == register).map(|(_, value)| value);
        match instruction {
            _ if self.is_outermost => {}
            Instruction::Add { to, from, amount } => self.write(to, self.distance(from, amount), None),
            Instruction::AddRegister { to, from, other, subtracts } => {
                let amount =
                    constant_in(other).map(|it| if subtracts { it.wrapping_neg() } else { it } as i64);
                self.write(to, amount.and_then(|amount| self.distance(from, amount)), None);
            }
            Instruction::Constant { to, value } => {
                // The ABI marks the first frame of a thread in this way.
                self.is_outermost = (to, value) == (FP, 0) && self.saved[..2] == [Saved::Unchanged; 2];
                self.write(to, None, None);
                self.constant = Some((to, value));
            }
            Instruction::Insert { to, shift, value } => {
                let whole = constant_in(to).map(|known| (to, known & !(0xffff << shift) | value << shift));
                self.write(to, None, None);
                self.constant = whole;
            }
            Instruction::Transfer(transfer) => self.transfer(transfer),
            Instruction::Call(_) => {
                self.write(LR, None, None);
                (self.copy, self.constant) = (self.copy.filter(|(register, _)| *register >= 19), None);
            }
            Instruction::SystemCall => self.has_cloned |= self.constant == Some(CLONE),
            _ => self.write(instruction.written(), None, None),
        }
        // A new thread takes its function from its new stack.
        self.is_outermost |= self.has_cloned && self.sp.is_some_and(|distance| distance < 0);
        self
    }

    fn distance(&self, base: u8, offset: i64) -> Option<i32> {
        let of_base = match base {
            SP => self.sp,
            FP => self.fp,
            _ => self.copy.filter(|(register, _)| *register == base).map(|(_, distance)| distance),
        };
        of_base?.checked_sub(offset.try_into().ok()?)
    }

    fn transfer(&mut self, Transfer { is_load, registers, is_whole, base, offset, index, step }: Transfer) {
        let place =
            |word: i64| self.distance(base, offset + 8 * word).filter(|_| is_whole && index.is_none());
        let slots = [0, 1].map(|word| place(word).map(|distance| Saved::AtCfa(distance.wrapping_neg())));
        if step != 0 {
            self.write(base, self.distance(base, step), None);
        }
        for (register, slot) in registers.into_iter().zip(slots) {
            if is_load {
                self.write(register, None, slot);
            } else if let Some(saved @ Saved::Unchanged) = self.saved_of(register) {
                *saved = slot.unwrap_or(Saved::Unchanged);
            }
        }
    }

    fn saved_of(&mut self, register: u8) -> Option<&mut Saved> {
        FOLLOWED.iter().position(|followed| *followed == register).map(|position| &mut self.saved[position])
    }

    /// A register gets a new value, which is the caller's again if it comes `from` where that was saved.
    fn write(&mut self, to: u8, distance: Option<i32>, from: Option<Saved>) {
        self.constant.take_if(|(register, _)| *register == to);
        self.copy.take_if(|(register, _)| *register == to);
        // Assembly keeps the old stack pointer in a register that calls leave alone, until sp is known again.
        let is_needed = self.copy.is_some() && self.sp.is_none();
        match (to, distance) {
            (SP, _) => self.sp = distance,
            (FP, _) => self.fp = distance,
            (..NONE, Some(distance)) if !is_needed => self.copy = Some((to, distance)),
            _ => {}
        }
        if let Some(saved) = self.saved_of(to) {
            *saved = match *saved {
                Saved::Unchanged => Saved::Lost,
                place if Some(place) == from => Saved::Unchanged,
                place => place,
            };
        }
    }
}
