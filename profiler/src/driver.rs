//! Runs the stages on the real kernel: reads the ring, follows the CPUs, and keeps the intervals.

use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use profcol_abi::WAKEUP_INTERVAL_NS;
use profcol_ebpf::{
    Events, KernelTables, Losses, Measure, MemoryLimit, Ring, Sampler, Sideband, Trigger, TriggerId,
};
use profcol_executable::{Executable, Handle, Store};
use profcol_process::SystemProcfs;
use profcol_runtime::RUNTIMES;
use profcol_sys::{Clock, SystemClock, Timestamp};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Resource, Rlimit};

use crate::events::Attachments;
use crate::heaps::Request;
use crate::report::KernelSymbols;
use crate::stages::Stages;
use crate::world::World;
use crate::{Counter, Facts, Follow, Loss, Selector, Settings, Sink};

const DRAIN_INTERVAL: Duration = Duration::from_millis(500);
const SETTLING_DRAIN_INTERVAL: Duration = Duration::from_millis(10);
/// A recording is short, and so is what it sees: files and code objects have to be read while they exist.
const RECORDING_DRAIN_INTERVAL: Duration = Duration::from_millis(20);
/// After it has woken us, BPF does not do so again for a while. An urgent sample may have come meanwhile.
const FOLLOW_UP: Duration = Duration::from_nanos(WAKEUP_INTERVAL_NS * 6 / 5);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
const BUDGET_INTERVAL: Duration = Duration::from_secs(1);
const UPKEEPS_PER_MINUTE: u64 = 12;
/// A sample gets its time before it enters the ring, so events this recent may still have one before them.
const SAMPLE_DELAY: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Kernel(#[from] profcol_ebpf::Error),
    #[error("no CPU in `pin_cpu_ids` is online")]
    NoCpu,
    #[error("cannot sample {0}: {1}")]
    Event(String, String),
}

/// What a [`World`] borrows.
struct Host {
    tables: KernelTables,
    sideband: Sideband,
    sink: Box<dyn Sink>,
}

impl Host {
    fn world(&mut self) -> World<'_> {
        let Self { tables, sideband, sink } = self;
        World { tables, events: sideband, procfs: &SystemProcfs, clock: &SystemClock, sink: &**sink }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wakeup {
    Stop,
    Ring,
    Other,
}

/// It reads files and compiles tables, so it needs a thread of its own.
pub struct Profiler {
    settings: Rc<Settings>,
    selector: Option<Rc<dyn Selector>>,
    sampler: Sampler,
    attachments: Attachments,
    /// It is held so that its probes stay.
    malloc_sampler: Option<Arc<Executable>>,
    ring: Ring,
    host: Host,
    stages: Stages,
    is_on_duty: bool,
    upkeeps: u64,
    next_budget_check: Timestamp,
    /// By trigger, as last counted.
    losses: Vec<Losses>,
}

impl Profiler {
    /// Starts sampling. Without a selector, every process that is followed is sampled.
    pub fn start(
        settings: Settings,
        selector: Option<Rc<dyn Selector>>,
        store: Arc<Store>,
        sink: Box<dyn Sink>,
    ) -> Result<Self, StartError> {
        let (settings, budget) = (Rc::new(settings.clone()), settings.budget);
        let (sampler, tables, ring) = Sampler::load(&profcol_ebpf::Settings {
            triggers: settings.triggers.clone(),
            memory: MemoryLimit {
                bytes: budget.kernel,
                may_grow: budget.kernel_may_grow,
                ring_bytes: settings.recording_ring_bytes,
            },
            only_pid: settings.follow.only_pid(),
            min_process_age: settings.min_process_age,
            sample_idle: settings.samples_idle,
            cross_check: settings.cross_check,
            check_kernel_version: settings.checks_kernel_version,
            pinned_maps: RUNTIMES.iter().filter_map(|(_, it)| (it.pinned_map)(&settings.runtimes)).collect(),
        })?;
        // Every executable in use stays open, and each CPU takes two descriptors.
        let files = rustix::process::getrlimit(Resource::Nofile);
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

        let kernel = KernelSymbols::read(settings.triggers.iter().any(Trigger::is_of_waits));
        let mut host = Host { tables, sideband: Sideband::default(), sink };
        let mut profiler = Self {
            stages: Stages::new(settings.clone(), selector.clone(), store, kernel, &mut host.world()),
            losses: vec![Losses::default(); settings.triggers.len()],
            settings,
            selector,
            sampler,
            attachments: Attachments::default(),
            malloc_sampler: None,
            ring,
            host,
            is_on_duty: false,
            upkeeps: 0,
            next_budget_check: Timestamp::default(),
        };
        profiler.decide_duty();
        profiler.follow_cpus()?;
        profiler.attach_events()?;
        profcol_sys::heap::release_free_memory();
        Ok(profiler)
    }

    fn attach_events(&mut self) -> Result<(), StartError> {
        let store = self.stages.opener.store();
        if let Some((trigger, path)) =
            self.settings.memory.as_ref().and_then(|it| Some((it.trigger, it.sampler.as_ref()?)))
        {
            let file = std::fs::File::open(path)
                .and_then(Handle::new)
                .map_err(Into::into)
                .and_then(|it| store.add_file(it));
            let file =
                file.map_err(|error| StartError::Event(path.display().to_string(), error.to_string()))?;
            let probes = profcol_runtime::probes_of_sampler(&file).unwrap_or_default();
            self.attachments.want_allocations(trigger, file.id, probes, "the sampler of malloc".to_owned());
            self.malloc_sampler = Some(file);
        }
        let attached = self.attachments.attach_all(&self.settings.events, &mut self.sampler, store);
        attached.map_err(|(name, cause)| StartError::Event(name, cause))?;
        if let Follow::Processes(pids) | Follow::Families(pids) = &self.settings.follow {
            pids.iter().for_each(|pid| self.stages.adopt(*pid, &mut self.host.world()));
        }
        self.tend_probes(SystemClock.now(), false);
        Ok(())
    }

    /// Does what the stages have asked for. A `thorough` look also sees which files have changed or gone.
    fn tend_probes(&mut self, now: Timestamp, mut thorough: bool) {
        for site in self.stages.too_fast.drain(..) {
            if let Some(trigger) = self.attachments.detach(site, now) {
                self.host.sink.count(Counter::Detached(trigger), 1);
                thorough = true;
            }
        }
        if let Some((heaps, memory)) = self.stages.heaps.as_mut().zip(self.settings.memory.as_ref()) {
            for request in heaps.requests.drain(..) {
                match request {
                    Request::Probes { file, probes, program } => {
                        thorough |= self.attachments.want_allocations(memory.trigger, file, probes, program);
                    }
                    Request::CopyAtTheEnd { pid, list } => self.sampler.copy_at_the_end(pid, list),
                }
            }
        }
        if thorough {
            self.attachments.refresh(now, &mut self.sampler, self.stages.opener.store());
            self.stages
                .heaps
                .iter_mut()
                .for_each(|heaps| heaps.set_unwatched(self.attachments.unwatched_files().collect()));
        }
    }

    /// A sentence for each thing that profiles will lack on this host.
    pub fn limitations(&self) -> Vec<&'static str> {
        let mut sentences = profcol_ebpf::missing_optional_capabilities();
        if self.stages.reports.kernel.hides_addresses()
            && !sentences.iter().any(|it| it.contains("kernel frames"))
        {
            sentences.push("kernel frames have no names, because kernel.kptr_restrict hides their addresses");
        }
        if self.settings.follow == Follow::Everything {
            sentences.extend(profcol_ebpf::lack_of_neighbours());
        }
        sentences
    }

    pub fn explain(&mut self, pid: u32, selector: &dyn Selector) -> Facts {
        crate::explain::explain(&mut self.stages, pid, selector, &mut self.host.world())
    }

    fn decide_duty(&mut self) {
        self.is_on_duty = fastrand::u32(..100) < self.settings.duty_percent;
    }

    /// A CPU's events die when it goes offline, even if it is back by now.
    fn follow_cpus(&mut self) -> Result<(), StartError> {
        let dead = self.host.sideband.close_dead();
        self.sampler.stop_clocks(|cpu| dead.contains(&cpu))?;
        let mut cpus = profcol_ebpf::online_cpus()?;
        self.host.sideband.listen_on(&cpus)?;
        cpus.retain(|cpu| self.settings.cpus.as_ref().is_none_or(|wanted| wanted.contains(cpu)));
        self.attachments.count_on(&cpus, !dead.is_empty());
        self.sampler.sample_on(if self.is_on_duty { &cpus } else { &[] })?;
        if cpus.is_empty() { Err(StartError::NoCpu) } else { Ok(()) }
    }

    /// Returns once `stop` can be read, after sending the last report.
    pub fn run(mut self, stop: BorrowedFd<'_>) {
        let Settings { report_interval, report_jitter, duty_interval, .. } = *self.settings;
        let jittered_interval =
            || report_interval.mul_f64(1.0 + report_jitter * (2.0 * fastrand::f64() - 1.0));
        let (start, mut selector_changes, mut wakeup) = (SystemClock.now(), 0, Wakeup::Other);
        let (mut next_report, mut next_upkeep, mut next_duty) =
            (start + jittered_interval(), start + UPKEEP_INTERVAL, start + duty_interval);
        loop {
            let now = SystemClock.now();
            wakeup = self.wait(stop, next_report.since(now).min(self.drain_interval(now, wakeup)));
            if wakeup == Wakeup::Stop {
                break;
            }
            let now = SystemClock.now();
            self.drain(now);
            let changes = self.selector.as_ref().map_or(0, |selector| selector.changes());
            if std::mem::replace(&mut selector_changes, changes) != changes {
                self.stages.tracker.select_anew(&mut self.host.tables);
            }
            if now >= next_report {
                self.end_interval(now, false);
                next_report = now + jittered_interval();
            }
            if now >= next_duty {
                self.decide_duty();
                (next_duty, next_upkeep) = (now + duty_interval, now);
            }
            if now >= next_upkeep {
                self.upkeep(now);
                next_upkeep = now + UPKEEP_INTERVAL;
            }
            self.stages.unwinder.tables.complete_some(&mut self.host.tables);
        }
        let _ = self.sampler.sample_on(&[]);
        let now = SystemClock.now();
        self.drain(now);
        self.end_interval(now, true);
    }

    fn drain_interval(&self, now: Timestamp, last: Wakeup) -> Duration {
        if self.stages.unwinder.tables.is_completing() {
            Duration::ZERO
        } else if last == Wakeup::Ring {
            FOLLOW_UP
        } else if now < self.stages.runtimes.settling_until {
            // Reading more often than samples come would only cost wake-ups.
            let period = self.settings.triggers.iter().filter_map(|trigger| trigger.period()).min();
            Duration::from_nanos(period.unwrap_or(0)).clamp(SETTLING_DRAIN_INTERVAL, DRAIN_INTERVAL)
        } else if self.settings.recording_ring_bytes.is_some() {
            RECORDING_DRAIN_INTERVAL
        } else {
            DRAIN_INTERVAL
        }
    }

    fn wait(&self, stop: BorrowedFd<'_>, timeout: Duration) -> Wakeup {
        let sources = [stop, self.ring.as_fd()].into_iter().chain(self.host.sideband.fds());
        let mut sources: Vec<_> = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let deadline = SystemClock.now() + timeout;
        let _ = rustix::event::poll(&mut sources, Some(&Timespec::try_from(timeout).unwrap_or_default()));
        match [0, 1].map(|source| !sources[source].revents().is_empty()) {
            [true, _] => Wakeup::Stop,
            // After the timeout the ring is readable too, without having woken us.
            [_, true] if SystemClock.now() < deadline => Wakeup::Ring,
            _ => Wakeup::Other,
        }
    }

    fn drain(&mut self, now: Timestamp) {
        self.host.sideband.read();
        let world = &mut self.host.world();
        self.ring.drain(now, |record| self.stages.handle(record, world));
        self.stages.replay_until(now - SAMPLE_DELAY, world);
        let is_check_due = now >= self.next_budget_check;
        if is_check_due {
            self.next_budget_check = now + BUDGET_INTERVAL;
            self.stages.keep_within_budget(world);
        }
        self.tend_probes(now, is_check_due);
    }

    fn end_interval(&mut self, now: Timestamp, is_last: bool) {
        for ((id, trigger), counted) in
            (0..).map(TriggerId).zip(&self.settings.triggers).zip(&mut self.losses)
        {
            let before = std::mem::replace(counted, self.sampler.losses(id));
            let since_then = |field: fn(&Losses) -> u64| field(counted).saturating_sub(field(&before));
            let (samples, ends) = (since_then(|it| it.samples), since_then(|it| it.ends));
            for (counter, amount) in [
                (Counter::Lost(id, Loss::RingFull), samples),
                (Counter::Lost(id, Loss::EndOfPair), ends),
                (Counter::Lost(id, Loss::TooManyPairs), since_then(|it| it.untracked)),
                (Counter::Lost(id, Loss::Busy), since_then(|it| it.busy)),
                (Counter::Throttled(id), since_then(|it| it.throttled)),
            ] {
                self.host.sink.count(counter, amount as usize);
            }
            if before.throttled == 0 && counted.throttled > 0 {
                tracing::info!(event = %trigger.name, "an event comes so often that it is throttled: each sample stands for several");
            }
            if ends > 0 && trigger.is_of_waits() {
                self.stages.reports.keep_waits(id, &self.sampler.open_pairs());
            } else if ends > 0 && trigger.measure() == Some(Measure::Allocation) {
                self.stages.heaps.iter_mut().for_each(|heaps| heaps.forget_allocations());
            }
            // A recording says so in its summary.
            if samples + ends > 0 && self.settings.recording_ring_bytes.is_none() {
                tracing::warn!(
                    samples = samples + ends,
                    "samples were lost, because the kernel's buffer was full; give profcol more CPU time, or sample less often"
                );
            }
        }
        self.stages.end_interval(now, is_last, &self.host.world());
    }

    fn upkeep(&mut self, now: Timestamp) {
        self.upkeeps += 1;
        if let Err(error) = self.follow_cpus() {
            tracing::warn!("some CPUs are not sampled: {error}");
        }
        let world = &mut self.host.world();
        self.stages.upkeep(now, self.upkeeps.is_multiple_of(UPKEEPS_PER_MINUTE), world);
        if self.selector.as_ref().is_some_and(|selector| selector.uses_service_name()) {
            self.stages.read_contexts_of_the_excluded(now, world);
            self.stages.tracker.select_anew(world.tables);
        }
        profcol_sys::heap::release_free_memory();
    }
}
