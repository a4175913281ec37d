//! The part of a report that is about code: flame graphs, functions, calls and lines.

use std::cmp::Reverse;

use foldhash::HashMap;
use profcol_analysis::{Call, FunctionWeight, LineWeight, Order, Tally, Tree, Yardstick};
use serde::Serialize;

use crate::question::Question;

const MAX_NODES: usize = 40_000;
/// By self, and as many by total, beside those that the flame graph has.
const MAX_LISTED_FUNCTIONS: usize = 5_000;
/// Of calls, and as many lines.
const MAX_DETAILS: usize = 40_000;

/// A function's name, kind, home, file, line, self and total.
type Listed<'a> = (&'a str, &'a str, usize, usize, i64, [i64; 2], [i64; 2]);
/// A function, a file, a line, self and total.
type Line = (usize, usize, i64, [i64; 2], [i64; 2]);

/// Each pair has the subject's value and the base's. Functions and files are given by their positions.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Code<'a> {
    functions: Vec<Listed<'a>>,
    /// In a comparison, each function's rank and cause, and whether its cause, self and total are noise.
    changes: Vec<(usize, f64, [bool; 3])>,
    files: Vec<&'a str>,
    /// Upright and inverted, where asked for.
    flames: [Option<Flame>; 2],
    /// A caller, a callee and their values.
    calls: Vec<(usize, usize, [i64; 2])>,
    lines: Vec<Line>,
    incomplete: Vec<(String, i64)>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Flame {
    /// Seven numbers for each: its parent, function, file, line, self, total and the base's total.
    nodes: Vec<i64>,
    is_pruned: bool,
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

fn changes(functions: &[FunctionWeight<'_>], yardstick: Yardstick) -> Vec<(usize, f64, [bool; 3])> {
    let all: Vec<_> = functions.iter().map(|it| yardstick.change(it)).collect();
    let mut ranked: Vec<_> = all
        .iter()
        .map(|it| (0, it.cause.value, [it.cause, it.own, it.total].map(|it| it.is_noise)))
        .collect();
    let mut order: Vec<_> = (0..all.len()).collect();
    order.sort_by(|a, b| all[*a].rank(&all[*b], Order::Cause));
    order.into_iter().enumerate().for_each(|(rank, at)| ranked[at].0 = rank);
    ranked
}

impl<'a> Code<'a> {
    /// A page without a server needs the answers to all that it can ask.
    pub fn new(tally: &'a Tally, question: &Question, scale: Option<f64>, is_standalone: bool) -> Self {
        let (weights, mut listed, mut files) =
            (tally.functions(), Numbering::default(), Numbering::default());
        let flames = [false, true].map(|is_inverted| {
            let tree = (is_standalone || is_inverted == question.is_inverted)
                .then(|| Tree::new(tally, is_inverted, MAX_NODES))?;
            let nodes = tree.nodes.iter().skip(1).flat_map(|node| {
                let [parent, function, file] =
                    [node.parent, listed.of(node.function), files.of(node.file)].map(|it| it as i64);
                [parent, function, file, node.line, node.own[0], node.total[0], node.total[1]]
            });
            Some(Flame { nodes: nodes.collect(), is_pruned: tree.is_pruned })
        });
        let mut order: Vec<_> = (0..weights.len()).collect();
        for sum in [|it: &FunctionWeight<'_>| it.own, |it: &FunctionWeight<'_>| it.total] {
            order.sort_unstable_by_key(|at| {
                Reverse(sum(&weights[*at]).values.map(i64::unsigned_abs).into_iter().max())
            });
            order.iter().take(MAX_LISTED_FUNCTIONS).for_each(|at| _ = listed.of(*at));
        }

        let focus = question
            .focus
            .as_ref()
            .and_then(|[name, home]| weights.iter().position(|it| it.name == name && it.home == home));
        let detailed = if is_standalone { Some(None) } else { focus.map(Some) };
        let calls = detailed.into_iter().flat_map(|of| tally.calls(of)).take(MAX_DETAILS);
        let calls = calls
            .map(|Call { caller, callee, values }| (listed.of(caller), listed.of(callee), values))
            .collect();
        let lines = detailed.into_iter().flat_map(|of| tally.lines(of)).take(MAX_DETAILS);
        let lines = lines
            .map(|LineWeight { function, file, line, own, total }| {
                (listed.of(function), files.of(file), line, own, total)
            })
            .collect();

        let shown: Vec<_> = listed.1.iter().map(|at| weights[*at]).collect();
        let describe = |it: &FunctionWeight<'a>| {
            (it.name, it.kind, files.of(it.home), files.of(it.file), it.line, it.own.values, it.total.values)
        };
        let cut = order.iter().map(|at| &weights[*at]);
        Self {
            functions: shown.iter().map(describe).collect(),
            changes: scale.map_or_else(Vec::new, |scale| {
                changes(&shown, Yardstick::new(scale, tally.sum(), weights.len()))
            }),
            files: files.1,
            flames,
            calls,
            lines,
            incomplete: cut.filter_map(|it| Some((it.reason()?.to_owned(), it.total.values[0]))).collect(),
        }
    }
}
