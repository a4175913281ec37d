//! What `perf script` prints: a line for each sample, and below it a line for each frame.

use foldhash::HashMap;
use profcol_model::{AttributeIndex, Location, LocationIndex, Mapping, Profiles, Sample, Samples, keys};

use super::{BYTES_PER_FRAME, COUNT, Draft, counted};
use crate::error::{DecodeError, Result};

const MAX_EVENTS: usize = 1024;
/// perf pads an address to this, and a period to less.
const ADDRESS_WIDTH: usize = 16;
const CLOCKS: [&str; 2] = ["cpu-clock", "task-clock"];

/// As in `worker 1  12/14 [003] 51.000042:  250000 cpu-clock:u:`. All but the thread and the time can be missing.
struct Header<'a> {
    thread: &'a str,
    pid: Option<i64>,
    tid: Option<i64>,
    time: u64,
    period: Option<i64>,
    event: &'a str,
    /// The frame of a sample without a call chain, or the fields of a tracepoint.
    rest: &'a str,
}

fn last_word(text: &str) -> (&str, &str) {
    text.trim_end().rsplit_once(' ').unwrap_or(("", text.trim_end()))
}

fn first_word(text: &str) -> (&str, &str) {
    text.trim_start().split_once(' ').unwrap_or((text.trim_start(), ""))
}

fn starts_with_address(text: &str) -> bool {
    let word = first_word(text).0;
    text.len() - text.trim_start().len() + word.len() > ADDRESS_WIDTH && u64::from_str_radix(word, 16).is_ok()
}

fn header(line: &str) -> Option<Header<'_>> {
    // A thread's name can hold anything, in at most 15 bytes.
    line.match_indices(':').take(16).find_map(|(colon, _)| {
        let (before, time) = last_word(&line[..colon]);
        let (seconds, fraction) =
            time.split_once('.').filter(|(_, fraction)| (1..=9).contains(&fraction.len()))?;
        let nanoseconds = fraction.parse::<u64>().ok()? * 10u64.pow(9 - fraction.len() as u32);
        let time = seconds.parse::<u64>().ok()?.checked_mul(1_000_000_000)?.checked_add(nanoseconds)?;
        let without = |text, is_field: fn(&str) -> bool| match last_word(text) {
            (before, word) if is_field(word) && !before.trim().is_empty() => before,
            _ => text,
        };
        // The field `misc` has letters for the mode.
        let before = without(before, |word| word.chars().all(|it| "KUHGgMESp".contains(it)));
        let before = without(before, |word| word.starts_with('['));
        let (thread, ids) = last_word(before);
        let (pid, tid) = ids.split_once('/').map_or((None, ids), |(pid, tid)| (pid.parse().ok(), tid));
        let tid = tid.parse().ok();
        // With so little else to go by, the time has to be just as perf writes it.
        let thread =
            if tid.is_some() { thread } else { [6, 9].contains(&fraction.len()).then_some(before)? };
        let after = &line[colon + 1..];
        let (word, rest) = first_word(after);
        let period = word.parse().ok().filter(|_| !starts_with_address(after));
        let after = if period.is_some() { rest } else { after };
        let (event, rest) = first_word(after);
        let (event, rest) = event.strip_suffix(':').map_or(("", after), |event| (event, rest));
        Some(Header { thread: thread.trim(), pid, tid, time, period, event, rest })
    })
}

fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..)
        .zip(text.lines().flat_map(|line| line.split('\r')))
        .map(|(number, line)| (number, line.trim_end()))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
}

pub fn is_one(text: &str) -> bool {
    lines(text).next().is_some_and(|(_, line)| header(line).is_some())
}

/// As in `7f31c2 name+0x1f (/usr/lib/file)`. Gives the address, the name and the file.
fn frame(text: &str) -> Option<(u64, &str, &str)> {
    let (address, rest) = first_word(text);
    let start = [" (/", " (["].iter().find_map(|start| rest.find(start)).or_else(|| rest.rfind(" ("));
    let (name, file) = start
        .filter(|_| rest.ends_with(')'))
        .map_or((rest, ""), |at| (&rest[..at], &rest[at + 2..rest.len() - 1]));
    let name = name.rsplit_once("+0x").map_or(name, |(name, _)| name).trim();
    Some((u64::from_str_radix(address, 16).ok()?, name, file))
}

/// Without the letters for its options, as in `cycles:ppp` and `cpu/cycles/u`.
fn type_of<'a>(header: &Header<'a>) -> (&'a str, &'a str) {
    let is_option =
        |letters: &str| letters.len() <= 5 && letters.chars().all(|it| "ukhIGHpPSDWe".contains(it));
    let parts = header.event.rsplit_once([':', '/']).filter(|(_, letters)| is_option(letters));
    match parts.map_or(header.event, |(name, _)| name) {
        "" => ("events", "count"),
        name if CLOCKS.contains(&name) && header.period.is_some() => (name, "nanoseconds"),
        name => (name, "count"),
    }
}

struct Reader<'a> {
    draft: Draft,
    locations: HashMap<&'a str, LocationIndex>,
    events: Vec<((&'a str, &'a str), Samples)>,
}

impl<'a> Reader<'a> {
    fn location(&mut self, text: &'a str) -> Result<Option<LocationIndex>> {
        if let Some(known) = self.locations.get(text) {
            return Ok(Some(*known));
        }
        let Some((address, name, file)) = frame(text) else { return Ok(None) };
        self.draft.budget.spend(BYTES_PER_FRAME)?;
        let line = (!["", "[unknown]"].contains(&name)).then(|| self.draft.line(name, "", 0));
        let is_in_file = !["[unknown]", "inlined"].contains(&file) && !file.ends_with(".map");
        let builder = &mut self.draft.builder;
        let filename = builder.string(if is_in_file { file } else { "" });
        let kind = if address >> 63 == 1 { keys::FRAME_KERNEL } else { keys::FRAME_NATIVE };
        let attributes = &[builder.attribute(keys::FRAME_TYPE, kind)];
        let mapping = builder.mapping(Mapping { filename, ..Mapping::default() });
        let location = builder.location(Location { mapping, address, lines: line.as_slice(), attributes });
        Ok(Some(*self.locations.entry(text).or_insert(location)))
    }

    fn add(&mut self, header: Header<'a>, frames: &mut Vec<LocationIndex>) -> Result<()> {
        if frames.is_empty() && (header.rest.ends_with(')') || starts_with_address(header.rest)) {
            frames.extend(self.location(header.rest)?);
        }
        let (stack, builder) = (self.draft.stack(frames)?, &mut self.draft.builder);
        let mut attributes: Vec<AttributeIndex> = vec![builder.attribute(keys::THREAD_NAME, header.thread)];
        attributes.extend(header.tid.map(|tid| builder.attribute(keys::THREAD_ID, tid)));
        attributes.extend(header.pid.map(|pid| builder.attribute(keys::PROCESS_PID, pid)));
        let value_type = type_of(&header);
        let position =
            self.events.iter().position(|(known, _)| *known == value_type).unwrap_or(self.events.len());
        if position == MAX_EVENTS {
            return Err(DecodeError::Invalid(format!("it has more than {MAX_EVENTS} kinds of event")));
        }
        self.events.extend((position == self.events.len()).then(|| (value_type, Samples::default())));
        let sample = Sample {
            stack,
            attributes: &attributes,
            values: &[header.period.unwrap_or(1)],
            timestamps: &[header.time],
            ..Sample::default()
        };
        self.events[position].1.push(sample);
        frames.clear();
        Ok(())
    }
}

pub fn decode(text: &str) -> Result<Profiles> {
    // Without the last line break, a file is whole if it ends as its other frames do.
    if !text.ends_with(['\n', '\r', ')']) && [")\n", ")\r"].iter().any(|end| text.contains(end)) {
        return Err(DecodeError::Invalid("it is the output of `perf script`, cut short in a line".into()));
    }
    let mut reader = Reader { draft: Draft::new(text), locations: HashMap::default(), events: Vec::new() };
    let (mut open, mut frames) = (None, Vec::new());
    for (number, line) in lines(text) {
        if let Some(next) = Some(line).filter(|line| !line.starts_with('\t')).and_then(header) {
            let is_sample =
                !next.rest.trim_start().starts_with("PERF_RECORD") && !next.event.starts_with("PERF_RECORD");
            std::mem::replace(&mut open, is_sample.then_some(next))
                .map(|it| reader.add(it, &mut frames))
                .transpose()?;
        } else if !line.starts_with([' ', '\t']) {
            return Err(DecodeError::Invalid(format!(
                "line {number} is neither a sample nor a frame of `perf script`"
            )));
        } else if open.is_some() {
            // Other indented lines have a frame's source.
            frames.extend(reader.location(line)?);
        }
    }
    open.map(|it| reader.add(it, &mut frames)).transpose()?;
    let Reader { mut draft, mut events, .. } = reader;
    // Two clocks measure the same time, so only one is the CPU time.
    events.sort_by_key(|((_, unit), _)| *unit != "nanoseconds");
    if let Some(((kind, "nanoseconds"), _)) = events.first_mut() {
        *kind = "cpu";
    }
    // Samples of different events do not add up.
    let counts = if let [(_, only)] = &events[..] { counted(only) } else { Samples::default() };
    events.into_iter().for_each(|(value_type, samples)| draft.add(value_type, samples));
    draft.add(COUNT, counts);
    draft.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::foreign::described;

    #[test]
    fn each_layout_of_a_sample_is_read() {
        let text = "# captured on: today
pool: 1.5 worker 12/14 [003] 51.000042:     250000 cpu-clock:u: \r
\tffffffff81000010 schedule+0x1f ([kernel.kallsyms])\r
\t            11c2 f(int, void (*)(int))+0x4 (/opt/a (deleted))\r
  main.c:12
\t            2000 [unknown] (/lib/libz.so)

            bash    15  52.5:  7 cycles:ppp:      4011 main+0x1 (/bin/bash)
            bash    15 [000] 52.6: PERF_RECORD_EXIT(15:15):(1:1)
bash 15 [000] 53.000000001: sched:sched_switch: prev_comm=bash
\t1 g (inlined)";
        assert!(is_one(text) && !is_one("main;a: 1.5: 7"));
        assert_eq!(
            described(&decode(text).unwrap()),
            [
                "250000 cpu pool: 1.5 worker 14 12: schedule < f(int, void (*)(int)) < /lib/libz.so+0x2000",
                "7 cycles bash 15: main",
                "1 sched:sched_switch bash 15: g"
            ]
        );
        assert!(decode(&format!("{text}\nhello\n")).unwrap_err().to_string().contains("line 12"));
        assert!(decode(&text[..text.len() - 4]).unwrap_err().to_string().contains("cut short"));
    }

    #[test]
    fn fields_can_be_left_out_or_added() {
        for (text, expected) in [
            ("sh 8 1.236769:            502260 f\n", "1 events sh 8: f"),
            ("sh 8 1.236769:       2000            502260 f\n", "2000 events sh 8: f"),
            ("sh 1.236769: cpu-clock:ppp:            50e226 f\n", "1 cpu-clock sh: f"),
            ("sh 8 [001] U     1.236769:    2000 cpu-clock:  1 f (/a)\n", "2000 cpu sh 8: f"),
        ] {
            assert_eq!(described(&decode(text).unwrap())[0], expected);
        }
    }

    #[test]
    fn two_clocks_are_not_added() {
        let text =
            ["page-faults", "task-clock", "cpu-clock"].map(|it| format!("sh 8 1.5: 7 {it}: 1 f (/a)\n"));
        assert_eq!(
            described(&decode(&text.concat()).unwrap()),
            ["7 cpu sh 8: f", "7 cpu-clock sh 8: f", "7 page-faults sh 8: f"]
        );
    }
}
