//! Reads the name and the lines of a method or a block.

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::abi::{
    RUBY_BODY, RUBY_BYTECODE, RUBY_CALLED_ID, RUBY_FIRST_LINE, RUBY_LABEL, RUBY_OWNER, RUBY_PATH,
};
use super::objects::Heap;
use crate::interpreted::{Code, Key, Language, line_table};
use crate::objects::{mix, read_array, read_value};

const DEFINITION: u64 = 16;
const ORIGINAL_ID: u64 = 32;
const BASE_LABEL: usize = 72;
const MAX_BYTECODE_WORDS: u64 = 1 << 20;
/// The table of ranks starts with six words of nine ranks, and goes on in blocks of ten words.
const FIRST_RANKS: u64 = 54;
const POSITIONS_PER_BLOCK: u64 = 512;

#[derive(Clone)]
pub(super) struct Ruby {
    pub version: [u8; 2],
    pub name_lists: Vec<ProcessAddress>,
    pub last_operator: u64,
}

/// How many entries of the table of lines start at or before a position.
fn rank(table: &[u64], position: u64) -> Option<u64> {
    let Some(beyond) = position.checked_sub(FIRST_RANKS) else {
        return Some(table.get(position as usize / 9)? >> (position % 9 * 7) & 0x7f);
    };
    let (block, bit) = (
        table.get(6 + (beyond / POSITIONS_PER_BLOCK) as usize * 10..)?.first_chunk::<10>()?,
        beyond % POSITIONS_PER_BLOCK,
    );
    let in_earlier_words = (bit / 64).checked_sub(1).map_or(0, |word| block[1] >> (9 * word) & 0x1ff);
    Some(
        u64::from(block[0] as u32)
            + in_earlier_words
            + u64::from((block[2 + bit as usize / 64] << (63 - bit % 64)).count_ones()),
    )
}

impl Ruby {
    /// By the position after an instruction, which is where a frame's pc is.
    fn lines(&self, memory: &dyn Memory, body: ProcessAddress, words: u64) -> Option<Box<[u8]>> {
        let [entries, _, count, ranks]: [u64; 4] =
            read_value(memory, body + if self.version == [3, 1] { 120 } else { 112 })?;
        let entries: Vec<[u32; 3]> =
            read_array(memory, ProcessAddress(entries), (count as u32).into(), MAX_BYTECODE_WORDS)?;
        if entries.len() == 1 {
            return Some(line_table([[0, entries[0][0]]]));
        }
        let blocks = Some(words)
            .filter(|it| *it <= MAX_BYTECODE_WORDS)?
            .saturating_sub(FIRST_RANKS)
            .div_ceil(POSITIONS_PER_BLOCK);
        let table: Vec<u64> = read_array(
            memory,
            ProcessAddress(ranks),
            words.min(FIRST_RANKS).div_ceil(9) + 10 * blocks,
            u64::MAX,
        )?;
        let line_at = |position: u64| {
            Some([position as u32 + 1, entries.get(rank(&table, position)?.checked_sub(1)? as usize)?[0]])
        };
        Some(line_table((0..words).filter_map(line_at).filter(|[_, line]| *line as i32 > 0)))
    }
}

impl Language for Ruby {
    const KIND: &'static str = "ruby";
    const UNKNOWN: &'static str = "[unknown Ruby code]";

    /// Each call of a bound method has a new entry, as in Sinatra's routes. The check has its name and its class.
    fn address(key: Key) -> u64 {
        if key.object == 0 { key.owner } else { key.object }
    }

    fn read(&self, memory: &dyn Memory, key: Key) -> Option<Code> {
        let (heap, entry) = (Heap { ruby: self, memory }, ProcessAddress(key.owner));
        let (mut hash, mut qualifier, mut method) = (0, None, None);
        if key.owner != 0 {
            let [id, class] = [RUBY_CALLED_ID, RUBY_OWNER].map(|offset| memory.word(entry + offset as u64));
            (hash, qualifier) = (mix(mix(0, id?), class?), heap.qualifier(ProcessAddress(class?)));
            method = heap.name(memory.word(memory.pointer(entry + DEFINITION)? + ORIGINAL_ID)?);
        }
        let qualifier = qualifier.unwrap_or_default();
        if key.object == 0 {
            let name = qualifier + &method?;
            return (hash as u32 == key.check).then(|| Code {
                name,
                file: "<cfunc>".to_owned(),
                ..Code::default()
            });
        }
        let address = memory.pointer(ProcessAddress(key.object) + RUBY_BODY as u64)?;
        let body: [u64; RUBY_FIRST_LINE / 8 + 1] = read_value(memory, address)?;
        let (field, first_line) =
            (|offset: usize| ProcessAddress(body[offset / 8]), body[RUBY_FIRST_LINE / 8] as u32);
        let parts = [0, RUBY_BYTECODE, RUBY_PATH, RUBY_LABEL].map(|offset| field(offset).0);
        (mix(parts.into_iter().fold(hash, mix), first_line.into()) as u32 == key.check).then_some(())?;

        let (label, base) = (heap.string(field(RUBY_LABEL))?, heap.string(field(BASE_LABEL))?);
        let code = Code {
            // A label is its base after something like `block in`.
            name: match label.strip_suffix(&base).filter(|_| key.owner != 0) {
                Some(kind) => format!("{kind}{qualifier}{}", method.unwrap_or(base)),
                None => label,
            },
            file: heap.string(field(RUBY_PATH)).or_else(|| heap.string(heap.item(field(RUBY_PATH), 0)?))?,
            first_line: if self.version == [3, 1] { first_line >> 1 } else { first_line },
            lines: self.lines(memory, address, body[0] >> 32).unwrap_or_else(|| line_table([])),
        };
        // It may have been freed while its parts were read.
        (memory.pointer(ProcessAddress(key.object) + RUBY_BODY as u64)? == address
            && read_value(memory, address) == Some(body))
        .then_some(code)
    }
}
