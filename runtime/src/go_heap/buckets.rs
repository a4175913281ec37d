//! A bucket counts the sampled allocations and frees of one stack and size.

use profcol_abi::ListLayout;
use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use crate::objects::{read_array, read_value};

pub(super) const MAX_BUCKETS: usize = 65_536;
const MAX_LIST_BYTES: usize = 16 << 20;
/// Above the most that `GODEBUG=profstackdepth` allows.
const MAX_DEPTH: u64 = 1100;

// Words of a bucket's header. Its stack follows, and then its cycles.
const NEXT: usize = 1;
const KIND: usize = 2;
const SIZE: usize = 4;
const DEPTH: usize = 5;
const HEADER_WORDS: usize = 6;
const KIND_OF_MEMORY: u64 = 1;
/// The first has the counts as of the last collection. The others have what has happened since.
const CYCLES: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// Each cycle starts with its allocations and its frees.
    cycle_words: usize,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Bucket {
    /// Return addresses, innermost first.
    pub stack: Box<[u64]>,
    pub size: u64,
    pub allocations: u64,
    pub not_freed: u64,
    pub live_at_last_collection: u64,
    pub has_been_collected: bool,
}

pub(super) struct Reading {
    pub rate: u64,
    /// By their addresses.
    pub buckets: Vec<(u64, Bucket)>,
    pub is_whole: bool,
}

impl Shape {
    pub fn of(minor_version: u32) -> Option<Self> {
        match minor_version {
            18..=26 => Some(Self { cycle_words: 4 }),
            27 => Some(Self { cycle_words: 2 }),
            _ => None,
        }
    }

    fn fixed_words(self) -> usize {
        HEADER_WORDS + CYCLES * self.cycle_words
    }

    pub fn list(self, head: ProcessAddress, rate: ProcessAddress) -> ListLayout {
        ListLayout {
            head: head.0,
            lone_word: rate.0,
            next_offset: 8 * NEXT as u16,
            length_offset: 8 * DEPTH as u16,
            fixed_bytes: 8 * self.fixed_words() as u32,
        }
    }

    pub fn parse(self, bytes: &[u8]) -> Option<Bucket> {
        let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
        let (header, rest) = words.split_first_chunk::<HEADER_WORDS>()?;
        let (stack, cycles) = rest.split_at_checked(header[DEPTH] as usize)?;
        (header[KIND] == KIND_OF_MEMORY && header[SIZE] > 0 && cycles.len() == CYCLES * self.cycle_words)
            .then_some(())?;
        let sum =
            |field| cycles.chunks(self.cycle_words).map(|cycle| cycle[field]).fold(0, u64::saturating_add);
        Some(Bucket {
            stack: stack.into(),
            size: header[SIZE],
            allocations: sum(0),
            not_freed: sum(0).saturating_sub(sum(1)),
            live_at_last_collection: cycles[0].saturating_sub(cycles[1]),
            has_been_collected: cycles[0] != 0,
        })
    }

    pub fn read_list(self, memory: &dyn Memory, list: ListLayout) -> Option<Reading> {
        let (mut address, mut found, mut bytes_read) =
            (memory.pointer(ProcessAddress(list.head))?, Vec::new(), 0);
        while address.0 != 0 && found.len() < MAX_BUCKETS && bytes_read < MAX_LIST_BYTES {
            let header: [u64; HEADER_WORDS] = read_value(memory, address)?;
            let words = Some(header[DEPTH]).filter(|depth| *depth <= MAX_DEPTH)? + self.fixed_words() as u64;
            let bytes = read_array(memory, address, 8 * words, u64::MAX)?;
            found.push((address.0, self.parse(&bytes)?));
            (address, bytes_read) = (ProcessAddress(header[NEXT]), bytes_read + bytes.len());
        }
        Some(Reading {
            rate: memory.word(ProcessAddress(list.lone_word))?,
            buckets: found,
            is_whole: address.0 == 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_adds_up_its_cycles_and_a_cyclic_list_ends() {
        let shape = Shape::of(27).unwrap();
        let words: [u64; 18] = [16, 4096, 0, 16, 1, 0, 64, 2, 0x11, 0x22, 10, 4, 3, 0, 0, 5, 2, 0];
        let memory: Vec<u8> = bytemuck::cast_slice(&words).to_vec();
        let Reading { rate, buckets: found, is_whole } =
            shape.read_list(&memory, shape.list(ProcessAddress(0), ProcessAddress(8))).unwrap();
        assert_eq!((rate, found.len(), is_whole), (4096, MAX_BUCKETS, false));
        let expected = Bucket {
            stack: [0x11, 0x22].into(),
            size: 64,
            allocations: 15,
            not_freed: 6,
            live_at_last_collection: 6,
            has_been_collected: true,
        };
        assert_eq!(found[0], (16, expected));
    }
}
