//! Folded stacks: a line for each stack, root first, as `main;work;leaf 12`.

use std::collections::BTreeMap;

use foldhash::HashMap;
use profcol_model::{
    DictionaryBuilder, Function, Line, Location, Profile, Profiles, ResourceProfiles, Sample, Samples,
    ScopeProfiles, StackIndex,
};

use crate::error::{DecodeError, Result};
use crate::limits::Budget;

/// About what a name takes in the dictionary, beside its text.
const BYTES_PER_NAME: usize = 128;

/// The values are taken for `samples/count`.
pub fn decode(text: &str) -> Result<Profiles> {
    let (mut builder, mut samples, mut budget) =
        (DictionaryBuilder::default(), Samples::default(), Budget::for_message(text.as_bytes()));
    let (mut locations, mut stack) = (HashMap::default(), Vec::new());
    let lines = (1..)
        .zip(text.lines().flat_map(|line| line.split('\r')))
        .map(|(number, line)| (number, line.trim_matches([' ', '\t', '\u{feff}'])));
    for (number, line) in lines.filter(|(_, line)| !line.is_empty()) {
        let (names, value) = line.rsplit_once([' ', '\t']).unwrap_or(("", line));
        let whole = value.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'));
        let Ok(value) = whole.map_or(value, |(whole, _)| whole).parse() else {
            if line.starts_with('#') {
                continue;
            }
            return Err(DecodeError::Invalid(format!(
                "line {number} does not end in a whole number, so it is cut short or these are not folded stacks"
            )));
        };
        stack.clear();
        for name in names.rsplit(';').map(str::trim).filter(|name| !name.is_empty()) {
            stack.push(match locations.get(name) {
                Some(known) => *known,
                None => {
                    budget.spend(BYTES_PER_NAME)?;
                    let function = Function { name: builder.string(name), ..Function::default() };
                    let lines = [Line { function: builder.function(function), ..Line::default() }];
                    *locations
                        .entry(name)
                        .or_insert(builder.location(Location { lines: &lines, ..Location::default() }))
                }
            });
        }
        samples.push(Sample { stack: builder.stack(&stack), values: &[value], ..Sample::default() });
    }
    if samples.is_empty() {
        return Err(DecodeError::Invalid("it holds no stacks".into()));
    }
    let profile = Profile {
        sample_type: builder.value_type("samples", "count"),
        samples: samples.into(),
        ..Profile::default()
    };
    let scopes = vec![ScopeProfiles { profiles: vec![profile], ..ScopeProfiles::default() }];
    Ok(Profiles {
        dictionary: builder.finish().into(),
        resources: vec![ResourceProfiles { scopes, ..ResourceProfiles::default() }],
    })
}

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
