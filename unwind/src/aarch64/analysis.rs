//! Rules for code that has no unwind data, such as musl and the vDSO, from following each function's instructions.
//! A function whose paths do not add up gets none.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;

use profcol_abi::{Rule, RuleKind};
use profcol_executable::aarch64::{Instruction, LR, SP};

use super::frame::Frame;
use crate::code::Code;
use crate::row::{Described, Row};

/// Real code needs a quarter of this. Tables among the instructions would take any number.
const MAX_STEPS_PER_INSTRUCTION: usize = 16;
const PROLOGUE_INSTRUCTIONS: usize = 64;
const SIGNAL_RETURN: [Instruction; 2] =
    [Instruction::Constant { to: 8, value: 139 }, Instruction::SystemCall];

pub(super) fn describe(code: &[Code], symbols: &[u64], wanted: &Range<u64>) -> Vec<Described> {
    let instructions = code.iter().flat_map(|code| Instruction::all_in(&code.bytes, code.start));
    let called =
        instructions.filter_map(|(_, it)| if let Instruction::Call(target) = it { target } else { None });
    let mut starts: Vec<_> = called.chain(symbols.iter().copied()).filter(|start| start % 4 == 0).collect();
    starts.sort_unstable();
    let (mut all, never_return) = (Vec::new(), never_return(code, &starts));
    for code in code.iter().filter(|code| code.start % 4 == 0) {
        let Range { start: first, end: last } = code.range();
        let inside =
            &starts[starts.partition_point(|it| *it < first)..starts.partition_point(|it| *it < last)];
        let ends = inside.iter().copied().chain([last]);
        for (start, end) in [first].into_iter().chain(inside.iter().copied()).zip(ends) {
            if start < end && start < wanted.end && wanted.start < end {
                let rest = &code.bytes[(start - first) as usize..];
                let mut function = Function::new(&rest[..(end - start) as usize], start, &never_return);
                let unreached = function.follow_all(starts.binary_search(&start).is_ok());
                let mut rows = function.rows(unreached);
                mark_signal_returns(&mut rows, rest, start..end);
                all.extend(
                    rows.iter()
                        .any(|row| row.rule != unreached)
                        .then_some(Described { addresses: start..end, rows }),
                );
            }
        }
    }
    all
}

/// The functions whose call is somewhere the last instruction of another.
fn never_return(code: &[Code], starts: &[u64]) -> HashSet<u64> {
    let (mut found, mut last_called) = (HashSet::new(), None);
    for (address, instruction) in code.iter().flat_map(|code| Instruction::all_in(&code.bytes, code.start)) {
        found.extend(last_called.filter(|_| starts.binary_search(&address).is_ok()));
        last_called = match instruction {
            Instruction::Call(target) => target,
            Instruction::Hint => last_called,
            _ => None,
        };
    }
    found
}

/// Gives nothing unless all of its paths add up.
pub(super) fn rows_of_function(code: &Code) -> Option<Vec<Row>> {
    let mut function = Function::new(&code.bytes, code.start, &HashSet::new());
    let unreached = function.follow_all(true);
    (unreached == RuleKind::Unsupported.into()).then(|| function.rows(unreached))
}

/// musl has a trampoline of its own, which can also begin at `end`. A handler is looked up one byte before it.
fn mark_signal_returns(rows: &mut Vec<Row>, code: &[u8], Range { start, end }: Range<u64>) {
    let near: Vec<_> = Instruction::all_in(code, start).take((end - start) as usize / 4 + 2).collect();
    for pair in near.windows(2).filter(|pair| [pair[0].1, pair[1].1] == SIGNAL_RETURN) {
        let (from, to) = (pair[0].0.saturating_sub(1).max(start), pair[0].0.saturating_add(8));
        let after = rows.iter().rfind(|row| row.start <= to).map(|row| Row { start: to, ..*row });
        let replaced =
            rows.partition_point(|row| row.start < from)..rows.partition_point(|row| row.start <= to);
        let signal = Row { start: from, rule: RuleKind::Signal.into() };
        rows.splice(replaced, [signal].into_iter().chain(after.filter(|_| to < end)));
    }
}

/// The code from one known start of a function to the next.
struct Function {
    start: u64,
    instructions: Vec<Instruction>,
    is_last_call: Vec<bool>,
    /// The frame before each instruction that has been reached.
    frames: Vec<Option<Frame>>,
    steps_left: usize,
    /// The frame at the last jump through a register that is no tail call.
    at_switch: Option<Frame>,
}

impl Function {
    fn new(code: &[u8], start: u64, never_return: &HashSet<u64>) -> Self {
        let instructions: Vec<_> = Instruction::all_in(code, start).map(|(_, it)| it).collect();
        let is_last =
            |it: &Instruction| matches!(it, Instruction::Call(Some(target)) if never_return.contains(target));
        let is_last_call = instructions.iter().map(is_last).collect();
        let (frames, steps_left) =
            (vec![None; instructions.len()], MAX_STEPS_PER_INSTRUCTION * instructions.len());
        Self { start, instructions, is_last_call, frames, steps_left, at_switch: None }
    }

    /// Gives the rule for what no path reaches. What does not add up may still keep a frame pointer.
    fn follow_all(&mut self, has_known_start: bool) -> Rule {
        if has_known_start && !self.attempt(0, Frame::AT_ENTRY, false) {
            return RuleKind::FramePointer.into();
        }
        // The rest is cases of a switch, or functions that only a pointer or a jump leads to.
        let mut may_start = true;
        for position in 0..self.instructions.len() {
            let instruction = self.instructions[position];
            let is_padding = matches!(instruction, Instruction::Hint | Instruction::Trap);
            if may_start && self.frames[position].is_none() && !is_padding {
                let is_case = self.at_switch.is_some_and(|frame| self.attempt(position, frame, false));
                // Its landing pad and the signing of its link register come first.
                let hints = (0..position).rev().take_while(|at| {
                    self.instructions[*at] == Instruction::Hint && self.frames[*at].is_none()
                });
                let hints = position - hints.count()..position;
                if is_case || self.attempt(position, Frame::AT_ENTRY, true) {
                    let first = self.frames[position];
                    self.frames[hints].fill(first);
                }
            }
            let ends_flow = matches!(
                instruction,
                Instruction::Jump(_) | Instruction::IndirectJump(_) | Instruction::Return(_)
            );
            may_start = ends_flow || (may_start && is_padding) || self.frames[position].is_some();
        }
        RuleKind::Unsupported.into()
    }

    fn rows(&self, unreached: Rule) -> Vec<Row> {
        let rule = |frame: &Option<Frame>| frame.map_or(unreached, |frame| frame.rule());
        let all = self.frames.iter().enumerate();
        let mut rows: Vec<_> =
            all.map(|(at, frame)| Row { start: self.start + 4 * at as u64, rule: rule(frame) }).collect();
        rows.dedup_by_key(|row| row.rule);
        rows
    }

    /// Leaves nothing behind if it fails. For a guess, some path has to show that it was a function's entry.
    fn attempt(&mut self, position: usize, frame: Frame, is_guess: bool) -> bool {
        let (mut overwritten, at_switch) = (Vec::new(), self.at_switch);
        let is_good =
            self.follow(position, frame, &mut overwritten).is_some_and(|is_proved| is_proved || !is_guess);
        if !is_good {
            overwritten.into_iter().rev().for_each(|(position, before)| self.frames[position] = before);
            self.at_switch = at_switch;
        }
        is_good
    }

    /// Tells whether a path has returned or has saved the link register.
    fn follow(
        &mut self,
        first: usize,
        frame: Frame,
        overwritten: &mut Vec<(usize, Option<Frame>)>,
    ) -> Option<bool> {
        // What follows a call comes last, because the call may never return. A branch then knows better.
        let (mut branches, mut after_calls, mut is_proved) = (vec![(first, frame)], VecDeque::new(), false);
        while let Some(((position, mut frame), is_sure)) =
            branches.pop().map(|it| (it, true)).or_else(|| Some((after_calls.pop_front()?, false)))
        {
            self.steps_left = self.steps_left.checked_sub(1)?;
            let Some(&instruction) = self.instructions.get(position) else { continue };
            if let Some(known) = self.frames[position] {
                match known.joined(frame) {
                    Some(joined) if joined != known => frame = joined,
                    None if is_sure => return None,
                    _ => continue,
                }
            } else if !is_sure && self.begins_function(position) {
                continue;
            }
            overwritten.push((position, self.frames[position].replace(frame)));
            let next = (position + 1, frame.after(instruction));
            let at = |target: u64| ((target.wrapping_sub(self.start) / 4) as usize, frame);
            is_proved |= self.saves_link(position);
            match instruction {
                Instruction::Return(LR) if !frame.can_leave() => return None,
                Instruction::Return(_) => is_proved = true,
                Instruction::IndirectJump(_) if !frame.can_leave() => self.at_switch = Some(frame),
                Instruction::IndirectJump(_) | Instruction::Trap => {}
                Instruction::Jump(target) => branches.push(at(target)),
                Instruction::Branch(target) => branches.extend([at(target), next]),
                Instruction::Call(_) if self.is_last_call[position] => {}
                Instruction::Call(_) => after_calls.push_back(next),
                Instruction::Hint if !is_sure => after_calls.push_back(next),
                _ => branches.push(next),
            }
        }
        Some(is_proved)
    }

    fn saves_link(&self, position: usize) -> bool {
        matches!(self.instructions[position], Instruction::Transfer(it) if !it.is_load && it.base == SP && it.registers.contains(&LR))
    }

    /// After a call the link register holds nothing worth saving or returning to. If the code that follows does
    /// either, it is another function, and the call never returns.
    fn begins_function(&self, position: usize) -> bool {
        for (at, instruction) in
            self.instructions.iter().enumerate().skip(position).take(PROLOGUE_INSTRUCTIONS)
        {
            match instruction {
                Instruction::Return(LR) => return true,
                _ if self.saves_link(at) => return true,
                Instruction::Transfer(it) if it.registers.contains(&LR) => return false,
                // Only a prologue pushes.
                Instruction::Transfer(it) if it.base == SP && it.step < 0 => return true,
                Instruction::Jump(_) | Instruction::IndirectJump(_) | Instruction::Call(_) => return false,
                _ if instruction.written() == LR => return false,
                _ => {}
            }
        }
        false
    }
}
