//! Precompiled code. The runtime notes the method of each entry point that it hands out, also of generic ones.

use std::ops::Range;

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::code::Located;
use crate::objects::{partition_point, read_array, read_value};

const SIGNATURE: [u8; 4] = *b"RTR\0";
const FUNCTIONS_SECTION: u32 = 102;
const FUNCTION_BYTES: u64 = 12;
const MAX_SECTIONS: u64 = 256;
const MAX_HANDLERS: usize = 256;
/// So much of a module, and of what it knows of its image, is searched. Each version has other offsets.
const MODULE_WORDS: u64 = 192;
const INFO_WORDS: u64 = 96;
const BUCKET_BYTES: u64 = 64;
const MAX_PROBES: u64 = 64;
const HAS_COLLIDED: u64 = 1 << 63;

#[derive(Clone, Copy)]
pub(super) struct Image {
    base: u64,
    info: ProcessAddress,
    functions: ProcessAddress,
    function_count: u64,
}

/// In a `PtrHashMap`, whose first bucket has the number of the others.
fn look_up(memory: &dyn Memory, buckets: ProcessAddress, count: u64, key: u64) -> Option<ProcessAddress> {
    let (seed, step) = ((key >> 2) as u32, 1 + ((key >> 5) as u32).wrapping_add(1) % (count - 1) as u32);
    for probe in 0..MAX_PROBES as u32 {
        let position = u64::from(seed.wrapping_add(probe.wrapping_mul(step))) % count;
        let [keys, values]: [[u64; 4]; 2] = read_value(memory, buckets + BUCKET_BYTES * (1 + position))?;
        if let Some(slot) = keys.iter().position(|it| *it == key) {
            return Some(ProcessAddress(values[slot] << 1));
        }
        (values[0] & HAS_COLLIDED != 0).then_some(())?;
    }
    None
}

impl Image {
    pub fn of(memory: &dyn Memory, module: ProcessAddress, addresses: Range<u64>) -> Option<Self> {
        let header_in = |info: ProcessAddress| {
            let words: [u64; 6] =
                read_value(memory, info).filter(|words: &[u64; 6]| words.contains(&module.0))?;
            let inside = words.into_iter().filter(|it| addresses.contains(it)).map(ProcessAddress);
            Some((info, { inside }.find(|it| read_value(memory, *it) == Some(SIGNATURE))?))
        };
        let fields = (0..MODULE_WORDS).map_while(|at| memory.pointer(module + 8 * at));
        let (info, header) = fields.filter(|it| it.0 >> 16 != 0 && *it != module).find_map(header_in)?;
        let count = read_value::<u32>(memory, header + 12)?.into();
        let sections: Vec<[u32; 3]> = read_array(memory, header + 16, count, MAX_SECTIONS)?;
        let [_, offset, bytes] = sections.into_iter().find(|[kind, ..]| *kind == FUNCTIONS_SECTION)?;
        let functions = ProcessAddress(addresses.start) + offset.into();
        Some(Self {
            base: addresses.start,
            info,
            functions,
            function_count: u64::from(bytes) / FUNCTION_BYTES,
        })
    }

    /// All that can be the map from entry points. Only the right one has such a key.
    fn maps(self, memory: &dyn Memory) -> Option<Vec<(ProcessAddress, u64)>> {
        let fields: Vec<u64> = read_array(memory, self.info, INFO_WORDS, INFO_WORDS)?;
        let pointers = fields.into_iter().filter(|it| it >> 16 != 0 && it % 8 == 0).map(ProcessAddress);
        let with_count = |buckets| {
            Some((buckets, memory.word(buckets).filter(|it| it % 2 == 1 && (3..1 << 24).contains(it))?))
        };
        Some(pointers.filter_map(with_count).collect())
    }

    pub fn locate(self, memory: &dyn Memory, address: u64) -> Option<Located> {
        let extent_of = |index: u64| {
            let [start, end]: [u32; 2] = read_value(memory, self.functions + index * FUNCTION_BYTES)?;
            Some(self.base.checked_add(start.into())?..self.base.checked_add(end.into())?)
        };
        let reached = partition_point(self.function_count, |index| Some(extent_of(index)?.start <= address))?;
        let Some(extent) = reached.checked_sub(1).and_then(extent_of).filter(|it| it.contains(&address))
        else {
            return Some(Located::stub(address..address + 1));
        };
        // A handler of exceptions follows its method.
        let (maps, starts) = (self.maps(memory)?, (0..reached).rev().take(MAX_HANDLERS).map_while(extent_of));
        let method_at =
            |entry| maps.iter().find_map(|(buckets, count)| look_up(memory, *buckets, *count, entry));
        let (method, entry) = { starts }.find_map(|it| Some((method_at(it.start)?, it.start)))?;
        Some(Located { method: Some(method), entry, ..Located::stub(extent) })
    }
}
