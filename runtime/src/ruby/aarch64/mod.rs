//! What a build of Ruby for arm64 does not export.

use profcol_executable::aarch64::Instruction;
use profcol_executable::{Elf, ElfAddress};

use super::build::{Build, CollectorFlag, name_lists};
use crate::machine_code::aarch64::Listing;
use crate::machine_code::{extent_of, function_at};

/// `rb_during_gc` loads the VM, perhaps through the table of addresses, then its heap, and then the flags.
fn collector(elf: &Elf) -> Option<CollectorFlag> {
    let code = Listing::of_exported(elf, "rb_during_gc")?;
    let (loads, first) =
        (code.transfers().filter(|it| it.is_load).collect::<Vec<_>>(), *code.addresses().first()?);
    let [ref to_vm @ .., space, flags] = loads[..] else { return None };
    let in_table = || {
        let bytes = elf.contents.read(elf.locate(first)?.0, 8, 8).ok()?;
        Some(ElfAddress(u64::from_le_bytes(bytes.try_into().ok()?)))
    };
    let exported = elf.exported("ruby_current_vm_ptr").map(|it| ElfAddress(it.value));
    let bit = code
        .instructions()
        .find_map(|it| if let Instruction::Extract { bit, .. } = it { Some(bit) } else { None })?;
    Some(CollectorFlag {
        vm_variable: exported.or_else(|| if to_vm.len() == 1 { Some(first) } else { in_table() })?,
        space_in_vm: space.offset as u64,
        flags_in_space: flags.offset as u64,
        mask: 1u16.checked_shl(bit.into())?,
    })
}

pub(super) fn build_of(elf: &Elf) -> Option<Build> {
    let (lookup, getter) =
        (Listing::of_exported(elf, "rb_id2str")?, Listing::of_exported(elf, "rb_thread_current")?);
    let inner = lookup.tail_call().and_then(|target| Listing::around(elf, target));
    let called_by_main = || function_at(elf, Listing::of_exported(elf, "rb_iseq_eval_main")?.tail_call()?);
    Some(Build {
        // From 3.3 on it calls a function for that.
        context: getter
            .variable(elf)
            .or_else(|| Listing::around(elf, getter.first_call()?)?.variable(elf))?,
        evaluator: vec![elf.exported("rb_vm_exec").as_ref().map(extent_of).or_else(called_by_main)?],
        name_lists: name_lists(inner.iter().chain([&lookup]).flat_map(Listing::addresses)),
        last_operator: lookup
            .instructions()
            .find_map(|it| if let Instruction::Compare(with) = it { Some(with) } else { None })?,
        collector: collector(elf),
    })
}
