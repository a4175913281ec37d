//! The part of a handed-over walk that runtimes step.
//!
//! A stepper reads the process several times for each frame. A read with a deadline costs two switches of
//! threads, so all frames up to the next native one are stepped under one deadline.

use std::sync::Arc;

use profcol_abi::{End, Extent, Rule};
use profcol_ebpf::{Snapshot, Surroundings, Walker};
use profcol_process::{AddressSpace, Buffered, Memory};
use profcol_sys::ProcessAddress;
use profcol_unwind::tree::{Target, find_rule};

struct Claimed<'a> {
    snapshot: &'a Snapshot,
    extents: &'a [Extent],
    memory: &'a dyn Memory,
    has_missed_memory: bool,
}

impl Surroundings for Claimed<'_> {
    fn read_stack(&mut self, address: ProcessAddress, into: &mut [u8]) -> Result<(), End> {
        self.snapshot.read(address, into)
    }

    fn read_memory(&mut self, address: ProcessAddress, into: &mut [u8]) -> Option<()> {
        let read = self.memory.read(address, into);
        self.has_missed_memory |= read.is_none();
        read
    }

    fn rule_at(&mut self, ProcessAddress(address): ProcessAddress) -> Result<Rule, End> {
        let extent = self.extents.get(self.extents.partition_point(|extent| extent.end <= address));
        let target = extent.filter(|extent| extent.start <= address).map_or(Target::Pending, Target::of);
        find_rule(&mut Vec::new(), target, 0)
    }
}

/// Gives `End::NotLoaded` at the first frame outside the sorted `extents`, and whether memory was gone.
pub(crate) fn step_claimed_frames(
    walker: &mut Walker,
    snapshot: Arc<Snapshot>,
    extents: Vec<Extent>,
    memory: &AddressSpace,
) -> Option<(End, bool)> {
    let mut lent = std::mem::take(walker);
    let outcome;
    (*walker, outcome) = memory.inspect(move |memory| {
        let memory = &Buffered::new(memory);
        let mut claimed =
            Claimed { snapshot: &snapshot, extents: &extents, memory, has_missed_memory: false };
        let end = lent.go_on(&mut claimed);
        (lent, (end, claimed.has_missed_memory))
    })?;
    Some(outcome)
}
