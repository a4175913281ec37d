//! The second stage: checks what BPF has walked, and finishes a walk that it has handed over.

use std::rc::Rc;
use std::sync::Arc;

use profcol_abi::{End, Rule, RuleKind, SnapshotHeader};
use profcol_ebpf::{Sample, Snapshot, Start, Surroundings, UserStack, Walker};
use profcol_executable::{Executable, GoTable};
use profcol_process::Memory;
use profcol_runtime::Inspected;
use profcol_sys::ProcessAddress;
use profcol_unwind::tree::{Target, find_rule};

use crate::Counter;
use crate::claimed::step_claimed_frames;
use crate::code::{NoImage, Opener};
use crate::process::{Process, Subject};
use crate::regions::Region;
use crate::runtimes::inspect;
use crate::tables::{Rules, TableCache};
use crate::world::World;

pub(crate) struct Unwinder {
    pub tables: TableCache,
    walker: Walker,
}

/// Finds the rules of one sample's frames, and loads what is missing for that.
struct RuleFinder<'a, 'w> {
    subject: &'a Subject,
    process: &'a mut Process,
    opener: &'a mut Opener,
    tables: &'a mut TableCache,
    world: &'a mut World<'w>,
}

/// What a walk in user space reads.
struct HandedOver<'s, 'a, 'w> {
    snapshot: &'s Arc<Snapshot>,
    memory: Inspected<'s>,
    /// A stepper has asked for memory that is gone by now.
    has_missed_memory: bool,
    /// Whether it stops at a frame that a runtime steps, and whether it has.
    stops_at_claims: bool,
    is_at_claim: bool,
    /// Whether the instructions of generated code are followed, and whether any have been.
    follows_code: bool,
    has_followed_code: bool,
    /// Of the next frame.
    is_after_call: bool,
    rules: &'s mut RuleFinder<'a, 'w>,
}

impl Unwinder {
    pub fn new(tables: TableCache) -> Self {
        Self { tables, walker: Walker::default() }
    }

    /// Gives the user stack, and why it ends.
    pub fn unwind(
        &mut self,
        sample: &Sample<'_>,
        subject: &Subject,
        process: &mut Process,
        opener: &mut Opener,
        world: &mut World<'_>,
    ) -> (UserStack, End) {
        let mut rules = RuleFinder { subject, process, opener, tables: &mut self.tables, world };
        let handed_over = sample.snapshot.as_deref().filter(|_| sample.end == End::NotLoaded);
        let mut stack = UserStack {
            frames: sample.user_frames.to_vec(),
            stack_pointers: sample.sections.stack_pointers().to_vec(),
            raw_frames: sample.sections.raw_frames().to_vec(),
        };
        stack.truncate(handed_over.map_or(stack.frames.len(), Snapshot::frames_before));
        if stack.frames.is_empty() && handed_over.is_none() {
            return (stack, sample.end);
        }
        // Without a snapshot, a lone frame is merely where the task was: no table has been used on it.
        if sample.end == End::NotLoaded && handed_over.is_none() && stack.frames.len() == 1 {
            let _ = rules.rule_at(stack.frames[0]);
            return (stack, End::NotLoaded);
        }
        if let Some(position) = rules.first_stale(&stack.frames, sample) {
            // A walk that was handed over at once has no frame yet.
            stack.frames.extend(handed_over.map(|snapshot| ProcessAddress(snapshot.header.cursor.pc)));
            stack.truncate(position + 1);
            let _ = rules.rule_at(stack.frames[position]);
            return (stack, End::Remapped);
        }
        let Some(snapshot) = &sample.snapshot else { return (stack, sample.end) };

        let (layouts, sink) = (rules.process.runtimes.layouts().to_vec(), rules.world.sink);
        let SnapshotHeader { cursor, anchor, thread_pointer, .. } = snapshot.header;
        let start = Start { cursor, anchor, thread_pointer, layouts: &layouts };
        let memory = inspect(rules.process, subject, rules.world);
        let mut surroundings = HandedOver {
            snapshot,
            memory,
            has_missed_memory: false,
            stops_at_claims: false,
            is_at_claim: false,
            follows_code: handed_over.is_some(),
            has_followed_code: false,
            is_after_call: cursor.after_call != 0,
            rules: &mut rules,
        };
        if handed_over.is_some() {
            sink.count(Counter::FinishedInUserSpace, 1);
            let end = surroundings.walk(&mut self.walker, start, &mut stack);
            if surroundings.has_followed_code
                && surroundings.rules.process.wonders_about_following(sample.time)
            {
                let mut by_pointers = stack.clone();
                by_pointers.truncate(snapshot.frames_before());
                surroundings.follows_code = false;
                surroundings.walk(&mut self.walker, start, &mut by_pointers);
                if by_pointers != stack {
                    rules.process.follow_code(sample.time);
                }
            }
            let last = stack.frames.last().copied().unwrap_or_default();
            if end == End::BeyondCopy && !rules.switches_stacks(last) {
                rules.complete_tables(&stack.frames);
            }
            // That Go's scheduler has no goroutine can only be told by BPF, once it knows the runtime.
            let may_have_goroutine = end == End::Outermost
                && rules.process.runtimes.claims().at(last).is_some()
                && rules.lacked_claims(sample)
                && rules.switches_stacks(last);
            return (stack, if may_have_goroutine { End::BeyondCopy } else { end });
        }
        let mut again = UserStack::default();
        match surroundings.walk(&mut self.walker, start, &mut again) {
            End::BeyondCopy if stack.frames.starts_with(&again.frames) => {}
            // The objects in raw frames may have moved since.
            end if (end, &again.frames) == (sample.end, &stack.frames) => {
                sink.count(Counter::CrossChecksAgreed, 1);
                #[cfg(feature = "testing")]
                sink.capture(crate::Replay::record(start, &mut surroundings));
            }
            _ if surroundings.has_missed_memory => {}
            _ => sink.count(Counter::CrossChecksDiffered, 1),
        }
        (stack, sample.end)
    }
}

impl RuleFinder<'_, '_> {
    /// The first frame that was unwound, or would be, with a stale mapping.
    fn first_stale(&self, frames: &[ProcessAddress], sample: &Sample<'_>) -> Option<usize> {
        if self.process.maps.is_doubtful_at(sample.time) {
            return Some(0);
        }
        let mut checked = ProcessAddress(0)..ProcessAddress(0);
        frames.iter().position(|address| {
            if checked.contains(address) {
                return false;
            }
            let region = self.process.regions.find(*address);
            // A stepper reads the code as it is, so it does not matter when a part of its range was mapped.
            if let Some(claim) = self.process.runtimes.claims().at(*address)
                && region.is_none_or(Region::is_anonymous)
            {
                checked = claim.addresses.clone();
                return self.lacked_claims(sample);
            }
            let Some(region) = region else { return true };
            checked = region.start..region.end;
            region.rules.note_use(sample.time);
            region.published_in.is_none_or(|first| first > sample.generation)
        })
    }

    /// Whether BPF took the sample before it was told of the runtimes' code.
    fn lacked_claims(&self, sample: &Sample<'_>) -> bool {
        self.process.runtimes.claims_published_in.is_none_or(|first| first > sample.generation)
    }

    /// A goroutine's stack is not copied beside the scheduler's until BPF knows the runtime, which no table would mend.
    fn switches_stacks(&self, address: ProcessAddress) -> bool {
        let function = || {
            let code = &self.process.regions.find(address)?.code;
            let Executable { go, elf, .. } = &*code.image()?.executable;
            GoTable::new(go.as_ref()?, elf).function_at(code.bias().to_file(address).0)
        };
        function().is_some_and(|function| function.switches_stacks)
    }

    /// Stacks as deep as this one are whole only if BPF never has to hand them over.
    fn complete_tables(&mut self, frames: &[ProcessAddress]) {
        for region in frames.iter().filter_map(|address| self.process.regions.find(*address)) {
            if let (Rules::Table(loaded), Some(image)) = (&region.rules, region.code.image()) {
                self.tables.complete_later(loaded, &image.executable, self.world.tables);
            }
        }
    }

    fn load_rules(&mut self, position: usize) {
        let region = &mut Rc::make_mut(&mut self.process.regions).all_mut()[position];
        if let Some(original) = self.opener.original_of(&region.code, self.subject.tasks(), self.world) {
            region.code = Rc::new(original);
            self.process.runtimes.note_new_code();
        }
        region.rules = match self.opener.image(&region.code, self.subject.tasks(), self.world) {
            Ok(image) => {
                self.process.runtimes.note_opened_file();
                self.tables.rules(&image.executable, self.world.tables, self.subject.time)
            }
            Err(NoImage::Generated) => Rules::FramePointers,
            Err(NoImage::Unreadable | NoImage::Invalid) => Rules::Unreadable,
        };
        self.process.is_outdated_in_bpf |= region.published_in.is_some();
        self.process.runs_generated_code |=
            matches!(region.rules, Rules::FramePointers) && !region.code.mapping.is_for_uprobes();
    }

    fn rule_at(&mut self, address: ProcessAddress) -> Result<Rule, End> {
        if self.process.regions.position(address).is_none() {
            self.process.read_maps(self.subject, self.world);
        }
        let position = self.process.regions.position(address).ok_or(End::UnknownCode)?;
        if matches!(self.process.regions.all()[position].rules, Rules::Pending) {
            self.load_rules(position);
        }
        let (region, time) = (&self.process.regions.all()[position], self.subject.time);
        if time < region.code.known_from {
            return Err(End::Remapped);
        }
        region.rules.note_use(time);
        self.process.is_outdated_in_bpf |= region.published_in.is_none() && region.unsteady_until <= time;
        let (in_file, pages) = (region.code.bias().to_file(address), &mut *self.world.tables);
        let claims = self.process.runtimes.claims();
        match (claims.target(region, claims.at(address)), &region.rules, region.code.image()) {
            (Target::Branch(_), Rules::Table(loaded), Some(image)) => {
                let rule = loaded.table.borrow_mut().rule_at(in_file, &image.executable, pages);
                if rule == Err(End::FileUnreadable) && !image.executable.is_unmodified() {
                    Rc::make_mut(&mut self.process.regions).all_mut()[position].rules = Rules::Unreadable;
                    self.process.is_outdated_in_bpf = true;
                }
                rule
            }
            (target, ..) => find_rule(pages, target, in_file.0),
        }
    }
}

impl HandedOver<'_, '_, '_> {
    fn walk(&mut self, walker: &mut Walker, start: Start<'_>, stack: &mut UserStack) -> End {
        walker.begin(start, stack);
        self.stops_at_claims = !start.layouts.is_empty();
        let end = loop {
            let end = walker.go_on(self);
            walker.add_frames_to(stack);
            if !std::mem::take(&mut self.is_at_claim) {
                break end;
            }
            let (process, before) = (&*self.rules.process, stack.frames.len());
            let extents = process.regions.claimed(process.runtimes.claims());
            let step = |memory| step_claimed_frames(walker, self.snapshot.clone(), extents, memory);
            let (end, has_missed_memory) =
                self.memory.own_memory().and_then(step).unwrap_or((End::NoRule, true));
            self.has_missed_memory |= has_missed_memory;
            walker.add_frames_to(stack);
            // BPF is to be given the regions that these frames are in.
            stack.frames[before..].iter().for_each(|address| _ = self.rules.rule_at(*address));
            if end != End::NotLoaded || stack.frames.len() == before {
                break end;
            }
        };
        self.stops_at_claims = false;
        end
    }
}

impl Surroundings for HandedOver<'_, '_, '_> {
    fn read_stack(&mut self, address: ProcessAddress, into: &mut [u8]) -> Result<(), End> {
        self.snapshot.read(address, into)
    }

    fn read_memory(&mut self, address: ProcessAddress, into: &mut [u8]) -> Option<()> {
        let read = self.memory.read(address, into);
        self.has_missed_memory |= read.is_none();
        read
    }

    fn rule_at(&mut self, address: ProcessAddress) -> Result<Rule, End> {
        let rule = self.rules.rule_at(address)?;
        self.is_at_claim = self.stops_at_claims && rule.kind == RuleKind::Runtime as u8;
        let pc = address.0
            + u64::from(std::mem::replace(&mut self.is_after_call, rule.kind != RuleKind::Signal as u8));
        if self.follows_code
            && rule.kind == RuleKind::FramePointer as u8
            && self.rules.process.has_unclaimed_code_at(address)
        {
            self.has_followed_code = true;
            let cursor = Some(&self.snapshot.header.cursor).filter(|cursor| cursor.pc == pc);
            return Ok(self.rules.process.followed_rule(&self.memory, pc, cursor).unwrap_or(rule));
        }
        if self.is_at_claim { Err(End::NotLoaded) } else { Ok(rule) }
    }
}
