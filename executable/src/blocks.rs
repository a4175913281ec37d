//! Many small reads of a large table, through a few cached blocks.

use std::cell::RefCell;

use crate::{Contents, FileOffset};

const BLOCK_BYTES: u64 = 8 << 10;
/// So that no number lies across two blocks.
const OVERLAP: u64 = 3;
const SETS: usize = 16;
/// A table is read in several places at once, which must not push each other out.
const BLOCKS_PER_SET: usize = 4;
const MAX_TEXT_BYTES: usize = 16 << 10;

/// Blocks with their numbers. The last one used comes first.
type Set = [(u64, Vec<u8>); BLOCKS_PER_SET];

pub struct Blocks<'a> {
    contents: &'a Contents,
    /// A block's number chooses its set.
    sets: RefCell<[Set; SETS]>,
}

impl<'a> Blocks<'a> {
    pub fn new(contents: &'a Contents) -> Self {
        let empty_set = |_| std::array::from_fn(|_| (u64::MAX, Vec::new()));
        Self { contents, sets: RefCell::new(std::array::from_fn(empty_set)) }
    }

    /// Gives `read` the rest of the block from `offset`.
    #[inline]
    fn with<T>(&self, offset: u64, read: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        let number = offset / BLOCK_BYTES;
        let set = &mut self.sets.borrow_mut()[number as usize % SETS];
        if set[0].0 != number {
            self.bring_to_front(set, number)?;
        }
        read(set[0].1.get((offset % BLOCK_BYTES) as usize..)?)
    }

    #[cold]
    fn bring_to_front(&self, set: &mut Set, number: u64) -> Option<()> {
        let place = set.iter().position(|block| block.0 == number).unwrap_or(BLOCKS_PER_SET - 1);
        if set[place].0 != number {
            let bytes = self.contents.read_at_most(FileOffset(number * BLOCK_BYTES), BLOCK_BYTES + OVERLAP);
            set[place] = (number, bytes.ok()?);
        }
        set[..=place].rotate_right(1);
        Some(())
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

    pub(crate) fn starts_with(&self, offset: u64, start: &[u8]) -> bool {
        let in_one_block = self.with(offset, |run| Some(run.get(..start.len())? == start));
        in_one_block.unwrap_or_else(|| (offset..).zip(start).all(|(at, byte)| self.byte(at) == Some(*byte)))
    }

    pub(crate) fn text(&self, offset: u64) -> Option<String> {
        let until_zero = (offset..).map_while(|at| self.byte(at).filter(|byte| *byte != 0));
        let bytes: Vec<_> = until_zero.take(MAX_TEXT_BYTES).collect();
        (!bytes.is_empty()).then(|| String::from_utf8_lossy(&bytes).into_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_in_any_order_give_the_bytes_of_the_file() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..100 * BLOCK_BYTES).map(|_| random.u8(..)).collect();
        let contents = Contents::Memory(bytes.clone());
        let blocks = Blocks::new(&contents);
        for _ in 0..5000 {
            let at = (random.u64(1..100) * BLOCK_BYTES - random.u64(..12)) as usize;
            assert_eq!(blocks.u32(at as u64), bytes[at..].first_chunk().copied().map(u32::from_le_bytes));
            let mut start = bytes[at..at + 9].to_vec();
            assert!(blocks.starts_with(at as u64, &start));
            start[8] ^= 1;
            assert!(!blocks.starts_with(at as u64, &start));
        }
    }
}
