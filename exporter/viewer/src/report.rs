//! The answer to a question, as the page's script reads it.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use foldhash::HashMap;
use profcol_analysis::{
    Breakdown, Condition, FunctionWeight, SERVICE, Selection, Side, TRACE_ID, Tally, Timeline, Tree,
    attribute_keys, extent, runtime_problems, types,
};
use profcol_model::{Profiles, keys::SPAN_NAME};
use serde::Serialize;

use crate::question::Question;
use crate::wall_time;

const MAX_NODES: usize = 40_000;
/// By self, and as many by total, beside those that the flame graph has.
const MAX_LISTED_FUNCTIONS: usize = 5_000;
const MAX_BREAKDOWN_VALUES: usize = 100;

/// The profiles that a question is asked of.
#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    pub subject: &'a [Profiles],
    pub base: Option<&'a [Profiles]>,
    pub normalizes: bool,
}

/// A function's name, kind, file, self and total.
type Listed<'a> = (&'a str, &'a str, usize, [i64; 2], [i64; 2]);

/// Each pair has the subject's value and the base's.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    value_type: &'a str,
    /// Its values are means over time, and not sums.
    is_level: bool,
    types: Vec<String>,
    keys: BTreeSet<&'a str>,
    totals: [i64; 2],
    samples: [i64; 2],
    /// What the base's values are multiplied by. It is absent unless there is a base.
    scale: Option<f64>,
    functions: Vec<Listed<'a>>,
    files: Vec<&'a str>,
    /// Upright and inverted, where asked for.
    flames: [Option<Flame>; 2],
    incomplete: Vec<(&'a str, i64)>,
    named_percent: Option<f64>,
    problems: BTreeSet<String>,
    spans: Vec<(String, i64)>,
    wall_time: Vec<wall_time::Row>,
    breakdown_key: &'a str,
    breakdown: Vec<(String, i64)>,
    timeline: Option<Times>,
    notice: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Flame {
    /// Seven numbers for each: its parent, function, file, line, self, total and the base's total.
    nodes: Vec<i64>,
    is_pruned: bool,
}

/// In milliseconds.
#[derive(Serialize)]
struct Times {
    start: u64,
    step: u64,
    series: Vec<(Option<String>, Vec<i64>)>,
}

/// Numbers things in the order in which they are first asked for.
#[derive(Default)]
struct Numbering<T>(HashMap<T, usize>, Vec<T>);

impl<T: Copy + Eq + std::hash::Hash> Numbering<T> {
    fn of(&mut self, item: T) -> usize {
        *self.0.entry(item).or_insert_with(|| {
            self.1.push(item);
            self.1.len() - 1
        })
    }
}

pub fn to_json(
    batches: &[Profiles],
    base_batches: &[Profiles],
    question: &Question,
    has_both_flames: bool,
) -> String {
    let tally = match &question.base {
        None => Tally::of(batches, &question.subject),
        Some(base) => Tally::for_comparing(batches, base_batches)
            .with(Side::Subject, batches, &question.subject)
            .with(Side::Base, base_batches, base),
    };
    let (weights, mut listed, mut files) = (tally.functions(), Numbering::default(), Numbering::default());
    let flames = [false, true].map(|is_inverted| {
        let tree = (has_both_flames || is_inverted == question.is_inverted)
            .then(|| Tree::new(&tally, is_inverted, MAX_NODES))?;
        let nodes = tree.nodes.iter().skip(1).flat_map(|node| {
            let [parent, function, file] =
                [node.parent, listed.of(node.function), files.of(node.file)].map(|it| it as i64);
            [parent, function, file, node.line, node.own[0], node.total[0], node.total[1]]
        });
        Some(Flame { nodes: nodes.collect(), is_pruned: tree.is_pruned })
    });
    let mut order: Vec<_> = (0..weights.len()).collect();
    for values in [|it: &FunctionWeight<'_>| it.own, |it: &FunctionWeight<'_>| it.total] {
        order.sort_unstable_by_key(|at| {
            Reverse(values(&weights[*at]).map(i64::unsigned_abs).into_iter().max())
        });
        order.iter().take(MAX_LISTED_FUNCTIONS).for_each(|at| _ = listed.of(*at));
    }
    let functions = listed
        .1
        .iter()
        .map(|at| weights[*at])
        .map(|it| (it.name, it.kind, files.of(it.file), it.own, it.total))
        .collect();

    let (keys, totals) = (attribute_keys(batches), tally.amounts.map(|amount| amount.value));
    let break_down = |key: &str| {
        let values = keys.contains(key).then(|| Breakdown::new(batches, &question.subject, key).0);
        values.into_iter().flatten().take(MAX_BREAKDOWN_VALUES).collect()
    };
    let breakdown_key = question.breakdown_key.as_deref().unwrap_or(SERVICE);
    let timeline = Timeline::new(batches, &question.subject);
    let report = Report {
        value_type: &question.subject.value_type,
        is_level: question.subject.is_of_level(),
        types: types(batches),
        totals,
        samples: tally.amounts.map(|amount| amount.samples),
        scale: question.base.as_ref().map(|base| scale(batches, question, base, totals)),
        functions,
        files: files.1,
        flames,
        incomplete: order
            .iter()
            .map(|at| &weights[*at])
            .filter_map(|it| Some((it.reason()?, it.total[0])))
            .collect(),
        named_percent: tally.naming().percent(),
        problems: runtime_problems(batches, &question.subject),
        spans: break_down(SPAN_NAME),
        wall_time: wall_time::rows(batches, question).unwrap_or_default(),
        breakdown_key,
        breakdown: break_down(breakdown_key),
        timeline: timeline.map(|it| Times {
            start: it.start / 1_000_000,
            step: it.step / 1_000_000,
            series: it.series,
        }),
        notice: (totals[0] == 0).then(|| why_none(batches, question, keys.contains(TRACE_ID))),
        keys,
    };
    serde_json::to_string(&report).expect("a report has only text and numbers")
}

/// Ranges of different lengths are compared as rates, which the mean of a level is already.
fn scale(batches: &[Profiles], question: &Question, base: &Selection, totals: [i64; 2]) -> f64 {
    let times = extent(batches).unwrap_or_default();
    let length =
        |it: &Selection| it.range.end.min(times.end).saturating_sub(it.range.start.max(times.start)) as f64;
    let [ours, theirs] = if question.normalizes {
        totals.map(|total| total as f64)
    } else if base.is_of_level() {
        [1.0; 2]
    } else {
        [&question.subject, base].map(length)
    };
    if ours > 0.0 && theirs > 0.0 { ours / theirs } else { 1.0 }
}

fn why_none(batches: &[Profiles], question: &Question, has_links: bool) -> String {
    let Some(times) = extent(batches) else {
        return "There are no samples yet. They arrive every few seconds, from processes that use the CPU."
            .to_owned();
    };
    let Some(trace) = &question.trace else { return "No sample matches these filters.".to_owned() };
    let in_trace = types(batches).into_iter().any(|value_type| {
        let conditions = vec![Condition::equal(TRACE_ID, trace)];
        Selection { conditions, ..Selection::all(&value_type) }.amount(batches).samples > 0
    });
    if in_trace {
        return "This trace has samples, but the type, the time range or another filter leaves them out."
            .to_owned();
    }
    if !has_links {
        return "No sample here is linked to any trace. `profcol explain PID` says whether the spans of a process can be read.".to_owned();
    }
    let period =
        batches.iter().flat_map(Profiles::iter).map(|(_, _, profile)| profile.period).max().unwrap_or(0);
    format!(
        "Other traces have samples, and this one has none. It used less than the {} ms of CPU between two samples, \
         ran elsewhere or before the last {} s, or its samples are still on their way.",
        period / 1_000_000,
        (times.end - times.start).div_ceil(1_000_000_000)
    )
}
