//! Functions and their rows from `.eh_frame` or `.debug_frame`.

use gimli::{
    BaseAddresses, CieOrFde, CommonInformationEntry, DebugFrame, EhFrame, LittleEndian, UnwindContext,
    UnwindExpression, UnwindSection,
};
use profcol_abi::RuleKind;

use crate::architecture::{Architecture, Bytes};
use crate::row::{Described, Function, MAX_ROWS, Row};

/// Real entries are a few dozen bytes. Each function runs its entry's instructions again.
const MAX_COMMON_ENTRY_BYTES: usize = 1024;

pub(crate) struct Frames<'a, S: UnwindSection<Bytes<'a>>> {
    architecture: &'static dyn Architecture,
    section: S,
    bases: BaseAddresses,
    last_common: Option<(S::Offset, CommonInformationEntry<Bytes<'a>>)>,
    /// In a damaged section a gap may be a lost entry.
    pub is_damaged: bool,
}

impl<'a> Frames<'a, EhFrame<Bytes<'a>>> {
    pub fn of_eh_frame(architecture: &'static dyn Architecture, bytes: &'a [u8], address: u64) -> Self {
        let mut section = EhFrame::new(bytes, LittleEndian);
        section.set_vendor(architecture.dwarf_vendor());
        Self::new(architecture, section, address)
    }
}

impl<'a> Frames<'a, DebugFrame<Bytes<'a>>> {
    pub fn of_debug_frame(architecture: &'static dyn Architecture, bytes: &'a [u8]) -> Self {
        let mut section = DebugFrame::new(bytes, LittleEndian);
        section.set_vendor(architecture.dwarf_vendor());
        Self::new(architecture, section, 0)
    }
}

impl<'a, S: UnwindSection<Bytes<'a>>> Frames<'a, S> {
    fn new(architecture: &'static dyn Architecture, section: S, address: u64) -> Self {
        let bases = BaseAddresses::default().set_eh_frame(address);
        Self { architecture, section, bases, last_common: None, is_damaged: false }
    }

    fn common(
        last: &mut Option<(S::Offset, CommonInformationEntry<Bytes<'a>>)>,
        section: &S,
        bases: &BaseAddresses,
        offset: S::Offset,
    ) -> gimli::Result<CommonInformationEntry<Bytes<'a>>> {
        if let Some((_, entry)) = last.as_ref().filter(|(at, _)| *at == offset) {
            return Ok(entry.clone());
        }
        let entry = section.cie_from_offset(bases, offset)?;
        if entry.entry_len() > MAX_COMMON_ENTRY_BYTES {
            return Err(gimli::Error::UnsupportedOffset);
        }
        Ok(last.insert((offset, entry)).1.clone())
    }

    /// Each has its entry's offset as its `position`.
    pub fn functions(&mut self, most: usize) -> Vec<Function> {
        let Self { section, bases, last_common, is_damaged, .. } = self;
        let (mut entries, mut functions) = (section.entries(bases), Vec::new());
        while let Some(entry) = entries.next().inspect_err(|_| *is_damaged = true).ok().flatten() {
            let CieOrFde::Fde(partial) = entry else { continue };
            match partial.parse(|section, bases, offset| Self::common(last_common, section, bases, offset)) {
                Ok(entry) if functions.len() < most => functions.push(Function {
                    start: entry.initial_address(),
                    end: entry.end_address(),
                    position: entry.offset(),
                }),
                _ => *is_damaged = true,
            }
        }
        functions
    }

    /// From an instruction that cannot be read, the rest of the function is unsupported.
    pub fn describe(&mut self, position: usize, context: &mut UnwindContext<usize>) -> Option<Described> {
        let Self { architecture, section, bases, last_common, .. } = self;
        let common = |section: &S, bases: &_, offset| Self::common(last_common, section, bases, offset);
        let entry = section.fde_from_offset(bases, position.into(), common).ok()?;
        let (function, mut rows) = (entry.initial_address()..entry.end_address(), Vec::with_capacity(16));
        let mut covered = function.start;
        let mut evaluate = || -> gimli::Result<()> {
            if entry.is_signal_trampoline() {
                rows.push(Row { start: covered, rule: RuleKind::Signal.into() });
                return Ok(());
            }
            let expressions = |it: &UnwindExpression<usize>| Some(it.get(&*section).ok()?.0);
            let mut table = entry.rows(&*section, bases, context)?;
            while let Some(row) = table.next_row()? {
                if rows.len() == MAX_ROWS {
                    return Err(gimli::Error::TooManyRegisterRules);
                }
                if row.start_address() == covered && covered < row.end_address().min(function.end) {
                    rows.push(Row {
                        start: covered,
                        rule: architecture
                            .rule_for_dwarf(row, &expressions)
                            .unwrap_or(RuleKind::Unsupported.into()),
                    });
                    covered = row.end_address();
                }
            }
            Ok(())
        };
        if evaluate().is_err() && covered < function.end {
            rows.push(Row { start: covered, rule: RuleKind::Unsupported.into() });
        }
        Some(Described { addresses: function, rows })
    }
}
