//! The rule for every address of a file, in order.

use gimli::{
    BaseAddresses, CieOrFde, CommonInformationEntry, EhFrame, EhFrameOffset, EndianSlice, LittleEndian,
    UnwindContext, UnwindSection,
};

use profcol_executable::{GoFunction, GoTable};

use crate::Source;
use crate::page::ADDRESS_LIMIT;
use crate::x86_64::{self, Rule};

/// A shorter gap between functions is padding, or a function too small to have a frame.
const SMALL_GAP: u64 = 16;
/// Real entries are a few dozen bytes. Each function runs its entry's instructions again.
const MAX_COMMON_ENTRY_BYTES: usize = 1024;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// A rule that holds from `start` to the start of the next row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub start: u64,
    pub rule: Rule,
}

struct Function {
    start: u64,
    end: u64,
    origin: Origin,
}

enum Origin {
    /// At this offset in the section.
    Entry(usize),
    Go(GoFunction),
}

struct Frames<'a> {
    section: EhFrame<Bytes<'a>>,
    bases: BaseAddresses,
    last_common: Option<(EhFrameOffset, CommonInformationEntry<Bytes<'a>>)>,
}

impl<'a> Frames<'a> {
    fn common(&mut self, offset: EhFrameOffset) -> gimli::Result<CommonInformationEntry<Bytes<'a>>> {
        if let Some((_, entry)) = self.last_common.as_ref().filter(|(at, _)| *at == offset) {
            return Ok(entry.clone());
        }
        let entry = self.section.cie_from_offset(&self.bases, offset)?;
        if entry.entry_len() > MAX_COMMON_ENTRY_BYTES {
            return Err(gimli::Error::UnsupportedOffset);
        }
        self.last_common = Some((offset, entry.clone()));
        Ok(entry)
    }

    /// The functions, and whether every entry could be read.
    fn functions(&mut self) -> (Vec<Function>, bool) {
        let (section, bases) = (self.section, self.bases.clone());
        let (mut entries, mut functions, mut intact) = (section.entries(&bases), Vec::new(), true);
        while let Some(entry) = entries.next().inspect_err(|_| intact = false).ok().flatten() {
            let CieOrFde::Fde(partial) = entry else { continue };
            let Ok(entry) = partial.parse(|_, _, offset| self.common(offset)) else {
                intact = false;
                continue;
            };
            let (start, end) = (entry.initial_address(), entry.end_address());
            // A linker leaves the entries of functions that it discarded at address 0.
            if start != 0 && start < end && end < ADDRESS_LIMIT {
                functions.push(Function { start, end, origin: Origin::Entry(entry.offset()) });
            }
        }

        (functions, intact)
    }

    /// Gives the rows of one function. From an instruction that cannot be read, the rest is unsupported.
    fn rows(
        &mut self,
        function: &Function,
        offset: usize,
        context: &mut UnwindContext<usize>,
        rows: &mut Vec<Row>,
    ) {
        let (section, bases) = (self.section, self.bases.clone());
        let mut covered = function.start;
        let mut evaluate = || -> gimli::Result<()> {
            let entry = section.fde_from_offset(&bases, offset.into(), |_, _, at| self.common(at))?;
            if entry.is_signal_trampoline() {
                rows.push(Row { start: covered, rule: Rule::Signal });
                return Ok(());
            }
            let mut table = entry.rows(&section, &bases, context)?;
            while let Some(row) = table.next_row()? {
                if row.start_address() == covered && covered < row.end_address().min(function.end) {
                    let rule = x86_64::rule_for_row(row, &section).unwrap_or(Rule::Unsupported);
                    rows.push(Row { start: covered, rule });
                    covered = row.end_address();
                }
            }
            Ok(())
        };
        if evaluate().is_err() && covered < function.end {
            rows.push(Row { start: covered, rule: Rule::Unsupported });
        }
    }
}

impl Source<'_> {
    /// Calls `emit` with rows that start at address 0, rise strictly, and each change the rule.
    pub fn for_each_row(&self, mut emit: impl FnMut(Row)) {
        let section = EhFrame::new(&self.eh_frame, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(self.address.0);
        let mut frames = Frames { section, bases, last_common: None };
        let (mut functions, intact) = frames.functions();
        let go =
            self.executable.go.as_ref().map(|program| (program, GoTable::new(program, &self.executable.elf)));
        if let Some((program, table)) = &go {
            functions.retain(|function| !program.text.contains(&function.start));
            let sound = table.functions().filter(|function| !function.addresses.is_empty());
            functions.extend(sound.map(|it| Function {
                start: it.addresses.start,
                end: it.addresses.end,
                origin: Origin::Go(it),
            }));
        }
        functions.sort_by_key(|function| function.start);
        // In a damaged section a gap may be a lost entry, and frame pointers would then skip frames.
        let uncovered = if intact { Rule::FramePointer } else { Rule::Unsupported };

        let (mut context, mut rows) = (UnwindContext::new(), Vec::new());
        let (mut covered, mut previous) = (0, None);
        for function in functions.iter().map(Some).chain([None]) {
            let start = function.map_or(ADDRESS_LIMIT, |function| function.start);
            if start < covered {
                continue;
            }
            rows.clear();
            match (function, &go) {
                (Some(function @ Function { origin: Origin::Entry(offset), .. }), _) => {
                    frames.rows(function, *offset, &mut context, &mut rows)
                }
                (Some(Function { origin: Origin::Go(function), .. }), Some((_, table))) => {
                    x86_64::go_rows(function, table, &mut rows)
                }
                _ => {}
            }
            let gap =
                Gap { start: covered, end: start, before: previous, after: rows.first().map(|row| row.rule) };
            for row in self.gap_rows(&gap, uncovered).into_iter().flatten().chain(rows.iter().copied()) {
                if previous.replace(row.rule) != Some(row.rule) {
                    emit(row);
                }
            }
            covered = function.map_or(ADDRESS_LIMIT, |function| function.end);
        }
    }

    fn gap_rows(&self, gap: &Gap, uncovered: Rule) -> [Option<Row>; 3] {
        let row = |start, end, rule| (start < end).then_some(Row { start, rule });
        let entry = self.executable.elf.entry.0;
        if (gap.start..gap.end).contains(&entry)
            && let Some(len) = x86_64::entry_stub_len(&self.code(entry, x86_64::ENTRY_STUB_BYTES))
        {
            let stub_end = gap.end.min(entry + len);
            let stub = row(entry, stub_end, Rule::Outermost);
            return [row(gap.start, entry, uncovered), stub, row(stub_end, gap.end, uncovered)];
        }
        let rule = match (gap.end - gap.start, gap.before, gap.after) {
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

/// Addresses that no entry covers, and the rules on either side.
struct Gap {
    start: u64,
    end: u64,
    before: Option<Rule>,
    after: Option<Rule>,
}
