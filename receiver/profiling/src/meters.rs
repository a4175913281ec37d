//! The profiler's counters and gauges, under the names of their metrics.

use profcol_abi::End;
use profcol_ebpf::{Trigger, TriggerId};
use profcol_pipeline::{Context, Meter};
use profcol_profiler::{Counter, Gauge, Loss};
use profcol_runtime::SpanFault;
use profcol_runtime::process_context::Fault;

/// The settings list it first.
const CPU: TriggerId = TriggerId(0);

pub const SAMPLES_IN_SPANS: &str = "profcol_profiler_samples_in_spans";
pub const SAMPLES_TAKEN: &str = "profcol_profiler_samples_taken";
pub const SAMPLES_LOST: &str = "profcol_profiler_samples_lost";
pub const WAITS_LOST: &str = "profcol_profiler_waits_lost";
pub const EVENTS_LOST: &str = "profcol_profiler_events_lost";
pub const PROBES_DETACHED: &str = "profcol_profiler_probes_detached";
pub const EVENTS_THROTTLED: &str = "profcol_profiler_events_throttled";
pub const CROSS_CHECKS_AGREED: &str = "profcol_profiler_cross_checks_agreed";
pub const CROSS_CHECKS_DIFFERED: &str = "profcol_profiler_cross_checks_differed";

#[derive(Clone)]
pub(crate) struct Meters {
    pub running: Meter,
    /// The most frequent come first.
    counters: Vec<(Counter, Meter)>,
    gauges: [(Gauge, Meter); 4],
}

fn of_event(id: TriggerId, name: &str, context: &Context<'_>) -> Vec<(Counter, Meter)> {
    let plain = [
        (Counter::Taken(id), "profcol_profiler_events_taken"),
        (Counter::Throttled(id), EVENTS_THROTTLED),
        (Counter::Detached(id), PROBES_DETACHED),
    ];
    let losses = [
        (Loss::RingFull, "ring full"),
        (Loss::NoFrames, "no frames"),
        (Loss::EndOfPair, "end lost"),
        (Loss::Busy, "buffers busy"),
    ];
    let lost = |(loss, reason)| {
        (Counter::Lost(id, loss), context.counter(EVENTS_LOST, &[("event", name), ("reason", reason)]))
    };
    plain
        .map(|(counter, metric)| (counter, context.counter(metric, &[("event", name)])))
        .into_iter()
        .chain(losses.map(lost))
        .collect()
}

impl Meters {
    pub fn new(triggers: &[Trigger], context: &Context<'_>) -> Self {
        // Its metrics are there even if it is not.
        let waits = TriggerId(triggers.iter().position(Trigger::is_of_waits).unwrap_or(triggers.len()) as u8);
        let plain = [
            (Counter::Taken(CPU), SAMPLES_TAKEN),
            (Counter::Taken(waits), "profcol_profiler_waits_taken"),
            (Counter::InSpans, SAMPLES_IN_SPANS),
            (Counter::FinishedInUserSpace, "profcol_profiler_samples_finished_in_user_space"),
            (Counter::UnnamedFrames, "profcol_profiler_runtime_frames_unnamed"),
            (Counter::EventLosses, "profcol_profiler_process_event_losses"),
            (Counter::CrossChecksAgreed, CROSS_CHECKS_AGREED),
            (Counter::CrossChecksDiffered, CROSS_CHECKS_DIFFERED),
            (Counter::LiveAllocationsThinned, "profcol_profiler_live_allocations_thinned"),
            (Counter::TablesEvicted, "profcol_profiler_tables_evicted"),
            (Counter::ProcessesEvicted, "profcol_profiler_processes_evicted"),
        ];
        let mut with_reasons = vec![
            (Counter::Lost(CPU, Loss::RingFull), SAMPLES_LOST, "ring full"),
            (Counter::Lost(CPU, Loss::NoFrames), SAMPLES_LOST, "no frames"),
            (Counter::Lost(waits, Loss::RingFull), WAITS_LOST, "ring full"),
            (Counter::Lost(waits, Loss::NoFrames), WAITS_LOST, "no frames"),
            (Counter::Lost(waits, Loss::EndOfPair), WAITS_LOST, "end of wait lost"),
            (Counter::Lost(waits, Loss::TooManyPairs), WAITS_LOST, "too many waits"),
            (Counter::SpanFault(SpanFault::Unreadable), "profcol_profiler_span_faults", "unreadable"),
            (Counter::SpanFault(SpanFault::Invalid), "profcol_profiler_span_faults", "invalid"),
        ];
        let incomplete =
            |end: End| Some((Counter::Incomplete(end), "profcol_profiler_samples_incomplete", end.reason()?));
        with_reasons.extend(End::ALL.into_iter().filter_map(incomplete));
        with_reasons.extend(Fault::ALL.map(|fault| {
            (Counter::ContextFault(fault), "profcol_profiler_process_context_faults", fault.reason())
        }));
        let plain = plain.into_iter().map(|(counter, name)| (counter, context.counter(name, &[])));
        let with_reasons = with_reasons
            .into_iter()
            .map(|(counter, name, reason)| (counter, context.counter(name, &[("reason", reason)])));
        let events = (0..).map(TriggerId).zip(triggers).filter(|(_, trigger)| trigger.measure().is_some());
        let of_events = events.flat_map(|(id, trigger)| of_event(id, &trigger.name, context));
        let gauges = [
            (Gauge::TableBytes, "profcol_profiler_table_bytes"),
            (Gauge::Processes, "profcol_profiler_processes"),
            (Gauge::ProcessBytes, "profcol_profiler_process_bytes"),
            (Gauge::LiveAllocations, "profcol_profiler_live_allocations"),
        ];
        Self {
            running: context.gauge("profcol_profiler_running", &[]),
            counters: plain.chain(of_events).chain(with_reasons).collect(),
            gauges: gauges.map(|(gauge, name)| (gauge, context.gauge(name, &[]))),
        }
    }

    pub fn count(&self, counter: Counter, amount: usize) {
        // What is taken is what is sent and what is lost.
        if counter == Counter::Lost(CPU, Loss::RingFull) {
            self.count(Counter::Taken(CPU), amount);
        }
        if let Some((_, meter)) = self.counters.iter().find(|(known, _)| *known == counter) {
            meter.add(amount);
        }
    }

    pub fn set(&self, gauge: Gauge, value: usize) {
        self.gauges
            .iter()
            .filter(|(known, _)| *known == gauge)
            .for_each(|(_, meter)| meter.set(value as u64));
    }
}
