//! The user-space walker. `ebpf/bpf/walk.h` takes the same steps, and a test compares the two.

use bytemuck::{Pod, Zeroable};

use super::{Cfa, Register, ReturnAddress, Rule, Saved};
use crate::{End, MAX_FRAMES};

/// Offsets in the `ucontext` that the kernel pushes for a signal handler.
const SIGNAL_BP: i16 = 120;
const SIGNAL_BX: i16 = 128;
const SIGNAL_SP: u64 = 160;
const SIGNAL_IP: u64 = 168;
const USER_ADDRESS_BITS: u32 = 56;

/// The frame that a walk has reached.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Cursor {
    pub pc: u64,
    /// By DWARF number.
    pub registers: [u64; 16],
    /// A bit for each register that holds this frame's value.
    pub known: u16,
    /// 1 if `pc` follows a call, so that the instruction of interest ends one byte before it.
    pub after_call: u16,
    /// The first bytes at the interrupted `pc`, or 0.
    pub code: u32,
}

pub trait StackMemory {
    fn word(&self, address: u64) -> Result<u64, End>;
}

/// Adds the addresses of the frames from `cursor` outwards to `frames`, which holds those inside it.
/// `rule_at` is given the address and the stack pointer of each.
pub fn walk(
    mut cursor: Cursor,
    memory: &impl StackMemory,
    mut rule_at: impl FnMut(u64, u64) -> Result<Rule, End>,
    frames: &mut Vec<u64>,
) -> End {
    while frames.len() < MAX_FRAMES {
        let address = cursor.pc.wrapping_sub(cursor.after_call.into());
        let rule = rule_at(address, cursor.registers[usize::from(Register::SP.0)]);
        match rule {
            Err(End::UnknownCode) if !frames.is_empty() => {}
            // No call led to a signal trampoline: its frame is the instruction that will run.
            Ok(Rule::Signal) if !frames.is_empty() => frames.push(cursor.pc),
            _ => frames.push(address),
        }
        match rule.and_then(|rule| cursor.caller(rule, memory)) {
            Ok(caller) => cursor = caller,
            Err(end) => return end,
        }
    }
    End::TooDeep
}

impl Cursor {
    fn get(&self, register: Register) -> Result<u64, End> {
        let known = self.known >> register.0 & 1 == 1;
        known.then_some(self.registers[usize::from(register.0)]).ok_or(End::RegisterUnknown)
    }

    pub fn set(&mut self, register: Register, value: u64) {
        self.registers[usize::from(register.0)] = value;
        self.known |= 1 << register.0;
    }

    fn caller(&self, rule: Rule, memory: &impl StackMemory) -> Result<Self, End> {
        let sp = self.get(Register::SP)?;
        let mut caller = Self { after_call: 1, ..Self::default() };
        let (saved_from, bp, bx) = match rule {
            Rule::Unsupported => return Err(End::NoRule),
            Rule::Outermost => return Err(End::Outermost),
            Rule::AfterClone if self.get(Register::AX)? == 0 => return Err(End::Outermost),
            Rule::AfterClone => return self.caller(Rule::LEAF, memory),
            Rule::FramePointer => return self.caller(self.frame_pointer_rule(sp)?, memory),
            Rule::Signal => {
                caller.pc = memory.word(sp.wrapping_add(SIGNAL_IP))?;
                caller.after_call = 0;
                caller.set(Register::SP, memory.word(sp.wrapping_add(SIGNAL_SP))?);
                (sp, Saved::AtCfa(SIGNAL_BP), Saved::AtCfa(SIGNAL_BX))
            }
            Rule::Call { cfa, return_address, bp, bx } => {
                let cfa = self.cfa(cfa, memory)?;
                caller.pc = match return_address {
                    ReturnAddress::AtCfa(_) if cfa == sp => return Err(End::BadFrame),
                    ReturnAddress::AtCfa(offset) => memory.word(cfa.wrapping_add_signed(offset.into()))?,
                    ReturnAddress::In(register) => self.get(register)?,
                };
                caller.set(Register::SP, cfa);
                (cfa, bp, bx)
            }
        };
        if caller.pc == 0 || caller.pc >> USER_ADDRESS_BITS != 0 {
            return Err(End::BadFrame);
        }
        for (register, saved) in [(Register::BP, bp), (Register::BX, bx)] {
            let load = |base: u64, offset: i16| memory.word(base.wrapping_add_signed(offset.into()));
            let value = match saved {
                Saved::Unchanged => self.get(register),
                Saved::AtCfa(offset) => load(saved_from, offset),
                Saved::AtBp(offset) => self.get(Register::BP).and_then(|bp| load(bp, offset)),
                Saved::Lost => continue,
            };
            if let Ok(value) = value {
                caller.set(register, value);
            }
        }
        Ok(caller)
    }

    fn cfa(&self, cfa: Cfa, memory: &impl StackMemory) -> Result<u64, End> {
        Ok(match cfa {
            Cfa::Offset { base, offset } => self.get(base)?.wrapping_add_signed(offset.into()),
            Cfa::Loaded { base, offset, index, then_add } => {
                let scaled = index.map_or(Ok(0), |index| self.get(index))?.wrapping_mul(8);
                let at = self.get(base)?.wrapping_add_signed(offset.into()).wrapping_add(scaled);
                memory.word(at)?.wrapping_add_signed(then_add.into())
            }
            Cfa::Plt { pushed_from } => {
                self.get(Register::SP)?.wrapping_add(if self.pc & 15 >= pushed_from.into() { 16 } else { 8 })
            }
        })
    }

    /// In a prologue or at a return, bp is still the caller's, and following it would skip the caller.
    fn frame_pointer_rule(&self, sp: u64) -> Result<Rule, End> {
        match self.code.to_le_bytes() {
            [0x55 | 0xc3, ..] | [0xf3, 0x0f, 0x1e, 0xfa] => return Ok(Rule::LEAF),
            [0x48, 0x89, 0xe5, _] => return Ok(Rule::leaf_with(16)),
            _ => {}
        }
        self.get(Register::BP).ok().filter(|bp| *bp >= sp && bp % 8 == 0).ok_or(End::NoFramePointer)?;
        let cfa = Cfa::Offset { base: Register::BP, offset: 16 };
        Ok(Rule::Call {
            cfa,
            return_address: ReturnAddress::AtCfa(-8),
            bp: Saved::AtCfa(-16),
            bx: Saved::Lost,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: u64 = 0x7000;

    impl StackMemory for Vec<u64> {
        fn word(&self, address: u64) -> Result<u64, End> {
            self.get((address.wrapping_sub(BASE) / 8) as usize).copied().ok_or(End::StackUnreadable)
        }
    }

    fn run(pc: u64, code: u32, top: Rule, stack: Vec<u64>) -> (Vec<u64>, End) {
        let mut cursor = Cursor { pc, code, ..Cursor::default() };
        cursor.set(Register::SP, BASE);
        cursor.set(Register::BP, BASE + 16);
        let rule_at = |address, _| match address {
            _ if address == pc => Ok(top),
            0x500..0x900 => Ok(Rule::Outermost),
            _ => Err(End::UnknownCode),
        };
        let mut frames = Vec::new();
        let end = walk(cursor, &stack, rule_at, &mut frames);
        (frames, end)
    }

    #[test]
    fn frame_pointer_code_keeps_its_caller_in_the_prologue() {
        let caller = |code| run(0x10, code, Rule::FramePointer, vec![0x601, 0x701, 0, 0x801]).0[1];
        assert_eq!(
            [caller(0x55), caller(0xe58948), caller(0x90), caller(0xc3)],
            [0x600, 0x700, 0x800, 0x600]
        );
    }

    #[test]
    fn a_plt_entry_pushes_one_word_midway() {
        let cfa = Cfa::Plt { pushed_from: 11 };
        let plt =
            Rule::Call { cfa, return_address: ReturnAddress::AtCfa(-8), bp: Saved::Lost, bx: Saved::Lost };
        assert_eq!(run(0x1a, 0, plt, vec![0x601, 0x701]), (vec![0x1a, 0x600], End::Outermost));
        assert_eq!(run(0x1b, 0, plt, vec![0x601, 0x701]), (vec![0x1b, 0x700], End::Outermost));
    }

    #[test]
    fn a_wild_return_address_is_not_a_frame() {
        assert_eq!(run(0x10, 0, Rule::LEAF, vec![0x9999]), (vec![0x10], End::UnknownCode));
        assert_eq!(run(0x10, 0, Rule::LEAF, vec![0]), (vec![0x10], End::BadFrame));
        assert_eq!(run(0x10, 0, Rule::LEAF, vec![]), (vec![0x10], End::StackUnreadable));
    }

    #[test]
    fn an_endless_stack_is_cut() {
        let (frames, end) = run(0x10, 0, Rule::LEAF, vec![0x11; 5000]);
        assert_eq!((frames.len(), end), (MAX_FRAMES, End::TooDeep));
    }
}
