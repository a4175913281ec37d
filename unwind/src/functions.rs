//! The functions of a file, from everything in it that describes them.

use std::ops::Range;

use gimli::{DebugFrame, EhFrame, UnwindContext};
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};
use profcol_abi::{Rule, RuleKind};
use profcol_executable::{Elf, GoTable};

use crate::architecture::{Architecture, Bytes};
use crate::dwarf::Frames;
use crate::gaps::Gaps;
use crate::row::{Described, Function, Row};
use crate::rows::SMALL_GAP;
use crate::sframe::SFrame;
use crate::source::Source;
use crate::tree::ADDRESS_LIMIT;

/// Where several describe a function, the first counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    /// Its callers are another task's.
    Root,
    SignalReturn,
    Go,
    EhFrame,
    DebugFrame,
    SFrame,
    /// Its rules are worked out from the instructions.
    Code,
    /// The same, once a walk reaches it.
    Piece,
}

/// A greenlet begins on top of the stack that starts it, and runs on while that is overwritten.
fn roots(elf: &Elf) -> Vec<Function> {
    const BOOTSTRAP: &str = "_ZN8greenlet12UserGreenlet15inner_bootstrap";
    let tables = elf.exported("PyInit__greenlet").into_iter().flat_map(|_| [SHT_DYNSYM, SHT_SYMTAB]);
    let found = tables.flat_map(|table| elf.symbols_starting_with(table, BOOTSTRAP));
    found
        .map(|(_, it)| Function { start: it.value, end: it.value.saturating_add(it.size), position: 0 })
        .collect()
}

pub(crate) struct Functions<'a> {
    pub architecture: &'static dyn Architecture,
    /// By address, without overlaps.
    pub sorted: Vec<(Function, Origin)>,
    /// The rule for code between them.
    pub uncovered: Rule,
    pub gaps: Gaps,
    elf: &'a Elf,
    go: Option<GoTable<'a>>,
    eh_frame: Frames<'a, EhFrame<Bytes<'a>>>,
    debug_frame: Frames<'a, DebugFrame<Bytes<'a>>>,
    sframe: Option<SFrame<'a>>,
    context: UnwindContext<usize>,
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

impl<'a> Functions<'a> {
    pub fn list(source: &'a Source<'_>) -> Self {
        let (elf, program) = (&source.executable.elf, source.executable.go.as_ref());
        let architecture = source.architecture;
        let mut eh_frame = Frames::of_eh_frame(architecture, &source.eh_frame.1, source.eh_frame.0.0);
        let mut debug_frame = Frames::of_debug_frame(architecture, &source.debug_frame);
        let sframe = SFrame::new(architecture, &source.sframe.1, source.sframe.0.0);
        let go = program.map(|program| GoTable::new(program, elf));
        let of_go = go.iter().flat_map(GoTable::functions).enumerate().map(|(position, it)| Function {
            start: it.addresses.start,
            end: it.addresses.end,
            position,
        });

        let signal_return =
            architecture.signal_return(elf).map(|Range { start, end }| Function { start, end, position: 0 });

        let mut sorted = Vec::new();
        for (origin, found) in [
            (Origin::Root, roots(elf)),
            (Origin::SignalReturn, Vec::from_iter(signal_return)),
            (Origin::Go, of_go.collect()),
            (Origin::EhFrame, eh_frame.functions(source.max_functions)),
            (Origin::DebugFrame, debug_frame.functions(source.max_functions)),
            (
                Origin::SFrame,
                sframe.as_ref().map(|it| it.functions(source.max_functions)).unwrap_or_default(),
            ),
        ] {
            // A linker leaves the entries of functions that it discarded at address 0.
            let is_sound = |it: &Function| it.start != 0 && it.start < it.end && it.end < ADDRESS_LIMIT;
            let is_own =
                |it: &Function| origin == Origin::Go || program.is_none_or(|go| !go.text.contains(&it.start));
            sorted.reserve_exact(found.len());
            sorted.extend(
                found.into_iter().filter(|it| is_sound(it) && is_own(it)).map(|function| (function, origin)),
            );
        }
        // They are nearly in order, which only the stable sort makes use of.
        sorted.sort_by_key(|(function, _)| function.start);
        let gaps = Gaps::new(architecture, elf, &gaps(&sorted));
        let described = gaps.described.iter().map(|it| (&it.addresses, Origin::Code)).enumerate();
        let pieces = gaps.pieces.iter().map(|it| (&it.addresses, Origin::Piece)).enumerate();
        sorted.reserve_exact(gaps.described.len() + gaps.pieces.len());
        sorted.extend(
            described.chain(pieces).map(|(position, (&Range { start, end }, origin))| {
                (Function { start, end, position }, origin)
            }),
        );
        sorted.sort_by_key(|(function, _)| function.start);
        let mut covered = 0;
        sorted.retain(|(function, _)| (function.start >= covered).then(|| covered = function.end).is_some());
        // Frame pointers would skip the frames of functions whose entries are lost.
        let uncovered =
            if eh_frame.is_damaged { RuleKind::Unsupported } else { RuleKind::FramePointer }.into();
        Self {
            architecture,
            sorted,
            uncovered,
            go,
            eh_frame,
            debug_frame,
            sframe,
            gaps,
            elf,
            context: UnwindContext::new(),
        }
    }

    pub fn describe(&mut self, number: usize) -> Option<Described> {
        let ((function, origin), mut rows) = (self.sorted[number], Vec::new());
        match origin {
            Origin::Go => {
                return self.architecture.describe_go(self.go.as_ref()?, self.elf, function.position);
            }
            Origin::EhFrame => return self.eh_frame.describe(function.position, &mut self.context),
            Origin::DebugFrame => return self.debug_frame.describe(function.position, &mut self.context),
            Origin::SFrame => self.sframe.as_ref()?.rows(&function, &mut rows),
            Origin::Code => rows.extend(&self.gaps.described[function.position].rows),
            Origin::Piece => {
                return Some(self.gaps.pieces[function.position].describe(
                    self.architecture,
                    self.elf,
                    self.uncovered,
                ));
            }
            Origin::Root => rows.push(Row { start: function.start, rule: RuleKind::Outermost.into() }),
            Origin::SignalReturn => rows.push(Row { start: function.start, rule: RuleKind::Signal.into() }),
        }
        Some(Described { addresses: function.start..function.end, rows })
    }
}
