//! What only a runtime's instructions tell.

pub(crate) mod aarch64;

use std::ops::Range;

use bytemuck::Pod;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use object::elf::PT_GNU_EH_FRAME;
use profcol_executable::{Contents, Elf, ElfAddress, FileOffset, Section, Symbol};

use self::aarch64::Listing;
use crate::tls::Variable;

const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const MAX_SEARCH_TABLE_BYTES: u64 = 16 << 20;
const MAX_SEARCHED_BYTES: u64 = 64 << 20;
/// Version 1, with a count and then pairs of 32-bit offsets from the header.
const USUAL_SEARCH_TABLE: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

/// Gives nothing unless they are those of x86-64.
pub(crate) fn instructions_in(elf: &Elf, Range { start, end }: Range<u64>) -> Option<Vec<Instruction>> {
    let code = bytes_in(elf, start..end).filter(|_| !elf.is_aarch64())?;
    Some(Decoder::with_ip(64, &code, start, DecoderOptions::NONE).into_iter().collect())
}

fn bytes_in(elf: &Elf, Range { start, end }: Range<u64>) -> Option<Vec<u8>> {
    elf.contents.read(elf.locate(ElfAddress(start))?.0, end.checked_sub(start)?, MAX_FUNCTION_BYTES).ok()
}

pub(crate) fn instructions(elf: &Elf, function: &Symbol) -> Option<Vec<Instruction>> {
    instructions_in(elf, function.value..function.value.checked_add(function.size)?)
}

/// The function around an address, by the table that unwinders search.
pub(crate) fn function_at(elf: &Elf, address: u64) -> Option<Range<u64>> {
    functions(elf)?
        .windows(2)
        .find(|pair| address < pair[1])
        .filter(|pair| pair[0] <= address)
        .map(|pair| pair[0]..pair[1])
}

/// Where each function with unwind data starts, in rising order.
pub(crate) fn functions(elf: &Elf) -> Option<Vec<u64>> {
    let header = elf.segments.iter().find(|segment| segment.kind == PT_GNU_EH_FRAME)?;
    let table = elf.contents.read(header.offset, header.file_size, MAX_SEARCH_TABLE_BYTES).ok()?;
    let entries = table.strip_prefix(&USUAL_SEARCH_TABLE)?.get(8..)?.as_chunks::<8>().0;
    Some(
        entries
            .iter()
            .map(|entry| header.address.0.wrapping_add_signed((u64::from_le_bytes(*entry) as i32).into()))
            .collect(),
    )
}

/// The function, and the part of it that the compiler has moved away as cold. That part has no symbol.
pub(crate) fn whole_function(elf: &Elf, hot: Range<u64>) -> Vec<Range<u64>> {
    let branches = instructions_in(elf, hot.clone()).into_iter().flatten();
    let branches = branches.filter(|it| it.flow_control() == FlowControl::ConditionalBranch);
    let target = branches.map(|branch| branch.near_branch_target()).find(|target| !hot.contains(target));
    target.and_then(|target| function_at(elf, target)).into_iter().chain([hot.clone()]).collect()
}

/// Where the function jumps at its end.
pub(crate) fn tail_call(code: &[Instruction]) -> Option<u64> {
    let own = code.first()?.ip()..code.last()?.next_ip();
    let jumps = code.iter().filter(|it| it.flow_control() == FlowControl::UnconditionalBranch);
    jumps.map(Instruction::near_branch_target).find(|target| !own.contains(target))
}

pub(crate) fn extent_of(symbol: &Symbol) -> Range<u64> {
    symbol.value..symbol.value.saturating_add(symbol.size)
}

/// All of the file's code.
pub(crate) fn text_of(elf: &Elf) -> Option<Range<u64>> {
    let segments = elf.segments.iter().filter(|segment| segment.executable);
    let extents = segments.map(|it| it.address.0..it.address.0.saturating_add(it.memory_size));
    extents.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

/// Of an exported constant.
pub(crate) fn value_of<T: Pod>(elf: &Elf, name: &str) -> Option<T> {
    let (offset, bytes) = (elf.locate(ElfAddress(elf.exported(name)?.value))?.0, size_of::<T>() as u64);
    elf.contents.read(offset, bytes, bytes).ok().map(|bytes| bytemuck::pod_read_unaligned(&bytes))
}

/// Where some bytes first occur in a part of a file.
pub(crate) fn find_in_file(contents: &Contents, part: Range<u64>, wanted: &[u8]) -> Option<u64> {
    const STEP: u64 = 1 << 18;
    let end = part.end.min(contents.size()).min(part.start.saturating_add(MAX_SEARCHED_BYTES));
    (part.start..end).step_by(STEP as usize).find_map(|offset| {
        let bytes = contents.read_at_most(FileOffset(offset), STEP + wanted.len() as u64).ok()?;
        Some(offset + memchr::memmem::find(&bytes, wanted)? as u64)
    })
}

pub(crate) fn needs_glibc(elf: &Elf) -> bool {
    let names = elf.section(".dynstr").map(|it| it.offset.0..it.offset.0.saturating_add(it.size));
    names.and_then(|names| find_in_file(&elf.contents, names, b"GLIBC_2.")).is_some()
}

/// The rest of the first constant string that starts so.
pub(crate) fn text_after(elf: &Elf, start: &str) -> Option<String> {
    const LONGEST: u64 = 256;
    let mut sections = [".rodata", ".data"].into_iter().filter_map(|name| elf.section(name));
    let find = |it: &Section| {
        find_in_file(&elf.contents, it.offset.0..it.offset.0.saturating_add(it.size), start.as_bytes())
    };
    let rest =
        elf.contents.read_at_most(FileOffset(sections.find_map(find)? + start.len() as u64), LONGEST).ok()?;
    Some(String::from_utf8_lossy(rest.split(|byte| *byte == 0).next()?).into_owned())
}

/// The thread-local variable that a `getter` returns. Under each access model, its place is the sum of the
/// function's constants and of what at most one relocation gives.
pub(crate) fn variable_of(elf: &Elf, getter: &Symbol) -> Option<Variable> {
    if elf.is_aarch64() {
        return Listing::read(elf, extent_of(getter))?.variable(elf);
    }
    variable_in(elf, &instructions(elf, getter)?)
}

pub(crate) fn variable_in(elf: &Elf, code: &[Instruction]) -> Option<Variable> {
    let (mut slot, mut sum) = (None, 0i64);
    for instruction in code.iter().take_while(|it| it.mnemonic() != Mnemonic::Ret) {
        match (instruction.mnemonic(), instruction.op1_kind()) {
            (Mnemonic::Mov | Mnemonic::Lea, OpKind::Memory) if instruction.is_ip_rel_memory_operand() => {
                slot = Some(ElfAddress(instruction.ip_rel_memory_address()));
            }
            (Mnemonic::Mov | Mnemonic::Lea, OpKind::Memory)
                if !matches!(instruction.memory_base(), Register::RSP | Register::RBP) =>
            {
                sum = sum.wrapping_add(instruction.memory_displacement64() as i64);
            }
            (Mnemonic::Mov, OpKind::Immediate32to64) => sum = sum.wrapping_add(instruction.immediate32to64()),
            _ => {}
        }
    }
    match slot {
        None => Some(Variable::LocalExec { offset: sum }),
        Some(slot) => Variable::through(elf.relocations().find(|relocation| relocation.place == slot)?, sum),
    }
}
