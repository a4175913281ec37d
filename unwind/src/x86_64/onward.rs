//! The rule for one address of generated code, whose functions have no known starts: its instructions are followed
//! onward to a return.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic};
use profcol_abi::Cursor;

use super::effect::{Effect, Sum};
use super::{Cfa, Register, ReturnAddress, Rule, Saved};

const PAGE_BYTES: u64 = 4096;
const MAX_INSTRUCTION_BYTES: u64 = 15;
const MAX_INSTRUCTIONS: usize = 1 << 16;
const MAX_PAGES: usize = 128;
const MAX_WAITING_PATHS: usize = 256;
const MAX_STORED_WORDS: usize = 64;

/// What a value is a fixed distance from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Base {
    /// As it is at the address that is asked about.
    Initial(Register),
    /// The word that is on the stack already, at the address with this position in `loads`.
    Loaded(usize),
    /// What sp has been set to by the instruction with this number, as in aligning it.
    Computed(usize),
    Constant(u64),
}

type Value = (Base, i32);

#[derive(Clone)]
struct Path {
    address: u64,
    registers: [Option<Value>; 16],
    stored: Vec<(Value, Option<Value>)>,
}

impl Path {
    fn sum(&self, (Register(number), by): Sum) -> Option<Value> {
        let (base, offset) = self.registers[usize::from(number)]?;
        Some((base, offset.checked_add(by)?))
    }

    fn set(&mut self, Register(number): Register, value: Option<Value>) {
        self.registers[usize::from(number)] = value;
    }

    /// Other memory holds nothing that a return depends on.
    fn on_stack(&self, address @ (register, _): Sum) -> Option<Value> {
        self.sum(address).filter(|(base, _)| {
            register == Register::BP || self.sum((Register::SP, 0)).is_some_and(|(of_sp, _)| of_sp == *base)
        })
    }

    fn store(&mut self, address: Sum, value: Option<Value>) {
        let Some(address) = self.on_stack(address) else { return };
        self.stored.retain(|(known, _)| *known != address);
        self.stored.extend((self.stored.len() < MAX_STORED_WORDS).then_some((address, value)));
    }
}

struct Search<'a> {
    read: &'a dyn Fn(u64, &mut [u8]) -> Option<()>,
    cursor: Option<Cursor>,
    instructions: usize,
    /// Each with the start of the next, into which an instruction can reach.
    pages: HashMap<u64, Vec<u8>>,
    loads: Vec<Value>,
    seen: HashSet<u64>,
    factory: InstructionInfoFactory,
}

/// `read` reads the process's memory, and `cursor` has the registers if they are known. Gives nothing if no path leads
/// to a return.
pub fn rule_by_following(
    address: u64,
    cursor: Option<Cursor>,
    read: &dyn Fn(u64, &mut [u8]) -> Option<()>,
) -> Option<Rule> {
    follow_at_most(address, cursor, MAX_INSTRUCTIONS, read)
}

pub(super) fn follow_at_most(
    address: u64,
    cursor: Option<Cursor>,
    instructions: usize,
    read: &dyn Fn(u64, &mut [u8]) -> Option<()>,
) -> Option<Rule> {
    let (pages, loads, seen) = Default::default();
    let mut search =
        Search { read, cursor, instructions, pages, loads, seen, factory: InstructionInfoFactory::new() };
    let registers = std::array::from_fn(|number| Some((Base::Initial(Register(number as u8)), 0)));
    let mut waiting = VecDeque::from([Path { address, registers, stored: Vec::new() }]);
    while let Some(path) = waiting.pop_front() {
        if let Some(rule) = search.follow(path, &mut waiting) {
            return Some(rule);
        }
        waiting.truncate(MAX_WAITING_PATHS);
    }
    None
}

impl Search<'_> {
    fn decode(&mut self, address: u64) -> Option<Instruction> {
        let start = address / PAGE_BYTES * PAGE_BYTES;
        (self.pages.len() < MAX_PAGES).then_some(())?;
        let read = |len| {
            let mut bytes = vec![0; len as usize];
            (self.read)(start, &mut bytes).map(|()| bytes)
        };
        let page = self.pages.entry(start).or_insert_with(|| {
            read(PAGE_BYTES + MAX_INSTRUCTION_BYTES).or_else(|| read(PAGE_BYTES)).unwrap_or_default()
        });
        let bytes = page.get((address - start) as usize..)?;
        Some(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode())
            .filter(|it| !it.is_invalid())
    }

    /// Takes no conditional branch, and leaves those paths `waiting`.
    fn follow(&mut self, mut path: Path, waiting: &mut VecDeque<Path>) -> Option<Rule> {
        while self.seen.len() < self.instructions && self.seen.insert(path.address) {
            let instruction = self.decode(path.address)?;
            path.address = instruction.next_ip();
            match instruction.flow_control() {
                FlowControl::Return => {
                    return self.rule_at_return(&path).filter(|_| instruction.op_count() == 0);
                }
                FlowControl::UnconditionalBranch => path.address = instruction.near_branch_target(),
                FlowControl::IndirectBranch => path.address = self.target_of(&instruction, &path)?,
                FlowControl::ConditionalBranch => {
                    waiting.push_front(Path { address: instruction.near_branch_target(), ..path.clone() });
                    waiting.truncate(MAX_WAITING_PATHS);
                }
                FlowControl::Call | FlowControl::IndirectCall => {
                    // The call may never return, and be followed by another function. So other paths come first.
                    self.apply(&instruction, &mut path);
                    let pads = self.decode(path.address)?.mnemonic() == Mnemonic::Nop;
                    waiting.extend((!pads).then_some(path));
                    return None;
                }
                FlowControl::Next if instruction.mnemonic() != Mnemonic::Hlt => {
                    self.apply(&instruction, &mut path)
                }
                _ => return None,
            }
        }
        None
    }

    /// Tail calls out of generated code are indirect, since their targets are far away.
    fn target_of(&self, jump: &Instruction, path: &Path) -> Option<u64> {
        if jump.is_ip_rel_memory_operand() {
            let mut word = [0; 8];
            return (self.read)(jump.ip_rel_memory_address(), &mut word).map(|()| u64::from_le_bytes(word));
        }
        match path.sum((Register::of(jump.op0_register())?, 0))? {
            (Base::Constant(address), 0) => Some(address),
            (Base::Initial(Register(number)), 0) => self
                .cursor
                .filter(|it| it.known >> number & 1 == 1)
                .map(|it| it.registers[usize::from(number)]),
            _ => None,
        }
    }

    fn load(&mut self, path: &Path, address: Sum) -> Option<Value> {
        let address = path.on_stack(address)?;
        if let Some((_, value)) = path.stored.iter().find(|(known, _)| *known == address) {
            return *value;
        }
        self.loads.push(address);
        Some((Base::Loaded(self.loads.len() - 1), 0))
    }

    fn pop(&mut self, path: &mut Path, to: Option<Register>) {
        let value = self.load(path, (Register::SP, 0));
        path.set(Register::SP, path.sum((Register::SP, 8)));
        to.into_iter().for_each(|to| path.set(to, value));
    }

    fn apply(&mut self, instruction: &Instruction, path: &mut Path) {
        let all = (0..16).map(Register);
        match Effect::of(instruction, &mut self.factory) {
            Effect::Set(to, sum) => path.set(to, path.sum(sum)),
            Effect::Constant(to, value) => path.set(to, Some((Base::Constant(value), 0))),
            Effect::Load(to, address) => path.set(to, self.load(path, address)),
            Effect::Store(address, from) => path.store(address, path.sum((from, 0))),
            Effect::Push(from) => {
                path.store((Register::SP, -8), from.and_then(|from| path.sum((from, 0))));
                path.set(Register::SP, path.sum((Register::SP, -8)));
            }
            Effect::Pop(to) => self.pop(path, to),
            Effect::Leave => {
                path.set(Register::SP, path.sum((Register::BP, 0)));
                self.pop(path, Some(Register::BP));
            }
            Effect::Call => all.filter(|it| !it.survives_calls()).for_each(|it| path.set(it, None)),
            Effect::Clobber(bits) => all.filter(|it| bits >> it.0 & 1 == 1).for_each(|it| path.set(it, None)),
        }
        if path.sum((Register::SP, 0)).is_none() {
            path.set(Register::SP, Some((Base::Computed(self.seen.len()), 0)));
        }
    }

    fn rule_at_return(&self, path: &Path) -> Option<Rule> {
        let (top, (base, offset)) = (path.sum((Register::SP, 0))?, path.sum((Register::SP, 8))?);
        // Such a return is a jump, or ends a routine that has no frame of its own.
        path.stored.iter().all(|(address, _)| *address != top).then_some(())?;
        let cfa = match base {
            Base::Initial(Register::SP) if offset < 8 => return None,
            Base::Initial(base) => Cfa::Offset { base, offset },
            Base::Loaded(load) => match self.loads[load] {
                (Base::Initial(base), at) => {
                    Cfa::Loaded { base, offset: at, index: None, then_add: offset.try_into().ok()? }
                }
                _ => return None,
            },
            Base::Computed(_) | Base::Constant(_) => return None,
        };
        let saved = |register| match path.sum((register, 0))? {
            (Base::Initial(same), 0) if same == register => Some(Saved::Unchanged),
            (Base::Loaded(load), 0) if self.loads[load].0 == base => {
                self.loads[load].1.checked_sub(offset)?.try_into().ok().map(Saved::AtCfa)
            }
            _ => None,
        };
        let [bp, bx] = [Register::BP, Register::BX].map(|register| saved(register).unwrap_or(Saved::Lost));
        Some(Rule::Call { cfa, return_address: ReturnAddress::AtCfa(-8), bp, bx })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(code: &[u8]) -> Option<Rule> {
        rule_by_following(0, None, &|address, into| {
            into.fill(0xcc);
            into[..code.len()].copy_from_slice(code);
            (address == 0).then_some(())
        })
    }

    #[test]
    fn the_way_to_the_return_gives_the_frame() {
        // call +0; add rsp, 24; pop rbx; pop rbp; ret
        let (bp, bx, return_address) = (Saved::AtCfa(-16), Saved::AtCfa(-24), ReturnAddress::AtCfa(-8));
        let cfa = Cfa::Offset { base: Register::SP, offset: 48 };
        let code = [0xe8, 0, 0, 0, 0, 0x48, 0x83, 0xc4, 24, 0x5b, 0x5d, 0xc3];
        assert_eq!(rule(&code), Some(Rule::Call { cfa, return_address, bp, bx }));
        // mov rsp, [rsp + 64]; pop rbx; pop rbp; ret
        let cfa = Cfa::Loaded { base: Register::SP, offset: 64, index: None, then_add: 24 };
        assert_eq!(
            rule(&[0x48, 0x8b, 0x64, 0x24, 64, 0x5b, 0x5d, 0xc3]),
            Some(Rule::Call { cfa, return_address, bp, bx })
        );
        // jz +7; call +0; pop rax; ret; ret
        assert_eq!(rule(&[0x74, 7, 0xe8, 0, 0, 0, 0, 0x58, 0xc3, 0xc3]), Some(Rule::LEAF));
        // mov rax, 13; jmp rax; int3; ret
        assert_eq!(rule(&[0x48, 0xb8, 13, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xe0, 0xcc, 0xc3]), Some(Rule::LEAF));
        // push rax; ret, and an endless loop.
        assert_eq!([rule(&[0x50, 0xc3]), rule(&[0xeb, 0xfe])], [None, None]);
    }

    #[test]
    fn any_bytes_come_to_an_end() {
        let random = std::cell::RefCell::new(fastrand::Rng::with_seed(1));
        let found = (0..2000).filter_map(|start| {
            rule_by_following(!start, None, &|_, into| {
                random.borrow_mut().fill(into);
                Some(())
            })
        });
        assert!(found.count() < 2000);
    }
}
