//! The rule for every address of a file, in order.

use std::ops::Range;

use gimli::{DebugFrame, EhFrame, LittleEndian};
use profcol_executable::GoTable;

use crate::Source;
use crate::dwarf::Frames;
use crate::page::ADDRESS_LIMIT;
use crate::sframe::SFrame;
use crate::x86_64::{self, Rule};

/// A shorter gap between functions is padding, or a function too small to have a frame.
const SMALL_GAP: u64 = 16;

/// A rule that holds from `start` to the start of the next row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub start: u64,
    pub rule: Rule,
}

pub(crate) struct Function {
    pub start: u64,
    pub end: u64,
    /// Where its origin finds it again.
    pub position: usize,
}

/// Where several describe a function, the first counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Go,
    EhFrame,
    DebugFrame,
    SFrame,
    /// Its rules are worked out from the instructions.
    Code,
}

/// The addresses that none of the sorted `functions` covers.
fn gaps(functions: &[(Function, Origin)]) -> Vec<Range<u64>> {
    let (mut covered, mut gaps) = (0, Vec::new());
    for (start, end) in functions
        .iter()
        .map(|(function, _)| (function.start, function.end))
        .chain([(ADDRESS_LIMIT, ADDRESS_LIMIT)])
    {
        gaps.extend((start >= covered + SMALL_GAP).then_some(covered..start));
        covered = covered.max(end);
    }
    gaps
}

impl Source<'_> {
    /// Calls `emit` with rows that start at address 0, rise strictly, and each change the rule.
    pub fn for_each_row(&self, mut emit: impl FnMut(Row)) {
        let (elf, go) = (&self.executable.elf, self.executable.go.as_ref());
        let mut eh_frame = Frames::new(EhFrame::new(&self.eh_frame.1, LittleEndian), self.eh_frame.0.0);
        let mut debug_frame = Frames::new(DebugFrame::new(&self.debug_frame, LittleEndian), 0);
        let sframe = SFrame::new(&self.sframe.1, self.sframe.0.0);
        let go_table = go.map(|program| GoTable::new(program, elf));
        let go_functions: Vec<_> = go_table.iter().flat_map(GoTable::functions).collect();
        let of_go = go_functions.iter().enumerate().map(|(position, it)| Function {
            start: it.addresses.start,
            end: it.addresses.end,
            position,
        });

        let mut functions = Vec::new();
        for (origin, found) in [
            (Origin::Go, of_go.collect()),
            (Origin::EhFrame, eh_frame.functions()),
            (Origin::DebugFrame, debug_frame.functions()),
            (Origin::SFrame, sframe.as_ref().map(SFrame::functions).unwrap_or_default()),
        ] {
            // A linker leaves the entries of functions that it discarded at address 0.
            let is_sound = |it: &Function| it.start != 0 && it.start < it.end && it.end < ADDRESS_LIMIT;
            let is_own =
                |it: &Function| origin == Origin::Go || go.is_none_or(|go| !go.text.contains(&it.start));
            functions.extend(
                found.into_iter().filter(|it| is_sound(it) && is_own(it)).map(|function| (function, origin)),
            );
        }
        functions.sort_unstable_by_key(|(function, origin)| (function.start, *origin, function.position));
        let from_code = x86_64::rows_from_code(self, &gaps(&functions));
        if !from_code.is_empty() {
            let found = from_code.iter().enumerate().map(|(position, (rows, end))| Function {
                start: rows[0].start,
                end: *end,
                position,
            });
            functions.extend(found.map(|function| (function, Origin::Code)));
            functions.sort_by_key(|(function, _)| function.start);
        }
        // Frame pointers would skip the frames of functions whose entries are lost.
        let uncovered = if eh_frame.is_damaged { Rule::Unsupported } else { Rule::FramePointer };

        let (mut rows, mut covered, mut previous) = (Vec::new(), 0, None);
        for next in functions.iter().map(Some).chain([None]) {
            let (start, end) =
                next.map_or((ADDRESS_LIMIT, ADDRESS_LIMIT), |(function, _)| (function.start, function.end));
            if start < covered {
                continue;
            }
            rows.clear();
            match next {
                Some((it, Origin::Go)) => go_table
                    .iter()
                    .for_each(|table| x86_64::go_rows(&go_functions[it.position], table, &mut rows)),
                Some((it, Origin::EhFrame)) => eh_frame.rows(it, &mut rows),
                Some((it, Origin::DebugFrame)) => debug_frame.rows(it, &mut rows),
                Some((it, Origin::SFrame)) => sframe.iter().for_each(|sframe| sframe.rows(it, &mut rows)),
                Some((it, Origin::Code)) => rows.extend(&from_code[it.position].0),
                None => {}
            }
            let in_gap =
                self.gap_rows(covered..start, [previous, rows.first().map(|row| row.rule)], uncovered);
            for row in in_gap.into_iter().flatten().chain(rows.iter().copied()) {
                if previous.replace(row.rule) != Some(row.rule) {
                    emit(row);
                }
            }
            covered = end;
        }
    }

    fn gap_rows(
        &self,
        gap: Range<u64>,
        [before, after]: [Option<Rule>; 2],
        uncovered: Rule,
    ) -> [Option<Row>; 3] {
        let row = |start, end, rule| (start < end).then_some(Row { start, rule });
        let entry = self.executable.elf.entry.0;
        if gap.contains(&entry)
            && let Some(len) = x86_64::entry_stub_len(&self.code(entry, x86_64::ENTRY_STUB_BYTES))
        {
            let stub_end = gap.end.min(entry + len);
            return [
                row(gap.start, entry, uncovered),
                row(entry, stub_end, Rule::Outermost),
                row(stub_end, gap.end, uncovered),
            ];
        }
        let rule = match (gap.end - gap.start, before, after) {
            (SMALL_GAP.., _, _) => uncovered,
            (1.., _, Some(Rule::Outermost)) if x86_64::starts_with_syscall(&self.code(gap.start, 2)) => {
                Rule::AfterClone
            }
            (_, Some(Rule::LEAF), _) => Rule::LEAF,
            _ => Rule::Unsupported,
        };
        [row(gap.start, gap.end, rule), None, None]
    }
}
