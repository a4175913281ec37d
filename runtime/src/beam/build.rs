//! The variables and offsets of a build of the BEAM, from its symbols and the code of its functions.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic, OpKind};
use object::elf::SHT_SYMTAB;
use profcol_executable::{Elf, ElfAddress, Symbol};

use crate::machine_code::{extent_of, function_at, instructions, instructions_in, whole_function};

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

impl Build {
    pub fn of(elf: &Elf) -> Option<Self> {
        const MODULE_HEADER_BYTES: Range<u64> = 80..512;
        let address = |name| Some(ElfAddress(symbol(elf, name)?.value));
        let (code_index, dirty) =
            (address("the_active_code_index")?, symbol(elf, "erts_dirty_process_main")?);
        let lookup = instructions(elf, &symbol(elf, "erts_lookup_function_info")?)?;
        let in_callee = || {
            let call = lookup.iter().find(|it| it.mnemonic() == Mnemonic::Call)?;
            let code = instructions_in(elf, function_at(elf, call.near_branch_target())?)?;
            variables_in(&code).find(|it| *it != code_index)
        };
        let sums =
            lookup.iter().filter(|it| it.mnemonic() == Mnemonic::Lea).map(Instruction::memory_displacement64);
        // It starts by testing the scheduler's type, which is the field after its process.
        let is_test = |it: &Instruction| it.mnemonic() == Mnemonic::Cmp && it.op0_kind() == OpKind::Memory;
        let type_in_scheduler = instructions(elf, &dirty)?.into_iter().find(is_test)?.memory_displacement64();
        Some(Self {
            ranges: variables_in(&lookup).find(|it| *it != code_index).or_else(in_callee)?,
            code_index,
            atoms: address("erts_atom_table")?,
            normal_exit: address("beam_normal_exit")?,
            key: variables_in(&instructions(elf, &symbol(elf, "erts_get_scheduler_data")?)?).next()?,
            process_in_scheduler: type_in_scheduler.checked_sub(8)?.try_into().ok()?,
            functions_in_module: { sums }.find(|it| MODULE_HEADER_BYTES.contains(it))? as u32,
            dirty_loop: whole_function(elf, extent_of(&dirty)),
        })
    }
}
