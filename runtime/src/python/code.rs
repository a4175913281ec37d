//! Reads a code object out of a process.

use profcol_process::{Buffered, Memory};
use profcol_sys::ProcessAddress;

use super::abi::PythonStyle;
use super::layout::Layout;
use super::lines;
use crate::cache;
use crate::interpreted::{Code, Key, Language};
use crate::objects::mix;

const CODE_BYTES: usize = 160;
const MAX_CHARACTERS: u64 = 4096;
const MAX_LINE_TABLE_BYTES: u64 = 1 << 20;

impl Language for Layout {
    const KIND: &'static str = "cpython";
    const UNKNOWN: &'static str = "[unknown Python code]";

    fn read(&self, memory: &dyn Memory, key: Key) -> Option<Code> {
        let code = read(self, memory, ProcessAddress(key.object), key.check)?;
        // 3.13 and later put a frame under `__init__`, which Python hides too.
        Some(if code.file == "__init__" { Code::default() } else { code })
    }

    fn line(&self, code: &cache::Code, position: u32) -> u32 {
        match position as i32 {
            -1 => code.function.start_line,
            position => lines::line_at(self.minor, &code.lines, code.function.start_line, position),
        }
    }
}

fn bytes(memory: &dyn Memory, address: ProcessAddress, len: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; len as usize];
    memory.read(address, &mut bytes).map(|()| bytes)
}

fn field<const N: usize>(object: &[u8], offset: u8) -> Option<[u8; N]> {
    object.get(offset.into()..)?.first_chunk().copied()
}

/// `python_text_hash` in `chain.h`.
fn text_hash(memory: &dyn Memory, string: ProcessAddress) -> Option<u64> {
    let length = memory.word(string + 16)?;
    let mut text = bytes(memory, string + 48, length.min(32))?;
    text.resize(text.len().next_multiple_of(8), 0);
    Some(
        text.as_chunks().0.iter().fold(mix(0, length), |hash, word| mix(hash, u64::from_le_bytes(*word))) | 1,
    )
}

fn string(layout: &Layout, memory: &dyn Memory, address: ProcessAddress) -> Option<String> {
    let head = bytes(memory, address, layout.ascii_data.into())?;
    let length = Some(u64::from_le_bytes(field(&head, layout.length)?)).filter(|it| *it <= MAX_CHARACTERS)?;
    let state = u32::from_le_bytes(field(&head, layout.string_state)?) >> layout.state_shift;
    let (width, is_compact, is_ascii) = (state & 7, state & 8 != 0, state & 16 != 0);
    if !is_compact || !width.is_power_of_two() {
        return None;
    }
    let start = address + if is_ascii { layout.ascii_data } else { layout.other_data }.into();
    let character = |unit: &[u8]| {
        let number = unit.iter().rev().fold(0, |number, byte| number << 8 | u32::from(*byte));
        char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    Some(bytes(memory, start, length * u64::from(width))?.chunks(width as usize).map(character).collect())
}

/// Gives nothing unless the object at `address` is still the one of which BPF took the `hash`.
fn read(layout: &Layout, memory: &dyn Memory, address: ProcessAddress, hash: u32) -> Option<Code> {
    let (unbuffered, memory) = (memory, &Buffered::new(memory));
    let (offsets, object) = (&layout.offsets, bytes(memory, address, CODE_BYTES as u64)?);
    let pointer = |offset| field(&object, offset).map(u64::from_le_bytes).map(ProcessAddress);
    let number = |offset| field(&object, offset).map(u32::from_le_bytes);
    let (file, name, lines) =
        (pointer(offsets.code_filename)?, pointer(offsets.code_name)?, pointer(offsets.code_lines)?);
    let first_line = number(offsets.code_first_line)?;
    let table_bytes = memory.word(lines + layout.length.into())?;
    let table = Some(lines + layout.bytes_data.into()).filter(|_| table_bytes <= MAX_LINE_TABLE_BYTES);
    let code = Code {
        name: string(layout, memory, name)?,
        file: string(layout, memory, file)?,
        first_line,
        lines: table.and_then(|table| bytes(memory, table, table_bytes)).unwrap_or_default().into(),
    };

    let numbers = u64::from(first_line) << 32 | u64::from(number(offsets.code_version)?);
    let shallow = [numbers, file.0, name.0, lines.0].into_iter().fold(0, mix);
    let deep = || Some(mix(mix(shallow, text_hash(memory, file)?), text_hash(memory, name)?) as u32);
    let is_same =
        shallow as u32 == hash || (offsets.style != PythonStyle::Shims as u8 && deep() == Some(hash));
    // It may have been freed while its parts were read.
    let again = bytes(unbuffered, address, CODE_BYTES as u64)?;
    let is_kept = [offsets.code_version, offsets.code_lines]
        .iter()
        .all(|at| field::<4>(&again, *at) == field(&object, *at));
    (is_same && is_kept).then_some(code)
}
