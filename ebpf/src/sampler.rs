//! Loads the programs, and attaches them to their triggers.

use std::time::Duration;

use aya::maps::{Array, HashMap, Map, MapData, MapError};
use aya::programs::perf_event::{
    PerfEventConfig, PerfEventLinkId, PerfEventScope, SamplePolicy, SoftwareEvent,
};
use aya::programs::{PerfEvent, Program, RawTracePoint};
use aya::{Btf, Ebpf, EbpfLoader, VerifierLogLevel};
use profcol_abi::{ListLayout, OpenPair, PinnedMap, ProgramSettings, SharedState};
use profcol_sys::{Timestamp, page_size};
use rustix::process::{Resource, Rlimit};

use crate::probes::{self, Probes};
use crate::sizes::{self, MAX_GUESSES, MAX_PROCESSES, MapSizes, MemoryLimit};
use crate::sys::Plain;
use crate::{
    Attachment, Error, KernelTables, Measure, Probe, Processor, Ring, Source, Trigger, TriggerId, host,
};

static PREALLOCATING: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/preallocating.o"));
static GROWING: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/growing.o"));
static WITH_EVENTS: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/events.o"));

#[derive(Clone, Debug)]
pub struct Settings {
    pub triggers: Vec<Trigger>,
    pub memory: MemoryLimit,
    pub only_pid: Option<u32>,
    pub min_process_age: Duration,
    pub sample_idle: bool,
    /// Sends a snapshot with every sample, so that user space can walk it again.
    pub cross_check: bool,
    pub check_kernel_version: bool,
    pub pinned_maps: Vec<PinnedMap>,
}

/// The loaded programs. Dropping it stops the sampling.
pub struct Sampler {
    ebpf: Ebpf,
    triggers: Vec<Trigger>,
    sizes: MapSizes,
    /// By CPU.
    clocks: Vec<(u32, PerfEventLinkId)>,
    shared: Array<MapData, Plain<SharedState>>,
    switch_chance: Array<MapData, u64>,
    open_pairs: HashMap<MapData, u64, Plain<OpenPair>>,
    /// It is there if any trigger has events.
    probes: Option<Probes>,
}

/// How many of a trigger's records BPF could not write so far.
#[derive(Clone, Copy, Default)]
pub struct Losses {
    pub samples: u64,
    pub ends: u64,
    /// Pairs beyond the number that can be open at once.
    pub untracked: u64,
    /// Events that came while every buffer of their CPU was in use.
    pub busy: u64,
    /// Events that other samples stand for, because they came too often.
    pub throttled: u64,
}

pub(crate) fn take_map<T: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<T, Error> {
    let map = ebpf.take_map(name).expect("the object that we built has this map");
    T::try_from(map).map_err(Error::during("open a BPF map"))
}

pub(crate) fn program<'a, T>(ebpf: &'a mut Ebpf, name: &str) -> &'a mut T
where
    &'a mut T: TryFrom<&'a mut Program>,
{
    ebpf.program_mut(name)
        .and_then(|it| it.try_into().ok())
        .expect("the object that we built has this program")
}

fn pin(map: &PinnedMap, loader: &mut EbpfLoader<'_>) -> Result<(), Error> {
    if !rustix::fs::statfs(&map.root)
        .is_ok_and(|root| root.f_type == libc::BPF_FS_MAGIC as rustix::fs::FsWord)
    {
        return Err(Error::NoBpfFileSystem);
    }
    let directory = map.root.join(map.directory);
    std::fs::create_dir_all(&directory).map_err(Error::during("make the directory of a pinned map"))?;
    loader.map_max_entries(map.name, map.entries).map_pin_path(map.name, directory.join(map.name));
    Ok(())
}

impl Sampler {
    /// Loads the programs, which sample nothing yet.
    pub fn load(settings: &Settings) -> Result<(Self, KernelTables, Ring), Error> {
        host::check_capabilities()?;
        if settings.check_kernel_version {
            host::check_running_kernel()?;
        }
        let (namespace_device, namespace_inode) = host::pid_namespace()?;
        // A new loader parses the kernel's BTF, and says nothing if that fails. Its copy goes before ours is
        // made, since each takes twice the memory of the running profiler.
        let mut loader = EbpfLoader::new();
        loader.btf(None);
        profcol_sys::heap::release_free_memory();
        let btf = Btf::from_sys_fs().map_err(|error| Error::NoBtf(error.to_string()))?;
        let sizes =
            sizes::divide(settings.memory, &settings.triggers, &host::online_cpus()?, host::cpu_slots()?)?;
        // Before Linux 5.11 maps count as locked memory. If this fails, creating them says so.
        let _ = rustix::process::setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });

        let has_events = settings.triggers.iter().any(|trigger| trigger.measure().is_some());
        let object = match (has_events, host::allows_growing_maps()) {
            (true, _) if !host::has_cookies() => return Err(Error::NoCookies),
            (true, _) => WITH_EVENTS,
            (false, true) => GROWING,
            (false, false) => PREALLOCATING,
        };
        let mut constants = Plain(ProgramSettings {
            cpu_slots: sizes.cpu_slots.into(),
            namespace_device,
            namespace_inode,
            ring_bytes: sizes.ring_bytes,
            min_age: settings.min_process_age.as_nanos().try_into().unwrap_or(u64::MAX),
            address_mask: Processor::default().address_mask(),
            page_bytes: page_size() as u64,
            only_pid: settings.only_pid.unwrap_or(0),
            own_pid: std::process::id(),
            cross_check: settings.cross_check.into(),
            idle: settings.sample_idle.into(),
            ..ProgramSettings::default()
        });
        for (id, trigger) in (0..).zip(&settings.triggers) {
            match trigger.source {
                Source::Clock { .. } => constants.0.clock_trigger = id,
                Source::ContextSwitch { .. } => constants.0.switch_trigger = id,
                Source::Events { .. } => {}
            }
        }
        settings.pinned_maps.iter().try_for_each(|map| pin(map, &mut loader))?;
        let mut ebpf = loader
            .btf(Some(&btf))
            .verifier_log_level(VerifierLogLevel::DEBUG | VerifierLogLevel::STATS)
            .override_global("settings", &constants, true)
            .map_max_entries("walks", sizes.walks)
            .map_max_entries("open_calls", sizes.open_calls)
            .map_max_entries("thread_buffers", sizes.thread_buffers)
            .map_max_entries("processes", MAX_PROCESSES)
            .map_max_entries("guesses", MAX_GUESSES + 1)
            .map_max_entries("open_pairs", sizes.open_pairs)
            .map_max_entries("slabs", sizes.slabs)
            .map_max_entries("records", sizes.ring_bytes as u32)
            .load(object)
            .map_err(Error::during("create the BPF maps"))?;
        drop(btf);
        for trigger in &settings.triggers {
            match trigger.source {
                Source::Clock { .. } => {
                    program::<PerfEvent>(&mut ebpf, "on_tick")
                        .load()
                        .map_err(Error::during("load the BPF program"))?;
                }
                Source::ContextSwitch { .. } => {
                    let program = program::<RawTracePoint>(&mut ebpf, "on_switch");
                    program.load().map_err(Error::during("load the BPF program for context switches"))?;
                    program
                        .attach("sched_switch")
                        .map_err(Error::during("attach to the scheduler's tracepoint"))?;
                }
                Source::Events { measure: Measure::Allocation, .. } => {
                    // Verifying it when the first process comes would hold up the ring.
                    probes::load_program(&mut ebpf, "on_probe")?;
                    probes::watch_endings(&mut ebpf)?;
                }
                Source::Events { .. } => {}
            }
        }

        let tables = KernelTables::new(
            take_map(&mut ebpf, "slabs")?,
            take_map(&mut ebpf, "processes")?,
            take_map(&mut ebpf, "guesses")?,
        );
        let ring = Ring::new(take_map(&mut ebpf, "records")?, sizes.cpu_slots as u16);
        let sampler = Self {
            shared: take_map(&mut ebpf, "shared")?,
            switch_chance: take_map(&mut ebpf, "switch_chance")?,
            open_pairs: take_map(&mut ebpf, "open_pairs")?,
            probes: has_events.then(|| Probes::new(&mut ebpf, settings.only_pid)).transpose()?,
            ebpf,
            triggers: settings.triggers.clone(),
            sizes,
            clocks: Vec::new(),
        };
        Ok((sampler, tables, ring))
    }

    /// From now on clocks tick on exactly these CPUs. Without any, every trigger rests.
    pub fn sample_on(&mut self, cpus: &[u32]) -> Result<(), Error> {
        self.probes.iter_mut().try_for_each(|probes| probes.set_on_duty(!cpus.is_empty()))?;
        let sources: Vec<_> = self.triggers.iter().map(|trigger| trigger.source).collect();
        sources.into_iter().try_for_each(|source| match source {
            Source::Events { .. } => Ok(()),
            Source::Clock { period } => self.tick_on(cpus, period),
            Source::ContextSwitch { chance } => {
                let share = if cpus.is_empty() { 0 } else { (chance * 2f64.powi(32)) as u64 };
                self.switch_chance
                    .set(0, share, 0)
                    .map_err(Error::during("set the share of context switches"))
            }
        })
    }

    /// For a trigger that has events. Counters count on `cpus`.
    pub fn attach(
        &mut self,
        trigger: TriggerId,
        probes: &[Probe],
        cpus: &[u32],
    ) -> Result<Attachment, Error> {
        let source = self.triggers[usize::from(trigger.0)].source;
        let all = self.probes.as_mut().expect("a trigger has events");
        all.attach(&mut self.ebpf, (trigger, source), probes, cpus)
    }

    /// Has BPF send a list's nodes as the process ends, or with no list takes that back.
    pub fn copy_at_the_end(&mut self, pid: u32, list: Option<ListLayout>) {
        self.probes.iter_mut().for_each(|probes| probes.copy_at_the_end(pid, list));
    }

    /// Drops the clocks of CPUs whose events have died, so that the next `sample_on` starts new ones.
    pub fn stop_clocks(&mut self, stops: impl Fn(u32) -> bool) -> Result<(), Error> {
        let program = program::<PerfEvent>(&mut self.ebpf, "on_tick");
        let mut stopped = self.clocks.extract_if(.., |(cpu, _)| stops(*cpu));
        stopped.try_for_each(|(_, link)| program.detach(link).map_err(Error::during("stop a clock event")))
    }

    fn tick_on(&mut self, cpus: &[u32], period: Duration) -> Result<(), Error> {
        self.stop_clocks(|cpu| !cpus.contains(&cpu))?;
        let program = program::<PerfEvent>(&mut self.ebpf, "on_tick");
        for &cpu in cpus {
            if cpu >= self.sizes.cpu_slots {
                return Err(Error::UnplannedCpu(cpu));
            }
            if self.clocks.iter().all(|(attached, _)| *attached != cpu) {
                let clock = PerfEventConfig::Software(SoftwareEvent::CpuClock);
                let scope = PerfEventScope::AllProcessesOneCpu { cpu };
                let link =
                    program.attach(clock, scope, SamplePolicy::Period(period.as_nanos() as u64), false);
                self.clocks.push((cpu, link.map_err(Error::opening_events)?));
            }
        }
        Ok(())
    }

    /// When each thread began the pair that is open.
    pub fn open_pairs(&self) -> foldhash::HashMap<u32, Timestamp> {
        // The listing starts over whenever the entry in hand is deleted.
        let pairs = self.open_pairs.iter().take(4 * self.sizes.open_pairs as usize).flatten();
        pairs.map(|(_, Plain(pair))| (pair.tid as u32, Timestamp(pair.since))).collect()
    }

    pub fn losses(&self, TriggerId(id): TriggerId) -> Losses {
        let (state, id) = (self.shared.get(&0, 0).map(|state| state.0).unwrap_or_default(), usize::from(id));
        Losses {
            samples: state.lost[id],
            ends: state.lost_ends[id],
            untracked: state.untracked[id],
            busy: state.busy[id],
            throttled: state.throttled[id],
        }
    }
}
