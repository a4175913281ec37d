//! `profcol diff`: the functions that changed most.

use std::fmt::Write;
use std::process::ExitCode;

use profcol_analysis::{
    Change, FunctionWeight, Order, Selection, Shift, Tally, Yardstick, default_type, find_type, types,
};
use profcol_model::{Profiles, is_level};
use profcol_viewer::{Question, Scaling};

use super::{Input, Output, read, title};
use crate::Failure;
use crate::cli::{Diff, Sort};
use crate::terminal::{amount, as_text, function_at, print, say};

const NAME_WIDTH: usize = 100;
const TOTAL: &str = "The total";
/// Recordings whose lengths differ by more get a word on `--normalize`.
const ALIKE_LENGTHS: f64 = 1.1;

fn common_type(options: &Diff, [after, before]: [&[Profiles]; 2]) -> Result<String, String> {
    let [known_before, known_after] = [before, after].map(types);
    let common: Vec<_> = known_after.iter().filter(|each| known_before.contains(each)).cloned().collect();
    let Some(first) = common.first() else {
        let measures = |path: &std::path::Path, known: &[String]| {
            format!(
                "{} has {}",
                path.display(),
                if known.is_empty() { "no samples".to_owned() } else { known.join(", ") }
            )
        };
        let (before, after) =
            (measures(&options.before, &known_before), measures(&options.after, &known_after));
        return Err(format!("the files measure different things: {before}, and {after}"));
    };
    match &options.r#type {
        // A side in which nothing is in use has no such type.
        Some(wanted) if is_level(wanted.split('/').next().unwrap_or_default()) => {
            find_type(wanted, &known_before).or_else(|_| find_type(wanted, &known_after))
        }
        Some(wanted) => find_type(wanted, &common),
        None => Ok(Some(default_type(after)).filter(|usual| common.contains(usual)).unwrap_or(first.clone())),
    }
}

pub fn diff(options: &Diff) -> Result<ExitCode, Failure> {
    let output = options.output.as_deref().map(Output::prepare_page).transpose()?;
    let paths = [&options.after, &options.before].map(std::slice::from_ref);
    let of_before = options.filters.changed_by(&options.baseline);
    let (names, Input { batches: mut before, filters: of_before, .. }) =
        (paths.map(title), read(paths[1], false, &of_before)?);
    let Input { batches: mut after, filters, .. } = read(paths[0], false, &options.filters)?;
    for (batches, filters, name) in [(&before, &of_before, "BEFORE"), (&after, &filters, "AFTER")] {
        if batches.is_empty() {
            return Err(filters.why_none(batches, name).into());
        }
    }
    profcol_proto::folded::match_units(before.iter_mut().chain(&mut after));
    let batches = [&*after, &*before];
    let value_type = common_type(options, batches)?;
    let [subject, base] =
        [0, 1].map(|side| [&filters, &of_before][side].of_files(&value_type, batches[side], &names[side]));
    let (subject, base) = (subject?, base?);
    let tally = Tally::comparing([(&after, &subject), (&before, &base)], options.frames);
    // A function can be new, but a misspelt filter must not pass a check.
    if !filters.is_empty() && tally.amounts.iter().all(|amount| amount.value == 0) {
        return Err(filters.why_none(&after, "either file").into());
    }
    let comparison = Comparison::new(&tally, &value_type, options);
    let lengths =
        if subject.is_of_level() { [0.0; 2] } else { [seconds(&after, &subject), seconds(&before, &base)] };
    print(&comparison.describe(options, lengths))?;
    if let Some(output) = output {
        let (title, mut question) = (format!("{} → {}", names[1], names[0]), Question::about(subject));
        (question.base, question.names, question.frames) = (Some(base), names, options.frames);
        question.scaling = if options.normalize { Scaling::ToTotal } else { Scaling::AsItIs };
        output.write_bytes(profcol_viewer::standalone_page(&title, batches, &question).as_bytes())?;
    }
    let failure = options.fail_above.and_then(|percent| comparison.growth_above(percent));
    Ok(failure.inspect(|sentence| say(&as_text(sentence))).map_or(ExitCode::SUCCESS, |_| ExitCode::FAILURE))
}

/// For which a side was recorded, or 0.
fn seconds(batches: &[Profiles], selection: &Selection) -> f64 {
    let all = || batches.iter().flat_map(Profiles::iter).map(|(.., profile)| profile);
    let profiles = || all().filter(|profile| profile.time_unix_nano != 0);
    let start = profiles().map(|it| it.time_unix_nano).min().unwrap_or(0).max(selection.range.start);
    let end = profiles().map(|it| it.time_unix_nano.saturating_add(it.duration_nano)).max().unwrap_or(0);
    end.min(selection.range.end).saturating_sub(start) as f64 / 1e9
}

struct Comparison<'a> {
    tally: &'a Tally,
    value_type: &'a str,
    scale: f64,
    order: Order,
    /// Of the functions that have changed, in that order.
    changes: Vec<(FunctionWeight<'a>, Change)>,
}

impl<'a> Comparison<'a> {
    fn new(tally: &'a Tally, value_type: &'a str, options: &Diff) -> Self {
        let ([after, before], functions) = (tally.sum().values.map(|value| value as f64), tally.functions());
        let scale = if options.normalize && before != 0.0 && after != 0.0 { after / before } else { 1.0 };
        let order = match options.sort {
            Sort::Cause => Order::Cause,
            Sort::Own => Order::Own,
            Sort::Total => Order::Total,
        };
        let yardstick = Yardstick::new(scale, tally.sum(), functions.len());
        let mut changes: Vec<_> = functions.into_iter().map(|it| (it, yardstick.change(&it))).collect();
        changes.retain(|(_, change)| change.by(order).value.abs() >= 0.005);
        changes.sort_by(|a, b| a.1.rank(&b.1, order).then((a.0.name, a.0.home).cmp(&(b.0.name, b.0.home))));
        Self { tally, value_type, scale, order, changes }
    }

    fn of_total(&self, scale: f64) -> Shift {
        let shift = Yardstick::new(scale, self.tally.sum(), 1).shift(self.tally.sum());
        Shift { is_noise: shift.beyond_chance <= 0.0, ..shift }
    }

    fn shown(&self, value: f64) -> String {
        amount(value, self.value_type)
    }

    fn signed(&self, Shift { value, is_noise, .. }: Shift) -> String {
        let mark = if is_noise && value.abs() >= 0.005 { "~" } else { "" };
        format!("{mark}{}{}", if value > 0.0 { "+" } else { "" }, self.shown(value))
    }

    /// Says what has grown by more than a share of the total before, and more than sampling explains.
    fn growth_above(&self, percent: f64) -> Option<String> {
        let before = self.tally.sum().values[1] as f64 * self.scale;
        let functions = self.changes.iter().map(|(function, change)| (function.name, change.by(self.order)));
        let mut all = functions.chain([(TOTAL, self.of_total(self.scale))]);
        let (name, shift) =
            all.find(|(_, it)| it.beyond_chance > 0.0 && it.value > before * percent / 100.0)?;
        let hint = if name == TOTAL { " If the load or the machine differed, use --normalize." } else { "" };
        Some(format!(
            "{name} has grown by {}, which is more than {percent}% of the {} before.{hint}",
            self.shown(shift.value),
            self.shown(before)
        ))
    }

    fn describe(&self, options: &Diff, seconds: [f64; 2]) -> String {
        let [after, before] = self.tally.sum().values.map(|value| value as f64);
        let mut text = format!(
            "{}: {} before, {} after ({})",
            as_text(self.value_type),
            self.shown(before),
            self.shown(after),
            self.signed(self.of_total(1.0))
        );
        let (shorter, longer) = (seconds[0].min(seconds[1]), seconds[0].max(seconds[1]));
        if self.scale != 1.0 {
            let _ = write!(text, ". Below, the values before are scaled by {:.2}", self.scale);
        } else if shorter > 0.0 && longer > shorter * ALIKE_LENGTHS && !options.normalize {
            let _ = write!(
                text,
                ". They were recorded for {:.1} s and {:.1} s; --normalize compares shares",
                seconds[1], seconds[0]
            );
        }
        if self.changes.is_empty() {
            return text + "\nNo function has changed.\n";
        }
        let _ = write!(
            text,
            "\n\n{:>12} {:>12} {:>12} {:>13}  function\n",
            "self change", "before", "after", "total change"
        );
        let listed = &self.changes[..options.limit.min(self.changes.len())];
        for (function, change) in listed {
            let [after, before] = function.own.values.map(|value| value as f64);
            let _ = writeln!(
                text,
                "{:>12} {:>12} {:>12} {:>13}  {}",
                self.signed(change.own),
                self.shown(before * self.scale),
                self.shown(after),
                self.signed(change.total),
                function_at(function, NAME_WIDTH)
            );
        }
        text + if self.changes[0].1.by(self.order).is_noise {
            "\nNo function has changed beyond noise, which ~ marks.\n"
        } else if listed.iter().any(|(_, it)| it.own.is_noise || it.total.is_noise) {
            "\n~ marks a change within noise.\n"
        } else {
            ""
        }
    }
}
