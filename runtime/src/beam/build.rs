//! The variables and offsets of a build of the BEAM, from its symbols and the code of its functions.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic, OpKind};
use object::elf::SHT_SYMTAB;
use profcol_executable::{Elf, ElfAddress, Symbol};

use crate::machine_code::{extent_of, function_at, instructions, instructions_in, whole_function};

pub(super) const MODULE_HEADER_BYTES: Range<u64> = 80..512;

pub(super) struct Build {
    pub ranges: ElfAddress,
    pub code_index: ElfAddress,
    pub atoms: ElfAddress,
    pub normal_exit: ElfAddress,
    pub key: ElfAddress,
    pub process_in_scheduler: u16,
    pub functions_in_module: u32,
    /// The loop of the schedulers that run long native functions for a process.
    pub dirty_loop: Vec<Range<u64>>,
}

/// Release 29 exports only the interface of NIFs.
fn symbol(elf: &Elf, name: &str) -> Option<Symbol> {
    elf.exported(name).or_else(|| elf.find_symbol(SHT_SYMTAB, name))
}

fn variables_in(code: &[Instruction]) -> impl Iterator<Item = ElfAddress> {
    code.iter().filter(|it| it.is_ip_rel_memory_operand()).map(|it| ElfAddress(it.ip_rel_memory_address()))
}

/// What only instructions tell.
pub(super) struct Found {
    pub ranges: ElfAddress,
    pub key: ElfAddress,
    /// It is the field after the scheduler's process.
    pub type_in_scheduler: u64,
    pub functions_in_module: u64,
}

/// The functions look up a function by its address, run dirty processes, and give the scheduler.
fn find_on_x86_64(elf: &Elf, [lookup, dirty, getter]: &[Symbol; 3], code_index: ElfAddress) -> Option<Found> {
    let lookup = instructions(elf, lookup)?;
    let in_callee = || {
        let call = lookup.iter().find(|it| it.mnemonic() == Mnemonic::Call)?;
        let code = instructions_in(elf, function_at(elf, call.near_branch_target())?)?;
        variables_in(&code).find(|it| *it != code_index)
    };
    let mut sums =
        lookup.iter().filter(|it| it.mnemonic() == Mnemonic::Lea).map(Instruction::memory_displacement64);
    let is_test = |it: &Instruction| it.mnemonic() == Mnemonic::Cmp && it.op0_kind() == OpKind::Memory;
    Some(Found {
        ranges: variables_in(&lookup).find(|it| *it != code_index).or_else(in_callee)?,
        key: variables_in(&instructions(elf, getter)?).next()?,
        type_in_scheduler: instructions(elf, dirty)?.into_iter().find(is_test)?.memory_displacement64(),
        functions_in_module: sums.find(|it| MODULE_HEADER_BYTES.contains(it))?,
    })
}

impl Build {
    pub fn of(elf: &Elf) -> Option<Self> {
        let address = |name| Some(ElfAddress(symbol(elf, name)?.value));
        let (code_index, dirty) =
            (address("the_active_code_index")?, symbol(elf, "erts_dirty_process_main")?);
        let functions =
            [symbol(elf, "erts_lookup_function_info")?, dirty, symbol(elf, "erts_get_scheduler_data")?];
        let find = if elf.is_aarch64() { super::aarch64::find } else { find_on_x86_64 };
        let found = find(elf, &functions, code_index)?;
        Some(Self {
            ranges: found.ranges,
            code_index,
            atoms: address("erts_atom_table")?,
            normal_exit: address("beam_normal_exit")?,
            key: found.key,
            process_in_scheduler: found.type_in_scheduler.checked_sub(8)?.try_into().ok()?,
            functions_in_module: found.functions_in_module as u32,
            dirty_loop: whole_function(elf, extent_of(&dirty)),
        })
    }
}
