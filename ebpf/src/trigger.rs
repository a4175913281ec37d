//! What causes samples.

use std::time::Duration;

/// A trigger's position among those that were loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TriggerId(pub u8);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// Each CPU's clock.
    Clock { period: Duration },
    /// A thread leaves a CPU. Its return ends the pair.
    ContextSwitch { chance: f64 },
    /// The probes that are attached for it. `samples_per_second` is for each of them, on each CPU.
    Events { measure: Measure, period: u64, samples_per_second: u32 },
}

/// What the sample of an event is worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Weight,
    /// The time until its pair ends, for each call that it stands for.
    Duration,
    /// Bytes and objects, which are in use until they are freed.
    Allocation,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Trigger {
    pub source: Source,
    /// What logs and metrics call it.
    pub name: String,
    /// Each is a type and a unit, as a profile states them.
    pub sample_types: Vec<[String; 2]>,
    pub period_type: [String; 2],
}

impl Trigger {
    /// Backends need a period's type even where there is no period, so it is that of the samples.
    pub fn new(source: Source, name: &str, sample_type: [&str; 2]) -> Self {
        let sample_type = sample_type.map(str::to_owned);
        Self {
            source,
            name: name.to_owned(),
            period_type: sample_type.clone(),
            sample_types: vec![sample_type],
        }
    }

    /// In the unit of the period's type, if samples have one. They then have no values.
    pub fn period(&self) -> Option<u64> {
        match self.source {
            Source::Clock { period } => Some(period.as_nanos() as u64),
            Source::ContextSwitch { .. } | Source::Events { .. } => None,
        }
    }

    pub fn measure(&self) -> Option<Measure> {
        match self.source {
            Source::Events { measure, .. } => Some(measure),
            Source::Clock { .. } | Source::ContextSwitch { .. } => None,
        }
    }

    pub fn is_of_waits(&self) -> bool {
        matches!(self.source, Source::ContextSwitch { .. })
    }
}
