//! The rule for one address of generated code, whose functions have no known starts: its instructions are followed
//! onward to a return.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use profcol_executable::aarch64::{Instruction, LR, NONE, SP, Transfer};

use super::rule::{Call, FOLLOWED, Saved};

const BLOCK_BYTES: u64 = 4096;
const MAX_INSTRUCTIONS: usize = 1 << 16;
const MAX_BLOCKS: usize = 128;
const MAX_WAITING_PATHS: usize = 256;
const MAX_STORED_WORDS: usize = 16;

/// A register as it is at the address that is asked about, plus a constant.
type Sum = (u8, i32);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Value {
    Unknown,
    Sum(Sum),
    /// The word that is there already.
    Loaded(Sum),
    Constant(i32),
}

#[derive(Clone)]
struct Path {
    address: u64,
    registers: [Value; NONE as usize + 1],
    /// Only what was stored of the registers that a walk follows.
    stored: Vec<(Sum, Value)>,
}

impl Path {
    fn sum(&self, register: u8, amount: i64) -> Option<Sum> {
        let Value::Sum((base, offset)) = self.registers[usize::from(register)] else { return None };
        Some((base, offset.checked_add(amount.try_into().ok()?)?))
    }

    fn set(&mut self, register: u8, value: Option<Value>) {
        self.registers[usize::from(register)] = value.filter(|_| register != NONE).unwrap_or(Value::Unknown);
    }

    fn transfer(
        &mut self,
        Transfer { is_load, registers, is_whole, base, offset, index, step }: Transfer,
    ) -> Option<()> {
        let places = [0, 8].map(|word| self.sum(base, offset + word).filter(|_| is_whole && index.is_none()));
        if step != 0 {
            self.set(base, self.sum(base, step).map(Value::Sum));
        }
        for (register, place) in registers.into_iter().zip(places) {
            if is_load {
                let stored = |place| self.stored.iter().rfind(|(known, _)| *known == place);
                self.set(
                    register,
                    place.map(|place| stored(place).map_or(Value::Loaded(place), |(_, value)| *value)),
                );
            } else if let Some(place) = place.filter(|_| FOLLOWED.contains(&register)) {
                self.stored.push((place, self.registers[usize::from(register)]));
            }
        }
        (self.stored.len() <= MAX_STORED_WORDS).then_some(())
    }

    fn apply(&mut self, instruction: Instruction) -> Option<()> {
        match instruction {
            Instruction::Add { to, from, amount: 0 } => self.set(to, Some(self.registers[usize::from(from)])),
            Instruction::Add { to, from, amount } => self.set(to, self.sum(from, amount).map(Value::Sum)),
            Instruction::AddRegister { to, from, other, subtracts } => {
                let sum = match self.registers[usize::from(other)] {
                    Value::Constant(amount) => {
                        self.sum(from, i64::from(if subtracts { -amount } else { amount }))
                    }
                    _ => None,
                };
                self.set(to, sum.map(Value::Sum));
            }
            Instruction::Constant { to, value } => self.set(to, value.try_into().ok().map(Value::Constant)),
            Instruction::Transfer(transfer) => return self.transfer(transfer),
            Instruction::Call(_) => (0..19).chain([LR]).for_each(|register| self.set(register, None)),
            _ => self.set(instruction.written(), None),
        }
        Some(())
    }

    fn rule_at_return(&self) -> Option<Call> {
        let (base, offset) = self.sum(SP, 0).filter(|(base, offset)| *base != SP || *offset >= 0)?;
        let saved = FOLLOWED.map(|register| match self.registers[usize::from(register)] {
            Value::Sum(sum) if sum == (register, 0) => Saved::Unchanged,
            Value::Loaded((from, at)) if from == base && at < offset => {
                Saved::AtCfa(at.saturating_sub(offset))
            }
            _ => Saved::Lost,
        });
        (saved[0] != Saved::Lost).then_some(Call { base, offset, saved })
    }
}

/// `read` reads the process's memory. Gives nothing if no path leads to a return.
pub fn rule_by_following(address: u64, read: &dyn Fn(u64, &mut [u8]) -> Option<()>) -> Option<Call> {
    let (mut blocks, mut seen) = (HashMap::default(), HashSet::default());
    let mut decode = |address: u64| {
        (blocks.len() < MAX_BLOCKS).then_some(())?;
        let block = blocks.entry(address / BLOCK_BYTES).or_insert_with(|| {
            let mut bytes = vec![0; BLOCK_BYTES as usize];
            read(address / BLOCK_BYTES * BLOCK_BYTES, &mut bytes).map_or(Vec::new(), |()| bytes)
        });
        Instruction::all_in(block.get((address % BLOCK_BYTES) as usize..)?, address).next().map(|(_, it)| it)
    };
    let registers = std::array::from_fn(|number| Value::Sum((number as u8, 0)));
    let mut waiting = VecDeque::from([Path { address, registers, stored: Vec::new() }]);
    while let Some(mut path) = waiting.pop_front() {
        while seen.len() < MAX_INSTRUCTIONS && seen.insert(path.address) {
            let Some(instruction) = decode(path.address).filter(|it| path.apply(*it).is_some()) else {
                break;
            };
            path.address = path.address.wrapping_add(4);
            match instruction {
                Instruction::Return(LR) if path.rule_at_return().is_some() => return path.rule_at_return(),
                Instruction::Return(_) | Instruction::IndirectJump(_) | Instruction::Trap => break,
                Instruction::Jump(target) => path.address = target,
                Instruction::Branch(address) => waiting.push_front(Path { address, ..path.clone() }),
                // The call may never return, and be followed by another function. So other paths come first.
                Instruction::Call(_) => {
                    waiting.push_back(path);
                    break;
                }
                _ => {}
            }
            waiting.truncate(MAX_WAITING_PATHS);
        }
    }
    None
}
