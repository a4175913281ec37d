//! The values, arrays and strings of V8's heap.

use std::ops::Range;

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::build::Build;
use crate::objects::{read_array, read_value};

const INSTANCE_TYPE: u64 = 12;
const LENGTH: u64 = 8;
const ELEMENTS: u64 = 16;
const MAX_BYTE_ARRAY: u64 = 4 << 20;
/// A longer name is cut.
const MAX_NAME_UNITS: u32 = 1024;
const UNITS_PER_READ: u32 = 64 << 10;
const MAX_STRING_PARTS: usize = 4096;

/// The bits of a string's instance type.
const NOT_A_STRING: u16 = 0x80;
const REPRESENTATION: u16 = 7;
const ONE_BYTE: u16 = 8;
const UNCACHED: u16 = 0x10;
const SEQUENTIAL: u16 = 0;
const CONS: u16 = 1;
const EXTERNAL: u16 = 2;
const SLICED: u16 = 3;
const THIN: u16 = 5;

/// A small integer, or a pointer with a tag in its low bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tagged(pub u64);

impl Tagged {
    pub fn integer(self) -> Option<i32> {
        (self.0 as u32 == 0).then_some((self.0 >> 32) as i32)
    }

    /// Of a strong or a weak pointer.
    pub fn address(self) -> Option<ProcessAddress> {
        (self.0 & 5 == 1).then_some(ProcessAddress(self.0 & !3))
    }
}

/// Latin-1 or UTF-16.
pub(super) enum Units<'a> {
    Narrow(&'a [u8]),
    Wide(&'a [u16]),
}

#[derive(Clone, Copy)]
pub(super) struct Heap<'a> {
    pub build: &'a Build,
    pub memory: &'a dyn Memory,
}

impl Heap<'_> {
    pub fn field(self, object: Tagged, offset: impl Into<u64>) -> Option<Tagged> {
        self.memory.word(object.address()? + offset.into()).map(Tagged)
    }

    pub fn element(self, array: Tagged, index: impl Into<u64>) -> Option<Tagged> {
        self.field(array, ELEMENTS + 8 * index.into())
    }

    pub fn type_in_map(self, map: Tagged) -> Option<u16> {
        read_value(self.memory, map.address()? + INSTANCE_TYPE)
    }

    pub fn type_of(self, object: Tagged) -> Option<u16> {
        self.type_in_map(self.field(object, 0u16)?)
    }

    pub fn length_of(self, array: Tagged) -> Option<u32> {
        self.field(array, LENGTH)?.integer()?.try_into().ok()
    }

    pub fn bytes_of(self, array: Tagged) -> Option<Vec<u8>> {
        self.build.types.byte_arrays.contains(&Some(self.type_of(array)?)).then_some(())?;
        read_array(self.memory, array.address()? + ELEMENTS, self.length_of(array)?.into(), MAX_BYTE_ARRAY)
    }

    /// The type, the length and the two words that follow.
    fn string_head(self, string: Tagged) -> Option<(u16, u32, [Tagged; 2])> {
        let [map, hash_and_length, first, second]: [u64; 4] = read_value(self.memory, string.address()?)?;
        let kind = self.type_in_map(Tagged(map)).filter(|kind| *kind < NOT_A_STRING)?;
        Some((kind, (hash_and_length >> 32) as u32, [Tagged(first), Tagged(second)]))
    }

    /// Gives at most the first `most` units of a string to `visit`, in order.
    pub fn read_string(self, string: Tagged, most: u32, mut visit: impl FnMut(Units<'_>)) -> Option<()> {
        let mut parts: Vec<(Tagged, Range<u32>)> = vec![(string, 0..most)];
        for _ in 0..MAX_STRING_PARTS {
            let Some((string, Range { start, end })) = parts.pop() else { return Some(()) };
            let (kind, length, [first, second]) = self.string_head(string)?;
            let end = end.min(length);
            let data = match kind & REPRESENTATION {
                _ if start >= end => continue,
                SEQUENTIAL => string.address()? + ELEMENTS,
                EXTERNAL if kind & UNCACHED == 0 => ProcessAddress(second.0),
                // The resource has the address after its table of methods.
                EXTERNAL => self.memory.pointer(ProcessAddress(first.0) + 8)?,
                representation => {
                    let shift = match representation {
                        CONS => {
                            let before = self.string_head(first)?.1;
                            parts.push((second, start.saturating_sub(before)..end.saturating_sub(before)));
                            0
                        }
                        SLICED => second.integer()?.try_into().ok()?,
                        THIN => 0,
                        _ => return None,
                    };
                    parts.push((first, start.checked_add(shift)?..end.checked_add(shift)?));
                    continue;
                }
            };
            for from in (start..end).step_by(UNITS_PER_READ as usize) {
                let (count, from) = (u64::from((end - from).min(UNITS_PER_READ)), u64::from(from));
                if kind & ONE_BYTE != 0 {
                    visit(Units::Narrow(&read_array(self.memory, data + from, count, count)?));
                } else {
                    visit(Units::Wide(&read_array(self.memory, data + 2 * from, count, count)?));
                }
            }
        }
        None
    }

    /// Gives nothing for an empty string, or another value.
    pub fn name(self, string: Tagged) -> Option<String> {
        let mut all = Vec::new();
        self.read_string(string, MAX_NAME_UNITS, |units| match units {
            Units::Narrow(units) => all.extend(units.iter().map(|unit| u16::from(*unit))),
            Units::Wide(units) => all.extend(units),
        })?;
        (!all.is_empty()).then(|| String::from_utf16_lossy(&all))
    }
}
