//! x86-64's registers and rules. `ebpf/bpf/arch/x86_64/` applies them.

mod analysis;
mod cfi;
mod effect;
mod frame;
mod go;
mod onward;
mod register;
mod rule;
mod stubs;

use std::ops::Range;

use gimli::UnwindTableRow;
pub use onward::rule_by_following;
use profcol_abi::Rule as PackedRule;
use profcol_executable::{Elf, GoTable};
pub use register::Register;
pub use rule::{Cfa, ReturnAddress, Rule, Saved};

use crate::architecture::{Architecture, Expressions};
use crate::code::{Code, code_at};
use crate::row::{self, Described};

type Row = row::Row<Rule>;

pub(crate) struct X86_64;

fn packed(addresses: Range<u64>, rows: Vec<Row>) -> Described {
    let rows = rows.into_iter().map(|Row { start, rule }| row::Row { start, rule: rule.into() });
    Described { addresses, rows: rows.collect() }
}

impl Architecture for X86_64 {
    fn machine(&self) -> u16 {
        object::elf::EM_X86_64
    }

    fn leaf_rule(&self) -> PackedRule {
        Rule::LEAF.into()
    }

    fn rule_for_dwarf(
        &self,
        row: &UnwindTableRow<usize>,
        expressions: Expressions<'_>,
    ) -> Option<PackedRule> {
        cfi::rule_for_row(row, expressions).map(PackedRule::from)
    }

    fn sframe_abi(&self) -> u8 {
        3
    }

    fn rule_for_sframe(&self, is_from_sp: bool, offset: &dyn Fn(usize) -> Option<i64>) -> Option<PackedRule> {
        let base = if is_from_sp { Register::SP } else { Register::BP };
        let rule = Rule::Call {
            cfa: Cfa::Offset { base, offset: offset(0)?.try_into().ok()? },
            return_address: ReturnAddress::AtCfa(-8),
            bp: offset(1).map_or(Some(Saved::Unchanged), |at| at.try_into().ok().map(Saved::AtCfa))?,
            bx: Saved::Lost,
        };
        Some(rule.into())
    }

    fn describe_go(&self, table: &GoTable<'_>, _: &Elf, position: usize) -> Option<Described> {
        let (function, mut rows) = (table.function(position as u64)?, Vec::new());
        go::go_rows(&function, table, &mut rows);
        rows.extend(go::go_row_before_trampoline(&function, position as u64 + 1, table));
        Some(packed(function.addresses, rows))
    }

    fn describe_stubs(&self, _: &Elf, section: &str, addresses: Range<u64>) -> Option<Described> {
        analysis::plt_rows(section, &addresses).map(|rows| packed(addresses, rows))
    }

    fn are_v8s_builtins(&self, code: &[u8]) -> bool {
        analysis::are_v8s_builtins(code)
    }

    fn describe_code(&self, code: &[Code], symbols: &[u64], wanted: &Range<u64>) -> Vec<Described> {
        let functions = analysis::rows_from_code(code, symbols, wanted).into_iter();
        functions.map(|(rows, end)| packed(rows[0].start..end, rows)).collect()
    }

    fn entry_stub_len(&self, elf: &Elf) -> Option<u64> {
        stubs::entry_stub_len(&code_at(elf, elf.entry.0, stubs::ENTRY_STUB_BYTES))
    }

    fn rule_after_clone(&self, elf: &Elf, address: u64) -> Option<PackedRule> {
        stubs::starts_with_syscall(&code_at(elf, address, 2)).then(|| Rule::AfterClone.into())
    }
}
