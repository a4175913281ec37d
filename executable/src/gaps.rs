//! Code that `.eh_frame` does not describe.

use std::ops::Range;

use object::elf::PT_GNU_EH_FRAME;

use crate::{Elf, ElfAddress, FileOffset};

const MAX_INDEX_BYTES: u64 = 16 << 20;
/// Version 1, with the encodings that linkers use: 4 bytes each, and the table's relative to the header.
const USUAL_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
const HEADER_BYTES: usize = 12;
/// An entry has its length, its CIE and the function's start before the function's size.
const SIZE_IN_ENTRY: u64 = 12;

impl Elf {
    /// From the end of one function in `.text` to the start of the next, where the starts are furthest apart.
    pub fn widest_gap_between_functions(&self) -> Option<Range<ElfAddress>> {
        let (index, text) =
            (self.segments.iter().find(|it| it.kind == PT_GNU_EH_FRAME)?, self.section(".text")?);
        let bytes = self.contents.read(index.offset, index.file_size, MAX_INDEX_BYTES).ok()?;
        let (entries, _) =
            bytes.get(HEADER_BYTES..).filter(|_| bytes.starts_with(&USUAL_HEADER))?.as_chunks::<8>();
        let address = |entry: &[u8; 8], at: usize| {
            index.address.0.wrapping_add_signed(i32::from_le_bytes(entry.as_chunks().0[at]).into())
        };
        let in_text = |entry| address(entry, 0).wrapping_sub(text.address.0) < text.size;
        let pairs = entries.windows(2).filter(|pair| pair.iter().all(in_text));
        let widest = pairs.max_by_key(|pair| address(&pair[1], 0).saturating_sub(address(&pair[0], 0)))?;
        let FileOffset(entry) = self.locate(ElfAddress(address(&widest[0], 1)))?.0;
        let size = self.contents.read(FileOffset(entry.checked_add(SIZE_IN_ENTRY)?), 4, 4).ok()?;
        let start = address(&widest[0], 0).checked_add(u32::from_le_bytes(size.try_into().ok()?).into())?;
        Some(ElfAddress(start)..ElfAddress(address(&widest[1], 0)))
    }
}
