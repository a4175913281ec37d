//! What the tests of Java and Node.js share: a chain of small functions, and copies that replace one another.

use profcol_integration::{Case, Frame, Machine, Recording, Sample};

const CHAIN: [&str; 4] = ["repeat", "outer", "middle", "leaf"];

/// For how long a fixture runs. A guest samples slowly, and a share of 99.5% takes hundreds of samples.
pub fn seconds(case: &Case) -> &'static str {
    if matches!(case.machine(), Machine::Host) { "1.5" } else { "4" }
}

/// Without the class.
fn method(frame: &Frame) -> &str {
    frame.name.strip_prefix("Chain.").unwrap_or(&frame.name)
}

fn part_of_chain(sample: &Sample) -> Vec<&str> {
    sample.frames.iter().map(method).filter(|name| CHAIN.contains(name)).collect()
}

/// The samples of the chain, and those from its first to its last that are cut and could be its own.
fn of_chain(recording: &Recording) -> Recording {
    let named = recording.only(|sample| !part_of_chain(sample).is_empty());
    let times = || named.samples.iter().flat_map(|sample| sample.timestamps.iter().copied());
    let thread = |sample: &Sample| sample.attributes.get("thread.id").cloned();
    let (its_thread, times) = (thread(&named.samples[0]), times().min().unwrap()..times().max().unwrap());
    recording.during(times).only(|sample| thread(sample) == its_thread)
}

/// `callers` come before the chain, in order. `places` has the file and the lines of each of its functions.
#[track_caller]
pub fn assert_chain(recording: &Recording, callers: &[&str], places: [(&str, [i64; 2]); 4]) -> Recording {
    let recording = of_chain(recording);
    recording.assert_share(0.995, |sample| {
        let mut frames = sample.frames.iter();
        sample.is_complete()
            && callers.iter().chain(&CHAIN[..1]).all(|name| frames.any(|it| method(it).contains(name)))
    });
    let complete = recording.only(Sample::is_complete);
    complete.assert_share(0.999, |sample| CHAIN.starts_with(&part_of_chain(sample)));
    complete.assert_share(0.999, |sample| {
        sample.frames.iter().all(|frame| {
            let place = CHAIN.iter().position(|name| *name == method(frame)).map(|at| places[at]);
            place.is_none_or(|(file, [first, last])| {
                frame.file.ends_with(file) && (first..=last).contains(&frame.line)
            })
        })
    });
    complete
}

/// Fails unless many samples reach `deepest`, and `middle` is called from the given line.
#[track_caller]
pub fn assert_calls(recording: &Recording, deepest: &str, line: i64) {
    assert!(recording.weight(|sample| part_of_chain(sample).contains(&deepest)) > recording.total() / 50);
    let is_on_line =
        |sample: &Sample| sample.frames.iter().any(|it| method(it) == "outer" && it.line == line);
    recording.only(|sample| part_of_chain(sample).len() > 2).assert_share(0.999, is_on_line);
}

/// Copy N of some code is called by `viaR`, where R is N modulo 3. `text` holds its number.
#[track_caller]
pub fn assert_no_stale_copy(recording: &Recording, text: fn(&Frame) -> &str) {
    let numbers = |sample: &Sample| {
        let via = sample.frames.iter().position(|frame| frame.name.contains("via"))?;
        let number = |text: &str| text.matches(char::is_numeric).collect::<String>().parse::<u32>().ok();
        let callee = sample.frames.get(via + 1).filter(|frame| ["jvm", "v8js"].contains(&frame.kind()))?;
        let is_copy = callee.name.to_lowercase().starts_with("work") || callee.name.starts_with("[unknown");
        is_copy.then(|| (number(&sample.frames[via].name), number(text(callee))))
    };
    let in_copies = recording.only(|sample| numbers(sample).is_some());
    in_copies.assert_share(0.99, |sample| numbers(sample).is_some_and(|(_, copy)| copy.is_some()));
    in_copies.assert_share(1.0, |sample| {
        numbers(sample).is_some_and(|(via, copy)| copy.is_none_or(|it| Some(it % 3) == via))
    });
    let copies: std::collections::BTreeSet<_> = in_copies.samples.iter().filter_map(numbers).collect();
    assert!(copies.len() >= 12, "{copies:?}");
}
