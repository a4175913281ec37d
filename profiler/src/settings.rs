//! What the profiler is told by whoever runs it.

use std::time::Duration;

use profcol_ebpf::{Source, Trigger};
use profcol_model::{Attributes, keys};

use crate::Budget;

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
pub struct Settings {
    pub budget: Budget,
    pub triggers: Vec<Trigger>,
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

#[cfg(feature = "testing")]
impl Settings {
    pub fn for_tests(triggers: Vec<Trigger>, follow: Follow) -> Self {
        Self {
            budget: Budget::new(None, None, u64::MAX),
            triggers,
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
    Trigger {
        source: Source::Clock { period: Duration::from_secs(1) / samples_per_second },
        sample_type: ["samples", "count"],
        period_type: ["cpu", "nanoseconds"],
    }
}

pub fn off_cpu_trigger(chance: f64) -> Trigger {
    // Backends need a period's type even where there is no period.
    let nanoseconds = [keys::OFF_CPU, "nanoseconds"];
    Trigger { source: Source::ContextSwitch { chance }, sample_type: nanoseconds, period_type: nanoseconds }
}
