//! One walk with all that it read, so that it can be run again without the process or the kernel.

use std::collections::{BTreeMap, BTreeSet};

use profcol_abi::{Cursor, End, Layout, Rule};
use profcol_ebpf::{Processor, Start, Surroundings, UserStack, Walker};
use profcol_runtime::RUNTIMES;
use profcol_sys::ProcessAddress;
use serde::{Deserialize, Serialize};

/// By their aligned addresses. What is not listed is 0.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Words(BTreeMap<u64, u64>);

impl Words {
    fn write(&mut self, ProcessAddress(start): ProcessAddress, bytes: &[u8]) {
        for (address, byte) in (start..).zip(bytes).filter(|(_, byte)| **byte != 0) {
            *self.0.entry(address & !7).or_default() |= u64::from(*byte) << (address % 8 * 8);
        }
    }

    fn read(&self, ProcessAddress(start): ProcessAddress, into: &mut [u8]) {
        for (offset, byte) in (0..).zip(into) {
            let address = start.wrapping_add(offset);
            *byte = self.0.get(&(address & !7)).map_or(0, |word| (word >> (address % 8 * 8)) as u8);
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Reads {
    stack: Words,
    memory: Words,
    rules: BTreeMap<u64, [u64; 2]>,
}

/// What a walk has found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub frames: Vec<u64>,
    /// The frame, the object, the position and the check of each.
    pub raw_frames: Vec<[u64; 4]>,
    pub incomplete: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replay {
    /// It is there for a walk on arm64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    address_bits: Option<u32>,
    cursor: Vec<u64>,
    #[serde(default)]
    anchor: [u64; 4],
    thread_pointer: u64,
    /// By name, since a runtime's number changes with the list of all.
    layouts: Vec<(String, Vec<u64>)>,
    reads: Reads,
    pub expected: Outcome,
}

fn walk(processor: Processor, start: Start<'_>, surroundings: &mut dyn Surroundings) -> Outcome {
    let mut stack = UserStack::default();
    let end = Walker::new(processor).walk(start, surroundings, &mut stack);
    let raw_frames = stack.raw_frames.iter();
    Outcome {
        frames: stack.frames.iter().map(|address| address.0).collect(),
        raw_frames: raw_frames
            .map(|raw| [raw.frame.into(), raw.object, raw.position.into(), raw.check.into()])
            .collect(),
        incomplete: end.reason().map(str::to_owned),
    }
}

impl Replay {
    pub(crate) fn record(start: Start<'_>, real: &mut dyn Surroundings) -> Self {
        let mut recorder = Recorder { real, reads: Reads::default() };
        let expected = walk(Processor::default(), start, &mut recorder);
        let named = |layout: &Layout| {
            let used = layout.words.iter().rposition(|word| *word != 0).map_or(0, |last| last + 1);
            (RUNTIMES[layout.runtime as usize].0.to_owned(), layout.words[..used].to_vec())
        };
        Self {
            address_bits: match Processor::default() {
                Processor::X86_64 => None,
                Processor::Aarch64 { address_bits } => Some(address_bits),
            },
            cursor: bytemuck::cast_slice(&[start.cursor]).to_vec(),
            anchor: bytemuck::cast(start.anchor),
            thread_pointer: start.thread_pointer,
            layouts: start.layouts.iter().map(named).collect(),
            reads: recorder.reads,
            expected,
        }
    }

    /// Walks again, with the C code that BPF runs.
    pub fn run(&self) -> Outcome {
        let numbered = |(name, words): &(String, Vec<u64>)| {
            let runtime =
                RUNTIMES.iter().position(|(known, _)| known == name).expect("the runtime is listed") as u32;
            let mut layout = Layout { runtime, ..Layout::default() };
            layout.words[..words.len()].copy_from_slice(words);
            layout
        };
        let layouts: Vec<_> = self.layouts.iter().map(numbered).collect();
        let cursor: Cursor = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&self.cursor));
        walk(
            self.address_bits.map_or(Processor::X86_64, |address_bits| Processor::Aarch64 { address_bits }),
            Start {
                cursor,
                anchor: bytemuck::cast(self.anchor),
                thread_pointer: self.thread_pointer,
                layouts: &layouts,
            },
            &mut &self.reads,
        )
    }

    /// Walks that are alike in this test the same code: they have the same rules, and if a runtime has stepped
    /// the first frame, the same opcode there.
    pub fn kind(&self) -> Vec<[u64; 2]> {
        let cursor: Cursor = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&self.cursor));
        let first = self.expected.raw_frames.first().filter(|[frame, ..]| *frame <= 1);
        let opcode = first.map(|[frame, object, ..]| [cursor.code & 0xffff, frame << 3 | object & 7]);
        opcode.into_iter().chain(BTreeSet::from_iter(self.reads.rules.values().copied())).collect()
    }

    /// Leaves out each word that does not change the outcome, which is nearly all of them.
    pub fn minimize(&mut self) {
        let parts: [fn(&mut Reads) -> &mut Words; 2] = [|reads| &mut reads.stack, |reads| &mut reads.memory];
        for part in parts {
            for (address, word) in part(&mut self.reads).0.clone() {
                part(&mut self.reads).0.remove(&address);
                if self.run() != self.expected {
                    part(&mut self.reads).0.insert(address, word);
                }
            }
        }
    }

    /// Changes the word with this number, of all that were read.
    pub fn corrupt(&mut self, number: usize, change: impl FnOnce(u64) -> u64) {
        let mut words: Vec<_> =
            self.reads.stack.0.values_mut().chain(self.reads.memory.0.values_mut()).collect();
        let count = words.len();
        *words[number % count] = change(*words[number % count]);
    }
}

struct Recorder<'a> {
    real: &'a mut dyn Surroundings,
    reads: Reads,
}

impl Surroundings for Recorder<'_> {
    fn read_stack(&mut self, address: ProcessAddress, into: &mut [u8]) -> Result<(), End> {
        self.real.read_stack(address, into).map(|()| self.reads.stack.write(address, into))
    }

    fn read_memory(&mut self, address: ProcessAddress, into: &mut [u8]) -> Option<()> {
        self.real.read_memory(address, into).map(|()| self.reads.memory.write(address, into))
    }

    fn rule_at(&mut self, address: ProcessAddress) -> Result<Rule, End> {
        let rule = self.real.rule_at(address)?;
        self.reads.rules.insert(address.0, bytemuck::cast(rule));
        Ok(rule)
    }
}

impl Surroundings for &Reads {
    fn read_stack(&mut self, address: ProcessAddress, into: &mut [u8]) -> Result<(), End> {
        self.stack.read(address, into);
        Ok(())
    }

    fn read_memory(&mut self, address: ProcessAddress, into: &mut [u8]) -> Option<()> {
        self.memory.read(address, into);
        Some(())
    }

    fn rule_at(&mut self, address: ProcessAddress) -> Result<Rule, End> {
        self.rules.get(&address.0).map(|rule| bytemuck::cast(*rule)).ok_or(End::UnknownCode)
    }
}
