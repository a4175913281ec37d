//! The profiler's thread: reads the ring, keeps BPF's view current, and sends a report each interval.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use profcol_ebpf::{Change, Ring, Sample, Sampler, Settings, Sideband, Tables, monotonic_nanos};
use profcol_pipeline::StartError;
use profcol_process::Task;
use profcol_runtime::Span;
use profcol_unwind::End;
use profcol_unwind::page::PAGE_BYTES;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Resource, Rlimit};

use crate::code::Opener;
use crate::process::{Processes, is_replaced};
use crate::report::{Kernel, Report};
use crate::runtimes::Catalog;
use crate::stacks::Walker;
use crate::tables::{Rules, TableCache};
use crate::{Follow, Setup};

const SECOND: u64 = 1_000_000_000;
const DRAIN_INTERVAL: u64 = SECOND / 2;
const WATCHFUL_DRAIN_INTERVAL: u64 = SECOND / 100;
const WATCHFUL_TIME: u64 = SECOND / 4;
const UPKEEP_INTERVAL: u64 = 5 * SECOND;
const UPKEEPS_PER_MINUTE: u64 = 12;
/// A sample gets its time before it enters the ring, so events this recent may still have one before them.
const SAMPLE_DELAY: u64 = SECOND / 20;
const MAX_PROCESSES: u32 = 8192;

pub(crate) struct Profiler {
    sampler: Sampler,
    ring: Ring,
    state: State,
    is_sampling: bool,
    upkeeps: u64,
    lost_so_far: u64,
}

/// What handling a sample can change.
struct State {
    setup: Setup,
    bpf: Tables,
    sideband: Sideband,
    processes: Processes,
    opener: Opener,
    catalog: Catalog,
    tables: TableCache,
    kernel: Kernel,
    report: Report,
    period_nanos: u64,
    /// Numbers the reports and the mapping lists.
    last_number: u64,
    frames: Vec<u64>,
    /// A process that has just loaded code may be about to publish spans, so the ring is read often until then.
    watchful_until: u64,
}

impl Profiler {
    pub fn start(setup: Setup) -> Result<Self, StartError> {
        let (config, options) = (&setup.config, setup.options);
        let (sampler, bpf, ring) = Sampler::load(&Settings {
            samples_per_second: config.samples_per_second,
            memory_bytes: u64::from(config.kernel_memory_mib) << 20,
            ring_bytes: options.ring_bytes,
            max_processes: MAX_PROCESSES,
            only_pid: if let Follow::Process(pid) = options.follow { Some(pid) } else { None },
            min_process_age: config.filter_min_process_age,
            sample_idle: config.send_idle_frames,
            cross_check: options.cross_check,
            check_kernel_version: !config.no_kernel_version_check,
            label_lengths: profcol_runtime::label_lengths(&config.include_labels),
            obi_root: config.obi_process_ctx.then(|| config.bpf_fs_root.clone()),
        })?;
        // Every executable in use stays open, and each CPU takes two descriptors.
        let files = rustix::process::getrlimit(Resource::Nofile);
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

        let kernel = Kernel::read();
        if kernel.layout.modules.is_empty() {
            tracing::warn!(
                "kernel frames will have no names: /proc/kallsyms shows addresses only with CAP_SYSLOG and kernel.kptr_restrict below 2"
            );
        }
        let state = State {
            opener: Opener::new(setup.store.clone()),
            catalog: Catalog::new(setup.config.wanted_runtimes()),
            watchful_until: 0,
            setup,
            bpf,
            sideband: Sideband::default(),
            processes: Processes::default(),
            tables: TableCache::default(),
            kernel,
            report: Report::new(1, monotonic_nanos()),
            period_nanos: sampler.period_nanos(),
            last_number: 1,
            frames: Vec::new(),
        };
        let mut profiler = Self { sampler, ring, state, is_sampling: false, upkeeps: 0, lost_so_far: 0 };
        profiler.draw_lot();
        profiler.attach()?;
        profcol_ebpf::release_free_memory();
        Ok(profiler)
    }

    fn draw_lot(&mut self) {
        self.is_sampling = fastrand::u32(..100) < self.state.setup.config.probabilistic_threshold;
    }

    /// Follows the CPUs that are online now.
    fn attach(&mut self) -> Result<(), StartError> {
        let mut cpus = profcol_ebpf::online_cpus()?;
        self.state.sideband.listen_on(&cpus)?;
        if let Some(pinned) = self.state.setup.config.pinned_cpus()? {
            cpus.retain(|cpu| pinned.contains(cpu));
        }
        self.sampler.sample_on(if self.is_sampling { &cpus } else { &[] })?;
        if cpus.is_empty() { Err("no CPU in `pin_cpu_ids` is online".into()) } else { Ok(()) }
    }

    pub fn run(mut self, stop: &OwnedFd) {
        let config = self.state.setup.config.clone();
        let jittered = || 1.0 + config.reporter_jitter * (2.0 * fastrand::f64() - 1.0);
        let report_interval = || config.reporter_interval.mul_f64(jittered()).as_nanos() as u64;
        let lot_interval = config.probabilistic_interval.as_nanos() as u64;
        let start = monotonic_nanos();
        let (mut next_report, mut next_upkeep, mut next_lot) =
            (start + report_interval(), start + UPKEEP_INTERVAL, start + lot_interval);

        while !self.wait(stop, next_report.saturating_sub(monotonic_nanos()).min(self.drain_interval())) {
            let now = monotonic_nanos();
            self.drain(now);
            if now >= next_report {
                self.state.send_report(now);
                next_report = now + report_interval();
            }
            if now >= next_lot {
                self.draw_lot();
                (next_lot, next_upkeep) = (now + lot_interval, now);
            }
            if now >= next_upkeep {
                self.upkeep(now);
                next_upkeep = now + UPKEEP_INTERVAL;
            }
        }
        let _ = self.sampler.sample_on(&[]);
        let now = monotonic_nanos();
        self.drain(now);
        self.count_losses();
        self.state.send_report(now);
    }

    /// Reading more often than samples come would only cost wake-ups.
    fn drain_interval(&self) -> u64 {
        let is_watchful = monotonic_nanos() < self.state.watchful_until;
        if is_watchful {
            WATCHFUL_DRAIN_INTERVAL.max(self.state.period_nanos).min(DRAIN_INTERVAL)
        } else {
            DRAIN_INTERVAL
        }
    }

    /// Tells whether it is time to stop.
    fn wait(&self, stop: &OwnedFd, nanos: u64) -> bool {
        let sources = [stop.as_fd(), self.ring.as_fd()].into_iter().chain(self.state.sideband.fds());
        let mut sources: Vec<_> = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let timeout = Timespec::try_from(Duration::from_nanos(nanos)).unwrap_or_default();
        rustix::event::poll(&mut sources, Some(&timeout)).is_ok() && !sources[0].revents().is_empty()
    }

    fn drain(&mut self, now: u64) {
        self.state.sideband.read();
        self.ring.drain(now, |sample| self.state.handle(&sample));
        self.state.replay_until(now.saturating_sub(SAMPLE_DELAY));
    }

    fn count_losses(&mut self) {
        let lost = self.sampler.lost_samples();
        self.state.setup.counters.lost_in_ring.add(lost.saturating_sub(self.lost_so_far) as usize);
        self.lost_so_far = lost;
    }

    fn upkeep(&mut self, now: u64) {
        self.upkeeps += 1;
        self.count_losses();
        if let Err(error) = self.attach() {
            tracing::warn!("some CPUs are not sampled: {error}");
        }
        self.state.upkeep(now, self.upkeeps.is_multiple_of(UPKEEPS_PER_MINUTE));
    }
}

impl State {
    fn replay_until(&mut self, time: u64) {
        while let Some(event) = self.sideband.next_until(time) {
            self.setup.counters.event_losses.add(usize::from(event.change == Change::Lost));
            self.processes.apply(event, &mut self.bpf);
        }
    }

    fn handle(&mut self, sample: &Sample<'_>) {
        self.replay_until(sample.time);
        let (pid, process) = (sample.pid, self.processes.get(sample.pid));
        if self.setup.options.follow == Follow::Descendants
            && !*process.is_descendant.get_or_insert_with(|| descends_from_us(pid))
        {
            return process.exclude(pid, sample.incarnation, &mut self.bpf);
        }
        let tasks = [Task(pid), Task(sample.tid)];
        let tasks = &tasks[..if sample.tid == pid { 1 } else { 2 }];
        // During an exec a task has no user stack, and the kernel has not counted the exec yet.
        if sample.end != End::Outermost || !sample.user_frames.is_empty() {
            process.confirm(pid, sample.incarnation, &mut self.bpf);
            if process.runtimes.is_due(sample.time) {
                self.look_for_runtimes(sample, tasks);
            }
        }

        let Self { setup, bpf, sideband, processes, opener, tables, report, frames, .. } = self;
        let (process, counters) = (processes.get(pid), &setup.counters);
        let end = Walker { sample, tasks, process, sideband, opener, tables, bpf, counters }.stack(frames);
        if process.is_outdated_in_bpf || (sample.end == End::NotLoaded && !process.is_published()) {
            self.last_number += 1;
            process.publish(pid, self.last_number, bpf);
        }

        counters.count_sample(end);
        report.add_kernel_frames(sample.kernel_frames, &mut self.kernel);
        report.add_user_frames(frames, &process.regions);
        if setup.config.send_error_frames {
            report.add_end(end);
        }
        let span = Span::of(sample.notes)
            .inspect_err(|fault| counters.span_faults[*fault as usize].add(1))
            .unwrap_or(None);
        counters.linked.add(usize::from(span.is_some()));
        let identity = process.identity(pid, tasks, sideband, &setup.config.include_env_vars);
        if !report.end_sample(sample, identity, span, &setup.config.include_labels) {
            counters.lost_without_frames.add(1);
        }
        if report.is_full() {
            self.send_report(sample.time);
        }
    }

    /// It comes before the walk, which may have tables to compile, so that BPF learns of spans sooner.
    fn look_for_runtimes(&mut self, sample: &Sample<'_>, tasks: &[Task]) {
        let Self { setup, bpf, sideband, processes, opener, catalog, .. } = self;
        let (pid, process) = (sample.pid, processes.get(sample.pid));
        if process.regions.len() == 0 {
            process.read_maps(pid, tasks, sideband, sample.time);
        }
        if process.runtimes.has_new_code() {
            self.watchful_until = sample.time + WATCHFUL_TIME;
        }
        let before = process.runtimes.hooks();
        let context = process.runtimes.look(&process.regions, tasks, catalog, opener, monotonic_nanos());
        if process.runtimes.hooks() != before {
            self.last_number += 1;
            process.publish(pid, self.last_number, bpf);
        }
        let Some(context) = context else { return };
        // What was read is the present, which may be another program by now.
        sideband.read();
        match context {
            _ if is_replaced(pid, sideband) => {}
            Ok(resource) => {
                let identity = process.identity(pid, tasks, sideband, &setup.config.include_env_vars);
                identity.from_context.replace(Some(resource));
            }
            Err(fault) => setup.counters.context_faults[fault as usize].add(1),
        }
    }

    fn send_report(&mut self, now: u64) {
        self.last_number += 1;
        let report = std::mem::replace(&mut self.report, Report::new(self.last_number, now));
        if let Some(batch) = report.finish(now, self.period_nanos) {
            self.setup.handover.send(batch);
        }
    }

    fn upkeep(&mut self, now: u64, thorough: bool) {
        self.processes.sweep(thorough, &mut self.bpf);
        self.opener.close_unused();
        self.catalog.tidy(&self.setup.store, thorough);

        let evicted = self.tables.evict(&self.bpf.pages, &self.setup.store, now);
        if !evicted.is_empty() || self.tables.has_waiting() {
            let unwanted = |rules: &Rules| match rules {
                Rules::Table(table) => evicted.iter().any(|other| Rc::ptr_eq(table, other)),
                Rules::NoMemory => true,
                Rules::Pending | Rules::FramePointers | Rules::Unreadable => false,
            };
            self.processes.reset_rules(unwanted, &mut self.bpf);
        }
        evicted.iter().for_each(|table| table.retire(&mut self.bpf.pages));
        if thorough && self.kernel.has_unknown_addresses {
            self.kernel = Kernel::read();
        }
        profcol_ebpf::release_free_memory();

        let counters = &self.setup.counters;
        counters.tables_evicted.add(evicted.len());
        counters.table_bytes.set((self.bpf.pages.in_use() * PAGE_BYTES) as u64);
        counters.processes.set(self.processes.len() as u64);
    }
}

/// For a process whose fork was not seen.
fn descends_from_us(pid: u32) -> bool {
    let ancestors = std::iter::successors(Task(pid).parent(), |ancestor| Task(*ancestor).parent());
    ancestors.take(1024).any(|ancestor| ancestor == std::process::id())
}
