//! The answer to where the time of a trace, of a span's name or of all requests went.

use profcol_analysis::{SERVICE, SpanLabel, SpanTrees, TRACE_ID, Times, has_waits};
use profcol_model::{Profiles, keys};
use serde::Serialize;

use crate::question::Question;

const FILTERS: [&str; 5] = [TRACE_ID, keys::SPAN_NAME, keys::ROOT_SPAN_NAME, SERVICE, keys::SERVICE_NAME];
const MAX_ROWS: usize = 50;

/// In nanoseconds.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    service: String,
    name: String,
    spans: u64,
    wall: u64,
    on_cpu: u64,
    /// It is absent unless waits are sampled.
    waiting: Option<u64>,
    suspended: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    parts: Vec<Row>,
}

pub fn rows(batches: &[Profiles], question: &Question) -> Result<Vec<Row>, String> {
    let (spans, selection) = (&question.spans, &question.subject);
    if !selection.only_wants(&FILTERS) {
        return Err(format!(
            "spans are selected only by their time, and by one value of: {}",
            FILTERS.join(", ")
        ));
    }
    if spans.is_empty() {
        return Ok(Vec::new());
    }
    let name = selection.wanted(keys::SPAN_NAME).or(selection.wanted(keys::ROOT_SPAN_NAME));
    let service = selection.wanted(SERVICE).or(selection.wanted(keys::SERVICE_NAME));
    let trace = selection.wanted(TRACE_ID).map(|id| u128::from_str_radix(id, 16).unwrap_or(0).to_be_bytes());
    let all = spans
        .iter()
        .flat_map(|spans| &**spans)
        .filter(|span| trace.is_none_or(|id| id == span.link.trace_id));
    let trees = SpanTrees::new(all, batches);

    // A span whose samples have gone, or have not come yet, would seem to have been suspended.
    let profiles = || batches.iter().flat_map(Profiles::iter).map(|(_, _, profile)| profile);
    let first = profiles().map(|it| it.time_unix_nano).min().unwrap_or(u64::MAX).max(selection.range.start);
    let last = profiles()
        .map(|it| it.time_unix_nano.saturating_add(it.duration_nano))
        .max()
        .unwrap_or(0)
        .min(selection.range.end);
    let found = trees.wall_times(|span| {
        name.map_or_else(|| trees.is_root(span), |name| span.label.name == name)
            && service.is_none_or(|service| span.label.service == service)
            && first <= span.times.start
            && (if trace.is_some() { span.times.start } else { span.times.end }) <= last
    });

    let has_waits = has_waits(batches);
    let row = |SpanLabel { service, name }: &SpanLabel, times: Times, parts| Row {
        service: service.clone(),
        name: name.clone(),
        spans: times.spans,
        wall: times.wall,
        on_cpu: times.on_cpu,
        waiting: has_waits.then_some(times.waiting()),
        suspended: times.suspended(),
        parts,
    };
    let parts_shown = if name.is_some() || trace.is_some() { MAX_ROWS } else { 0 };
    let rows = found.into_iter().take(MAX_ROWS).map(|it| {
        let parts =
            it.parts.into_iter().take(parts_shown).map(|(label, times)| row(label, times, Vec::new()));
        row(it.label, it.total, parts.collect())
    });
    Ok(rows.collect())
}
