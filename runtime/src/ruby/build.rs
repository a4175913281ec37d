//! What a build of Ruby does not export, from the code of the functions that it does.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic, OpKind};
use profcol_executable::{Elf, ElfAddress};

use crate::machine_code::{extent_of, function_at, instructions, instructions_in, tail_call, whole_function};
use crate::tls::Variable;

/// From the VM to the bit that is set during a collection.
#[derive(Clone, Copy)]
pub(super) struct CollectorFlag {
    pub vm_variable: ElfAddress,
    pub space_in_vm: u64,
    pub flags_in_space: u64,
    pub mask: u16,
}

pub(super) struct Build {
    pub context: Variable,
    /// `rb_vm_exec`, of which each native frame runs the frames up to a boundary.
    pub evaluator: Vec<Range<u64>>,
    /// The list of all names is in one of these.
    pub name_lists: Vec<ElfAddress>,
    pub last_operator: u64,
    pub collector: Option<CollectorFlag>,
}

fn code_of(elf: &Elf, name: &str) -> Option<Vec<Instruction>> {
    instructions(elf, &elf.exported(name)?)
}

fn evaluator(elf: &Elf) -> Option<Vec<Range<u64>>> {
    let own = match elf.exported("rb_vm_exec") {
        Some(symbol) => extent_of(&symbol),
        None => function_at(elf, tail_call(&code_of(elf, "rb_iseq_eval_main")?)?)?,
    };
    Some(whole_function(elf, own))
}

/// `rb_thread_current` loads the context, its thread and that thread's object, and only the first is thread-local.
fn context(elf: &Elf) -> Option<Variable> {
    const THREAD_IN_CONTEXT: u64 = 48;
    let code = code_of(elf, "rb_thread_current")?;
    let is_of_thread =
        |it: &Instruction| it.op1_kind() == OpKind::Memory && it.memory_displacement64() == THREAD_IN_CONTEXT;
    crate::machine_code::variable_in(elf, &code[..code.iter().rposition(is_of_thread)?])
}

fn collector(elf: &Elf) -> Option<CollectorFlag> {
    let code = code_of(elf, "rb_during_gc")?;
    let is_field = |it: &&Instruction| it.op1_kind() == OpKind::Memory && !it.is_ip_rel_memory_operand();
    let offsets: Vec<_> =
        code.iter().filter(is_field).map(Instruction::memory_displacement64).filter(|it| *it != 0).collect();
    let [space_in_vm, flags_in_space] = offsets[..] else { return None };
    let in_code =
        || code.iter().find(|it| it.is_ip_rel_memory_operand()).map(Instruction::ip_rel_memory_address);
    let vm_variable = ElfAddress(elf.exported("ruby_current_vm_ptr").map(|it| it.value).or_else(in_code)?);
    let bit = code.iter().find(|it| it.mnemonic() == Mnemonic::Shr)?.immediate8();
    Some(CollectorFlag { vm_variable, space_in_vm, flags_in_space, mask: 1u16.checked_shl(bit.into())? })
}

/// From the variables that the lookup of a name uses.
pub(super) fn name_lists(variables: impl IntoIterator<Item = ElfAddress>) -> Vec<ElfAddress> {
    const LIST_IN_SYMBOLS: u64 = 16;
    const MAX_CANDIDATES: usize = 64;
    let with_lists =
        variables.into_iter().flat_map(|it| [it, ElfAddress(it.0.wrapping_add(LIST_IN_SYMBOLS))]);
    with_lists.take(MAX_CANDIDATES).collect()
}

impl Build {
    pub fn of(elf: &Elf) -> Option<Self> {
        if elf.is_aarch64() {
            return super::aarch64::build_of(elf);
        }
        let mut code = code_of(elf, "rb_id2str")?;
        let last_operator = code.iter().find(|it| it.mnemonic() == Mnemonic::Cmp)?.try_immediate(1).ok()?;
        code.extend(
            tail_call(&code)
                .and_then(|lookup| instructions_in(elf, function_at(elf, lookup)?))
                .into_iter()
                .flatten(),
        );
        let named =
            code.iter().filter(|it| it.is_ip_rel_memory_operand()).map(Instruction::ip_rel_memory_address);
        Some(Self {
            context: context(elf)?,
            evaluator: evaluator(elf)?,
            name_lists: name_lists(named.map(ElfAddress)),
            last_operator,
            collector: collector(elf),
        })
    }
}
