//! The records of the ring, with their types.

use std::sync::Arc;

use profcol_abi::aarch64::{ARM_LINK, ARM_SP};
use profcol_abi::x86_64::X86_SP;
use profcol_abi::{
    CHUNK_BYTES, End, Generation, PAGE_BYTES, ProgramKey, RawFrame, SampleHeader, Section, SectionHead,
    SnapshotHeader,
};
use profcol_sys::{ProcessAddress, Timestamp};

use crate::{Processor, TriggerId};

const MAX_PROBED_FRAME_BYTES: u64 = 8192;

/// One run of one program under a PID: reuse of the PID and exec both change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Incarnation {
    pub start_time: Timestamp,
    pub exec_id: u32,
}

pub enum Record<'a> {
    Sample(&'a Sample<'a>),
    /// Ends the pair that the thread's sample at `since` began.
    PairEnd {
        trigger: TriggerId,
        tid: u32,
        since: Timestamp,
        time: Timestamp,
    },
    Freed {
        pid: u32,
        address: ProcessAddress,
    },
    /// A probe fires so often that it has to be detached.
    TooFast {
        site: u16,
    },
    /// A thread ends because the kernel has killed its process for lack of memory.
    OutOfMemory {
        pid: u32,
    },
    /// A part of the list that is copied as the process ends.
    Node {
        pid: u32,
        address: ProcessAddress,
        bytes: &'a [u8],
    },
}

/// All but the weight are 0 unless the event is an allocation, and its probe tells them.
#[derive(Clone, Copy, Debug)]
pub struct EventWords {
    pub weight: u64,
    pub size: u64,
    pub address: ProcessAddress,
    pub class: ProcessAddress,
}

pub struct Sample<'a> {
    pub trigger: TriggerId,
    pub pid: u32,
    pub tid: u32,
    pub cpu: u16,
    pub time: Timestamp,
    pub incarnation: Incarnation,
    /// Of the mapping list that BPF walked with.
    pub generation: Generation,
    /// It is there while the process is new to BPF.
    pub program: Option<ProgramKey>,
    /// How much code the process has mapped.
    pub code_pages: u32,
    pub thread_name: &'a [u8; 16],
    /// Leaf first. All but the first are return addresses.
    pub kernel_frames: &'a [u64],
    /// Leaf first. Each lies inside the instruction that was running, or that made the call.
    pub user_frames: &'a [ProcessAddress],
    pub sections: Sections<'a>,
    pub end: End,
    pub snapshot: Option<Arc<Snapshot>>,
}

impl<'a> Sample<'a> {
    /// Gives the slot of its buffer too.
    pub(crate) fn parse(record: &'a [u8], cpu_slots: u16) -> Option<(Self, u16)> {
        let (header, words) = record.split_at_checked(size_of::<SampleHeader>())?;
        let header: &SampleHeader = bytemuck::try_from_bytes(header).ok()?;
        let words: &[u64] = bytemuck::try_cast_slice(words).ok()?;
        let (kernel_frames, rest) = words.split_at_checked(header.kernel_frames.into())?;
        let (user_frames, sections) = rest.split_at_checked(header.user_frames.into())?;
        let sample = Self {
            trigger: TriggerId(header.trigger),
            pid: header.pid,
            tid: header.tid,
            cpu: header.slot % cpu_slots,
            time: Timestamp(header.time),
            incarnation: Incarnation { start_time: Timestamp(header.start_time), exec_id: header.exec_id },
            generation: Generation(header.generation),
            program: (header.program != 0).then_some(ProgramKey(header.program)),
            code_pages: header.code_pages,
            thread_name: &header.comm,
            kernel_frames,
            user_frames: bytemuck::cast_slice(user_frames),
            sections: Sections(sections),
            end: End::from_code(header.end)?,
            snapshot: None,
        };
        Some((sample, header.slot))
    }
}

/// What follows the frames of a sample.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sections<'a>(pub &'a [u64]);

impl<'a> Sections<'a> {
    /// The detail and the words of one owner's section.
    pub fn of(self, owner: u32) -> Option<(u16, &'a [u64])> {
        let mut rest = self.0;
        loop {
            let (head, after) = rest.split_first()?;
            let head: SectionHead = bytemuck::cast(*head);
            let words;
            (words, rest) = after.split_at_checked(head.words.into())?;
            if head.owner == owner {
                return Some((head.detail, words));
            }
        }
    }

    /// The low half of each user frame's, if a runtime has asked for them. One more may follow.
    pub fn stack_pointers(self) -> &'a [u32] {
        self.of(Section::StackPointers as u32).map_or(&[], |(_, words)| bytemuck::cast_slice(words))
    }

    pub fn event(self) -> Option<EventWords> {
        let [weight, size, address, class] = *self.of(Section::Event as u32)?.1.first_chunk()?;
        Some(EventWords { weight, size, address: ProcessAddress(address), class: ProcessAddress(class) })
    }

    pub fn raw_frames(self) -> &'a [RawFrame] {
        let frames =
            self.of(Section::RawFrames as u32).and_then(|(_, words)| bytemuck::try_cast_slice(words).ok());
        frames.unwrap_or_default()
    }
}

/// A walk that BPF handed over, with the stack that is left to walk.
pub struct Snapshot {
    pub header: SnapshotHeader,
    pub stack: Vec<u8>,
}

impl Snapshot {
    pub(crate) fn parse(record: &[u8]) -> Option<Self> {
        let (header, stack) = record.split_at_checked(size_of::<SnapshotHeader>())?;
        let mut snapshot = Self { header: bytemuck::pod_read_unaligned(header), stack: stack.to_vec() };
        snapshot.undo_return_probes();
        Some(snapshot)
    }

    /// A probe's trampoline starts a page. Its record can outlive the frame, as after a `longjmp`.
    fn undo_return_probes(&mut self) {
        let (probed, processor) = (self.header.probed, Processor::default());
        let (mask, is_aarch64) = (processor.address_mask(), processor != Processor::X86_64);
        let is_trampoline = |word: u64| word != 0 && (word & mask).is_multiple_of(PAGE_BYTES as u64);
        for &[entry_sp, original] in probed.as_chunks().0.iter().take_while(|[sp, _]| *sp != 0) {
            let (sp, returned_sp) =
                if is_aarch64 { (ARM_SP, entry_sp) } else { (X86_SP, entry_sp.wrapping_add(8)) };
            let cursor = &mut self.header.cursor;
            if is_trampoline(cursor.pc) && cursor.registers[sp] == returned_sp {
                cursor.pc = original;
            }
            if is_aarch64 && is_trampoline(cursor.registers[ARM_LINK]) && cursor.registers[sp] == entry_sp {
                cursor.registers[ARM_LINK] = original;
            }
            // On arm64 the function saves it somewhere in its frame, after its caller's frame pointer.
            let word_at = |address| {
                Some(u64::from_ne_bytes(*self.stack.get(self.offset_of(address, 8)..)?.first_chunk()?))
            };
            let is_record = |at: &u64| {
                word_at(at.wrapping_sub(8))
                    .is_some_and(|fp| fp.wrapping_sub(entry_sp) < MAX_PROBED_FRAME_BYTES)
            };
            let below = (8..MAX_PROBED_FRAME_BYTES).step_by(16).map(|bytes| entry_sp.wrapping_sub(bytes));
            let has_trampoline = |at: &u64| word_at(*at).is_some_and(is_trampoline);
            let place = if is_aarch64 {
                below.filter(is_record).find(has_trampoline)
            } else {
                Some(entry_sp).filter(has_trampoline)
            };
            if let Some(offset) = place.map(|address| self.offset_of(address, 8)) {
                self.stack[offset..][..8].copy_from_slice(&original.to_ne_bytes());
            }
        }
    }

    fn offset_of(&self, address: u64, len: usize) -> usize {
        let inner_bytes = self.header.inner_chunks as usize * CHUNK_BYTES;
        let inner = Some(address.wrapping_sub(self.header.address) as usize)
            .filter(|offset| offset.saturating_add(len) <= inner_bytes);
        inner
            .unwrap_or((address.wrapping_sub(self.header.outer_address) as usize).saturating_add(inner_bytes))
    }

    /// How many of the sample's user frames lie inside the cursor's.
    pub fn frames_before(&self) -> usize {
        self.header.frames_before as usize
    }

    pub fn read(&self, ProcessAddress(address): ProcessAddress, into: &mut [u8]) -> Result<(), End> {
        let offset = self.offset_of(address, into.len());
        let bytes =
            self.stack.get(offset..).and_then(|rest| rest.get(..into.len())).ok_or(End::BeyondCopy)?;
        let mut chunks = offset / CHUNK_BYTES..(offset + into.len()).div_ceil(CHUNK_BYTES);
        if chunks.any(|chunk| self.header.unreadable.get(chunk) != Some(&0)) {
            return Err(End::StackUnreadable);
        }
        into.copy_from_slice(bytes);
        Ok(())
    }
}
