//! Folded stacks: a line for each stack, root first, as `main;work;leaf 12`.

use std::collections::BTreeMap;

use foldhash::HashMap;
use profcol_model::{Profiles, StackIndex};

/// The format has one value, so only profiles of the first profile's type are written.
pub fn encode(batch: &Profiles) -> Vec<u8> {
    let first_type = batch.iter().next().map(|(_, _, profile)| profile.sample_type);
    let mut by_stack: HashMap<StackIndex, i64> = HashMap::default();
    for (_, _, profile) in batch.iter().filter(|(_, _, profile)| Some(profile.sample_type) == first_type) {
        for sample in profile.samples.iter() {
            let total = by_stack.entry(sample.stack).or_default();
            *total = total.saturating_add(sample.total());
        }
    }
    // Stacks that differ only in their addresses share a line.
    let mut lines: BTreeMap<String, i64> = BTreeMap::new();
    for (stack, value) in by_stack {
        let mut names: Vec<_> = batch.dictionary.frames(stack).map(|frame| escape(&frame.name)).collect();
        names.reverse();
        let line = if names.is_empty() { "[no frames]".to_owned() } else { names.join(";") };
        let total = lines.entry(line).or_default();
        *total = total.saturating_add(value);
    }
    lines.iter().flat_map(|(line, total)| format!("{line} {total}\n").into_bytes()).collect()
}

/// The format has no quoting, and Rust's `[u8; 4]` has a semicolon.
fn escape(name: &str) -> String {
    name.replace(';', ":").replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_add_a_frame_or_a_line() {
        assert_eq!(escape("<[u8; 4]>::f\nx 9"), "<[u8: 4]>::f x 9");
    }
}
