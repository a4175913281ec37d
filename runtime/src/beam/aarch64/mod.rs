//! The variables and offsets of a build of the BEAM for arm64.

use profcol_executable::aarch64::Instruction;
use profcol_executable::{Elf, ElfAddress, Symbol};

use super::build::{Found, MODULE_HEADER_BYTES};
use crate::machine_code::aarch64::Listing;
use crate::machine_code::extent_of;

/// Generated code stores x20 in the process, which is in x21.
pub(super) fn stack_in_process(code: &[u8]) -> Option<u16> {
    let listing = Listing::of_code(code, 0);
    let mut fields = listing.transfers().filter(|it| it.base == 21);
    fields.find_map(|it| {
        (it.offset + 8 * it.registers.iter().position(|register| *register == 20)? as i64).try_into().ok()
    })
}

pub(super) fn find(elf: &Elf, functions: &[Symbol; 3], code_index: ElfAddress) -> Option<Found> {
    let [Some(lookup), Some(dirty), Some(getter)] = functions.map(|it| Listing::read(elf, extent_of(&it)))
    else {
        return None;
    };
    // The index is reached through the table of addresses.
    let table = elf.section(".got")?;
    let is_ranges = |it: &ElfAddress| *it != code_index && it.0.wrapping_sub(table.address.0) >= table.size;
    let callee = lookup.first_call().and_then(|target| Listing::around(elf, target));
    let sums = lookup.instructions().filter_map(|it| match it {
        Instruction::Add { amount, .. } => Some(amount as u64),
        Instruction::Transfer(transfer) => Some(transfer.step as u64),
        _ => None,
    });
    Some(Found {
        ranges: [&lookup].into_iter().chain(&callee).flat_map(Listing::addresses).find(is_ranges)?,
        key: *getter.addresses().first()?,
        type_in_scheduler: dirty.fields_of_argument().next()?.1,
        functions_in_module: { sums }.find(|it| MODULE_HEADER_BYTES.contains(it))?,
    })
}
