//! What each process has in use, from its sampled allocations and frees or from its runtime's own counts.

mod live;

use std::rc::Rc;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use profcol_abi::{End, ListLayout, UserProbe};
use profcol_ebpf::EventWords;
use profcol_executable::{Executable, FileId, Store};
use profcol_process::Task;
use profcol_runtime::{HeapReader, HeapSource};
use profcol_sys::{ProcessAddress, Timestamp};

use self::live::Live;
use crate::identity::Identity;
use crate::process::{Birth, Process};
use crate::report::{Amounts, ReportBuilder, ResolvedSample};
use crate::tracker::ProcessTracker;
use crate::world::World;
use crate::{Counter, Gauge, Memory};

const MAX_LOGGED_PROBLEMS: usize = 1024;

/// What the stages need of the kernel.
pub(crate) enum Request {
    Probes { file: FileId, probes: Rc<[UserProbe]>, program: String },
    CopyAtTheEnd { pid: u32, list: Option<ListLayout> },
}

struct Heap {
    identity: Rc<Identity>,
    since: Timestamp,
    live: Live,
    /// The files whose probes report to it.
    probed: Vec<FileId>,
    reader: Option<(Box<dyn HeapReader>, Arc<Executable>)>,
    /// Its last records may still be in the ring, so it stays for one more interval.
    has_ended: bool,
}

pub(crate) struct Heaps {
    settings: Memory,
    limit: usize,
    by_pid: HashMap<u32, Heap>,
    /// Those whose PID has another program by now.
    replaced: Vec<Heap>,
    /// Of the live allocations, as last measured and with what has been added since.
    bytes: usize,
    unwatched: Vec<FileId>,
    next_reading: Timestamp,
    logged_problems: HashSet<(String, &'static str)>,
    pub requests: Vec<Request>,
}

impl Heap {
    fn read(&mut self, pid: u32, logged: &mut HashSet<(String, &'static str)>, world: &World<'_>) {
        let Some(((reader, _), memory)) = self.reader.as_mut().zip(world.procfs.address_space(Task(pid)))
        else {
            return;
        };
        if let Err(problem) = reader.read(&memory) {
            log_once(logged, self.identity.program(), problem);
        }
    }

    /// Reports what has been allocated since the last time, and perhaps what is in use.
    fn report(&mut self, with_levels: bool, settings: &Memory, now: Timestamp, reports: &mut ReportBuilder) {
        if let Some((reader, executable)) = &mut self.reader {
            for site in reader.take_sites(executable, self.identity.is_oom_killed.get()) {
                let end = if site.is_whole { End::Outermost } else { End::TooDeep };
                let sample =
                    ResolvedSample::of_frames(settings.trigger, self.identity.clone(), site.frames, end);
                let in_use = if with_levels { site.in_use } else { [0.0; 2] };
                reports.add_amounts(
                    &sample,
                    [Amounts { span: None, allocated: site.allocated, in_use }],
                    now,
                );
            }
        }
        if with_levels {
            let mut all: Vec<_> = self.live.allocations().collect();
            all.sort_unstable_by_key(|it| Rc::as_ptr(&it.stack));
            for of_stack in all.chunk_by(|a, b| Rc::ptr_eq(&a.stack, &b.stack)) {
                let amounts = of_stack.iter().map(|it| Amounts {
                    span: it.span,
                    allocated: [0.0; 2],
                    in_use: Amounts::bytes_and_objects(it.weight, it.size),
                });
                reports.add_amounts(&of_stack[0].stack.sample, amounts, now);
            }
        }
    }
}

fn log_once(logged: &mut HashSet<(String, &'static str)>, program: String, problem: &'static str) {
    if logged.len() < MAX_LOGGED_PROBLEMS && logged.insert((program.clone(), problem)) {
        tracing::warn!(program, "{problem}");
    }
}

impl Heaps {
    /// `limit` is for the live allocations of all processes.
    pub fn new(settings: Memory, limit: usize) -> Self {
        Self {
            settings,
            limit,
            by_pid: HashMap::default(),
            replaced: Vec::new(),
            bytes: 0,
            unwatched: Vec::new(),
            next_reading: Timestamp::default(),
            logged_problems: HashSet::default(),
            requests: Vec::new(),
        }
    }

    fn heap_of(&mut self, process: &Process, identity: &Rc<Identity>, time: Timestamp) -> &mut Heap {
        if self.by_pid.get(&process.pid).is_some_and(|heap| !process.is_older_than(heap.since)) {
            self.replaced.extend(self.by_pid.remove(&process.pid));
        }
        self.by_pid.entry(process.pid).or_insert_with(|| Heap {
            identity: identity.clone(),
            since: time,
            live: Live::default(),
            probed: Vec::new(),
            reader: None,
            has_ended: false,
        })
    }

    /// Takes up the sources that the process's runtimes have.
    pub fn examine(
        &mut self,
        process: &Process,
        identity: &Rc<Identity>,
        time: Timestamp,
        store: &Store,
        world: &World<'_>,
    ) {
        for (file, source) in process.runtimes.heap_sources() {
            let (pid, heap) = (process.pid, self.heap_of(process, identity, time));
            match source {
                HeapSource::Probes(probes) if !heap.probed.contains(&file) => {
                    heap.probed.push(file);
                    self.requests.push(Request::Probes { file, probes, program: identity.program() });
                }
                HeapSource::Reader(mut reader) if heap.reader.is_none() => {
                    let Some(executable) = store.get(file) else { continue };
                    // What it allocated before the profiler's start belongs to no interval.
                    if !matches!(process.birth, Birth::Exec(_))
                        && let Some(memory) = world.procfs.address_space(Task(pid))
                    {
                        let _ = reader.read(&memory);
                        reader.take_sites(&executable, false);
                    }
                    let list = Some(reader.list());
                    heap.reader = Some((reader, executable));
                    self.requests.push(Request::CopyAtTheEnd { pid, list });
                }
                HeapSource::Probes(_) | HeapSource::Reader(_) => {}
            }
        }
    }

    pub fn allocate(
        &mut self,
        process: &Process,
        sample: ResolvedSample,
        event: EventWords,
        time: Timestamp,
        world: &World<'_>,
    ) {
        let unwatched = std::mem::take(&mut self.unwatched);
        let heap = self.heap_of(process, &sample.identity, time);
        let before = heap.live.heap_bytes();
        if !heap.probed.iter().any(|file| unwatched.contains(file)) {
            heap.live.add(sample, event);
        }
        self.bytes += heap.live.heap_bytes().saturating_sub(before);
        self.unwatched = unwatched;
        if self.bytes > self.limit {
            self.make_room(world);
        }
    }

    fn measure(&mut self) -> usize {
        self.bytes = self.by_pid.values().chain(&self.replaced).map(|heap| heap.live.heap_bytes()).sum();
        self.bytes
    }

    /// The process that takes most gives way, so that it cannot crowd the others out.
    fn make_room(&mut self, world: &World<'_>) {
        while self.measure() > self.limit / 8 * 7 {
            let all = self.by_pid.values_mut().chain(&mut self.replaced);
            let Some(largest) = all.max_by_key(|heap| heap.live.heap_bytes()) else { return };
            let mut dropped = largest.live.thin();
            if largest.live.least_weight == u64::MAX {
                dropped += std::mem::take(&mut largest.live).allocations().len();
            }
            world.sink.count(Counter::LiveAllocationsThinned, dropped);
            let problem = "the table of live allocations is full, so fewer samples stand for this program's heap; \
                           raise memory_limit_mib for finer profiles";
            log_once(&mut self.logged_problems, largest.identity.program(), problem);
        }
    }

    pub fn free(&mut self, pid: u32, address: ProcessAddress) {
        self.by_pid.get_mut(&pid).into_iter().for_each(|heap| heap.live.free(address));
    }

    /// After frees were missed, any allocation could pass for a leak.
    pub fn forget_allocations(&mut self) {
        tracing::warn!("frees were lost, so what is in use counts only the allocations from now on");
        self.by_pid.values_mut().for_each(|heap| heap.live = Live::default());
    }

    pub fn set_unwatched(&mut self, files: Vec<FileId>) {
        let is_blind = |heap: &&mut Heap| heap.probed.iter().any(|file| files.contains(file));
        self.by_pid.values_mut().filter(is_blind).for_each(|heap| heap.live = Live::default());
        self.unwatched = files;
    }

    pub fn add_node(&mut self, pid: u32, address: ProcessAddress, bytes: &[u8]) {
        if let Some(Heap { reader: Some((reader, _)), identity, .. }) = self.by_pid.get_mut(&pid)
            && let Err(problem) = reader.add_node(address, bytes)
        {
            log_once(&mut self.logged_problems, identity.program(), problem);
        }
    }

    pub fn note_oom_kill(&mut self, pid: u32) {
        if let Some(heap) =
            self.by_pid.get_mut(&pid).filter(|heap| !heap.identity.is_oom_killed.replace(true))
        {
            tracing::warn!(pid, program = %heap.identity.program(), "a process was killed for lack of memory; its last heap is reported");
        }
    }

    /// Adds the readings that are due to the report that is about to leave.
    pub fn report(
        &mut self,
        now: Timestamp,
        is_last: bool,
        tracker: &ProcessTracker,
        reports: &mut ReportBuilder,
        world: &World<'_>,
    ) {
        let Self { settings, by_pid, replaced, logged_problems, requests, .. } = self;
        let is_due = now >= self.next_reading;
        if is_due {
            self.next_reading = now + settings.interval;
        }
        by_pid.retain(|&pid, heap| {
            let process = tracker.find(pid);
            let is_same = process.is_none_or(|it| it.is_older_than(heap.since));
            let is_wanted = !is_same || process.is_none_or(|it| it.is_target != Some(false));
            let is_over = heap.has_ended || (is_last && !is_same);
            heap.has_ended = !is_same || !world.procfs.is_running(Task(pid));
            if is_over || (is_last && heap.has_ended) || !is_wanted {
                let with_levels = settings.reports_only_the_last || heap.identity.is_oom_killed.get();
                is_wanted.then(|| heap.report(with_levels, settings, now, reports));
                requests.extend(heap.reader.as_ref().map(|_| Request::CopyAtTheEnd { pid, list: None }));
                return false;
            }
            if (is_due || is_last) && !heap.has_ended && !heap.identity.is_oom_killed.get() {
                heap.read(pid, logged_problems, world);
                heap.report(is_last || !settings.reports_only_the_last, settings, now, reports);
                heap.live.tidy();
            } else if is_last {
                heap.report(true, settings, now, reports);
            }
            true
        });
        for mut heap in replaced.drain(..) {
            heap.report(heap.identity.is_oom_killed.get(), settings, now, reports);
        }
        if self.measure() < self.limit / 4 {
            self.by_pid.values_mut().for_each(|heap| heap.live.least_weight /= 2);
        }
        world.sink.set(
            Gauge::LiveAllocations,
            self.by_pid.values().map(|heap| heap.live.allocations().len()).sum(),
        );
    }
}
