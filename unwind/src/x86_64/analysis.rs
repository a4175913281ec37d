//! Rules for code that has no unwind data, such as musl, from following each function's instructions.
//! A function whose paths do not add up gets none.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic};

use super::frame::Frame;
use super::onward::follow_at_most;
use super::{Cfa, ReturnAddress, Row, Rule, Saved};
use crate::code::Code;

/// Real code needs a quarter of this. Tables among the instructions would take any number.
const MAX_STEPS_PER_BYTE: usize = 1;
const SPARE_STEPS: usize = 256;
/// It bounds the memory that one function takes.
const MAX_STEPS: usize = 1 << 17;
const STEPS_TO_SHARED_RETURN: usize = 2048;
/// `mov rax, 15; syscall`
const SIGNAL_RETURN: &[u8] = &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];

/// The rows of a function, and its end.
pub(crate) type Analyzed = (Vec<Row>, u64);

/// How an address is known to be reached.
#[derive(Clone, Copy)]
enum Entry {
    Called,
    /// It is a function, or a label that its function jumps to through a register.
    Pointed,
}

impl Code {
    fn from(&self, address: u64) -> &[u8] {
        self.bytes.get((address - self.start) as usize..).unwrap_or_default()
    }

    fn decoder(&self, address: u64) -> Decoder<'_> {
        Decoder::with_ip(64, self.from(address), address, DecoderOptions::NONE)
    }
}

/// Many begin with `push rbp; mov rbp, rsp`, and then push their frame's type or their context.
pub(crate) fn are_v8s_builtins(code: &[u8]) -> bool {
    code.windows(5).filter(|bytes| matches!(bytes, [0x55, 0x48, 0x89, 0xe5, 0x6a | 0x56])).count()
        >= code.len() / 8192
}

/// lld describes its PLT nowhere. Each entry of the lazy one pushes a word, and its head one more.
pub(crate) fn plt_rows(name: &str, place: &Range<u64>) -> Option<Vec<Row>> {
    let entries = Rule::Call {
        cfa: Cfa::Plt { pushed_from: 11 },
        return_address: ReturnAddress::AtCfa(-8),
        bp: Saved::Unchanged,
        bx: Saved::Unchanged,
    };
    let rules = match name {
        ".plt" if place.end - place.start > 16 && place.start.is_multiple_of(16) => {
            vec![(0, Rule::leaf_with(16)), (6, Rule::leaf_with(24)), (16, entries)]
        }
        ".plt.sec" | ".plt.got" | ".iplt" => vec![(0, Rule::LEAF)],
        _ => return None,
    };
    Some(rules.into_iter().map(|(offset, rule)| Row { start: place.start + offset, rule }).collect())
}

pub(crate) fn rows_from_code(code: &[Code], symbols: &[u64], wanted: &Range<u64>) -> Vec<Analyzed> {
    let mut starts: BTreeMap<_, _> = symbols.iter().map(|start| (*start, Entry::Called)).collect();
    for instruction in code.iter().flat_map(|code| code.decoder(code.start)) {
        if instruction.is_call_near() {
            starts.insert(instruction.near_branch_target(), Entry::Called);
        } else if instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand() {
            starts.entry(instruction.ip_rel_memory_address()).or_insert(Entry::Pointed);
        }
    }
    let (mut all, mut effects) = (Vec::new(), InstructionInfoFactory::new());
    for code in code {
        let mut bounds: Vec<_> = starts
            .range(code.range())
            .map(|(start, _)| *start)
            .chain([code.start, code.range().end])
            .collect();
        bounds.sort_unstable();
        bounds.dedup();
        for pair in bounds.windows(2).filter(|pair| pair[0] < wanted.end && wanted.start < pair[1]) {
            let mut walk = Walk {
                code,
                bounds: pair[0]..pair[1],
                effects: &mut effects,
                frames: BTreeMap::new(),
                overwritten: Vec::new(),
                steps: 0,
            };
            all.extend(walk.rows(starts.get(&pair[0]).copied(), wanted.end).map(|rows| (rows, pair[1])));
        }
    }
    all
}

/// The code from one known start of a function to the next.
struct Walk<'a> {
    code: &'a Code,
    bounds: Range<u64>,
    effects: &'a mut InstructionInfoFactory,
    /// The frame before each instruction that has been reached, and the instruction's end.
    frames: BTreeMap<u64, (Frame, u64)>,
    /// What the attempt in hand has replaced in `frames`.
    overwritten: Vec<(u64, Option<(Frame, u64)>)>,
    steps: usize,
}

#[derive(Default)]
struct Outcome {
    returns: bool,
    at_indirect_jump: Option<Frame>,
}

fn is_padding(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3 | Mnemonic::Hlt)
}

impl Walk<'_> {
    fn rows(&mut self, entry: Option<Entry>, wanted_end: u64) -> Option<Vec<Row>> {
        let start = self.bounds.start;
        if self.code.from(start).starts_with(SIGNAL_RETURN) {
            return Some(vec![Row { start, rule: Rule::Signal }]);
        }
        // What does not add up may be no function, and may keep a frame pointer. Others can still follow it.
        let first = entry.map(|entry| {
            let frame = matches!(entry, Entry::Pointed).then(|| self.frame_by_return(start)).flatten();
            self.follow(start, frame.unwrap_or(Frame::AT_ENTRY))
        });
        let unreached = if matches!(first, Some(None)) {
            self.undo();
            Rule::FramePointer
        } else {
            Rule::Unsupported
        };
        let mut at_indirect_jump = first.flatten().and_then(|outcome| outcome.at_indirect_jump);
        // What no path reaches is a case of a switch, or a function that only a pointer or a jump leads to.
        let (mut address, mut may_start) = (start, true);
        while address < self.bounds.end.min(wanted_end) && self.steps < self.step_limit() {
            let instruction = self.code.decoder(address).decode();
            if may_start && !self.frames.contains_key(&address) && !is_padding(&instruction) {
                self.overwritten.clear();
                let as_case = at_indirect_jump.and_then(|frame| self.follow(address, frame));
                let as_function = || {
                    self.undo();
                    self.follow(address, Frame::AT_ENTRY).filter(|outcome| outcome.returns).or_else(|| {
                        self.undo();
                        let frame = self.frame_by_return(address)?;
                        self.follow(address, frame)
                    })
                };
                match as_case.or_else(as_function) {
                    Some(outcome) => at_indirect_jump = outcome.at_indirect_jump.or(at_indirect_jump),
                    None => self.undo(),
                }
            }
            // Trying each instruction of a function that does not add up would take all the steps.
            let falls_through =
                matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch);
            may_start = !falls_through
                || (may_start && is_padding(&instruction))
                || self.frames.contains_key(&address);
            address =
                self.frames.get(&address).map_or(instruction.next_ip().max(address + 1), |(_, end)| *end);
        }

        let (mut rows, mut covered) = (Vec::<Row>::new(), start);
        let mut add = |start, rule| {
            rows.extend(rows.last().is_none_or(|last| last.rule != rule).then_some(Row { start, rule }))
        };
        for (&address, (frame, end)) in &self.frames {
            if covered < address {
                add(covered, unreached);
            }
            if covered <= address {
                add(address, frame.rule());
                covered = *end;
            }
        }
        // After a jump, what looks like a return address is one that has been planted for a fiber.
        let ends_in_jump =
            |(address, _): (&u64, _)| self.code.decoder(*address).decode().is_jmp_near_indirect();
        if covered < self.bounds.end {
            add(covered, unreached);
        } else if self.frames.last_key_value().is_some_and(ends_in_jump) {
            add(covered - 1, Rule::Unsupported);
        }
        // A signal handler returns to the next function's first byte, and is looked up one before it.
        if self.code.from(self.bounds.end).starts_with(SIGNAL_RETURN) {
            rows.retain(|row| row.start < self.bounds.end - 1);
            rows.push(Row { start: self.bounds.end - 1, rule: Rule::Signal });
        }
        rows.iter().any(|row| row.rule != unreached).then_some(rows)
    }

    /// For a part of a function, or one that shares the return of another.
    fn frame_by_return(&mut self, address: u64) -> Option<Frame> {
        self.steps += STEPS_TO_SHARED_RETURN / 128;
        let read = |start: u64, into: &mut [u8]| {
            let from = start.max(self.code.start);
            let (bytes, room) = (self.code.from(from), into.get_mut((from - start) as usize..)?);
            let len = bytes.len().min(room.len());
            room[..len].copy_from_slice(&bytes[..len]);
            (len > 0).then_some(())
        };
        Frame::with_rule(follow_at_most(address, None, STEPS_TO_SHARED_RETURN, &read)?)
    }

    fn undo(&mut self) {
        while let Some((address, before)) = self.overwritten.pop() {
            match before {
                Some(known) => self.frames.insert(address, known),
                None => self.frames.remove(&address),
            };
        }
    }

    fn step_limit(&self) -> usize {
        MAX_STEPS.min(SPARE_STEPS + MAX_STEPS_PER_BYTE * (self.bounds.end - self.bounds.start) as usize)
    }

    fn follow(&mut self, start: u64, frame: Frame) -> Option<Outcome> {
        // What follows a call comes last, because the call may never return. A branch then knows better.
        let (mut branches, mut after_calls, mut outcome) =
            (vec![(start, frame)], std::collections::VecDeque::new(), Outcome::default());
        while let Some(((address, mut frame), is_sure)) =
            branches.pop().map(|it| (it, true)).or_else(|| Some((after_calls.pop_front()?, false)))
        {
            self.steps += 1;
            if !self.bounds.contains(&address) {
                continue;
            }
            if let Some((known, _)) = self.frames.get(&address) {
                match known.joined(frame) {
                    Some(joined) if joined != *known => frame = joined,
                    None if is_sure => return None,
                    _ => continue,
                }
            }
            let instruction = Some(self.code.decoder(address).decode())
                .filter(|it| !it.is_invalid() && self.steps < self.step_limit())?;
            self.overwritten.push((address, self.frames.insert(address, (frame, instruction.next_ip()))));
            let next = (instruction.next_ip(), frame.after(&instruction, self.effects)?);
            match instruction.flow_control() {
                FlowControl::Return if !frame.can_return() => return None,
                FlowControl::Return => outcome.returns = true,
                FlowControl::IndirectBranch => {
                    outcome.at_indirect_jump = Some(frame).filter(|frame| !frame.is_outermost())
                }
                FlowControl::UnconditionalBranch => branches.push((instruction.near_branch_target(), frame)),
                FlowControl::ConditionalBranch => {
                    branches.extend([(instruction.near_branch_target(), frame), next])
                }
                FlowControl::Call | FlowControl::IndirectCall => after_calls.push_back(next),
                _ if instruction.mnemonic() == Mnemonic::Nop && !is_sure => after_calls.push_back(next),
                FlowControl::Exception | FlowControl::Interrupt => {}
                _ if instruction.mnemonic() == Mnemonic::Hlt => {}
                FlowControl::Next | FlowControl::XbeginXabortXend => branches.push(next),
            }
        }
        Some(outcome)
    }
}
