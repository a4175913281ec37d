//! What `record` says at its end.

use std::cmp::Reverse;
use std::fmt::Write;
use std::time::Duration;

use profcol_analysis::{Selection, Side, TICKS, Tally, WAITS, runtime_problems};
use profcol_model::Profiles;

use crate::terminal::{as_text, fitted};

const FUNCTIONS_SHOWN: usize = 12;
const NAME_WIDTH: usize = 100;

pub fn describe(profiles: &Profiles, elapsed: Duration, lost: u64, of_waits: bool) -> String {
    let (tally, value_type) =
        if of_waits { (Tally::without_kernel(), WAITS) } else { (Tally::default(), TICKS) };
    let (batches, selection) = (std::slice::from_ref(profiles), &Selection::all(value_type));
    let tally = tally.with(Side::Subject, batches, selection);
    let samples = tally.amounts[0].value;
    let amount =
        |value: i64| if of_waits { format!("{:.2} s", value as f64 / 1e9) } else { value.to_string() };
    let mut text = format!(
        "{} {} in {:.1} s",
        amount(samples),
        if of_waits { "of waiting" } else { "samples" },
        elapsed.as_secs_f64()
    );
    if lost > 0 {
        let _ = write!(
            text,
            " ({lost} samples were lost; try a lower {})",
            if of_waits { "share, as in --off-cpu=0.1" } else { "--frequency" }
        );
    }
    if samples == 0 && of_waits {
        return text + ". Only the waits that begin during the recording are seen.";
    }
    if samples == 0 {
        return text + ". Only time on a CPU is sampled: record for longer, or at a higher --frequency.";
    }

    let percent = |count: i64| 100.0 * count as f64 / samples as f64;
    let (mut cut, mut functions): (Vec<_>, Vec<_>) =
        tally.functions().into_iter().partition(|it| it.reason().is_some());
    let complete = samples - cut.iter().map(|it| it.total[0]).sum::<i64>();
    // Rounded down, so that 100 means all.
    let _ = write!(text, ", {:.1}% with a complete stack", (percent(complete) * 10.0).floor() / 10.0);
    text.extend(tally.naming().percent().map(|named| format!(", and {named:.1}% of the frames named")));
    cut.sort_by_key(|it| (Reverse(it.total), it.name));
    cut.iter().for_each(|it| _ = write!(text, "\n{:>7} {}", amount(it.total[0]), as_text(it.name)));
    text.extend(runtime_problems(batches, selection).iter().map(|problem| format!("\n{}", as_text(problem))));
    text += "\n\n   self   total  function";
    functions.sort_by_key(|it| (Reverse(it.own), it.name));
    for it in functions.iter().filter(|it| it.own[0] > 0).take(FUNCTIONS_SHOWN) {
        let _ = write!(
            text,
            "\n{:>6.1}% {:>6.1}%  {}",
            percent(it.own[0]),
            percent(it.total[0]),
            fitted(it.name, NAME_WIDTH)
        );
    }
    text + "\n"
}
