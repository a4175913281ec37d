//! What `record` says at its end.

use std::cmp::Reverse;
use std::fmt::Write;
use std::time::Duration;

use profcol_analysis::{Breakdown, Frames, Selection, TICKS, Tally, WAITS, runtime_problems};
use profcol_model::{Profiles, keys};

use crate::terminal::{self, as_text, fitted, function_at};

const FUNCTIONS_SHOWN: usize = 12;
const SPANS_SHOWN: usize = 8;
const NAME_WIDTH: usize = 100;

/// `lost` is a number of samples, with what helps against that.
pub fn describe(
    profiles: &Profiles,
    value_type: &str,
    elapsed: Duration,
    lost: (u64, &str),
    frames: Frames,
) -> String {
    let (batches, selection) = (std::slice::from_ref(profiles), &Selection::all(value_type));
    let tally = Tally::of(batches, selection, frames);
    let samples = tally.amounts[0].value;
    let amount = |value: i64| match value_type {
        WAITS => format!("{:.2} s", value as f64 / 1e9),
        _ => terminal::amount(value as f64, value_type),
    };
    let what = match value_type {
        TICKS => "samples".to_owned(),
        WAITS => "of waiting".to_owned(),
        _ => format!("of {}", value_type.split('/').next().unwrap_or_default()),
    };
    let when = if selection.is_of_level() { "after" } else { "in" };
    let mut text = format!("{} {what} {when} {:.1} s", amount(samples), elapsed.as_secs_f64());
    if let (count @ 1.., cure) = lost {
        let _ = write!(text, " ({count} samples were lost; try {cure})");
    }
    if samples == 0 {
        return text + ".";
    }

    let percent = |count: i64| 100.0 * count as f64 / samples as f64;
    let (mut cut, mut functions): (Vec<_>, Vec<_>) =
        tally.functions().into_iter().partition(|it| it.reason().is_some());
    let complete = samples - cut.iter().map(|it| it.total.values[0]).sum::<i64>();
    // Rounded down, so that 100 means all.
    let _ = write!(text, ", {:.1}% with a complete stack", (percent(complete) * 10.0).floor() / 10.0);
    text.extend(tally.naming().percent().map(|named| format!(", and {named:.1}% of the frames named")));
    cut.sort_by_key(|it| (Reverse(it.total.values), it.name));
    cut.iter().for_each(|it| _ = write!(text, "\n{:>7} {}", amount(it.total.values[0]), as_text(it.name)));
    text.extend(runtime_problems(batches, selection).iter().map(|problem| format!("\n{}", as_text(problem))));
    text += "\n\n   self   total  function";
    functions.sort_by_key(|it| (Reverse(it.own.values), it.name));
    for it in functions.iter().filter(|it| it.own.values[0] > 0).take(FUNCTIONS_SHOWN) {
        let [own, total] = [it.own, it.total].map(|sum| percent(sum.values[0]));
        let _ = write!(text, "\n{own:>6.1}% {total:>6.1}%  {}", function_at(it, NAME_WIDTH));
    }
    let spans = Breakdown::new(batches, selection, keys::SPAN_NAME)
        .0
        .into_iter()
        .filter(|(name, _)| !name.is_empty());
    for (rank, (name, value)) in spans.take(SPANS_SHOWN).enumerate() {
        text += if rank == 0 { "\n\n          total  span" } else { "" };
        let _ = write!(text, "\n{:>14.1}%  {}", percent(value), fitted(&name, NAME_WIDTH));
    }
    text + "\n"
}
