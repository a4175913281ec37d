//! Rules for Go code, from the frame sizes in `.gopclntab`. A frame has its return address at its lower end, and its
//! caller's frame pointer below that.

use profcol_abi::aarch64::ArmKind;
use profcol_abi::{Rule, RuleKind};
use profcol_executable::aarch64::{FP, Instruction, SP};
use profcol_executable::{Elf, GoFunction, GoTable};

use super::analysis::rows_of_function;
use super::rule::{Call, Saved};
use crate::code::Code;
use crate::row::Row;

/// Assembly that changes stacks, or that has a frame of its own making, is shorter.
const MAX_FOLLOWED_BYTES: u64 = 4096;
const MAX_FRAME_BYTES: i32 = 1 << 30;

/// Go keeps no other register for its caller.
fn frame(base: u8, offset: i32, link: Saved, fp: Saved) -> Call {
    Call { base, offset, saved: [link, fp, Saved::Lost, Saved::Lost] }
}

fn built(size: i32) -> Call {
    frame(SP, size, Saved::AtCfa(-size), Saved::AtCfa(-size - 8))
}

pub(super) fn rows(function: &GoFunction, table: &GoTable<'_>, elf: &Elf) -> Vec<Row> {
    let start = function.addresses.start;
    let always = |kind: RuleKind| vec![Row { start, rule: kind.into() }];
    let code = || Code::read(elf, start..function.addresses.end.min(start + MAX_FOLLOWED_BYTES));
    let is = |name| table.name_starts_with(function, name) && table.name(function).as_deref() == Some(name);
    let name = function.is_assembly.then(|| table.name(function)).flatten().unwrap_or_default();
    match name.trim_start_matches("runtime.") {
        "sigtramp" => by_sizes(function, table, ArmKind::Call),
        _ if name == "runtime.asyncPreempt" || is("runtime.sigpanic") => {
            by_sizes(function, table, ArmKind::Injected)
        }
        // The scheduler's stack begins anew here. Only `runtime/src/go/` can find who has called `morestack`.
        "mcall" | "morestack" | "clone" => always(RuleKind::Outermost),
        "systemstack" | "cgocallback" | "nanotime1" | "walltime" | "vgetrandom1" | "switchToCrashStack0" => {
            on_another_stack(function, table, &code())
        }
        _ if function.is_outermost => always(RuleKind::Outermost),
        // They save their registers as C does.
        "crosscall2" | "cgoSigtramp" | "threadentry_trampoline" => {
            rows_of_function(&code()).unwrap_or(always(RuleKind::Unsupported))
        }
        _ if function.switches_stacks => always(RuleKind::Unsupported),
        _ => by_sizes(function, table, ArmKind::Call),
    }
}

fn by_sizes(function: &GoFunction, table: &GoTable<'_>, kind: ArmKind) -> Vec<Row> {
    let (mut rows, mut first) = (Vec::new(), None);
    for (range, size) in table.frame_sizes(function) {
        let mut add = |start, call: Call| {
            rows.extend((start < range.end).then(|| Row { start, rule: call.packed(kind) }))
        };
        match size {
            0 => add(range.start, frame(SP, 0, Saved::Unchanged, Saved::Unchanged)),
            // The frame pointer is saved one instruction after the link register.
            1..MAX_FRAME_BYTES if first.is_none() => {
                first = Some(size);
                add(range.start, frame(SP, size, Saved::AtCfa(-size), Saved::Unchanged));
                add(range.start + 4, built(size));
            }
            1..MAX_FRAME_BYTES => add(range.start, Call { offset: size, ..built(first.unwrap_or(size)) }),
            _ => add(range.start, frame(SP, 0, Saved::Lost, Saved::Lost)),
        }
    }
    rows
}

/// The frame pointer stays with the frame, from the instruction that sets it up to the one that gives it back.
fn on_another_stack(function: &GoFunction, table: &GoTable<'_>, code: &Code) -> Vec<Row> {
    let size =
        table.frame_sizes(function).map(|(_, size)| size).find(|size| (1..MAX_FRAME_BYTES).contains(size));
    let (by_sp, mut rows) = (by_sizes(function, table, ArmKind::Call), Vec::new());
    let (mut has_been_set, mut is_given_back) = (false, false);
    for (start, instruction) in Instruction::all_in(&code.bytes, code.start) {
        let of_sp = by_sp.iter().rfind(|row| row.start <= start).map(|row| row.rule);
        let rule: Option<Rule> = match instruction {
            Instruction::IndirectJump(_) | Instruction::Return(_) => Some(Call::LEAF.into()),
            _ if !has_been_set || is_given_back || of_sp != size.map(|size| built(size).into()) => of_sp,
            _ => size.map(|size| Call { base: FP, offset: size + 8, ..built(size) }.into()),
        };
        rows.push(Row { start, rule: rule.unwrap_or(RuleKind::Unsupported.into()) });
        has_been_set |= matches!(instruction, Instruction::Add { to: FP, .. });
        is_given_back = matches!(instruction, Instruction::Transfer(it) if it.is_load && it.base == SP && it.registers[0] == FP);
    }
    rows
}
