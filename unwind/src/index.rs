//! A file's code in parts of about one leaf each, and where to read the rules of a part later.

use std::ops::Range;

use gimli::UnwindContext;
use profcol_abi::Rule;
use profcol_executable::{Blocks, Executable, GoTable};

use crate::architecture::Architecture;
use crate::dwarf::Frames;
use crate::functions::{Functions, Origin};
use crate::gaps::Piece;
use crate::row::{Described, Function, Row};
use crate::rows::{SMALL_GAP, for_each_row};
use crate::source::find_eh_frame;
use crate::tree::ADDRESS_LIMIT;

const FUNCTIONS_PER_PART: usize = 48;
/// What the keys of one leaf reach.
const BYTES_PER_PART: u64 = u16::MAX as u64;
const MAX_ENTRY_BYTES: u32 = 1 << 20;

/// An offset in `.eh_frame`, or from `IN_GO` and `IN_PIECES` on a position there.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Place(u32);

impl Place {
    const IN_GO: u32 = 1 << 31;
    const IN_PIECES: u32 = 3 << 30;
    /// Other origins are rare, and expensive to read again.
    const NOWHERE: Self = Self(u32::MAX);

    fn of((function, origin): &(Function, Origin)) -> Self {
        match (u32::try_from(function.position), origin) {
            (Ok(position @ ..Self::IN_GO), Origin::EhFrame) => Self(position),
            (Ok(position @ ..0x4000_0000), Origin::Go) => Self(position | Self::IN_GO),
            (Ok(position), Origin::Piece) => Self(position | Self::IN_PIECES),
            _ => Self::NOWHERE,
        }
    }
}

pub(crate) struct Index {
    /// The first address of each part, and the number of its first function.
    parts: Box<[(u64, usize)]>,
    places: Box<[Place]>,
    pieces: Box<[Piece]>,
    uncovered: Rule,
    architecture: &'static dyn Architecture,
}

impl Index {
    pub fn new(functions: &Functions<'_>) -> Self {
        let (mut parts, mut covered) = (vec![(0, 0)], 0);
        for (number, (function, _)) in functions.sorted.iter().enumerate() {
            let (start, first) = parts[parts.len() - 1];
            // A small gap's rule depends on the function after it.
            let cut = if function.start - covered < SMALL_GAP { covered } else { function.start };
            if cut > start && (number - first == FUNCTIONS_PER_PART || function.end - start > BYTES_PER_PART)
            {
                parts.push((cut, number));
            }
            covered = function.end;
        }
        let places = functions.sorted.iter().map(Place::of).collect();
        Self {
            parts: parts.into(),
            places,
            pieces: functions.gaps.pieces.as_slice().into(),
            uncovered: functions.uncovered,
            architecture: functions.architecture,
        }
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.parts) + size_of_val(&*self.places) + size_of_val(&*self.pieces)
    }

    pub fn parts(&self) -> Range<usize> {
        0..self.parts.len()
    }

    pub fn part_at(&self, address: u64) -> usize {
        self.parts.partition_point(|(start, _)| *start <= address) - 1
    }

    pub fn addresses(&self, part: usize) -> Range<u64> {
        self.parts[part].0..self.parts.get(part + 1).map_or(ADDRESS_LIMIT, |(start, _)| *start)
    }

    /// The numbers of its own, and of the one before them.
    pub fn functions(&self, part: usize) -> Range<usize> {
        self.parts[part].1.saturating_sub(1)
            ..self.parts.get(part + 1).map_or(self.places.len(), |next| next.1)
    }

    pub fn can_read_later(&self, part: usize) -> bool {
        !self.places[self.functions(part)].contains(&Place::NOWHERE)
    }

    pub fn read_rows(&self, part: usize, executable: &Executable, emit: impl FnMut(Row)) -> Option<()> {
        let elf = &executable.elf;
        let go = executable.go.as_ref().map(|program| GoTable::new(program, elf));
        let (blocks, (address, (offset, _))) = (Blocks::new(&elf.contents), find_eh_frame(elf));
        let mut context = UnwindContext::new();
        let describe = |Place(place): &Place| match place.checked_sub(Place::IN_GO) {
            Some(_) if *place >= Place::IN_PIECES => {
                let piece = &self.pieces[(place - Place::IN_PIECES) as usize];
                // Of the function before the part, a piece is too expensive to ask.
                Some(match piece.addresses.end <= self.parts[part].0 {
                    true => Described { addresses: piece.addresses.clone(), rows: Vec::new() },
                    false => piece.describe(self.architecture, elf, self.uncovered),
                })
            }
            Some(position) => self.architecture.describe_go(go.as_ref()?, elf, position as usize),
            None => {
                let place = u64::from(*place);
                read_entry(
                    self.architecture,
                    &blocks,
                    offset.0.checked_add(place)?,
                    address.0.wrapping_add(place),
                    &mut context,
                )
            }
        };
        let functions = self.places[self.functions(part)].iter().map(describe);
        for_each_row(self.architecture, elf, self.addresses(part), functions, self.uncovered, emit)
    }
}

/// Makes a small `.eh_frame` of one entry and of the common entry that it refers to.
fn read_entry(
    architecture: &'static dyn Architecture,
    blocks: &Blocks<'_>,
    offset: u64,
    address: u64,
    context: &mut UnwindContext<usize>,
) -> Option<Described> {
    let append = |offset, bytes: &mut Vec<u8>| {
        blocks.append(offset, 4 + blocks.u32(offset).filter(|len| *len <= MAX_ENTRY_BYTES)? as usize, bytes)
    };
    let (link, mut bytes) = (offset.checked_add(4)?, Vec::with_capacity(256));
    append(link.checked_sub(blocks.u32(link)?.into())?, &mut bytes)?;
    let start = bytes.len();
    append(offset, &mut bytes)?;
    bytes.get_mut(start + 4..start + 8)?.copy_from_slice(&(start as u32 + 4).to_le_bytes());

    Frames::of_eh_frame(architecture, &bytes, address.wrapping_sub(start as u64)).describe(start, context)
}

#[cfg(test)]
mod tests {
    use profcol_executable::Contents;

    use super::*;
    use crate::Source;

    #[test]
    fn the_parts_together_have_the_rows_of_the_whole() {
        for path in ["/lib/x86_64-linux-gnu/libc.so.6", "/usr/bin/python3"] {
            let file = Executable::read(Contents::Memory(std::fs::read(path).unwrap())).unwrap();
            let source = Source::read(&file, u64::MAX).unwrap();
            let mut functions = Functions::list(&source);
            let (index, mut whole, mut joined) = (Index::new(&functions), Vec::new(), Vec::new());
            let all = (0..index.places.len()).map(|number| functions.describe(number));
            for_each_row(source.architecture, &file.elf, 0..ADDRESS_LIMIT, all, index.uncovered, |row| {
                whole.push(row)
            })
            .unwrap();
            for part in index.parts() {
                index.read_rows(part, &file, |row| joined.push(row)).unwrap();
            }
            joined.dedup_by_key(|row| row.rule);
            assert!(index.parts().len() > 50 && joined == whole, "{path}");
        }
    }
}
