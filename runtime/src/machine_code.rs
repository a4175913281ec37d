//! What only a runtime's instructions tell.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use object::elf::PT_GNU_EH_FRAME;
use profcol_executable::{Elf, ElfAddress, Symbol};

use crate::tls::Variable;

const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const MAX_SEARCH_TABLE_BYTES: u64 = 16 << 20;
/// Version 1, with a count and then pairs of 32-bit offsets from the header.
const USUAL_SEARCH_TABLE: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

pub(crate) fn instructions_in(elf: &Elf, Range { start, end }: Range<u64>) -> Option<Vec<Instruction>> {
    let code = elf
        .contents
        .read(elf.locate(ElfAddress(start))?.0, end.checked_sub(start)?, MAX_FUNCTION_BYTES)
        .ok()?;
    Some(Decoder::with_ip(64, &code, start, DecoderOptions::NONE).into_iter().collect())
}

pub(crate) fn instructions(elf: &Elf, function: &Symbol) -> Option<Vec<Instruction>> {
    instructions_in(elf, function.value..function.value.checked_add(function.size)?)
}

/// The function, and the part of it that the compiler has moved away as cold. That part has no symbol.
pub(crate) fn whole_function(elf: &Elf, function: &Symbol) -> Vec<Range<u64>> {
    let hot = function.value..function.value.saturating_add(function.size);
    let cold = || {
        let branches = instructions(elf, function)?
            .into_iter()
            .filter(|it| it.flow_control() == FlowControl::ConditionalBranch);
        let target =
            branches.map(|branch| branch.near_branch_target()).find(|target| !hot.contains(target))?;
        let header = elf.segments.iter().find(|segment| segment.kind == PT_GNU_EH_FRAME)?;
        let table = elf.contents.read(header.offset, header.file_size, MAX_SEARCH_TABLE_BYTES).ok()?;
        let entries = table.strip_prefix(&USUAL_SEARCH_TABLE)?.get(8..)?.as_chunks::<8>().0;
        let start = |entry: &[u8; 8]| {
            header.address.0.wrapping_add_signed((u64::from_le_bytes(*entry) as i32).into())
        };
        let next = entries.partition_point(|entry| start(entry) <= target);
        Some(start(entries[..next].last()?)..start(entries.get(next)?))
    };
    cold().into_iter().chain([hot.clone()]).collect()
}

/// The thread-local variable that a `getter` returns. Under each access model, its place is the sum of the
/// function's constants and of what at most one relocation gives.
pub(crate) fn variable_of(elf: &Elf, getter: &Symbol) -> Option<Variable> {
    let (mut slot, mut sum) = (None, 0i64);
    for instruction in instructions(elf, getter)?.into_iter().take_while(|it| it.mnemonic() != Mnemonic::Ret)
    {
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
