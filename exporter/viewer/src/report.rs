//! The answer to a question, as the page's script reads it.

use std::collections::BTreeSet;

use profcol_analysis::{
    Breakdown, Frames, SERVICE, Selection, THREAD, Tally, Timeline, WAITS, attribute_keys, extent,
    runtime_problems, types,
};
use profcol_model::{Profiles, keys};
use serde::Serialize;

use crate::code::Code;
use crate::question::Question;
use crate::{notice, past, wall_time};

const MAX_BREAKDOWN_VALUES: usize = 100;
const STANDALONE_BREAKDOWNS: [&str; 6] =
    [SERVICE, THREAD, keys::THREAD_NAME, keys::PROCESS_PID, "k8s.pod.name", keys::FILE];
/// On each side of a picked range, in its lengths.
const ZOOM_MARGIN: u64 = 4;
const MILLISECOND: u64 = 1_000_000;

/// Each pair has the subject's value and the base's.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    value_type: &'a str,
    /// Its values are means over time, and not sums.
    is_level: bool,
    shows_all_frames: bool,
    has_folded: bool,
    types: Vec<String>,
    keys: BTreeSet<&'a str>,
    sides: Vec<Side<'a>>,
    totals: [i64; 2],
    /// Of the subject, if the profile tells.
    samples: Option<i64>,
    /// What the base's values are multiplied by. It is absent unless something is compared.
    scale: Option<f64>,
    #[serde(flatten)]
    code: Code<'a>,
    named_percent: Option<f64>,
    problems: BTreeSet<String>,
    spans: Vec<(String, i64)>,
    wall_time: Vec<wall_time::Row>,
    /// By their keys. The first is the one that was asked for.
    breakdowns: Vec<(&'a str, Vec<(String, i64)>)>,
    timeline: Option<Times>,
    notice: Option<String>,
    has_history: bool,
}

/// What the subject or the base is.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Side<'a> {
    name: &'a str,
    /// In Unix milliseconds. They are absent if the profiles have no times.
    times: Option<[u64; 2]>,
    is_picked: bool,
    filters: Vec<String>,
}

/// In milliseconds.
#[derive(Serialize)]
struct Times {
    start: u64,
    step: u64,
    series: Vec<(Option<String>, Vec<i64>)>,
}

fn side<'a>(name: &'a str, batches: &[Profiles], selection: &Selection) -> Side<'a> {
    let times =
        Some(selection.times_in(batches)).filter(|it| !it.is_empty()).unwrap_or(selection.range.clone());
    Side {
        name,
        times: (times.end > 1 && times.end < u64::MAX)
            .then(|| [times.start, times.end].map(|it| it / MILLISECOND)),
        is_picked: selection.range != (0..u64::MAX),
        filters: selection.filters(),
    }
}

/// It has both sides. A served page shows all times, so that others can be picked.
fn timeline(
    batches: &[Profiles],
    Question { subject, base, overview, .. }: &Question,
    is_standalone: bool,
) -> Option<Times> {
    let (mut both, base) = (subject.clone(), base.as_ref().unwrap_or(subject));
    both.conditions.retain(|it| base.conditions.contains(it));
    both.range = if is_standalone {
        both.range.start.min(base.range.start)..both.range.end.max(base.range.end)
    } else {
        0..u64::MAX
    };
    let Timeline { start, step, series } = match overview.as_ref().filter(|_| !is_standalone) {
        None => Timeline::new(batches, &both)?,
        Some((overview, window_start)) => {
            // In weeks of bars, a few minutes could not be picked.
            let (start, end) =
                (subject.range.start.min(base.range.start), subject.range.end.max(base.range.end));
            let margin = end
                .min(extent(batches).map_or(0, |it| it.end))
                .saturating_sub(start)
                .max(1_000_000_000)
                .saturating_mul(ZOOM_MARGIN);
            let range = if start == 0 {
                0..u64::MAX
            } else {
                start.saturating_sub(margin)..end.saturating_add(margin)
            };
            let is_of_window = |batch: &&Profiles| {
                extent(std::slice::from_ref(*batch)).is_some_and(|it| it.start >= *window_start)
            };
            let all: Vec<_> = batches.iter().filter(is_of_window).chain([overview]).cloned().collect();
            Timeline::new(&all, &Selection { range, ..past::summarized(&both) })?
        }
    };
    Some(Times { start: start / MILLISECOND, step: step / MILLISECOND, series })
}

/// Takes the batches of the subject and of the base. Also gives whether all frames would show more.
pub fn to_json(both: [&[Profiles]; 2], question: &Question, is_standalone: bool) -> (String, bool) {
    let (batches, Question { subject, base, frames, .. }) = (both[0], question);
    let compared = base.as_ref().map(|base| Tally::comparing([(batches, subject), (both[1], base)], *frames));
    let amounts = compared.as_ref().map(|tally| tally.amounts);
    let scale = amounts.and_then(|amounts| question.scale(batches, amounts));
    let tally = compared.filter(|_| scale.is_some()).unwrap_or_else(|| Tally::of(batches, subject, *frames));

    let keys = attribute_keys(batches);
    let break_down = |key: &str| -> Vec<_> {
        let values = keys.contains(key).then(|| Breakdown::new(batches, subject, key).0);
        values.into_iter().flatten().take(MAX_BREAKDOWN_VALUES).collect()
    };
    let has_services = [keys::SERVICE_NAME, keys::EXECUTABLE_NAME].iter().any(|key| keys.contains(key));
    let is_by_thread = keys.contains(THREAD) && (subject.value_type == WAITS || !has_services);
    let first = question.breakdown_key.as_deref().unwrap_or(if is_by_thread { THREAD } else { SERVICE });
    let others =
        STANDALONE_BREAKDOWNS.into_iter().filter(|key| is_standalone && *key != first && keys.contains(key));
    let selections = std::iter::once(subject).chain(base);
    let report = Report {
        value_type: &subject.value_type,
        is_level: subject.is_of_level(),
        shows_all_frames: *frames == Frames::All,
        has_folded: tally.has_folded,
        types: types(
            &batches.iter().chain(question.overview.as_ref().map(|it| &it.0)).cloned().collect::<Vec<_>>(),
        ),
        sides: selections
            .zip(both)
            .zip(&question.names)
            .map(|((it, batches), name)| side(name, batches, it))
            .collect(),
        totals: tally.sum().values,
        samples: (tally.amounts[0].variance > 0.0).then_some(tally.amounts[0].samples),
        scale,
        code: Code::new(&tally, question, scale, is_standalone),
        named_percent: tally.naming().percent(),
        problems: runtime_problems(batches, subject),
        spans: break_down(keys::SPAN_NAME),
        wall_time: wall_time::rows(batches, question).unwrap_or_default(),
        breakdowns: std::iter::once(first).chain(others).map(|key| (key, break_down(key))).collect(),
        timeline: timeline(batches, question, is_standalone),
        notice: notice::about(both, question, amounts.unwrap_or(tally.amounts)),
        has_history: question.overview.is_some(),
        keys,
    };
    (serde_json::to_string(&report).expect("a report has only text and numbers"), tally.has_folded)
}
