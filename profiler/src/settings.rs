//! What the profiler is told by whoever runs it.

use std::path::PathBuf;
use std::time::Duration;

use profcol_ebpf::{Measure, Source, Trigger, TriggerId};
use profcol_model::{Attributes, keys};

use crate::{Budget, Event};

/// Which of the PID namespace's processes are sampled.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Follow {
    #[default]
    Everything,
    Processes(Vec<u32>),
    /// These processes, what they have started or will, and what that starts.
    Families(Vec<u32>),
    /// What this process starts from now on, and what that starts.
    Descendants,
}

impl Follow {
    /// BPF can leave out all others by itself.
    pub fn only_pid(&self) -> Option<u32> {
        if let Self::Processes(pids) = self {
            pids.first().copied().filter(|_| pids.len() == 1)
        } else {
            None
        }
    }

    /// Whether all that a process starts is followed.
    pub(crate) fn covers_children_of(&self, pid: u32) -> bool {
        match self {
            Self::Everything => true,
            Self::Processes(_) => false,
            Self::Families(pids) => pids.contains(&pid),
            Self::Descendants => pid == std::process::id(),
        }
    }
}

/// Chooses among the processes that are followed.
pub trait Selector {
    fn admits(&self, process: &Attributes, cgroup: &str) -> bool;

    /// Grows whenever its answers may have changed.
    fn changes(&self) -> u64;

    /// A process can name its service at any time, so one that is left out has to be looked at again.
    fn uses_service_name(&self) -> bool;
}

#[derive(Clone, Debug)]
pub struct Memory {
    pub(crate) trigger: TriggerId,
    /// Between two readings of what is in use.
    pub(crate) interval: Duration,
    /// For a recording, which is to show how each process ended up, and not a mean.
    pub reports_only_the_last: bool,
    /// A library that is probed from the start, so that no process's first allocations are missed.
    pub sampler: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub budget: Budget,
    pub triggers: Vec<Trigger>,
    pub events: Vec<(TriggerId, Event)>,
    pub memory: Option<Memory>,
    pub follow: Follow,
    /// Nothing stands for all.
    pub cpus: Option<Vec<u32>>,
    pub min_process_age: Duration,
    pub samples_idle: bool,
    pub checks_kernel_version: bool,
    /// Walks every stack a second time in user space, and counts where the two walks differ.
    pub cross_check: bool,
    /// Is given for a short recording, which sees many processes start and needs room for their first stacks.
    pub recording_ring_bytes: Option<u64>,
    pub report_interval: Duration,
    /// The share by which each interval may be longer or shorter.
    pub report_jitter: f64,
    /// For each `duty_interval` it is decided anew whether to sample, with this chance out of 100.
    pub duty_percent: u32,
    pub duty_interval: Duration,
    /// Whether an incomplete stack gets a root frame that says why.
    pub marks_incomplete: bool,
    /// The environment variables that become attributes.
    pub exported_variables: Vec<String>,
    pub runtimes: profcol_runtime::Options,
}

impl Settings {
    fn add_trigger(&mut self, trigger: Trigger) -> TriggerId {
        self.triggers.push(trigger);
        TriggerId(self.triggers.len() as u8 - 1)
    }

    pub fn add_event(&mut self, event: Event) {
        let trigger = self.add_trigger(event.trigger());
        self.events.push((trigger, event));
    }

    pub fn add_memory(&mut self, interval: Duration, samples_per_second: u32) {
        let source = Source::Events { measure: Measure::Allocation, period: 1, samples_per_second };
        let types = [
            ["alloc_space", "bytes"],
            ["alloc_objects", "count"],
            ["inuse_space", "bytes"],
            ["inuse_objects", "count"],
        ];
        let sample_types = types.map(|it| it.map(str::to_owned)).into();
        let trigger =
            self.add_trigger(Trigger { sample_types, ..Trigger::new(source, "memory", ["space", "bytes"]) });
        self.memory = Some(Memory { trigger, interval, reports_only_the_last: false, sampler: None });
        self.runtimes.profiles_memory = true;
        self.budget.live_allocations = self.budget.processes / 3;
        self.budget.processes -= self.budget.live_allocations;
    }

    #[cfg(feature = "testing")]
    pub fn for_tests(triggers: Vec<Trigger>, follow: Follow) -> Self {
        Self {
            budget: Budget::new(None, None, u64::MAX),
            triggers,
            events: Vec::new(),
            memory: None,
            follow,
            cpus: None,
            min_process_age: Duration::ZERO,
            samples_idle: false,
            checks_kernel_version: true,
            cross_check: true,
            recording_ring_bytes: Some(8 << 20),
            report_interval: Duration::from_secs(60),
            report_jitter: 0.0,
            duty_percent: 100,
            duty_interval: Duration::from_secs(60),
            marks_incomplete: true,
            exported_variables: Vec::new(),
            runtimes: profcol_runtime::Options::default(),
        }
    }
}

pub fn cpu_trigger(samples_per_second: u32) -> Trigger {
    let source = Source::Clock { period: Duration::from_secs(1) / samples_per_second };
    Trigger {
        period_type: ["cpu", "nanoseconds"].map(str::to_owned),
        ..Trigger::new(source, "cpu", ["samples", "count"])
    }
}

pub fn off_cpu_trigger(chance: f64) -> Trigger {
    Trigger::new(Source::ContextSwitch { chance }, keys::OFF_CPU, [keys::OFF_CPU, "nanoseconds"])
}
