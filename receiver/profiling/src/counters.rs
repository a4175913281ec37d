use profcol_pipeline::{Context, Meter};
use profcol_runtime::process_context::Fault;
use profcol_unwind::End;

pub const SAMPLES_TAKEN: &str = "profcol_profiler_samples_taken";
pub const SAMPLES_LOST: &str = "profcol_profiler_samples_lost";
pub const WAITS_LOST: &str = "profcol_profiler_waits_lost";
pub const CROSS_CHECKS_AGREED: &str = "profcol_profiler_cross_checks_agreed";
pub const CROSS_CHECKS_DIFFERED: &str = "profcol_profiler_cross_checks_differed";

#[derive(Clone)]
pub(crate) struct Counters {
    pub running: Meter,
    pub taken: Meter,
    pub finished_in_user_space: Meter,
    pub lost_in_ring: Meter,
    pub lost_without_frames: Meter,
    pub waits_lost_in_ring: Meter,
    pub waits_without_frames: Meter,
    pub lost_wakes: Meter,
    pub untracked_waits: Meter,
    pub waits_taken: Meter,
    pub unnamed_frames: Meter,
    pub event_losses: Meter,
    pub agreed: Meter,
    pub differed: Meter,
    pub table_bytes: Meter,
    pub tables_evicted: Meter,
    pub processes: Meter,
    pub process_bytes: Meter,
    pub processes_evicted: Meter,
    pub linked: Meter,
    /// By `SpanFault`.
    pub span_faults: [Meter; 2],
    /// By `Fault`.
    pub context_faults: [Meter; 5],
    incomplete: Vec<(End, Meter)>,
}

impl Counters {
    pub fn new(context: &Context<'_>) -> Self {
        let counter = |name| context.counter(name, &[]);
        let incomplete = |end: End| {
            Some((end, context.counter("profcol_profiler_samples_incomplete", &[("reason", end.reason()?)])))
        };
        Self {
            running: context.gauge("profcol_profiler_running", &[]),
            taken: counter(SAMPLES_TAKEN),
            finished_in_user_space: counter("profcol_profiler_samples_finished_in_user_space"),
            lost_in_ring: context.counter(SAMPLES_LOST, &[("reason", "ring full")]),
            lost_without_frames: context.counter(SAMPLES_LOST, &[("reason", "no frames")]),
            waits_lost_in_ring: context.counter(WAITS_LOST, &[("reason", "ring full")]),
            waits_without_frames: context.counter(WAITS_LOST, &[("reason", "no frames")]),
            lost_wakes: context.counter(WAITS_LOST, &[("reason", "end of wait lost")]),
            untracked_waits: context.counter(WAITS_LOST, &[("reason", "too many waits")]),
            waits_taken: counter("profcol_profiler_waits_taken"),
            unnamed_frames: counter("profcol_profiler_runtime_frames_unnamed"),
            event_losses: counter("profcol_profiler_process_event_losses"),
            agreed: counter(CROSS_CHECKS_AGREED),
            differed: counter(CROSS_CHECKS_DIFFERED),
            table_bytes: context.gauge("profcol_profiler_table_bytes", &[]),
            tables_evicted: counter("profcol_profiler_tables_evicted"),
            processes: context.gauge("profcol_profiler_processes", &[]),
            process_bytes: context.gauge("profcol_profiler_process_bytes", &[]),
            processes_evicted: counter("profcol_profiler_processes_evicted"),
            linked: counter("profcol_profiler_samples_in_spans"),
            span_faults: ["unreadable", "invalid"]
                .map(|reason| context.counter("profcol_profiler_span_faults", &[("reason", reason)])),
            context_faults: Fault::ALL.map(|fault| {
                context.counter("profcol_profiler_process_context_faults", &[("reason", fault.reason())])
            }),
            incomplete: End::ALL.into_iter().filter_map(incomplete).collect(),
        }
    }

    pub fn count_end(&self, end: End) {
        if end != End::Outermost {
            self.incomplete.iter().filter(|(reason, _)| *reason == end).for_each(|(_, meter)| meter.add(1));
        }
    }
}
