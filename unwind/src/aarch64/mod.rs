//! arm64's rules. `ebpf/bpf/arch/aarch64/` applies them.

mod analysis;
mod frame;
mod go;
mod onward;
mod rule;

use std::ops::Range;

use gimli::{CfaRule, RegisterRule, UnwindTableRow, Vendor};
pub use onward::rule_by_following;
use profcol_abi::{Rule, RuleKind};
use profcol_executable::aarch64::{FP, Instruction, LR, SP};
use profcol_executable::{Elf, GoTable};
use rule::FOLLOWED;
pub use rule::{Call, Saved};

use crate::architecture::{Architecture, Expressions};
use crate::code::{Code, code_at};
use crate::row::{Described, Row};

const ENTRY_STUB_BYTES: u64 = 256;

pub(crate) struct Aarch64;

impl Architecture for Aarch64 {
    fn machine(&self) -> u16 {
        object::elf::EM_AARCH64
    }

    fn leaf_rule(&self) -> Rule {
        Call::LEAF.into()
    }

    fn dwarf_vendor(&self) -> Vendor {
        Vendor::AArch64
    }

    fn rule_for_dwarf(&self, row: &UnwindTableRow<usize>, _: Expressions<'_>) -> Option<Rule> {
        let of = |number: u8| row.register(gimli::Register(number.into()));
        if of(LR) == Some(RegisterRule::Undefined) {
            return Some(RuleKind::Outermost.into());
        }
        // longjmp gives the caller a stack pointer that is not the CFA.
        let (CfaRule::RegisterAndOffset { register, offset }, None) = (row.cfa(), of(SP)) else {
            return None;
        };
        // glibc's lazy binding leaves out the two words that the PLT has pushed, of which one is the link register.
        let pushed = if register.0 == SP.into() && of(LR) == Some(RegisterRule::Offset(8)) { 16 } else { 0 };
        let saved = FOLLOWED.map(|number| match of(number) {
            None | Some(RegisterRule::SameValue) => Saved::Unchanged,
            Some(RegisterRule::Offset(offset)) => {
                offset.saturating_sub(pushed).try_into().map_or(Saved::Lost, Saved::AtCfa)
            }
            Some(_) => Saved::Lost,
        });
        let offset = offset.checked_add(pushed)?.try_into().ok()?;
        Some(Call { base: register.0.try_into().ok()?, offset, saved }.into())
    }

    fn sframe_abi(&self) -> u8 {
        2
    }

    fn rule_for_sframe(&self, is_from_sp: bool, offset: &dyn Fn(usize) -> Option<i64>) -> Option<Rule> {
        // A zero only holds the place of a link register that is not saved.
        let [link, fp] = [1, 2].map(|position| match offset(position) {
            None | Some(0) => Saved::Unchanged,
            Some(offset) => offset.try_into().map_or(Saved::Lost, Saved::AtCfa),
        });
        let (base, saved) = (if is_from_sp { SP } else { FP }, [link, fp, Saved::Lost, Saved::Lost]);
        Some(Call { base, offset: offset(0)?.try_into().ok()?, saved }.into())
    }

    fn describe_go(&self, table: &GoTable<'_>, elf: &Elf, position: usize) -> Option<Described> {
        let function = table.function(position as u64)?;
        Some(Described { rows: go::rows(&function, table, elf), addresses: function.addresses })
    }

    /// No linker describes its PLT. Only the head of the lazy one pushes anything.
    fn describe_stubs(&self, elf: &Elf, section: &str, addresses: Range<u64>) -> Option<Described> {
        const HEAD_BYTES: u64 = 32;
        let (start, mut rows) =
            (addresses.start, vec![Row { start: addresses.start, rule: self.leaf_rule() }]);
        if section == ".plt" {
            let head = code_at(elf, start, HEAD_BYTES);
            let is_push =
                |(_, it): &(u64, _)| matches!(it, Instruction::Transfer(transfer) if transfer.step == -16);
            if let Some((push, _)) = Instruction::all_in(&head, start).find(is_push) {
                let pushed =
                    Row { start: push.checked_add(4)?, rule: Call { offset: 16, ..Call::LEAF }.into() };
                rows.extend([pushed, Row { start: start.checked_add(HEAD_BYTES)?, ..rows[0] }]);
            }
        }
        [".plt", ".iplt"].contains(&section).then_some(Described { addresses, rows })
    }

    /// Many push their function and their context side by side.
    fn are_v8s_builtins(&self, code: &[u8]) -> bool {
        let is_push =
            |(_, it): &(u64, _)| matches!(it, Instruction::Transfer(pair) if pair.registers == [1, 27]);
        Instruction::all_in(code, 0).filter(is_push).count() >= code.len() / 8192
    }

    fn describe_code(&self, code: &[Code], symbols: &[u64], wanted: &Range<u64>) -> Vec<Described> {
        analysis::describe(code, symbols, wanted)
    }

    fn entry_stub_len(&self, elf: &Elf) -> Option<u64> {
        let code = code_at(elf, elf.entry.0, ENTRY_STUB_BYTES);
        let mut instructions = Instruction::all_in(&code, 0).skip_while(|(_, it)| *it == Instruction::Hint);
        // A program marks its outermost frame, and glibc's loader hands on its stack pointer.
        let (Instruction::Constant { to: FP, value: 0 } | Instruction::Add { to: 0, from: SP, amount: 0 }) =
            instructions.next()?.1
        else {
            return None;
        };
        let is_last = |(_, it): &(u64, _)| {
            matches!(it, Instruction::Jump(_) | Instruction::IndirectJump(_) | Instruction::Trap)
        };
        Some(instructions.find(is_last)?.0 + 4)
    }

    /// The vDSO has no unwind data for it. A handler returns to its first byte, and is looked up one before.
    fn signal_return(&self, elf: &Elf) -> Option<Range<u64>> {
        let start = elf.exported("__kernel_rt_sigreturn")?.value;
        Some(start.checked_sub(4)?..start.checked_add(8)?)
    }
}
