//! The addresses and fields that a function of arm64 uses. An address takes several instructions to build.

use std::ops::Range;

use profcol_executable::aarch64::{Instruction, NONE, Transfer};
use profcol_executable::{Elf, ElfAddress};

use super::{bytes_in, extent_of, function_at};
use crate::tls::Variable;

/// A sum of these.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Value {
    has_thread_pointer: bool,
    has_argument: bool,
    /// The word at this address, or what the descriptor there gives.
    slot: Option<u64>,
    constant: u64,
}

impl Value {
    fn plus(self, other: Self) -> Option<Self> {
        self.slot.and(other.slot).is_none().then_some(Self {
            has_thread_pointer: self.has_thread_pointer || other.has_thread_pointer,
            has_argument: self.has_argument || other.has_argument,
            slot: self.slot.or(other.slot),
            constant: self.constant.wrapping_add(other.constant),
        })
    }

    fn of(constant: u64) -> Self {
        Self { constant, ..Self::default() }
    }

    fn as_constant(self) -> Option<u64> {
        (self == Self::of(self.constant)).then_some(self.constant)
    }
}

pub(crate) struct Listing {
    addresses: Range<u64>,
    /// Each with the address that it works out or uses, as if no branch were taken.
    instructions: Vec<(Instruction, Option<Value>)>,
}

impl Listing {
    pub fn read(elf: &Elf, addresses: Range<u64>) -> Option<Self> {
        Some(Self::of_code(&bytes_in(elf, addresses.clone())?, addresses.start))
    }

    pub fn of_exported(elf: &Elf, name: &str) -> Option<Self> {
        Self::read(elf, extent_of(&elf.exported(name)?))
    }

    pub fn around(elf: &Elf, address: u64) -> Option<Self> {
        Self::read(elf, function_at(elf, address)?)
    }

    pub fn of_code(code: &[u8], start: u64) -> Self {
        let mut registers = [None::<Value>; NONE as usize + 1];
        registers[0] = Some(Value { has_argument: true, ..Value::default() });
        let evaluate = |(_, instruction)| {
            let before = registers;
            let sum = |register: u8, other: Option<Value>| before[usize::from(register)]?.plus(other?);
            let in_slot = |address: Option<Value>| {
                Some(Value { slot: Some(address?.as_constant()?), ..Value::default() })
            };
            let mut set = |register: u8, value: Option<Value>| {
                registers[usize::from(register)] = value.filter(|_| register != NONE)
            };
            let value = match instruction {
                Instruction::Add { from, amount, .. } => sum(from, Some(Value::of(amount as u64))),
                Instruction::AddRegister { from, other, subtracts: false, .. } => {
                    sum(from, before[usize::from(other)])
                }
                Instruction::Constant { value, .. } => Some(Value::of(value)),
                Instruction::Insert { to, shift, value } => sum(to, Some(Value::of(value << shift))),
                Instruction::ThreadPointer { .. } => {
                    Some(Value { has_thread_pointer: true, ..Value::default() })
                }
                Instruction::Transfer(Transfer { is_load, registers, base, offset, index, .. }) => {
                    let address =
                        sum(base, index.map_or(Some(Value::of(offset as u64)), |it| before[usize::from(it)]));
                    if is_load {
                        set(registers[0], in_slot(address));
                        set(registers[1], None);
                    }
                    address
                }
                // It may be that of a descriptor, which changes no other register.
                Instruction::Call(_) => {
                    set(0, in_slot(before[0]));
                    None
                }
                _ => None,
            };
            set(instruction.written(), value);
            (instruction, value)
        };
        let instructions = Instruction::all_in(code, start).map(evaluate).collect();
        Self { addresses: start..start.saturating_add(code.len() as u64), instructions }
    }

    pub fn instructions(&self) -> impl Iterator<Item = Instruction> + Clone {
        self.instructions.iter().map(|(instruction, _)| *instruction)
    }

    pub fn transfers(&self) -> impl Iterator<Item = Transfer> + Clone {
        self.instructions()
            .filter_map(|it| if let Instruction::Transfer(transfer) = it { Some(transfer) } else { None })
    }

    /// Those that it builds, or loads from.
    pub fn addresses(&self) -> Vec<ElfAddress> {
        let uses = self
            .instructions
            .iter()
            .filter(|(it, _)| matches!(it, Instruction::Add { .. } | Instruction::Transfer(_)));
        uses.filter_map(|(_, value)| value.and_then(Value::as_constant)).map(ElfAddress).collect()
    }

    /// Each load from its first argument, with the offset there.
    pub fn fields_of_argument(&self) -> impl Iterator<Item = (Transfer, u64)> {
        self.instructions.iter().filter_map(|pair| match *pair {
            (Instruction::Transfer(load), Some(it)) if load.is_load && it.has_argument => {
                Some((load, it.constant))
            }
            _ => None,
        })
    }

    /// Where it jumps at its end.
    pub fn tail_call(&self) -> Option<u64> {
        self.instructions().find_map(|it| match it {
            Instruction::Jump(target) if !self.addresses.contains(&target) => Some(target),
            _ => None,
        })
    }

    pub fn first_call(&self) -> Option<u64> {
        self.instructions().find_map(|it| if let Instruction::Call(target) = it { target } else { None })
    }

    /// The first thread-local variable that it loads.
    pub fn variable(&self, elf: &Elf) -> Option<Variable> {
        let loads = self.instructions.iter().filter(|(it, _)| matches!(it, Instruction::Transfer(_)));
        let Value { slot, constant, .. } =
            loads.filter_map(|(_, value)| *value).find(|it| it.has_thread_pointer)?;
        match slot {
            None => Some(Variable::LocalExec { offset: constant as i64 }),
            Some(slot) => {
                Variable::through(elf.relocations().find(|it| it.place.0 == slot)?, constant as i64)
            }
        }
    }
}
