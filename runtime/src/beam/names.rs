//! Reads the name and the lines of an Erlang function.

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::abi::{BEAM_NAME, BEAM_RANGES_BYTES, BeamLayout};
use crate::interpreted::{Code, Key, Language, line_table};
use crate::objects::{MAX_NAME_BYTES, mix, partition_point, read_array, read_text, read_value};

const LINES_IN_MODULE: u64 = 72;
const SEGMENTS_IN_TABLE: u64 = 120;
const ATOMS_PER_SEGMENT: u64 = 1024;
const MAX_LINES: u64 = 1 << 20;
/// The header of a binary whose bytes are elsewhere.
const SUB_BINARY: u64 = 0x124;

#[derive(Clone, Copy)]
pub(super) struct Erlang {
    pub release: u8,
    pub atoms: ProcessAddress,
    pub layout: BeamLayout,
}

/// `beam_check` in `step.h`.
fn check_of(name: [u64; 3]) -> u32 {
    name.into_iter().fold(0, mix) as u32
}

/// A list of characters.
fn string(memory: &dyn Memory, mut list: u64) -> Option<String> {
    let mut text = String::new();
    while list & 3 == 1 && text.len() < MAX_NAME_BYTES as usize {
        let [head, tail]: [u64; 2] = read_value(memory, ProcessAddress(list - 1))?;
        text.push(char::from_u32((head >> 4) as u32)?);
        list = tail;
    }
    Some(text)
}

impl Erlang {
    fn atom(&self, memory: &dyn Memory, term: u64) -> Option<String> {
        let index = Some(term >> 6).filter(|_| term & 0x3f == 0xb)?;
        let segment = memory
            .pointer(memory.pointer(self.atoms + SEGMENTS_IN_TABLE)? + index / ATOMS_PER_SEGMENT * 8)?;
        let [length, name]: [u64; 2] =
            read_value(memory, memory.pointer(segment + index % ATOMS_PER_SEGMENT * 8)? + 24)?;
        let binary = ProcessAddress(name & !3);
        let text = match self.release {
            ..28 => ProcessAddress(name),
            _ if memory.word(binary)? == SUB_BINARY => ProcessAddress(memory.word(binary + 8)? & !3),
            _ => binary + 16,
        };
        read_text(memory, text, length & 0xffff)
    }

    /// With the file of the first line. Lines of other files are those of macros.
    fn lines(&self, memory: &dyn Memory, function: u64) -> Option<(String, Vec<[u32; 2]>)> {
        let last_before = |table: ProcessAddress, count: u64, entry_bytes: u64| {
            partition_point(count, |at| Some(memory.word(table + at.checked_mul(entry_bytes)?)? <= function))?
                .checked_sub(1)
        };
        let list = BEAM_RANGES_BYTES as u64 * (memory.word(ProcessAddress(self.layout.code_index))? & 3);
        let [modules, count]: [u64; 2] = read_value(memory, ProcessAddress(self.layout.ranges) + list)?;
        let module = memory
            .pointer(ProcessAddress(modules) + 16 * last_before(ProcessAddress(modules), count, 16)?)?;
        let index = last_before(module + self.layout.functions_in_module.into(), memory.word(module)?, 8)?;

        let table = memory.pointer(module + LINES_IN_MODULE)?;
        let [files, entry_bytes, entries, all]: [u64; 4] = read_value(memory, table)?;
        let [first, end]: [u64; 2] = read_value(memory, table + 24 + index.checked_mul(8)?)?;
        let (skipped, count) = (first.checked_sub(all)? / 8, end.checked_sub(first)? / 8);
        let starts: Vec<u64> = read_array(memory, ProcessAddress(first), count, MAX_LINES)?;
        let places: Vec<u32> = if entry_bytes as u32 == 2 {
            read_array::<u16>(memory, ProcessAddress(entries) + 2 * skipped, count, MAX_LINES)?
                .into_iter()
                .map(u32::from)
                .collect()
        } else {
            read_array(memory, ProcessAddress(entries) + 4 * skipped, count, MAX_LINES)?
        };
        let file = places.iter().find(|it| **it != 0)? >> 24;
        let rows = starts.into_iter().zip(places).filter(|(_, place)| *place != 0 && place >> 24 == file);
        let rows = rows.map(|(start, place)| [start.saturating_sub(function) as u32, place & 0xff_ffff]);
        Some((string(memory, memory.word(ProcessAddress(files) + 8 * u64::from(file))?)?, rows.collect()))
    }
}

impl Language for Erlang {
    const KIND: &'static str = "beam";
    const UNKNOWN: &'static str = "[unknown Erlang code]";

    fn read(&self, memory: &dyn Memory, key: Key) -> Option<Code> {
        let current = || {
            read_value(memory, ProcessAddress(key.object) + BEAM_NAME as u64)
                .filter(|it| check_of(*it) == key.check)
        };
        let [module, function, arity] = current()?;
        let (module, function) = (self.atom(memory, module)?, self.atom(memory, function)?);
        let (file, rows) = self.lines(memory, key.object).unwrap_or_default();
        current()?;
        Some(Code {
            name: match module.strip_prefix("Elixir.") {
                Some(module) => format!("{module}.{function}/{arity}"),
                None => format!("{module}:{function}/{arity}"),
            },
            file,
            first_line: rows.first().map_or(0, |[_, line]| *line),
            lines: line_table(rows),
        })
    }
}
