//! Reads a script's name, and finds its lines in its source. V8 seldom has its own list of them.

use percent_encoding::percent_decode_str;

use super::heap::{Heap, Tagged, Units};

const SOURCE: u16 = 8;
const NAME: u16 = 16;
const LINE_OFFSET: u16 = 24;
/// Functions further on have no lines.
const MAX_SOURCE_UNITS: u32 = 32 << 20;
const MAX_LINES: usize = 1 << 19;

#[derive(Default)]
pub(super) struct Script {
    pub file: String,
    first_line: i32,
    /// The offset at which each line ends, as far as the source was read.
    line_ends: Vec<u32>,
    /// For a WebAssembly module, the names of its functions by their indices, in order.
    pub wasm_names: Vec<(u32, Box<str>)>,
}

#[derive(Default)]
struct LineFinder {
    ends: Vec<u32>,
    offset: u32,
    /// The offset after the last carriage return.
    after_return: u32,
}

impl LineFinder {
    fn add<Unit: Copy + Into<u16>>(&mut self, units: &[Unit]) {
        for (offset, unit) in (self.offset..).zip(units.iter().map(|unit| (*unit).into())) {
            if !matches!(unit, 0x0a | 0x0d | 0x2028 | 0x2029) {
                continue;
            }
            if unit == 0x0a && offset == self.after_return && offset > 0 {
                self.ends.pop();
            }
            if self.ends.len() == MAX_LINES {
                return;
            }
            self.ends.push(offset);
            self.after_return = if unit == 0x0d { offset + 1 } else { 0 };
        }
        self.offset += units.len() as u32;
    }
}

impl Script {
    pub fn read(heap: Heap<'_>, script: Tagged, id: i32) -> Option<Self> {
        let mut lines = LineFinder::default();
        let is_read = heap.read_string(heap.field(script, SOURCE)?, MAX_SOURCE_UNITS, |units| match units {
            Units::Narrow(units) => lines.add(units),
            Units::Wide(units) => lines.add(units),
        });
        let mut line_ends = lines.ends;
        line_ends.extend(is_read.filter(|()| line_ends.len() < MAX_LINES).map(|()| lines.offset));
        line_ends.shrink_to_fit();
        let name = heap.name(heap.field(script, NAME)?).unwrap_or_default();
        let read = Self {
            file: name
                .strip_prefix("file://")
                .map_or(name.clone(), |path| percent_decode_str(path).decode_utf8_lossy().into()),
            first_line: heap.field(script, LINE_OFFSET)?.integer()?.saturating_add(1),
            line_ends,
            wasm_names: Vec::new(),
        };
        (heap.field(script, heap.build.layout.script_id)?.integer() == Some(id)).then_some(read)
    }

    pub fn heap_bytes(&self) -> usize {
        let names = self.wasm_names.iter().map(|entry| 2 * size_of_val(entry) + entry.1.len());
        self.file.len() + size_of_val(&self.line_ends[..]) + names.sum::<usize>()
    }

    /// A function without a name gets the one that V8's stack traces give it.
    pub fn wasm_name(&self, index: u32) -> String {
        let found = self.wasm_names.binary_search_by_key(&index, |(index, _)| *index);
        found.map_or_else(|_| format!("wasm-function[{index}]"), |at| self.wasm_names[at].1.to_string())
    }

    /// It is 0 where it is not known.
    pub fn line_at(&self, offset: u32) -> u32 {
        match self.line_ends.partition_point(|end| *end < offset) {
            index if index < self.line_ends.len() => (index as u32).saturating_add_signed(self.first_line),
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_line_end_counts_once_even_across_reads() {
        let mut lines = LineFinder::default();
        lines.add(b"\na\r");
        lines.add(&"\nb\rc\u{2028}d".encode_utf16().collect::<Vec<_>>());
        assert_eq!(lines.ends, [0, 3, 5, 7]);
    }
}
