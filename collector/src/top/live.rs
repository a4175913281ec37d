//! The last few seconds of a recording that goes on.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use profcol_analysis::CPU;
use profcol_model::Profiles;

use super::table::Data;
use crate::cli::Top;
use crate::record::{Recorder, SPAN_DELAY};

pub struct Live<'a> {
    options: &'a Top,
    recent: VecDeque<Profiles>,
    /// Of the first sample, in nanoseconds since the epoch.
    start: Option<u64>,
}

/// The time during which these were sampled.
fn covered<'a>(batches: impl IntoIterator<Item = &'a Profiles>) -> Option<Range<u64>> {
    let profiles = batches.into_iter().flat_map(Profiles::iter).map(|(.., it)| it);
    let times = profiles.map(|it| it.time_unix_nano..it.time_unix_nano + it.duration_nano);
    times.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

/// `all` is the time of the recording, and `times` that of the batches.
pub fn data_of(
    batches: Vec<Profiles>,
    options: &Top,
    all: &Range<u64>,
    times: Range<u64>,
    notes: Vec<String>,
) -> Data {
    let selection = options.filters.selection(CPU, all);
    let length = times.end.min(selection.range.end).saturating_sub(times.start.max(selection.range.start));
    Data { batches, selection, elapsed: Some(Duration::from_nanos(length)), notes }
}

impl<'a> Live<'a> {
    pub fn new(options: &'a Top, recorder: &Recorder) -> Self {
        recorder.sink.forget_spans_after(options.duration.saturating_add(3 * SPAN_DELAY));
        Self { options, recent: VecDeque::new(), start: None }
    }

    /// Gives nothing until there are new samples.
    pub fn next(&mut self, recorder: &Recorder) -> Option<Data> {
        let (batch, has_spans) = (recorder.sink.take(), recorder.sink.has_spans());
        let newest = covered([&batch])?;
        let all = *self.start.get_or_insert(newest.start)..newest.end;
        self.recent.push_back(batch);
        let ends_after = |batch: &Profiles, age: Duration| {
            covered([batch]).is_some_and(|it| it.end > all.end.saturating_sub(age.as_nanos() as u64))
        };
        self.recent.retain(|batch| ends_after(batch, self.options.duration + SPAN_DELAY));

        let is_behind = has_spans && self.recent.iter().any(|batch| !ends_after(batch, SPAN_DELAY));
        let delay = if is_behind { SPAN_DELAY } else { Duration::ZERO };
        let shown = self
            .recent
            .iter()
            .filter(|it| ends_after(it, self.options.duration + delay) && !ends_after(it, delay));
        let mut batches: Vec<_> = shown.cloned().collect();
        batches.iter_mut().filter(|_| has_spans).for_each(|batch| recorder.sink.correlator().annotate(batch));
        let behind = is_behind
            .then(|| format!("This is {} s behind, so that spans have their names.", delay.as_secs()));
        let times = covered(&batches)?;
        Some(data_of(
            batches,
            self.options,
            &all,
            times,
            behind.into_iter().chain(recorder.advice()).collect(),
        ))
    }
}
