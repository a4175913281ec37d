//! Passes each record through the stages, and keeps them within their budgets.

use std::rc::Rc;
use std::sync::Arc;

use profcol_abi::{End, PAGE_BYTES};
use profcol_ebpf::{Change, Measure, Record, Sample};
use profcol_executable::Store;
use profcol_sys::Timestamp;

use crate::code::Opener;
use crate::heaps::Heaps;
use crate::process::{InBpf, Subject};
use crate::publisher::Publisher;
use crate::report::{KernelSymbols, ReportBuilder, ResolvedSample, Thread};
use crate::runtimes::Runtimes;
use crate::tables::{Rules, TableCache};
use crate::tracker::{ProcessTracker, has_user_stack};
use crate::unwinder::Unwinder;
use crate::world::World;
use crate::{Counter, Gauge, Selector, Settings};

const BYTES_PER_EVENT: usize = 1024;

pub(crate) struct Stages {
    pub settings: Rc<Settings>,
    pub tracker: ProcessTracker,
    pub unwinder: Unwinder,
    pub runtimes: Runtimes,
    pub reports: ReportBuilder,
    pub opener: Opener,
    /// It is there if memory is profiled.
    pub heaps: Option<Heaps>,
    /// The sites of probes that have asked to be detached.
    pub too_fast: Vec<u16>,
    publisher: Publisher,
    /// What the processes took when they were last measured, and a guess at what has been added since.
    likely_process_bytes: usize,
}

impl Stages {
    pub fn new(
        settings: Rc<Settings>,
        selector: Option<Rc<dyn Selector>>,
        store: Arc<Store>,
        kernel: KernelSymbols,
        world: &mut World<'_>,
    ) -> Self {
        // The store takes three quarters of the descriptors, and connections need some too.
        let descriptors =
            rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
        let runtimes = Runtimes::new(settings.clone(), (descriptors / 16).min(1024) as usize);
        Self {
            tracker: ProcessTracker::new(settings.clone(), selector),
            unwinder: Unwinder::new(TableCache::new(settings.budget.unwind_source, world.tables)),
            publisher: Publisher::new(&runtimes.layouts_in_every_process(), world.tables),
            runtimes,
            reports: ReportBuilder::new(settings.clone(), kernel, world.clock.now()),
            opener: Opener::new(store),
            heaps: settings.memory.clone().map(|memory| Heaps::new(memory, settings.budget.live_allocations)),
            too_fast: Vec::new(),
            likely_process_bytes: 0,
            settings,
        }
    }

    pub fn handle(&mut self, record: Record<'_>, world: &mut World<'_>) {
        match record {
            Record::Sample(sample) => self.take(sample, world),
            Record::PairEnd { trigger, tid, since, time } => {
                self.reports.end_pair((trigger, tid), since, time, world)
            }
            Record::TooFast { site } => self.too_fast.push(site),
            Record::Freed { pid, address } => self.heaps.iter_mut().for_each(|it| it.free(pid, address)),
            Record::OutOfMemory { pid } => self.heaps.iter_mut().for_each(|it| it.note_oom_kill(pid)),
            Record::Node { pid, address, bytes } => {
                self.heaps.iter_mut().for_each(|it| it.add_node(pid, address, bytes))
            }
        }
    }

    /// Looks at a process's heap without waiting for a sample, which an idle one does not give.
    pub fn adopt(&mut self, pid: u32, world: &mut World<'_>) {
        let Some(heaps) = &mut self.heaps else { return };
        let (subject, process) = (&Subject::new(pid, pid, world.clock.now()), self.tracker.get(pid));
        self.runtimes.look(process, subject, &mut self.opener, world);
        let identity = process.identify(subject, &self.settings.exported_variables, world);
        heaps.examine(process, &identity, subject.time, self.opener.store(), world);
    }

    pub fn end_interval(&mut self, now: Timestamp, is_last: bool, world: &World<'_>) {
        if let Some(heaps) = &mut self.heaps {
            heaps.report(now, is_last, &self.tracker, &mut self.reports, world);
        }
        self.reports.end_interval(now, world);
    }

    pub fn replay_until(&mut self, time: Timestamp, world: &mut World<'_>) {
        while let Some(event) = world.events.next_until(time) {
            self.likely_process_bytes += BYTES_PER_EVENT;
            if let Change::Lost { .. } = event.change {
                world.sink.count(Counter::EventLosses, 1);
                self.reports.kernel.has_missed_events = true;
            }
            match event.change {
                Change::KernelSymbol { start, end, name } => {
                    self.reports.kernel.note_symbol(event.time, start, end, name)
                }
                _ => self.tracker.apply(event, world),
            }
        }
    }

    fn take(&mut self, sample: &Sample<'_>, world: &mut World<'_>) {
        self.replay_until(sample.time, world);
        let Self {
            settings,
            tracker,
            unwinder,
            runtimes,
            reports,
            opener,
            heaps,
            publisher,
            likely_process_bytes,
            ..
        } = self;
        let subject = &Subject::new(sample.pid, sample.tid, sample.time);
        let Some(process) = tracker.track(sample, subject, world) else { return };
        let (bytes_before, has_missed) = (process.rough_bytes(), sample.end == End::NotLoaded);
        if has_missed {
            process.runtimes.note_miss();
        }

        // The walk needs the runtimes' claims. It may have tables to compile, for which BPF should not wait.
        let mut looks = has_user_stack(sample) && process.runtimes.is_due(sample.time);
        if looks && runtimes.look(process, subject, opener, world) {
            publisher.publish(process, world);
        }
        let (mut stack, mut end) = unwinder.unwind(sample, subject, process, opener, world);
        if process.runs_generated_code {
            process.judge_frame_pointers(&stack, end, sample.time);
        }
        // The walk may have found code that was unknown.
        if has_user_stack(sample) && process.runtimes.is_due(sample.time) {
            runtimes.look(process, subject, opener, world);
            looks = true;
        }
        if process.is_outdated_in_bpf || (has_missed && matches!(process.in_bpf, InBpf::Unknown)) {
            publisher.publish(process, world);
        }
        let measure = settings.triggers[usize::from(sample.trigger.0)].measure();
        let event = measure.and_then(|_| sample.sections.event());
        let allocated = event.filter(|_| measure == Some(Measure::Allocation)).map(|event| event.class);
        let resolved =
            runtimes.resolve(process, subject, (sample.sections, allocated), (&mut stack, &mut end), world);

        *likely_process_bytes += process.rough_bytes().saturating_sub(bytes_before);
        if resolved.unnamed > 0 {
            world.sink.count(Counter::UnnamedFrames, resolved.unnamed);
        }
        if let Some(span) = resolved.span {
            world.sink.count(span.map_or_else(Counter::SpanFault, |_| Counter::InSpans), 1);
        }
        // A walk ends at code that cannot be known, so no other frame can be in it.
        let ends_in_unknown_code = end != End::Outermost
            && stack.frames.last().is_some_and(|last| !process.knows_code_at(*last, sample.time));
        let identity = process.identify(subject, &settings.exported_variables, world);
        runtimes.note_problems(process, &identity, subject, world);
        if let Some(heaps) = heaps.as_mut().filter(|_| looks) {
            heaps.examine(process, &identity, sample.time, opener.store(), world);
        }
        let resolved = ResolvedSample {
            trigger: sample.trigger,
            identity,
            thread: Some(Thread { tid: sample.tid, cpu: sample.cpu, name: *sample.thread_name }),
            kernel_frames: sample.kernel_frames.to_vec(),
            user_frames: stack.frames,
            runtime_frames: resolved.frames,
            regions: process.regions.clone(),
            ends_in_unknown_code,
            end,
            span: resolved.span.and_then(Result::ok),
            labels: resolved.labels,
        };
        let allocation = reports.add(resolved, event, sample.time, world).zip(event);
        if let (Some(heaps), Some((resolved, event))) =
            (heaps, allocation.filter(|(_, event)| event.address.0 != 0))
        {
            heaps.allocate(process, resolved, event, sample.time, world);
        }
    }

    /// A process that is left out gives no samples, so a context that it publishes has to be looked for.
    pub fn read_contexts_of_the_excluded(&mut self, now: Timestamp, world: &mut World<'_>) {
        for process in
            self.tracker.living().filter(|it| it.is_target == Some(false) && it.runtimes.is_due(now))
        {
            process.runtimes.expect_context();
            self.runtimes.look(
                process,
                &Subject::new(process.pid, process.pid, now),
                &mut self.opener,
                world,
            );
        }
    }

    /// Going over every process is expensive, so far from the limit it is left to the upkeep.
    pub fn keep_within_budget(&mut self, world: &mut World<'_>) {
        if self.likely_process_bytes > self.settings.budget.processes / 4 {
            self.shrink_processes(world);
        }
    }

    fn shrink_processes(&mut self, world: &mut World<'_>) {
        let cached = self.runtimes.heap_bytes();
        let (evicted, bytes) =
            self.tracker.shrink_to(self.settings.budget.processes.saturating_sub(cached), world.tables);
        self.likely_process_bytes = bytes;
        world.sink.count(Counter::ProcessesEvicted, evicted);
        world.sink.set(Gauge::ProcessBytes, bytes + cached);
    }

    /// A `thorough` upkeep also looks at what gave no sign of change.
    pub fn upkeep(&mut self, now: Timestamp, thorough: bool, world: &mut World<'_>) {
        self.tracker.sweep(thorough, world);
        self.opener.close_unused();
        self.runtimes.tidy(self.opener.store(), thorough);
        self.shrink_processes(world);
        self.publisher.retire_unused_layouts(world.tables);
        self.evict_tables(now, thorough, world);
        self.reports.kernel.refresh(thorough);
        world.sink.set(Gauge::TableBytes, world.tables.in_use() * PAGE_BYTES);
        world.sink.set(Gauge::Processes, self.tracker.len());
    }

    fn evict_tables(&mut self, now: Timestamp, thorough: bool, world: &mut World<'_>) {
        let tables = &mut self.unwinder.tables;
        let evicted = tables.evict(world.tables, self.opener.store(), now);
        if thorough || !evicted.is_empty() || tables.has_waiting() {
            let gone: foldhash::HashSet<_> = evicted.iter().map(Rc::as_ptr).collect();
            let unwanted = |rules: &Rules| match rules {
                Rules::Table(table) => gone.contains(&Rc::as_ptr(table)),
                Rules::NoMemory => true,
                // Its mount may only have stalled.
                Rules::Unreadable => thorough,
                Rules::Pending | Rules::FramePointers => false,
            };
            self.tracker.reset_rules(unwanted, world.tables);
        }
        evicted.iter().for_each(|table| table.retire(world.tables));
        tables.reopen_refused_parts(world.tables);
        world.sink.count(Counter::TablesEvicted, evicted.len());
    }
}
