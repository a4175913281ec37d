//! The walker's C code, run without a kernel: on captured walks, and on stacks made by hand.

use profcol_abi::{Cursor, End, MAX_FRAMES};
use profcol_ebpf::{Start, Surroundings, UserStack, Walker};
use profcol_profiler::Replay;
use profcol_sys::ProcessAddress;
use profcol_unwind::x86_64::{Cfa, ReturnAddress, Rule, Saved};

const BASE: u64 = 0x7000;

#[test]
fn captured_walks_give_the_frames_that_bpf_found() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/replays")).unwrap();
    let mut stepped = 0;
    for path in files.map(|entry| entry.unwrap().path()) {
        for line in std::fs::read_to_string(&path).unwrap().lines() {
            let replay: Replay = serde_json::from_str(line).unwrap();
            assert_eq!(replay.run(), replay.expected, "{path:?}");
            stepped += replay.expected.raw_frames.len();
        }
    }
    assert!(stepped > 0);
}

struct Handmade {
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

    fn read_memory(&mut self, _: ProcessAddress, _: &mut [u8]) -> Option<()> {
        None
    }

    fn rule_at(&mut self, ProcessAddress(address): ProcessAddress) -> Result<profcol_abi::Rule, End> {
        match address {
            _ if address == self.pc => Ok(self.top.into()),
            0x500..0x900 => Ok(Rule::Outermost.into()),
            _ => Err(End::UnknownCode),
        }
    }
}

fn run(pc: u64, code: u64, top: Rule, stack: Vec<u64>) -> (Vec<u64>, End) {
    const BP: usize = 6;
    const SP: usize = 7;
    let mut cursor = Cursor { pc, code, known: 1 << BP | 1 << SP, ..Cursor::default() };
    (cursor.registers[SP], cursor.registers[BP]) = (BASE, BASE + 16);
    let (start, mut walked) = (Start { cursor, anchor: Default::default(), thread_pointer: 0, layouts: &[] }, UserStack::default());
    let end = Walker::default().walk(start, &mut Handmade { pc, top, stack }, &mut walked);
    (walked.frames.iter().map(|address| address.0).collect(), end)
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
