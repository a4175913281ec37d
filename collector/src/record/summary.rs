//! What `record` says at its end.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::fmt::Write;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use profcol_model::{INCOMPLETE_PREFIX, LocationIndex, Profiles, StackIndex, keys};

use crate::terminal::as_text;

const FUNCTIONS_SHOWN: usize = 12;
const NAME_WIDTH: usize = 100;

#[derive(Clone, Copy, Default)]
struct Weight {
    own: i64,
    total: i64,
}

pub fn describe(profiles: &Profiles, elapsed: Duration, lost: u64, of_waits: bool) -> String {
    let mut by_stack: HashMap<StackIndex, i64> = HashMap::default();
    for sample in profiles.iter().flat_map(|(_, _, profile)| profile.samples.iter()) {
        *by_stack.entry(sample.stack).or_default() += sample.total();
    }
    let mut by_name: HashMap<Cow<'_, str>, Weight> = HashMap::default();
    for (stack, count) in &by_stack {
        let mut seen = HashSet::default();
        // Every wait ends in the scheduler, so the function that asked for it says more.
        let dictionary = &profiles.dictionary;
        let is_hidden = |location: &&LocationIndex| {
            of_waits
                && dictionary.find(dictionary.location(**location).attributes, keys::FRAME_TYPE)
                    == Some(&keys::FRAME_KERNEL.into())
        };
        let shown = dictionary.stack(*stack).iter().skip_while(is_hidden);
        for (depth, frame) in shown.flat_map(|location| dictionary.frames_at(*location)).enumerate() {
            // A recursive function counts once in a sample.
            if seen.insert(frame.name.clone()) {
                let weight = by_name.entry(frame.name).or_default();
                weight.total += count;
                weight.own += if depth == 0 { *count } else { 0 };
            }
        }
    }
    let samples: i64 = by_stack.values().sum();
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
        by_name.into_iter().partition(|(name, _)| name.starts_with(INCOMPLETE_PREFIX));
    let complete = samples - cut.iter().map(|(_, weight)| weight.total).sum::<i64>();
    // Rounded down, so that 100 means all.
    let _ = write!(text, ", {:.1}% with a complete stack", (percent(complete) * 10.0).floor() / 10.0);
    cut.sort_by_key(|(name, weight)| (Reverse(weight.total), name.clone()));
    for (name, weight) in cut {
        let _ = write!(text, "\n{:>7} {}", amount(weight.total), as_text(&name));
    }
    text += "\n\n   self   total  function";
    functions.retain(|(_, weight)| weight.own > 0);
    functions.sort_by_key(|(name, weight)| (Reverse(weight.own), name.clone()));
    for (name, weight) in functions.into_iter().take(FUNCTIONS_SHOWN) {
        let mut name = as_text(&name);
        if let Some((end, _)) = name.char_indices().nth(NAME_WIDTH) {
            name.replace_range(end.., "…");
        }
        let _ = write!(text, "\n{:>6.1}% {:>6.1}%  {name}", percent(weight.own), percent(weight.total));
    }
    text + "\n"
}
