//! Finds the method at an address, by the runtime's own maps of its code.

use std::ops::Range;

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::ready_to_run::Image;
use crate::objects::{read_array, read_value};

const COLLECTIBLE: u32 = 1;
const CODE_HEAP: u32 = 2;
const STUBS: u32 = 4;
const MAX_SECTIONS: usize = 8192;
const BYTES_PER_NIBBLE: u64 = 32;
const BYTES_PER_WORD: u64 = 8 * BYTES_PER_NIBBLE;
const MAX_METHOD_BYTES: u64 = 4 << 20;
/// In place of a header, a block of stubs has its kind.
const LAST_KIND_OF_STUB: u64 = 15;

#[derive(Clone, Copy)]
pub(super) struct CodeMap {
    pub major: u8,
    /// A list before version 8, and then a tree.
    pub root: ProcessAddress,
}

pub(super) struct Located {
    pub extent: Range<u64>,
    /// Its `MethodDesc`. A stub has none.
    pub method: Option<ProcessAddress>,
    pub entry: u64,
    pub debug_info: Option<ProcessAddress>,
    /// Whether it can be freed.
    pub is_collectible: bool,
}

impl Located {
    pub fn stub(extent: Range<u64>) -> Self {
        Self { entry: extent.start, extent, method: None, debug_info: None, is_collectible: false }
    }
}

impl CodeMap {
    /// Gives its words.
    fn section(self, memory: &dyn Memory, address: u64) -> Option<[u64; 7]> {
        let mut next = self.root;
        if self.major < 8 {
            next = memory.pointer(next)?;
        } else {
            for shift in [49, 41, 33, 25, 17] {
                // The lowest bit marks what can be freed.
                next = ProcessAddress(memory.word(next + (address >> shift & 255) * 8)? & !1);
            }
        }
        for _ in 0..MAX_SECTIONS {
            let (section, after): ([u64; 7], _) = if self.major < 8 {
                read_value(memory, next).map(|words: [u64; 7]| (words, words[3]))?
            } else {
                let [after, _, _, section]: [u64; 4] = read_value(memory, next)?;
                (read_value(memory, ProcessAddress(section))?, after & !1)
            };
            if (section[0]..section[1]).contains(&address) {
                return Some(section);
            }
            next = ProcessAddress(after);
        }
        None
    }

    /// Each nibble of a heap's map tells where in its 32 bytes a method starts, if one does.
    fn start_in_heap(self, memory: &dyn Memory, heap: ProcessAddress, address: u64) -> Option<u64> {
        const WORDS_PER_READ: u64 = 64;
        let [base, map]: [u64; 2] = read_value(memory, heap + 32)?;
        let offset = address.checked_sub(base)?;
        let mut end = offset / BYTES_PER_WORD + 1;
        while end > offset.saturating_sub(MAX_METHOD_BYTES) / BYTES_PER_WORD {
            let first = end.saturating_sub(WORDS_PER_READ);
            let words: Vec<u32> =
                read_array(memory, ProcessAddress(map) + 4 * first, end - first, WORDS_PER_READ)?;
            for (index, word) in (first..end).rev().zip(words.into_iter().rev().map(u64::from)) {
                // From version 10, a word that lies wholly inside a method has its start.
                if self.major >= 10 && word & 15 > 8 {
                    return base.checked_add((word & !15) + ((word & 15) - 9) * 4);
                }
                let start_at = |nibble: u64| {
                    let value = (word >> (28 - 4 * nibble) & 15).checked_sub(1)?;
                    Some(index * BYTES_PER_WORD + nibble * BYTES_PER_NIBBLE + 4 * value)
                };
                if let Some(start) = (0..8).rev().filter_map(start_at).find(|start| *start <= offset) {
                    return Some(base + start);
                }
            }
            end = first;
        }
        None
    }

    fn in_heap(self, memory: &dyn Memory, heap: ProcessAddress, address: u64) -> Option<Located> {
        let start = self.start_in_heap(memory, heap, address).filter(|start| *start <= address)?;
        let header = memory.pointer(ProcessAddress(start.checked_sub(8)?))?;
        if header.0 <= LAST_KIND_OF_STUB {
            return Some(Located::stub(start..address + 1));
        }
        // The method and its handlers each have a start, an end and unwind data.
        let [debug_info, _, _, method, count]: [u64; 5] = read_value(memory, header)?;
        let last_end: u32 = read_value(memory, header + 28 + 12 * u64::from(count as u32))?;
        let extent = start..start.checked_add(last_end.checked_sub((count >> 32) as u32)?.into())?;
        let [method, debug_info] = [method, debug_info].map(|it| (it != 0).then_some(ProcessAddress(it)));
        extent.contains(&address).then_some(Located {
            extent,
            method,
            entry: start,
            debug_info,
            is_collectible: false,
        })
    }

    /// `image` gives the precompiled code of a module that lies at some addresses.
    pub fn locate(
        self,
        memory: &dyn Memory,
        address: u64,
        image: impl FnOnce(ProcessAddress, Range<u64>) -> Option<Image>,
    ) -> Option<Located> {
        let section = self.section(memory, address)?;
        let [flags, module, heap] = if self.major < 8 { [5, 6, 6] } else { [2, 4, 5] }.map(|at| section[at]);
        let found = match flags as u32 {
            flags if flags & CODE_HEAP != 0 => self.in_heap(memory, ProcessAddress(heap), address)?,
            flags if flags & STUBS != 0 && self.major >= 8 => Located::stub(section[0]..section[1]),
            _ => image(ProcessAddress(module), section[0]..section[1])?.locate(memory, address)?,
        };
        Some(Located { is_collectible: flags as u32 & COLLECTIBLE != 0, ..found })
    }
}
