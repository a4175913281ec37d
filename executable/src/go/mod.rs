//! What a Go program says about itself, also when it is stripped.

mod liveness;
mod table;

use std::ops::Range;

pub use liveness::GoLiveness;
use object::elf::{PT_LOAD, R_AARCH64_RELATIVE, R_X86_64_RELATIVE};
pub use table::{GoFrame, GoFunction, GoTable};

use crate::{Elf, ElfAddress, FileOffset};

const OLDER_MAGICS: [u32; 2] = [0xffff_fffb, 0xffff_fffa];
const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;
const MAX_SCANNED_BYTES: u64 = 256 << 20;
const TEXT_IN_MODULE: u64 = 176;

/// Where the parts of `.gopclntab` are, for Go 1.18 and later.
#[derive(Clone, Debug)]
pub struct GoProgram {
    /// The N of Go 1.N, if the build information is there.
    pub minor_version: Option<u32>,
    pub text: Range<u64>,
    pub function_count: u64,
    /// Go 1.20 added a start line to functions and inlined calls.
    has_start_lines: bool,
    /// Lengths of code count in units of so many bytes.
    instruction_unit: u64,
    /// From a caller's stack pointer to the arguments. With a link register, the caller's return address is there.
    before_arguments: i32,
    names: FileOffset,
    units: FileOffset,
    files: FileOffset,
    values: FileOffset,
    functions: FileOffset,
    /// Holds the trees of inlined calls, and the lists of live pointers.
    function_data: Option<FileOffset>,
}

fn word(elf: &Elf, offset: FileOffset) -> Option<u64> {
    Some(u64::from_le_bytes(elf.contents.read(offset, 8, 8).ok()?.try_into().ok()?))
}

/// Some linkers leave a pointer's value to its relocation alone. For arm64, GNU's leaves a wrong one in its place.
fn pointer(elf: &Elf, address: u64) -> Option<u64> {
    let relocated = || {
        elf.relocations()
            .find(|it| it.place.0 == address && matches!(it.kind, R_X86_64_RELATIVE | R_AARCH64_RELATIVE))
            .map(|it| it.addend as u64)
    };
    let in_place = word(elf, elf.locate(ElfAddress(address))?.0).filter(|value| *value != 0);
    if elf.is_aarch64() { relocated().or(in_place) } else { in_place.or_else(relocated) }
}

/// The addresses in data at which `wanted` accepts the word.
fn scan(elf: &Elf, is_writable: bool, wanted: impl Fn(u64) -> bool + Copy) -> impl Iterator<Item = u64> {
    const STEP: u64 = 1 << 20;
    let segments =
        elf.segments.iter().filter(move |it| it.kind == PT_LOAD && (it.writable || !is_writable)).take(8);
    segments.flat_map(move |segment| {
        let skipped = segment.address.0.wrapping_neg() % 8;
        (skipped..segment.file_size.min(MAX_SCANNED_BYTES)).step_by(STEP as usize).flat_map(move |start| {
            let offset = FileOffset(segment.offset.0.saturating_add(start));
            let bytes =
                elf.contents.read_at_most(offset, STEP.min(segment.file_size - start)).unwrap_or_default();
            let found = (0..).zip(bytes.as_chunks().0).filter(|(_, word)| wanted(u64::from_le_bytes(**word)));
            found
                .map(|(position, _)| segment.address.0.wrapping_add(start + 8 * position))
                .collect::<Vec<_>>()
        })
    })
}

fn table_section(elf: &Elf) -> Option<ElfAddress> {
    elf.sections.iter().find(|section| section.name.ends_with(".gopclntab")).map(|section| section.address)
}

fn is_header(first_word: u64) -> bool {
    // The magic, two bytes of padding, the size of an instruction's unit and that of a pointer.
    matches!(first_word as u32, MAGIC_1_18 | MAGIC_1_20)
        && matches!(first_word >> 32, 0x0801_0000 | 0x0804_0000)
}

fn minor_version(elf: &Elf) -> Option<u32> {
    let marked = || scan(elf, true, |word| word == u64::from_le_bytes(*b"\xff Go bui")).next();
    let address = elf.section(".go.buildinfo").map(|section| section.address.0).or_else(marked)?;
    let bytes = elf.contents.read_at_most(elf.locate(ElfAddress(address))?.0, 96).ok()?;
    let text = String::from_utf8_lossy(bytes.get(33..)?);
    text.split_once("go1.")?.1.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}

impl GoProgram {
    /// Whether the file has the table of a release before 1.18.
    pub fn is_too_old(elf: &Elf) -> bool {
        let first = table_section(elf).and_then(|address| word(elf, elf.locate(address)?.0));
        first.is_some_and(|first| OLDER_MAGICS.contains(&(first as u32)))
    }

    pub(crate) fn find(elf: &Elf, has_go_build_id: bool) -> Option<Self> {
        match table_section(elf) {
            Some(address) => Self::at(elf, address.0),
            None if has_go_build_id || elf.section(".go.buildinfo").is_some() => {
                scan(elf, false, is_header).take(8).find_map(|address| Self::at(elf, address))
            }
            None => None,
        }
    }

    fn at(elf: &Elf, address: u64) -> Option<Self> {
        let (start, _) = elf.locate(ElfAddress(address))?;
        let field = |position: u64| word(elf, FileOffset(start.0.checked_add(8 * position)?));
        let part = |position| {
            start.0.checked_add(field(position)?).filter(|at| *at < elf.contents.size()).map(FileOffset)
        };
        let has_start_lines = field(0).filter(|first| is_header(*first))? as u32 == MAGIC_1_20;
        let (function_count, functions) = (field(1).filter(|count| *count < 1 << 24)?, part(8)?);

        // The runtime's description of the module starts with pointers to the table and to its names.
        let is_module = |module: &u64| {
            pointer(elf, module.wrapping_add(8)) == field(4).map(|names| address.wrapping_add(names))
        };
        let in_relocations = elf.relocations().filter(|it| it.addend as u64 == address).map(|it| it.place.0);
        let candidates = elf.section(".go.module").map(|section| section.address.0).into_iter();
        let module = candidates
            .chain(scan(elf, true, |word| word == address))
            .chain(in_relocations)
            .take(8)
            .find(is_module)?;
        let in_module = |offset: u64| pointer(elf, module.checked_add(offset)?);
        let text = in_module(TEXT_IN_MODULE).filter(|text| *text < 1 << 48)?;
        let text_size = word(elf, FileOffset(functions.0 + 8 * function_count))? as u32;

        let minor_version = minor_version(elf);
        let function_data = match minor_version {
            _ if !has_start_lines => in_module(304),
            Some(..=26) => in_module(320),
            // Later releases move the field, and keep the end of the table right after it.
            _ => elf.section(".gopclntab").and_then(|table| {
                let end = (296..512)
                    .step_by(8)
                    .find(|offset| in_module(*offset) == table.address.0.checked_add(table.size))?;
                in_module(end - 8).filter(|data| *data > address)
            }),
        };
        Some(Self {
            minor_version,
            text: text..text + u64::from(text_size),
            function_count,
            has_start_lines,
            instruction_unit: field(0)? >> 48 & 0xff,
            before_arguments: if elf.is_aarch64() { 8 } else { 0 },
            names: part(4)?,
            units: part(5)?,
            files: part(6)?,
            values: part(7)?,
            functions,
            function_data: function_data.and_then(|address| Some(elf.locate(ElfAddress(address))?.0)),
        })
    }
}
