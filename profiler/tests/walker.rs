//! The walker's C code, run without a kernel: on captured walks, and on stacks made by hand.

use std::collections::HashSet;
use std::path::PathBuf;

use iced_x86::{Decoder, FlowControl, Register};
use profcol_abi::{Cursor, End, Gap, MAX_FRAMES};
use profcol_ebpf::{Start, Surroundings, UserStack, Walker};
use profcol_profiler::Replay;
use profcol_sys::ProcessAddress;
use profcol_unwind::x86_64::{Cfa, ReturnAddress, Rule, Saved};

const BASE: u64 = 0x7000;
const BREAKPOINT: u8 = 0xcc;
const CALL: u8 = 0xe8;
const RETURN: u8 = 0xc3;

fn replays() -> impl Iterator<Item = (PathBuf, Replay)> {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/replays")).unwrap();
    files.map(|entry| entry.unwrap().path()).flat_map(|path| {
        let text = std::fs::read_to_string(&path).unwrap();
        text.lines().map(|line| (path.clone(), serde_json::from_str(line).unwrap())).collect::<Vec<_>>()
    })
}

#[test]
fn captured_walks_give_the_frames_that_bpf_found() {
    let mut stepped = 0;
    for (path, replay) in replays() {
        assert_eq!(replay.run(), replay.expected, "{path:?}");
        stepped += replay.expected.raw_frames.len();
    }
    assert!(stepped > 0);
}

#[test]
fn a_walk_through_a_corrupt_runtime_ends_and_keeps_its_first_frame() {
    let mut random = fastrand::Rng::with_seed(1);
    for (path, replay) in replays().filter(|(_, replay)| !replay.expected.raw_frames.is_empty()) {
        for _ in 0..20 {
            let mut corrupt = replay.clone();
            corrupt
                .corrupt(random.usize(..), |word| [0, !0, word ^ 1 << random.u32(..64)][random.usize(..3)]);
            let frames = corrupt.run().frames;
            assert!(frames.len() <= MAX_FRAMES && frames[0] == replay.expected.frames[0], "{path:?}");
        }
    }
}

struct Handmade {
    /// At `pc`.
    code: Vec<u8>,
    pc: u64,
    top: Rule,
    stack: Vec<u64>,
}

impl Surroundings for Handmade {
    fn read_stack(&mut self, address: ProcessAddress, into: &mut [u8]) -> Result<(), End> {
        let bytes: &[u8] = bytemuck::cast_slice(&self.stack);
        let rest = bytes.get(address.0.wrapping_sub(BASE) as usize..).filter(|rest| !rest.is_empty());
        into.iter_mut().zip(rest.ok_or(End::StackUnreadable)?).for_each(|(to, from)| *to = *from);
        Ok(())
    }

    fn read_memory(&mut self, ProcessAddress(address): ProcessAddress, into: &mut [u8]) -> Option<()> {
        if address == self.pc && !self.code.is_empty() {
            into.fill(BREAKPOINT);
            into[..self.code.len()].copy_from_slice(&self.code);
        } else if (0x500..0x900).contains(&address) && !self.code.is_empty() {
            into.fill(CALL);
        } else {
            return None;
        }
        Some(())
    }

    fn rule_at(&mut self, ProcessAddress(address): ProcessAddress) -> Result<profcol_abi::Rule, End> {
        match address {
            _ if address == self.pc => Ok(self.top.into()),
            0x500..0x900 => Ok(Rule::Outermost.into()),
            _ => Err(End::UnknownCode),
        }
    }
}

fn walk(mut handmade: Handmade, code: u64) -> (UserStack, End) {
    const BP: usize = 6;
    const SP: usize = 7;
    let mut cursor = Cursor { pc: handmade.pc, code, known: 1 << BP | 1 << SP, ..Cursor::default() };
    (cursor.registers[SP], cursor.registers[BP]) = (BASE, BASE + 16);
    let start = Start { cursor, anchor: Default::default(), thread_pointer: 0, layouts: &[] };
    let mut walked = UserStack::default();
    let end = Walker::default().walk(start, &mut handmade, &mut walked);
    (walked, end)
}

fn run(pc: u64, code: u64, top: Rule, stack: Vec<u64>) -> (Vec<u64>, End) {
    let (walked, end) = walk(Handmade { pc, top, stack, code: Vec::new() }, code);
    (walked.frames.iter().map(|address| address.0).collect(), end)
}

/// Of code without rules, and whether it is in doubt. bp leads to 0x800.
fn caller_of(code: &[u8]) -> (u64, bool) {
    let stack = vec![0x601, 0x701, 0, 0x801];
    let (walked, _) = walk(Handmade { pc: 0x1000, top: Rule::FramePointer, stack, code: code.to_vec() }, 0);
    (walked.frames[1].0, walked.raw_frames.iter().any(|raw| raw.fingerprint == Gap::Unsure as u32))
}

#[test]
fn the_next_instructions_tell_whether_code_has_a_frame() {
    // add eax, 1; ret
    assert_eq!(caller_of(&[0x83, 0xc0, 1, RETURN]), (0x600, false));
    // pop rbx; ret
    assert_eq!(caller_of(&[0x5b, RETURN]), (0x700, false));
    // jz +0; jmp +1; int3; push rbp
    assert_eq!(caller_of(&[0x74, 0, 0xeb, 1, BREAKPOINT, 0x55]), (0x600, false));
    // leave; ret
    assert_eq!(caller_of(&[0xc9, RETURN]), (0x800, false));
    // An endless loop, with what looks like a return address on top of the stack.
    assert_eq!(caller_of(&[0xeb, 0xfe]), (0x800, true));
}

#[test]
fn the_look_ahead_knows_the_length_of_every_instruction_in_this_program() {
    let program = profcol_executable::Contents::Memory(std::fs::read("/proc/self/exe").unwrap());
    let elf = profcol_executable::Elf::parse(program).unwrap();
    let text = elf.read_section(elf.section(".text").unwrap(), u64::MAX).unwrap();
    let mut seen = HashSet::new();
    for it in Decoder::new(64, &text, 0) {
        let registers = (0..it.op_count()).map(|operand| it.op_register(operand).full_register());
        let moves_frame = it.is_stack_instruction()
            || registers.into_iter().any(|it| matches!(it, Register::RSP | Register::RBP));
        let is_plain = it.flow_control() == FlowControl::Next
            && !it.is_privileged()
            && it.memory_base() != Register::RSP;
        if is_plain && !moves_frame && seen.insert((it.code(), it.len())) {
            let bytes = &text[it.ip() as usize..][..it.len()];
            assert_eq!(
                caller_of(&[bytes, &[RETURN]].concat()),
                (0x600, false),
                "{:?}: {bytes:x?}",
                it.code()
            );
        }
    }
    assert!(seen.len() > 500, "{}", seen.len());
}

#[test]
fn frame_pointer_code_keeps_its_caller_in_the_prologue() {
    let caller = |code| run(0x10, code, Rule::FramePointer, vec![0x601, 0x701, 0, 0x801]).0[1];
    assert_eq!([caller(0x55), caller(0xe58948), caller(0x90), caller(0xc3)], [0x600, 0x700, 0x800, 0x600]);
}

#[test]
fn a_plt_entry_pushes_one_word_midway() {
    let cfa = Cfa::Plt { pushed_from: 11 };
    let plt = Rule::Call { cfa, return_address: ReturnAddress::AtCfa(-8), bp: Saved::Lost, bx: Saved::Lost };
    assert_eq!(run(0x1a, 0, plt, vec![0x601, 0x701]), (vec![0x1a, 0x600], End::Outermost));
    assert_eq!(run(0x1b, 0, plt, vec![0x601, 0x701]), (vec![0x1b, 0x700], End::Outermost));
}

#[test]
fn a_wild_return_address_is_not_a_frame() {
    assert_eq!(run(0x10, 0, Rule::LEAF, vec![0x9999]), (vec![0x10], End::UnknownCode));
    assert_eq!(run(0x10, 0, Rule::LEAF, vec![0]), (vec![0x10], End::BadFrame));
    assert_eq!(run(0x10, 0, Rule::LEAF, vec![]), (vec![0x10], End::StackUnreadable));
}

#[test]
fn an_endless_stack_is_cut() {
    let (frames, end) = run(0x10, 0, Rule::LEAF, vec![0x11; 5000]);
    assert_eq!((frames.len(), end), (MAX_FRAMES, End::TooDeep));
}
