//! Which words of a frame hold pointers that are still of use, as the compiler lists them for the collector.

use std::ops::Range;

use super::table::{GoFunction, GoTable};
use crate::ElfAddress;

const MAP_INDEX_TABLE: u64 = 1;
const ARGUMENT_MAPS: u64 = 0;
const LOCAL_MAPS: u64 = 1;
const STACK_OBJECTS: u64 = 2;
const OPEN_CODED_DEFERS: u64 = 4;
/// A frame with more pointers or objects is that of generated code.
const MAX_ITEMS: u32 = 4096;
const MAX_BITS_READ: usize = 1 << 18;
/// They stop their caller wherever it is.
const INTERRUPTERS: [&str; 4] =
    ["runtime.asyncPreempt", "runtime.sigpanic", "runtime.sigreturn__sigaction", "runtime.sigreturn"];

/// Offsets count from the caller's stack pointer.
#[derive(Debug, Default)]
pub struct GoLiveness {
    pub live: Vec<i32>,
    /// Those that can point to a deferred call. They are live throughout.
    pub deferring: Vec<i32>,
    /// Variables whose address is taken. One is live while a live word points into it.
    pub objects: Vec<Range<i32>>,
    pub interrupts_caller: bool,
}

impl GoTable<'_> {
    /// The number of words that the maps describe, and those that are set in each of the `chosen`.
    fn set_in_maps(&self, function: &GoFunction, kind: u64, chosen: Range<u32>) -> Option<(i32, Vec<i32>)> {
        let maps = self.data(function, kind)?;
        let (count, bits) =
            (self.reader.u32(maps)?, self.reader.u32(maps + 4).filter(|bits| *bits <= MAX_ITEMS)?);
        let chosen = Some(chosen.start..chosen.end.min(count))
            .filter(|it| (1..=MAX_BITS_READ / bits.max(1) as usize).contains(&it.len()))?;
        let is_set = |map: u32, bit: u32| {
            let byte = self
                .reader
                .byte(maps + 8 + u64::from(map) * u64::from(bits.div_ceil(8)) + u64::from(bit / 8));
            byte.is_some_and(|byte| byte >> (bit % 8) & 1 != 0)
        };
        let set = (0..bits).filter(|bit| chosen.clone().all(|map| is_set(map, *bit)));
        Some((bits as i32, set.map(|bit| bit as i32).collect()))
    }

    /// Between calls there is no list. Only the locals count that are live at every call of a function that keeps
    /// deferred calls in its frame, and only past the first.
    pub fn liveness(&self, ElfAddress(address): ElfAddress, is_at_call: bool) -> Option<GoLiveness> {
        let arguments_at = self.program.before_arguments;
        let end_of_locals = arguments_at - 16;
        let function = self.function_at(address)?;
        let index = self.listed_value(&function, MAP_INDEX_TABLE, address).unwrap_or(0);
        if !is_at_call {
            self.data(&function, OPEN_CODED_DEFERS).filter(|_| index > 0)?;
        }
        let locals = |chosen| {
            let (words, set) = self.set_in_maps(&function, LOCAL_MAPS, chosen).unwrap_or_default();
            set.into_iter().map(|word| end_of_locals - 8 * (words - word)).collect::<Vec<_>>()
        };
        let deferring =
            self.data(&function, OPEN_CODED_DEFERS).map(|_| locals(1..u32::MAX)).unwrap_or_default();
        let live = if is_at_call {
            let at_call = index..index.saturating_add(1);
            let (_, arguments) =
                self.set_in_maps(&function, ARGUMENT_MAPS, at_call.clone()).unwrap_or_default();
            locals(at_call)
                .into_iter()
                .chain(arguments.into_iter().map(|word| arguments_at + 8 * word))
                .collect()
        } else {
            deferring.clone()
        };
        let objects = self.data(&function, STACK_OBJECTS).and_then(|list| {
            let object = |index: u32| {
                let record = list + 8 + 16 * u64::from(index);
                let (offset, bytes) = (self.reader.u32(record)? as i32, self.reader.u32(record + 4)? as i32);
                let start = offset.checked_add(if offset < 0 { end_of_locals } else { arguments_at })?;
                Some(start..start.checked_add(bytes)?)
            };
            (0..self.reader.u32(list)?.min(MAX_ITEMS)).map(object).collect()
        });
        let interrupts_caller = self.name(&function).is_some_and(|name| INTERRUPTERS.contains(&&*name));
        Some(GoLiveness { live, deferring, objects: objects.unwrap_or_default(), interrupts_caller })
    }
}
