//! A read of a process's memory costs about the same for a word as for a KiB.

use std::cell::RefCell;
use std::collections::HashMap;

use profcol_sys::ProcessAddress;

use crate::Memory;

/// It divides every page size, so a block can be read wherever one of its bytes can.
const BLOCK_BYTES: usize = 1024;
const MAX_BLOCKS: usize = 256;

/// Reads each block once. It is not for a reader that looks twice to see whether something has changed.
pub struct Buffered<'a> {
    memory: &'a dyn Memory,
    blocks: RefCell<HashMap<u64, Box<[u8; BLOCK_BYTES]>>>,
}

impl<'a> Buffered<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, blocks: RefCell::default() }
    }
}

impl Memory for Buffered<'_> {
    fn read(&self, address: ProcessAddress, into: &mut [u8]) -> Option<()> {
        let (mut blocks, offset) = (self.blocks.borrow_mut(), address.0 as usize % BLOCK_BYTES);
        let start = address.0 - offset as u64;
        if offset + into.len() <= BLOCK_BYTES && !blocks.contains_key(&start) && blocks.len() < MAX_BLOCKS {
            let mut block = Box::new([0; BLOCK_BYTES]);
            blocks.extend(self.memory.read(ProcessAddress(start), &mut *block).map(|()| (start, block)));
        }
        match blocks.get(&start).and_then(|block| block.get(offset..offset + into.len())) {
            Some(bytes) => into.copy_from_slice(bytes),
            None => self.memory.read(address, into)?,
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_what_the_memory_has_also_across_blocks_and_at_its_end() {
        let memory: Vec<u8> = (0..2500u32).map(|it| (it % 251) as u8).collect();
        let buffered = Buffered::new(&memory);
        for address in (0..2510).map(ProcessAddress) {
            assert_eq!(buffered.word(address), memory.word(address));
        }
        assert_eq!(buffered.blocks.borrow().len(), 2);
    }
}
