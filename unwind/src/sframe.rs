//! Functions and their rows from `.sframe`, versions 1 to 3.

use profcol_abi::RuleKind;

use crate::architecture::Architecture;
use crate::row::{Function, MAX_ROWS, Row};

const HEADER_BYTES: usize = 28;
const STARTS_FROM_OWN_FIELD: u8 = 4;
const REPEATS: u8 = 0x10;
const IS_SIGNAL_FRAME: u8 = 0x80;

struct Head {
    /// Where they begin.
    rows: usize,
    count: usize,
    about: u8,
    is_flexible: bool,
}

pub(crate) struct SFrame<'a> {
    architecture: &'static dyn Architecture,
    bytes: &'a [u8],
    address: u64,
    /// Where the functions and the rows begin.
    parts: [usize; 2],
}

/// A little-endian number of `size` bytes, with its sign.
fn number(bytes: &[u8], at: usize, size: usize) -> Option<i64> {
    let mut word = [0; 8];
    word.get_mut(8usize.checked_sub(size)?..)?.copy_from_slice(bytes.get(at..at.checked_add(size)?)?);
    Some(i64::from_le_bytes(word) >> (64 - 8 * size))
}

fn unsigned(bytes: &[u8], at: usize, size: usize) -> Option<usize> {
    Some(number(bytes, at, size)? as usize & (usize::MAX >> (64 - 8 * size)))
}

impl<'a> SFrame<'a> {
    pub fn new(architecture: &'static dyn Architecture, bytes: &'a [u8], address: u64) -> Option<Self> {
        let [0xe2, 0xde, 1..=3, _, abi, _, _, extra, ..] = *bytes else { return None };
        let part = |field| Some(HEADER_BYTES + usize::from(extra) + unsigned(bytes, field, 4)?);
        (abi == architecture.sframe_abi()).then_some(Self {
            architecture,
            bytes,
            address,
            parts: [part(20)?, part(24)?],
        })
    }

    /// From version 3 on, most of what describes a function stands in front of its rows.
    fn head(&self, position: usize) -> Option<Head> {
        let bytes = self.bytes;
        if bytes[2] < 3 {
            let rows = self.parts[1] + unsigned(bytes, position + 8, 4)?;
            let (count, about) = (unsigned(bytes, position + 12, 4)?, *bytes.get(position + 16)?);
            return Some(Head { rows, count, about: about & !IS_SIGNAL_FRAME, is_flexible: false });
        }
        let at = self.parts[1] + unsigned(bytes, position + 12, 4)?;
        let [about, kind] = *bytes.get(at + 2..)?.first_chunk()?;
        Some(Head { rows: at + 5, count: unsigned(bytes, at, 2)?, about, is_flexible: kind & 31 != 0 })
    }

    pub fn functions(&self, most: usize) -> Vec<Function> {
        let (size, start_bytes) = [(17, 4), (20, 4), (16, 8)][usize::from(self.bytes[2]) - 1];
        let function = |index: usize| {
            let position = self.parts[0] + index * size;
            let from_field = if self.bytes[3] & STARTS_FROM_OWN_FIELD != 0 { position as u64 } else { 0 };
            let start = self.address.wrapping_add(from_field).wrapping_add_signed(number(
                self.bytes,
                position,
                start_bytes,
            )?);
            let end = start.checked_add(unsigned(self.bytes, position + start_bytes, 4)? as u64)?;
            Some((self.head(position)?, Function { start, end, position }))
        };
        // Rows that repeat describe the PLT, which has a rule of its own. Flexible ones are left to the instructions.
        let all = (0..unsigned(self.bytes, 8, 4).unwrap_or(0).min(most)).map_while(function);
        all.filter(|(head, _)| head.about & REPEATS == 0 && !head.is_flexible)
            .map(|(_, function)| function)
            .collect()
    }

    pub fn rows(&self, function: &Function, rows: &mut Vec<Row>) {
        if self.try_rows(function, rows).is_none()
            || rows.first().is_none_or(|first| first.start != function.start)
        {
            *rows = vec![Row { start: function.start, rule: RuleKind::Unsupported.into() }];
        }
    }

    fn try_rows(&self, function: &Function, rows: &mut Vec<Row>) -> Option<()> {
        let (bytes, head) = (self.bytes, self.head(function.position)?);
        // A function without rows is the outermost.
        if head.about & IS_SIGNAL_FRAME != 0 || (head.count == 0 && bytes[2] == 3) {
            let kind = if head.about & IS_SIGNAL_FRAME != 0 { RuleKind::Signal } else { RuleKind::Outermost };
            rows.push(Row { start: function.start, rule: kind.into() });
            return Some(());
        }
        let (mut at, start_bytes) = (head.rows, 1 << (head.about & 3));
        for _ in 0..Some(head.count).filter(|count| *count <= MAX_ROWS)? {
            let (start, about) = (
                function.start.checked_add(unsigned(bytes, at, start_bytes)? as u64)?,
                *bytes.get(at + start_bytes)?,
            );
            let (count, size) = (usize::from(about >> 1 & 15), 1 << (about >> 5 & 3));
            let offset = |index: usize| number(bytes, at + start_bytes + 1 + index * size, size);
            let rule = match count.checked_sub(1) {
                None => RuleKind::Outermost.into(),
                Some(last) => {
                    offset(last)?;
                    self.architecture
                        .rule_for_sframe(about & 1 == 1, &|index| offset(index).filter(|_| index < count))?
                }
            };
            if start >= function.end {
                break;
            }
            rows.pop_if(|last| last.start == start);
            rows.last().is_none_or(|last| last.start < start).then(|| rows.push(Row { start, rule }))?;
            at += start_bytes + 1 + count * size;
        }
        Some(())
    }
}
