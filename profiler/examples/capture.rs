//! Profiles a command, and saves its walks for `tests/replays/`. It prints the stacks and the counters too.
//!
//! usage: capture HZ FILE COMMAND...

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::process::Command;
use std::rc::Rc;

use profcol_model::Profiles;
use profcol_profiler::{Counter, Follow, Gauge, Profiler, Replay, Settings, Sink, cpu_trigger};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// The most common kinds are kept.
const MAX_WALKS: usize = 6;

#[derive(Default)]
struct Results {
    counts: BTreeMap<String, usize>,
    /// One of each kind, with the number of its kind.
    walks: BTreeMap<Vec<[u64; 2]>, (Replay, usize)>,
}

struct Collector(Rc<RefCell<Results>>);

impl Sink for Collector {
    fn send(&self, report: Profiles) {
        let dictionary = &report.dictionary;
        let name = |location| {
            let location = dictionary.location(location);
            let function = location.lines.first().map(|line| dictionary.function(line.function).name);
            format!(
                "{};",
                dictionary.string(function.unwrap_or(dictionary.mapping(location.mapping).filename))
            )
        };
        for sample in report.iter().flat_map(|(_, _, profile)| profile.samples.iter()) {
            let stack = dictionary.stack(sample.stack).iter().rev().copied().map(name).collect();
            *self.0.borrow_mut().counts.entry(stack).or_default() += sample.timestamps.len();
        }
    }

    fn count(&self, counter: Counter, amount: usize) {
        *self.0.borrow_mut().counts.entry(format!("{counter:?}")).or_default() += amount;
    }

    fn set(&self, _: Gauge, _: usize) {}

    fn capture(&self, walk: Replay) {
        if walk.expected.incomplete.is_none() {
            self.0.borrow_mut().walks.entry(walk.kind()).or_insert((walk, 0)).1 += 1;
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, frequency, file, program, arguments @ ..] = &arguments[..] else {
        return Err("usage: capture HZ FILE COMMAND...".into());
    };
    let (settings, results) =
        (Settings::for_tests(vec![cpu_trigger(frequency.parse()?)], Follow::Descendants), Rc::default());
    let profiler =
        Profiler::start(settings, None, Default::default(), Box::new(Collector(Rc::clone(&results))))?;
    let mut child = Command::new(program).args(arguments).spawn()?;
    profiler.run(pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?.as_fd());
    child.wait()?;

    let (Results { counts, walks }, mut lines) = (results.take(), String::new());
    let mut walks = Vec::from_iter(walks.into_values());
    walks.sort_by_key(|(_, count)| Reverse(*count));
    for (mut walk, _) in walks.into_iter().take(MAX_WALKS) {
        walk.minimize();
        lines += &(serde_json::to_string(&walk)? + "\n");
    }
    counts.iter().for_each(|(what, count)| println!("{count} {what}"));
    Ok(std::fs::write(file, lines)?)
}
