use std::ops::Range;

use profcol_executable::{Elf, ElfAddress};

pub(crate) struct Code {
    pub start: u64,
    pub bytes: Vec<u8>,
}

impl Code {
    pub fn read(elf: &Elf, Range { start, end }: Range<u64>) -> Self {
        Self { start, bytes: code_at(elf, start, end - start) }
    }

    pub fn range(&self) -> Range<u64> {
        self.start..self.start + self.bytes.len() as u64
    }
}

/// Up to `len` bytes of code.
pub(crate) fn code_at(elf: &Elf, address: u64, len: u64) -> Vec<u8> {
    let read = |(offset, left): (_, u64)| elf.contents.read_at_most(offset, len.min(left)).ok();
    elf.locate(ElfAddress(address)).and_then(read).unwrap_or_default()
}
