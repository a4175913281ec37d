//! The code that no unwind data describes. Its rules come from its instructions: at once if it is small, and else
//! piece by piece, when a walk first reaches one.

use std::ops::Range;

use object::elf::{PT_LOAD, SHT_DYNSYM, SHT_SYMTAB, STT_FUNC};
use profcol_abi::Rule;
use profcol_executable::Elf;

use crate::architecture::Architecture;
use crate::code::Code;
use crate::row::{Described, Row};

/// Less can be padding.
const MIN_GAP_BYTES: u64 = 64;
/// Less is the C runtime's stubs, which are in every file and hardly ever run.
const MIN_EAGER_BYTES: u64 = 256;
const MAX_EAGER_BYTES: u64 = 1 << 20;
const PIECE_BYTES: u64 = 32 << 10;
/// A piece is read with so much around it, in which its functions begin and end.
const MARGIN_BYTES: u64 = 128 << 10;
const MAX_PIECES: usize = 1 << 15;
const SIZES_OF_V8S_BUILTINS: Range<u64> = 256 << 10..4 << 20;

#[derive(Clone)]
pub(crate) struct Piece {
    pub addresses: Range<u64>,
    around: Range<u64>,
    /// Of the section, if a function starts there.
    starts_section: bool,
}

#[derive(Default)]
pub(crate) struct Gaps {
    pub described: Vec<Described>,
    pub pieces: Vec<Piece>,
}

impl Gaps {
    /// `gaps` are sorted.
    pub fn new(architecture: &dyn Architecture, elf: &Elf, gaps: &[Range<u64>]) -> Self {
        let gap_at = |address: u64| {
            gaps.get(gaps.partition_point(|gap| gap.end <= address)).filter(|gap| gap.start <= address)
        };
        let (mut found, mut texts) = (Self::default(), Vec::new());
        for section in elf.sections.iter().filter(|section| section.size > 0).take(256) {
            let place = section.address.0..section.address.0.saturating_add(section.size);
            let is_bare = gap_at(place.start).is_some_and(|gap| place.end <= gap.end);
            match &*section.name {
                ".text" => texts.push(place),
                ".init" | ".fini" if is_bare && section.size < MIN_EAGER_BYTES => {
                    found.pieces.push(Piece { addresses: place.clone(), around: place, starts_section: true })
                }
                name if is_bare => found.described.extend(architecture.describe_stubs(elf, name, place)),
                _ => {}
            }
        }
        if texts.is_empty() {
            let segments = elf.segments.iter().filter(|it| it.kind == PT_LOAD && it.executable).take(8);
            texts.extend(segments.map(|it| it.address.0..it.address.0.saturating_add(it.file_size)));
        }
        let parts = texts
            .iter()
            .flat_map(|text| gaps.iter().map(|gap| gap.start.max(text.start)..gap.end.min(text.end)));
        let (mut eager, mut budget) = (Vec::new(), MAX_EAGER_BYTES);
        for part in parts.filter(|part| part.end.saturating_sub(part.start) >= MIN_GAP_BYTES) {
            let (size, read) = (part.end - part.start, || Code::read(elf, part.clone()));
            if SIZES_OF_V8S_BUILTINS.contains(&size) && architecture.are_v8s_builtins(&read().bytes) {
                continue;
            }
            if (MIN_EAGER_BYTES..=budget).contains(&size) {
                budget -= size;
                eager.push(read());
            } else if size >= MIN_EAGER_BYTES || !part.contains(&elf.entry.0) {
                found.add_pieces(&part);
            }
        }
        if !eager.is_empty() {
            let symbols = [SHT_DYNSYM, SHT_SYMTAB].into_iter().flat_map(|table| elf.symbols(table));
            let starts = symbols.filter(|it| it.kind == STT_FUNC).map(|it| it.value).chain([elf.entry.0]);
            let starts: Vec<_> = starts.filter(|start| gap_at(*start).is_some()).collect();
            found.described.extend(architecture.describe_code(&eager, &starts, &(0..u64::MAX)));
        }
        found
    }

    fn add_pieces(&mut self, gap: &Range<u64>) {
        let starts =
            gap.clone().step_by(PIECE_BYTES as usize).take(MAX_PIECES.saturating_sub(self.pieces.len()));
        self.pieces.extend(starts.map(|start| {
            let end = gap.end.min(start + PIECE_BYTES);
            let around = gap.start.max(start.saturating_sub(MARGIN_BYTES))..gap.end.min(end + MARGIN_BYTES);
            Piece { addresses: start..end, around, starts_section: false }
        }));
    }
}

impl Piece {
    /// What its instructions do not tell has the rule `uncovered`.
    pub fn describe(&self, architecture: &dyn Architecture, elf: &Elf, uncovered: Rule) -> Described {
        let (Range { start, end }, code) = (self.addresses.clone(), [Code::read(elf, self.around.clone())]);
        let mut rows = vec![Row { start, rule: uncovered }];
        for function in architecture.describe_code(
            &code,
            self.starts_section.then_some(start).as_slice(),
            &self.addresses,
        ) {
            for row in
                function.rows.into_iter().chain([Row { start: function.addresses.end, rule: uncovered }])
            {
                let row = Row { start: row.start.max(start), ..row };
                rows.pop_if(|last| last.start == row.start);
                rows.extend((row.start < end).then_some(row));
            }
        }
        Described { addresses: start..end, rows }
    }
}
