//! arm64's tables and steps, on any machine: on Debian's libraries beside framehop, and on stacks made by hand.

use framehop::aarch64::{CacheAarch64, UnwindRegsAarch64, UnwinderAarch64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder};
use profcol_abi::{Cursor, End, Gap, Rule, RuleKind};
use profcol_ebpf::{Processor, Start, Surroundings, UserStack, Walker};
use profcol_executable::aarch64::{FP, LR, SP};
use profcol_executable::{Contents, ElfAddress, Executable};
use profcol_sys::ProcessAddress;
use profcol_unwind::aarch64::{Call, Saved};
use profcol_unwind::{Source, Table};

const STACK: u64 = 0x7000_0000;
const FRAME_POINTER: u64 = STACK + 0x10_0000;
const LINK: u64 = 0x5000_0004;
const SIGNATURE: u64 = 0x2a << 48;
const RETURN: u32 = 0xd65f_03c0;
const CALL: u32 = 0x9400_0000;

/// Each word of the stack tells where it is, and can be a frame pointer or a return address.
fn word_at(address: u64) -> u64 {
    address + 0x1000_0000
}

struct Handmade<'a> {
    pc: u64,
    code: &'a [u32],
    /// Of the innermost frames. The next is the outermost.
    rules: &'a [Rule],
    signature: u64,
}

impl Surroundings for Handmade<'_> {
    fn read_stack(&mut self, ProcessAddress(start): ProcessAddress, into: &mut [u8]) -> Result<(), End> {
        for (address, word) in (start..).step_by(8).zip(into.as_chunks_mut().0) {
            *word = (word_at(address) | if address % 16 == 8 { self.signature } else { 0 }).to_le_bytes();
        }
        Ok(())
    }

    fn read_memory(&mut self, ProcessAddress(start): ProcessAddress, into: &mut [u8]) -> Option<()> {
        for (address, word) in (start..).step_by(4).zip(into.as_chunks_mut().0) {
            *word = self.code.get(address.wrapping_sub(self.pc) as usize / 4).unwrap_or(&CALL).to_le_bytes();
        }
        Some(())
    }

    fn rule_at(&mut self, _: ProcessAddress) -> Result<Rule, End> {
        Ok(self.rules.split_off_first().copied().unwrap_or(RuleKind::Outermost.into()))
    }
}

fn walk(walker: &mut Walker, mut handmade: Handmade<'_>) -> (UserStack, End) {
    let mut cursor = Cursor { pc: handmade.pc, known: 1 << FP | 1 << LR | 1 << SP, ..Cursor::default() };
    cursor.registers[FP.into()..].copy_from_slice(&[FRAME_POINTER, LINK | handmade.signature, STACK]);
    let (start, mut walked) =
        (Start { cursor, anchor: Default::default(), thread_pointer: 0, layouts: &[] }, UserStack::default());
    let end = walker.walk(start, &mut handmade, &mut walked);
    (walked, end)
}

fn walker() -> Walker {
    Walker::new(Processor::Aarch64 { address_bits: 48 })
}

fn with_record(base: u8, offset: i32, record: i32) -> Rule {
    Call { base, offset, saved: [Saved::AtCfa(record + 8), Saved::AtCfa(record), Saved::Lost, Saved::Lost] }
        .into()
}

fn framehop_for(file: &Executable) -> UnwinderAarch64<Vec<u8>> {
    let section = file.elf.section(".eh_frame").unwrap();
    let sections = ExplicitModuleSectionInfo {
        eh_frame_svma: Some(section.address.0..section.address.0 + section.size),
        eh_frame: file.elf.read_section(section, u64::MAX).ok(),
        ..Default::default()
    };
    let mut unwinder = UnwinderAarch64::new();
    unwinder.add_module(Module::new(String::new(), 0..file.elf.contents.size(), 0, sections));
    unwinder
}

#[test]
fn steps_through_debians_libraries_agree_with_framehop() {
    for name in ["libc.so.6", "libstdc++.so.6"] {
        let bytes =
            std::fs::read(format!("/usr/aarch64-linux-gnu/lib/{name}")).expect("scripts/test installs it");
        let (file, mut pages) = (Executable::read(Contents::Memory(bytes)).unwrap(), Vec::new());
        let mut table =
            Table::new(&Source::read(&file, u64::MAX).unwrap(), &mut pages, &mut Vec::new()).unwrap();
        let (framehop, mut cache, mut walker) = (framehop_for(&file), CacheAarch64::new(), walker());
        let functions =
            file.elf.symbols(object::elf::SHT_DYNSYM).filter(|it| it.kind == object::elf::STT_FUNC);
        // The frames of setcontext lie in a structure, which framehop cannot follow.
        let switch = file.elf.exported("setcontext").map(|it| it.value);
        let functions = functions.filter(|it| Some(it.value) != switch);
        let (mut compared, mut differing) = (0, Vec::new());
        for pc in functions.flat_map(|it| (it.value..it.value + it.size).step_by(28)) {
            let mut registers = UnwindRegsAarch64::new(LINK, STACK, FRAME_POINTER);
            let address = FrameAddress::from_instruction_pointer(pc);
            let Ok(Some(caller)) =
                framehop.unwind_frame(address, &mut registers, &mut cache, &mut |at| Ok(word_at(at)))
            else {
                continue;
            };
            // The second step shows the frame pointer.
            let rules =
                &[table.rule_at(ElfAddress(pc), &file, &mut pages).unwrap(), with_record(FP, 1 << 24, -16)];
            let (ours, end) = walk(&mut walker, Handmade { pc, code: &[], rules, signature: 0 });
            let theirs = [STACK, registers.sp(), registers.fp() + (1 << 24)].map(|sp| sp as u32);
            // Where it has no rule, as in longjmp, framehop follows the frame pointer.
            if end != End::NoRule
                && (ours.frames.get(1) != Some(&ProcessAddress(caller - 1)) || ours.stack_pointers != theirs)
            {
                differing.push(pc);
            }
            compared += usize::from(end != End::NoRule);
        }
        assert!(compared > 10_000 && differing.is_empty(), "{name}: of {compared}, {differing:x?}");
    }
}

/// The return addresses, and whether they are in doubt.
fn callers(code: &[u32], rules: &[Rule]) -> (Vec<u64>, bool) {
    let (walked, end) = walk(&mut walker(), Handmade { pc: 0x1000, code, rules, signature: SIGNATURE });
    assert_eq!(end, End::Outermost);
    let is_unsure = walked.raw_frames.iter().any(|raw| raw.fingerprint == Gap::Unsure as u32);
    (walked.frames[1..].iter().map(|address| address.0 + 1).collect(), is_unsure)
}

#[test]
fn the_next_instructions_tell_whether_code_has_a_frame() {
    let caller = |code| callers(code, &[RuleKind::FramePointer.into()]);
    // add x0, x0, #1; autiasp; ret
    assert_eq!(caller(&[0x9100_0400, 0xd503_23bf, RETURN]), (vec![LINK], false));
    // stp x29, x30, [sp, #-32]!
    assert_eq!(caller(&[0xa9be_7bfd]), (vec![LINK], false));
    // ldr x30, [sp, #24]; add sp, sp, #32; ret
    assert_eq!(caller(&[0xf940_0ffe, 0x9100_83ff, RETURN]), (vec![word_at(STACK + 24)], false));
    assert_eq!(caller(&[CALL]), (vec![word_at(FRAME_POINTER + 8)], false));
    // An endless loop, with a return address in the link register that the record does not have.
    assert_eq!(caller(&[0x1400_0000]), (vec![word_at(FRAME_POINTER + 8)], true));
}

#[test]
fn after_a_step_by_frame_pointers_a_rule_starts_from_the_record() {
    let (record, rule) = (word_at(FRAME_POINTER), with_record(SP, 96, -64));
    let expected = [FRAME_POINTER + 8, record + 8, record + 64 + 32 + 8].map(word_at);
    assert_eq!(callers(&[], &[RuleKind::FramePointer.into(), rule, rule]).0, expected);
}

#[test]
fn an_epilogue_without_unwind_data_keeps_its_caller() {
    assert_eq!(callers(&[RETURN], &[with_record(FP, 16, -16)]).0, [LINK]);
}

#[test]
fn only_an_interrupted_frame_has_its_link_register() {
    let rules = &[Call::LEAF.into(); 2];
    assert_eq!(
        walk(&mut walker(), Handmade { pc: 0x1000, code: &[], rules, signature: 0 }).1,
        End::RegisterUnknown
    );
    // After a signal frame, pc is where the code was, and x30 is the word before sp and pc.
    let saved_link = STACK + 312 + 8 * 30;
    let found = callers(&[], &[RuleKind::Signal.into(), Call::LEAF.into()]).0;
    assert_eq!(found, [word_at(saved_link + 16) + 1, word_at(saved_link)]);
}
