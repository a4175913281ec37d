//! All that the stages can reach beyond themselves.

use profcol_abi::End;
use profcol_ebpf::{Events, Tables, TriggerId};
use profcol_model::Profiles;
use profcol_process::Procfs;
use profcol_runtime::SpanFault;
use profcol_runtime::process_context::Fault;
use profcol_sys::Clock;

pub(crate) struct World<'a> {
    pub tables: &'a mut dyn Tables,
    pub events: &'a mut dyn Events,
    pub procfs: &'a dyn Procfs,
    pub clock: &'a dyn Clock,
    pub sink: &'a dyn Sink,
}

/// Where the profiler's results go. No method may wait.
pub trait Sink {
    fn send(&self, report: Profiles);

    fn count(&self, counter: Counter, amount: usize);

    fn set(&self, gauge: Gauge, value: usize);

    /// Is given each walk on which a cross-check has agreed.
    #[cfg(feature = "testing")]
    fn capture(&self, _: crate::Replay) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    Taken(TriggerId),
    Lost(TriggerId, Loss),
    /// Events that other samples stand for, because they came too often.
    Throttled(TriggerId),
    Detached(TriggerId),
    LiveAllocationsThinned,
    Incomplete(End),
    FinishedInUserSpace,
    CrossChecksAgreed,
    CrossChecksDiffered,
    UnnamedFrames,
    InSpans,
    SpanFault(SpanFault),
    ContextFault(Fault),
    EventLosses,
    TablesEvicted,
    ProcessesEvicted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    RingFull,
    NoFrames,
    /// The ring had no room for the end of a pair.
    EndOfPair,
    TooManyPairs,
    /// Every buffer of the CPU was in use.
    Busy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gauge {
    TableBytes,
    Processes,
    ProcessBytes,
    LiveAllocations,
}
