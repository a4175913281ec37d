//! What each instruction does to a function's frame.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, Register as Named};

use super::effect::{Effect, Sum};
use super::{Cfa, Register, ReturnAddress, Rule, Saved};

/// Distances count down from the caller's stack pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Frame {
    /// Unknown after an `alloca`, or once the stack has been aligned.
    sp: Option<i32>,
    /// Known while bp is a frame pointer.
    bp: Option<i32>,
    /// Assembly that aligns the stack keeps the old pointer in any register, or at an offset from the new one.
    copy: Option<(Register, i32)>,
    spill: Option<(i32, i32)>,
    /// The same, from a bp that points into the aligned stack.
    spill_from_bp: Option<(i32, i32)>,
    /// Where the caller's bp and bx are.
    saved: [Saved; 2],
    is_outermost: bool,
}

const KEPT: [Register; 2] = [Register::BP, Register::BX];

fn common<T: PartialEq>(first: Option<T>, second: Option<T>) -> Option<T> {
    first.filter(|it| Some(it) == second.as_ref())
}

fn slot(distance: Option<i32>) -> Option<Saved> {
    Some(Saved::AtCfa(i16::try_from(distance?).ok()?.wrapping_neg()))
}

impl Frame {
    pub const AT_ENTRY: Self = Self {
        sp: Some(8),
        bp: None,
        copy: None,
        spill: None,
        spill_from_bp: None,
        saved: [Saved::Unchanged; 2],
        is_outermost: false,
    };

    pub fn with_rule(rule: Rule) -> Option<Self> {
        let Rule::Call { cfa: Cfa::Offset { base, offset }, bp, bx, .. } = rule else { return None };
        let (sp, bp_distance) =
            ((base == Register::SP).then_some(offset), (base == Register::BP).then_some(offset));
        let copy = sp.or(bp_distance).is_none().then_some((base, offset));
        Some(Self { sp, bp: bp_distance, copy, saved: [bp, bx], ..Self::AT_ENTRY })
    }

    fn cfa(&self) -> Option<Cfa> {
        let loaded = |base, spill: Option<(i32, i32)>| {
            let (offset, distance) = spill?;
            Some(Cfa::Loaded { base, offset, index: None, then_add: distance.try_into().ok()? })
        };
        match (self.bp, self.sp) {
            (Some(offset), _) => Some(Cfa::Offset { base: Register::BP, offset }),
            (_, Some(offset)) => (offset >= 8).then_some(Cfa::Offset { base: Register::SP, offset }),
            _ => loaded(Register::SP, self.spill)
                .or(loaded(Register::BP, self.spill_from_bp))
                .or(self.copy.map(|(base, offset)| Cfa::Offset { base, offset })),
        }
    }

    pub fn rule(&self) -> Rule {
        let [bp, bx] = self.saved;
        match self.cfa() {
            _ if self.is_outermost => Rule::Outermost,
            Some(cfa) => Rule::Call { cfa, return_address: ReturnAddress::AtCfa(-8), bp, bx },
            None => Rule::Unsupported,
        }
    }

    pub fn is_outermost(&self) -> bool {
        self.is_outermost
    }

    pub fn can_return(&self) -> bool {
        self.sp == Some(8) || self.is_outermost
    }

    /// What holds on both of two paths that meet. Nothing if they disagree on where the frame is.
    pub fn joined(self, other: Self) -> Option<Self> {
        let joined = Self {
            sp: common(self.sp, other.sp),
            bp: common(self.bp, other.bp),
            copy: common(self.copy, other.copy),
            spill: common(self.spill, other.spill),
            spill_from_bp: common(self.spill_from_bp, other.spill_from_bp),
            saved: [0, 1]
                .map(|at| common(Some(self.saved[at]), Some(other.saved[at])).unwrap_or(Saved::Lost)),
            ..self
        };
        let is_placed = joined.is_placed() || !self.is_placed() || !other.is_placed();
        (is_placed && self.is_outermost == other.is_outermost).then_some(joined)
    }

    fn is_placed(&self) -> bool {
        self.sp.is_some() || self.cfa().is_some()
    }

    /// Gives nothing for code that works in a frame which it did not make, as an interpreter's handlers do.
    pub fn after(mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Option<Self> {
        if self.is_outermost {
            return Some(self);
        }
        let has_callers_bp = self.saved[0] == Saved::Unchanged;
        if instruction.memory_base() == Named::RBP
            && has_callers_bp
            && instruction.mnemonic() != Mnemonic::Lea
        {
            return None;
        }
        // The ABI marks the first frame of a thread in this way.
        let is_bp = |named: Named| named.full_register() == Named::RBP;
        self.is_outermost = has_callers_bp
            && instruction.mnemonic() == Mnemonic::Xor
            && is_bp(instruction.op0_register())
            && is_bp(instruction.op1_register());
        match Effect::of(instruction, factory) {
            Effect::Set(to, sum) => self.set(to, sum),
            Effect::Constant(to, _) => self.write(to, None, None),
            Effect::Load(to, address) => self.load(to, address),
            Effect::Store(address, from) => self.store(address, from),
            Effect::Push(from) => {
                let distance = from.and_then(|from| self.distance((from, 0)));
                self.set(Register::SP, (Register::SP, -8));
                from.into_iter().for_each(|from| self.save((Register::SP, 0), from, distance));
            }
            Effect::Pop(to) => self.pop(to),
            Effect::Leave => {
                self.set(Register::SP, (Register::BP, 0));
                self.pop(Some(Register::BP));
            }
            // A function that has its only copy in any register can return only if its callees leave that alone.
            Effect::Call => {
                self.copy = self.copy.filter(|(register, _)| register.survives_calls() || self.sp.is_none())
            }
            Effect::Clobber(bits) => (0..16)
                .filter(|number| bits >> number & 1 == 1)
                .for_each(|it| self.write(Register(it), None, None)),
        }
        Some(self)
    }

    fn distance(&self, (base, offset): Sum) -> Option<i32> {
        let of_base = match base {
            Register::SP => self.sp,
            Register::BP if self.bp.is_some() => self.bp,
            _ => self.copy.filter(|(register, _)| *register == base).map(|(_, distance)| distance),
        };
        of_base?.checked_sub(offset)
    }

    fn spill_from(&self, base: Register) -> Option<(i32, i32)> {
        match base {
            Register::SP => self.spill,
            Register::BP => self.spill_from_bp,
            _ => None,
        }
    }

    fn set(&mut self, to: Register, sum @ (from, by): Sum) {
        let distance = self.distance(sum);
        let spill = self.spill_from(from).and_then(|(at, distance)| Some((at.checked_sub(by)?, distance)));
        self.write(to, distance, None);
        match to {
            Register::SP => self.spill = spill,
            Register::BP => {
                (self.bp, self.spill_from_bp) = (distance.filter(|_| sum == (Register::SP, 0)), spill)
            }
            _ => {}
        }
    }

    fn load(&mut self, to: Register, address @ (base, offset): Sum) {
        let spilled = self.spill_from(base).filter(|(at, _)| *at == offset);
        self.write(to, spilled.map(|(_, distance)| distance), slot(self.distance(address)));
    }

    fn pop(&mut self, to: Option<Register>) {
        to.into_iter().for_each(|to| self.load(to, (Register::SP, 0)));
        if to != Some(Register::SP) {
            self.set(Register::SP, (Register::SP, 8));
        }
    }

    fn store(&mut self, address: Sum, from: Register) {
        self.save(address, from, self.distance((from, 0)));
    }

    /// `distance` is that of the value.
    fn save(&mut self, address @ (base, offset): Sum, from: Register, distance: Option<i32>) {
        if base == Register::SP && self.sp.is_none() && self.spill.is_none_or(|(at, _)| at == offset) {
            self.spill = distance.map(|distance| (offset, distance));
        }
        if let Some(which) = KEPT.iter().position(|kept| *kept == from)
            && self.saved[which] == Saved::Unchanged
        {
            self.saved[which] = slot(self.distance(address)).unwrap_or(Saved::Unchanged);
        }
    }

    /// A register gets a new value, which is the caller's again if it comes `from` where that was saved.
    fn write(&mut self, to: Register, distance: Option<i32>, from: Option<Saved>) {
        if to == Register::SP {
            return (self.sp, self.spill) = (distance, None);
        }
        if to == Register::BP {
            (self.bp, self.spill_from_bp) = (None, None);
        }
        self.copy = self.copy.filter(|(register, _)| *register != to);
        // Once sp is unknown, the copy must not give way to a pointer to some variable.
        if distance.is_some() && (self.sp.is_some() || self.copy.is_none()) {
            self.copy = distance.map(|distance| (to, distance));
        }
        if let Some(which) = KEPT.iter().position(|kept| *kept == to) {
            self.saved[which] = match self.saved[which] {
                Saved::Unchanged => Saved::Lost,
                saved if Some(saved) == from => Saved::Unchanged,
                saved => saved,
            };
        }
    }
}
