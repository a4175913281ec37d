//! Functions, lines, inlined calls and frame sizes from `.gopclntab`.

use std::ops::Range;

use super::GoProgram;
use crate::{Blocks, Elf, ElfAddress};

const MAX_INLINED_FRAMES: usize = 256;
/// Generated code has the longest functions, at a few thousand steps.
const MAX_STEPS: usize = 1 << 18;

// Offsets in a function's record.
const NAME: u64 = 4;
const STACK_SIZES: u64 = 16;
const FILES: u64 = 20;
const LINES: u64 = 24;
const TABLE_COUNT: u64 = 28;
const UNIT: u64 = 32;
const START_LINE: u64 = 36;
const INLINE_INDEX_TABLE: u64 = 2;
const INLINE_TREE_DATA: u64 = 3;

pub struct GoTable<'a> {
    pub(super) program: &'a GoProgram,
    pub(super) reader: Blocks<'a>,
}

#[derive(Clone, Debug)]
pub struct GoFunction {
    pub addresses: Range<u64>,
    /// It is where a stack begins.
    pub is_outermost: bool,
    /// It sets the stack pointer in a way that its frame sizes do not show.
    pub switches_stacks: bool,
    pub is_assembly: bool,
    record: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GoFrame {
    pub name: String,
    pub file: String,
    pub line: u32,
    pub start_line: u32,
}

impl<'a> GoTable<'a> {
    pub fn new(program: &'a GoProgram, elf: &'a Elf) -> Self {
        Self { program, reader: Blocks::new(&elf.contents) }
    }

    /// The offset of the arrays that follow a record. Its flags and the second array's length come right before.
    fn record_bytes(&self) -> u64 {
        if self.program.has_start_lines { 44 } else { 40 }
    }

    fn start_of(&self, index: u64) -> Option<u64> {
        Some(self.program.text.start + u64::from(self.reader.u32(self.program.functions.0 + 8 * index)?))
    }

    pub fn function(&self, index: u64) -> Option<GoFunction> {
        let record =
            self.program.functions.0 + u64::from(self.reader.u32(self.program.functions.0 + 8 * index + 4)?);
        let flags = self.reader.byte(record + self.record_bytes() - 3)?;
        let addresses = self.start_of(index)?..self.start_of(index + 1)?;
        Some(GoFunction {
            addresses,
            is_outermost: flags & 1 != 0,
            switches_stacks: flags & 2 != 0,
            is_assembly: flags & 4 != 0,
            record,
        })
    }

    /// In order of address, if the table is sound.
    pub fn functions(&self) -> impl Iterator<Item = GoFunction> {
        (0..self.program.function_count).map_while(|index| self.function(index))
    }

    pub fn function_at(&self, address: u64) -> Option<GoFunction> {
        let (mut low, mut high) = (0, self.program.function_count);
        while high - low > 1 {
            let middle = low.midpoint(high);
            (low, high) = if self.start_of(middle)? <= address { (middle, high) } else { (low, middle) };
        }
        self.function(low).filter(|function| function.addresses.contains(&address))
    }

    pub fn name(&self, function: &GoFunction) -> Option<String> {
        self.name_at(function.record + NAME)
    }

    pub fn name_starts_with(&self, function: &GoFunction, start: &str) -> bool {
        self.reader.u32(function.record + NAME).is_some_and(|name| {
            self.reader.starts_with(self.program.names.0 + u64::from(name), start.as_bytes())
        })
    }

    fn name_at(&self, field: u64) -> Option<String> {
        self.reader.text(self.program.names.0 + u64::from(self.reader.u32(field)?))
    }

    /// The value for each range of addresses, from the table that `field` refers to.
    fn steps(&self, function: &GoFunction, field: u64) -> impl Iterator<Item = (Range<u64>, i32)> {
        let table = self.reader.u32(field).filter(|table| *table != 0);
        let mut offset = table.map(|table| self.program.values.0 + u64::from(table));
        let (Range { start: first, end: last }, mut value) = (function.addresses.clone(), -1i32);
        let mut address = first;
        let step = move || {
            let change = self
                .reader
                .varint(offset.as_mut()?)
                .filter(|change| (*change != 0 || address == first) && address < last)?;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            let start = address;
            let units = self.reader.varint(offset.as_mut()?).filter(|length| *length > 0)?;
            address += u64::from(units) * self.program.instruction_unit;
            Some((start..address.min(last), value))
        };
        std::iter::from_fn(step).take(MAX_STEPS)
    }

    /// How far the stack pointer is below where it was at the function's entry, for each range of addresses.
    pub fn frame_sizes(&self, function: &GoFunction) -> impl Iterator<Item = (Range<u64>, i32)> {
        self.steps(function, function.record + STACK_SIZES)
    }

    fn value(&self, function: &GoFunction, field: u64, address: u64) -> Option<u32> {
        self.steps(function, field).find(|(range, _)| range.contains(&address))?.1.try_into().ok()
    }

    fn table_count(&self, function: &GoFunction) -> Option<u64> {
        self.reader.u32(function.record + TABLE_COUNT).map(u64::from)
    }

    /// From one of the tables that follow the record.
    pub(super) fn listed_value(&self, function: &GoFunction, table: u64, address: u64) -> Option<u32> {
        (table < self.table_count(function)?).then_some(())?;
        self.value(function, function.record + self.record_bytes() + 4 * table, address)
    }

    /// Where in the file the function's data of a kind is.
    pub(super) fn data(&self, function: &GoFunction, kind: u64) -> Option<u64> {
        let arrays = function.record + self.record_bytes();
        (kind < self.reader.byte(arrays - 1)?.into()).then_some(())?;
        let offset = self
            .reader
            .u32(arrays + 4 * (self.table_count(function)? + kind))
            .filter(|it| *it != u32::MAX)?;
        Some(self.program.function_data?.0 + u64::from(offset))
    }

    fn place(&self, function: &GoFunction, address: u64) -> Option<GoFrame> {
        let index = u64::from(self.reader.u32(function.record + UNIT)?)
            + u64::from(self.value(function, function.record + FILES, address)?);
        let file = self
            .reader
            .text(self.program.files.0 + u64::from(self.reader.u32(self.program.units.0 + 4 * index)?))?;
        Some(GoFrame {
            file,
            line: self.value(function, function.record + LINES, address)?,
            ..GoFrame::default()
        })
    }

    fn start_line(&self, field: u64) -> u32 {
        self.reader.u32(field).filter(|_| self.program.has_start_lines).unwrap_or(0)
    }

    /// Innermost first. Nothing for an address in no function.
    pub fn frames(&self, ElfAddress(address): ElfAddress) -> Option<Vec<GoFrame>> {
        let function = self.function_at(address)?;
        let outer = GoFrame {
            name: self.name(&function)?,
            start_line: self.start_line(function.record + START_LINE),
            ..GoFrame::default()
        };
        Some(self.with_inlined(&function, address, &outer).unwrap_or(vec![outer]))
    }

    fn with_inlined(&self, function: &GoFunction, mut address: u64, outer: &GoFrame) -> Option<Vec<GoFrame>> {
        let (call_bytes, name, caller) = if self.program.has_start_lines { (16, 4, 8) } else { (20, 12, 16) };
        let mut frames = Vec::new();
        while let Some(index) = self.listed_value(function, INLINE_INDEX_TABLE, address) {
            let tree = self.data(function, INLINE_TREE_DATA).filter(|_| frames.len() < MAX_INLINED_FRAMES)?;
            let call = tree + call_bytes * u64::from(index);
            frames.push(GoFrame {
                name: self.name_at(call + name)?,
                start_line: self.start_line(call + 12),
                ..self.place(function, address)?
            });
            address = function.addresses.start + u64::from(self.reader.u32(call + caller)?);
        }
        frames.push(GoFrame {
            name: outer.name.clone(),
            start_line: outer.start_line,
            ..self.place(function, address)?
        });
        Some(frames)
    }
}
