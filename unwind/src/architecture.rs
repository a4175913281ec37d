//! What making a table needs to know of an instruction set. The rest of the crate treats rules as opaque.

use std::ops::Range;

use gimli::{EndianSlice, LittleEndian, UnwindExpression, UnwindTableRow, Vendor};
use profcol_abi::Rule;
use profcol_executable::{Elf, GoTable};

use crate::code::Code;
use crate::row::Described;

pub(crate) type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// Finds the bytes of a DWARF expression in the section that a row came from.
pub(crate) type Expressions<'a> = &'a dyn Fn(&UnwindExpression<usize>) -> Option<Bytes<'a>>;

pub(crate) trait Architecture: Sync {
    /// ELF's `e_machine`.
    fn machine(&self) -> u16;

    /// The rule at a function's first instruction.
    fn leaf_rule(&self) -> Rule;

    /// One opcode means different things on different machines.
    fn dwarf_vendor(&self) -> Vendor {
        Vendor::Default
    }

    /// Gives nothing if no rule can express the row.
    fn rule_for_dwarf(&self, row: &UnwindTableRow<usize>, expressions: Expressions<'_>) -> Option<Rule>;

    /// The number that SFrame has for it.
    fn sframe_abi(&self) -> u8;

    /// `offset` gives the row's offsets by position, of which the first is the CFA's.
    fn rule_for_sframe(&self, is_from_sp: bool, offset: &dyn Fn(usize) -> Option<i64>) -> Option<Rule>;

    fn describe_go(&self, table: &GoTable<'_>, elf: &Elf, position: usize) -> Option<Described>;

    /// For a section of the linker's that has no unwind data.
    fn describe_stubs(&self, elf: &Elf, section: &str, addresses: Range<u64>) -> Option<Described>;

    /// They keep frame pointers, and many of them run in their caller's frame.
    fn are_v8s_builtins(&self, code: &[u8]) -> bool;

    /// The functions that reach into `wanted`, from following their instructions. Some start at `symbols`.
    fn describe_code(&self, code: &[Code], symbols: &[u64], wanted: &Range<u64>) -> Vec<Described>;

    /// The length of the code at the entry point, if it is a known way to start a process.
    fn entry_stub_len(&self, elf: &Elf) -> Option<u64>;

    /// For the few instructions at `address` that come before a thread's outermost frame.
    fn rule_after_clone(&self, _: &Elf, _address: u64) -> Option<Rule> {
        None
    }

    /// The code to which signal handlers return, where no unwind data says so.
    fn signal_return(&self, _: &Elf) -> Option<Range<u64>> {
        None
    }
}
