//! The sampled allocations of one process that have not been freed.

use std::cell::Cell;
use std::hash::{BuildHasher, Hash, Hasher};
use std::rc::{Rc, Weak};

use foldhash::HashMap;
use profcol_ebpf::EventWords;
use profcol_runtime::{Frame, Span};
use profcol_sys::ProcessAddress;

use crate::report::ResolvedSample;

/// With the spare room of a hash table.
const BYTES_PER_ALLOCATION: usize = 112;
const BYTES_PER_STACK: usize = 320;
const BYTES_PER_REGION: usize = 64;

/// Allocations at one place share it. It has no thread and no span.
pub(super) struct Stack {
    pub sample: ResolvedSample,
    bytes: usize,
    total: Rc<Cell<usize>>,
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.total.set(self.total.get() - self.bytes);
    }
}

pub(super) struct Allocation {
    pub stack: Rc<Stack>,
    pub span: Option<Span>,
    /// The bytes that it stands for.
    pub weight: u64,
    pub size: u64,
}

/// A lighter allocation is kept by chance, and then weighs that much, which leaves every sum unbiased.
fn is_kept(weight: &mut u64, least: u64) -> bool {
    *weight >= least || fastrand::u64(..least) < std::mem::replace(weight, least)
}

#[derive(Default)]
pub(super) struct Live {
    allocations: HashMap<ProcessAddress, Allocation>,
    stacks: HashMap<u64, Weak<Stack>>,
    stack_bytes: Rc<Cell<usize>>,
    hasher: foldhash::quality::RandomState,
    /// Those of the newest stack. A stack keeps its mappings as they were, so a change costs a copy.
    last_regions: usize,
    pub least_weight: u64,
}

impl Live {
    pub fn heap_bytes(&self) -> usize {
        BYTES_PER_ALLOCATION * self.allocations.len() + self.stack_bytes.get()
    }

    pub fn allocations(&self) -> impl ExactSizeIterator<Item = &Allocation> {
        self.allocations.values()
    }

    fn shared_stack(&mut self, sample: ResolvedSample) -> Rc<Stack> {
        let (mut hasher, regions) = (self.hasher.build_hasher(), Rc::as_ptr(&sample.regions).addr());
        (regions, sample.end, &sample.labels, bytemuck::cast_slice::<_, u64>(&sample.user_frames))
            .hash(&mut hasher);
        sample.runtime_frames.iter().for_each(|it| (it.function.id, it.line, it.native).hash(&mut hasher));
        let known = self.stacks.entry(hasher.finish()).or_default();
        known.upgrade().unwrap_or_else(|| {
            let has_new_regions = std::mem::replace(&mut self.last_regions, regions) != regions;
            let bytes = BYTES_PER_STACK
                + size_of::<ProcessAddress>() * sample.user_frames.capacity()
                + size_of::<Frame>() * sample.runtime_frames.capacity()
                + if has_new_regions { BYTES_PER_REGION * sample.regions.len() } else { 0 };
            self.stack_bytes.set(self.stack_bytes.get() + bytes);
            let stack = Rc::new(Stack { sample, bytes, total: self.stack_bytes.clone() });
            *known = Rc::downgrade(&stack);
            stack
        })
    }

    pub fn add(
        &mut self,
        mut sample: ResolvedSample,
        EventWords { mut weight, size, address, .. }: EventWords,
    ) {
        self.free(address);
        if is_kept(&mut weight, self.least_weight) {
            let (span, _) = (sample.span.take(), sample.thread.take());
            let stack = self.shared_stack(sample);
            self.allocations.insert(address, Allocation { stack, span, weight, size });
        }
        if self.stacks.len() > 2 * self.allocations.len() + 64 {
            self.tidy();
        }
    }

    pub fn free(&mut self, address: ProcessAddress) {
        self.allocations.remove(&address);
    }

    pub fn tidy(&mut self) {
        self.stacks.retain(|_, stack| stack.strong_count() > 0);
        self.stacks.shrink_to(2 * self.stacks.len());
        self.allocations.shrink_to(2 * self.allocations.len());
    }

    /// Lets about half of the lightest allocations stand for the others. Gives the number that it has dropped.
    pub fn thin(&mut self) -> usize {
        let (before, lightest) = (self.allocations.len(), self.allocations().map(|it| it.weight).min());
        self.least_weight = lightest.unwrap_or(0).max(self.least_weight).saturating_mul(2);
        self.allocations.retain(|_, allocation| is_kept(&mut allocation.weight, self.least_weight));
        self.tidy();
        before - self.allocations.len()
    }
}
