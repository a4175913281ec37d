//! Rules for Go code, from the frame sizes in `.gopclntab`. Its frame pointers alone would skip the caller
//! of a function that has no frame.

use profcol_executable::{GoFunction, GoTable};

use super::{Cfa, Register, ReturnAddress, Row, Rule, Saved};

enum Kind {
    Ordinary,
    /// It moves to another stack, and keeps bp pointing at its frame on the old one.
    KeepsFramePointer,
    Always(Rule),
}

fn kind(function: &GoFunction, table: &GoTable<'_>) -> Kind {
    if !function.is_assembly {
        return Kind::Ordinary;
    }
    match table.name(function).as_deref().unwrap_or_default().trim_start_matches("runtime.") {
        "sigreturn" | "sigreturn__sigaction" => Kind::Always(Rule::Signal),
        "sigtramp" => Kind::Ordinary,
        // The scheduler's stack begins anew here. Only `runtime/src/go/` can find who has called `morestack`.
        "mcall" | "morestack" | "clone" => Kind::Always(Rule::Outermost),
        "systemstack"
        | "asmcgocall"
        | "cgocallback"
        | "nanotime1"
        | "walltime"
        | "time.now"
        | "callCgoMmap"
        | "callCgoMunmap"
        | "callCgoSigaction"
        | "vgetrandom1"
        | "switchToCrashStack0" => Kind::KeepsFramePointer,
        _ if function.is_outermost => Kind::Always(Rule::Outermost),
        _ if function.switches_stacks => Kind::Always(Rule::Unsupported),
        _ => Kind::Ordinary,
    }
}

/// Go pushes bp first, and keeps no other register.
fn frame(base: Register, offset: i32) -> Rule {
    let bp = if offset > 8 { Saved::AtCfa(-16) } else { Saved::Unchanged };
    Rule::Call {
        cfa: Cfa::Offset { base, offset },
        return_address: ReturnAddress::AtCfa(-8),
        bp,
        bx: Saved::Lost,
    }
}

pub(crate) fn go_rows(function: &GoFunction, table: &GoTable<'_>, rows: &mut Vec<Row>) {
    let (kind, mut covered) = (kind(function, table), function.addresses.start);
    if let Kind::Always(rule) = kind {
        return rows.push(Row { start: covered, rule });
    }
    let has_frame = || table.frame_sizes(function).any(|(_, size)| size > 0);
    if matches!(kind, Kind::KeepsFramePointer) && !has_frame() {
        return rows.push(Row { start: covered, rule: Rule::Unsupported });
    }
    let mut previous = 0;
    for (range, size) in table.frame_sizes(function).take_while(|(_, size)| (0..i32::MAX - 8).contains(size))
    {
        let by_sp = frame(Register::SP, size + 8);
        if matches!(kind, Kind::KeepsFramePointer) && size > 0 {
            // Right after the push, bp is still the caller's.
            let is_pushed = previous == 0 && range.start < function.addresses.start + 16;
            rows.extend(is_pushed.then_some(Row { start: range.start, rule: by_sp }));
            let start = range.start + u64::from(is_pushed);
            rows.extend((start < range.end).then_some(Row { start, rule: frame(Register::BP, 16) }));
        } else {
            rows.push(Row { start: range.start, rule: by_sp });
        }
        (covered, previous) = (range.end, size);
    }
    // Padding follows, which never runs.
    if covered == function.addresses.start {
        rows.push(Row { start: covered, rule: Rule::Unsupported });
    }
}

/// A handler returns to the trampoline's first byte, and a caller is looked up by the byte before.
/// Unlike C libraries, Go leaves that byte to the function in front.
pub(crate) fn go_row_before_trampoline(function: &GoFunction, next: u64, table: &GoTable<'_>) -> Option<Row> {
    let next = function.is_assembly.then(|| table.function(next))??;
    let start = function.addresses.end.checked_sub(1)?;
    matches!(kind(&next, table), Kind::Always(Rule::Signal)).then_some(Row { start, rule: Rule::Signal })
}
