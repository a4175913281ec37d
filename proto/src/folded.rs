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
const READ_TYPE: (&str, &str) = ("samples", "count");
/// For counts with a fraction, since values are whole numbers.
pub(crate) const FRACTIONAL_TYPE: (&str, &str) = ("samples", "millionths");
const MILLION: i64 = 1_000_000;

/// A Ruby frame can begin with `#<`.
fn is_comment(line: &str) -> bool {
    let Some(rest) = line.strip_prefix('#') else { return false };
    rest.starts_with([' ', '\t']) || !(rest.starts_with('<') || rest.contains(';'))
}

#[derive(Clone, Copy)]
enum Count {
    Whole(i64),
    Fractional(f64),
}

/// The names and the count of a line.
fn split(line: &str) -> Option<(&str, Count)> {
    let (names, count) = line.rsplit_once([' ', '\t']).unwrap_or(("", line));
    let whole = count.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'));
    let count = match whole.map_or(count, |(whole, _)| whole).parse() {
        Ok(whole) => Count::Whole(whole),
        Err(_) => Count::Fractional(count.parse().ok().filter(|count: &f64| count.abs() < 9e12)?),
    };
    Some((names.trim_end(), count))
}

fn ends_in_a_number(names: &str) -> bool {
    split(names).is_some_and(|(before, _)| !before.is_empty())
}

pub fn decode(text: &str) -> Result<Profiles> {
    let (mut builder, mut samples, mut budget) =
        (DictionaryBuilder::default(), Samples::default(), Budget::for_message(text.as_bytes()));
    let (mut locations, mut stack) = (HashMap::default(), Vec::new());
    let lines = (1..)
        .zip(text.lines().flat_map(|line| line.split('\r')))
        .map(|(number, line)| (number, line.trim_matches([' ', '\t', '\u{feff}'])))
        .filter(|(_, line)| !line.is_empty() && !is_comment(line));
    let mut counts = lines.clone().map(|(_, line)| split(line)).peekable();
    let has_second = |line: Option<(&str, Count)>| line.is_some_and(|(names, _)| ends_in_a_number(names));
    if counts.peek().is_some() && counts.clone().all(has_second) {
        return Err(DecodeError::Invalid(
            "each line ends in two counts, as in the differential format of difffolded.pl; give the two files to \
             `profcol diff`. If the first number belongs to a name, put a `;` after it"
                .into(),
        ));
    }
    let has_fractions = counts.any(|line| matches!(line, Some((_, Count::Fractional(_)))));
    for (number, line) in lines {
        let (names, count) = split(line).ok_or_else(|| {
            DecodeError::Invalid(format!(
                "line {number} does not end in a count, so it is cut short or these are not folded stacks"
            ))
        })?;
        let value = match count {
            Count::Whole(count) => count.saturating_mul(if has_fractions { MILLION } else { 1 }),
            Count::Fractional(count) => (count * MILLION as f64).round() as i64,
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
    let (kind, unit) = if has_fractions { FRACTIONAL_TYPE } else { READ_TYPE };
    let profile = Profile {
        sample_type: builder.value_type(kind, unit),
        samples: samples.into(),
        ..Profile::default()
    };
    let scopes = vec![ScopeProfiles { profiles: vec![profile], ..ScopeProfiles::default() }];
    Ok(Profiles {
        dictionary: builder.finish().into(),
        resources: vec![ResourceProfiles { scopes, ..ResourceProfiles::default() }],
    })
}

/// If some files had fractions, gives the whole counts of the others in the same unit, so that they add up.
pub fn match_units<'a>(batches: impl IntoIterator<Item = &'a mut Profiles>) {
    let has = |batch: &Profiles, wanted| {
        batch.iter().any(|(_, scope, it)| batch.dictionary.measure_of(scope, it) == wanted)
    };
    let mut batches: Vec<_> = batches.into_iter().collect();
    if !batches.iter().any(|batch| has(batch, FRACTIONAL_TYPE)) {
        return;
    }
    for batch in batches.iter_mut().filter(|batch| has(batch, READ_TYPE)) {
        batch.edit_profiles(|_, _, profile, builder| {
            if builder.dictionary().kind_and_unit(profile.sample_type) == READ_TYPE {
                let mut scaled = Samples::default();
                for sample in profile.samples.iter() {
                    scaled.push(Sample {
                        values: &[sample.total().saturating_mul(MILLION)],
                        timestamps: &[],
                        ..sample
                    });
                }
                (profile.sample_type, profile.samples) =
                    (builder.value_type(FRACTIONAL_TYPE.0, FRACTIONAL_TYPE.1), scaled.into());
            }
        });
    }
}

/// The format has one value and no unit. It is what reads back the same if there is that, or else the first.
pub fn written_type(batch: &Profiles) -> Option<(&str, &str)> {
    let types = batch.iter().map(|(_, scope, profile)| batch.dictionary.measure_of(scope, profile));
    types.min_by_key(|each| *each != READ_TYPE)
}

pub fn encode(batch: &Profiles) -> Vec<u8> {
    let mean = batch.with_mean_levels();
    let (batch, written) = (mean.as_ref().unwrap_or(batch), written_type(batch));
    let mut by_stack: HashMap<StackIndex, i64> = HashMap::default();
    for (_, _, profile) in
        batch.iter().filter(|(_, scope, it)| Some(batch.dictionary.measure_of(scope, it)) == written)
    {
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
    // A number at the end of every name would read as a second count.
    let end = if lines.keys().all(|names| ends_in_a_number(names)) { ";" } else { "" };
    let line = |(names, total): (&String, &i64)| match written {
        Some(FRACTIONAL_TYPE) => format!("{names}{end} {}\n", *total as f64 / MILLION as f64),
        _ => format!("{names}{end} {total}\n"),
    };
    lines.iter().flat_map(|entry| line(entry).into_bytes()).collect()
}

/// The format has no quoting, and Rust's `[u8; 4]` has a semicolon.
fn escape(name: &str) -> String {
    name.replace(';', ":").replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn again(text: &str) -> String {
        String::from_utf8(encode(&decode(text).unwrap())).unwrap()
    }

    #[test]
    fn comments_are_no_stacks() {
        assert_eq!(
            again("# interval: 100\n#mode 3\na;b 4\n#<Class:A>#f 2\n# duration: 62"),
            "#<Class:A>#f 2\na;b 4\n"
        );
    }

    #[test]
    fn a_second_count_is_refused_and_a_number_in_a_name_is_not() {
        assert!(decode("main;read 11 15\nmain;write 20 5").unwrap_err().to_string().contains("differential"));
        assert_eq!(again("worker 1 15\nmain 5"), "main 5\nworker 1 15\n");
        assert_eq!(again("worker 1; 15"), "worker 1; 15\n");
    }

    #[test]
    fn fractions_are_kept_and_add_to_whole_counts() {
        assert_eq!(again("a 0.25\nb 3\na 1e-3"), "a 0.251\nb 3\n");
        let mut batches = ["a 0.5", "a 2"].map(|text| decode(text).unwrap());
        match_units(&mut batches);
        let mut merger = profcol_model::Merger::default();
        batches.iter().for_each(|batch| merger.add(batch));
        assert_eq!(encode(&merger.finish()), b"a 2.5\n");
    }

    #[test]
    fn a_name_cannot_add_a_frame_or_a_line() {
        assert_eq!(escape("<[u8; 4]>::f\nx 9"), "<[u8: 4]>::f x 9");
    }
}
