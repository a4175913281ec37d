//! Many small reads of a large table, through a few cached blocks.

use std::cell::RefCell;

use crate::{Contents, FileOffset};

const BLOCK_BYTES: u64 = 8 << 10;
/// So that no number lies across two blocks.
const OVERLAP: u64 = 3;
const BLOCKS: usize = 64;
const MAX_TEXT_BYTES: usize = 16 << 10;

pub struct Blocks<'a> {
    contents: &'a Contents,
    /// Each block has one place, by its number.
    blocks: RefCell<[(u64, Vec<u8>); BLOCKS]>,
}

impl<'a> Blocks<'a> {
    pub fn new(contents: &'a Contents) -> Self {
        Self { contents, blocks: RefCell::new(std::array::from_fn(|_| (u64::MAX, Vec::new()))) }
    }

    /// Gives `read` the rest of the block from `offset`.
    #[inline]
    fn with<T>(&self, offset: u64, read: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        let number = offset / BLOCK_BYTES;
        let block = &mut self.blocks.borrow_mut()[number as usize % BLOCKS];
        if block.0 != number {
            *block = (
                number,
                self.contents.read_at_most(FileOffset(number * BLOCK_BYTES), BLOCK_BYTES + OVERLAP).ok()?,
            );
        }
        read(block.1.get((offset % BLOCK_BYTES) as usize..)?)
    }

    #[inline]
    pub(crate) fn byte(&self, offset: u64) -> Option<u8> {
        self.with(offset, |bytes| bytes.first().copied())
    }

    pub fn u32(&self, offset: u64) -> Option<u32> {
        self.with(offset, |bytes| bytes.first_chunk().copied().map(u32::from_le_bytes))
    }

    pub fn append(&self, offset: u64, len: usize, bytes: &mut Vec<u8>) -> Option<()> {
        let (start, end) = (bytes.len(), bytes.len() + len);
        while bytes.len() < end {
            self.with(offset.checked_add((bytes.len() - start) as u64)?, |run| {
                (!run.is_empty()).then(|| bytes.extend_from_slice(&run[..run.len().min(end - bytes.len())]))
            })?;
        }
        Some(())
    }

    pub(crate) fn varint(&self, offset: &mut u64) -> Option<u32> {
        let mut value = 0;
        for shift in [0, 7, 14, 21, 28] {
            let byte = self.byte(*offset)?;
            *offset += 1;
            value |= u32::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    pub(crate) fn until_zero(&self, offset: u64) -> impl Iterator<Item = u8> {
        (offset..).map_while(|at| self.byte(at).filter(|byte| *byte != 0)).take(MAX_TEXT_BYTES)
    }

    pub(crate) fn text(&self, offset: u64) -> Option<String> {
        let bytes: Vec<_> = self.until_zero(offset).collect();
        (!bytes.is_empty()).then(|| String::from_utf8_lossy(&bytes).into_owned())
    }
}
