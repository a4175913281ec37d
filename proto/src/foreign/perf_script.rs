//! What `perf script` prints: a line for each sample, and below it a line for each frame.

use foldhash::HashMap;
use profcol_model::{AttributeIndex, Location, LocationIndex, Mapping, Profiles, Sample, Samples, keys};

use super::{BYTES_PER_FRAME, COUNT, Draft, counted};
use crate::error::{DecodeError, Result};

const MAX_EVENTS: usize = 1024;

/// As in `worker 1  12/14 [003] 51.000042:  250000 cpu-clock:u:`. The CPU and the period can be missing.
struct Header<'a> {
    thread: &'a str,
    pid: Option<i64>,
    tid: i64,
    time: u64,
    period: i64,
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

fn header(line: &str) -> Option<Header<'_>> {
    // A thread's name can hold anything, in at most 15 bytes.
    line.match_indices(':').take(16).find_map(|(colon, _)| {
        let (before, time) = last_word(&line[..colon]);
        let (seconds, fraction) =
            time.split_once('.').filter(|(_, fraction)| (1..=9).contains(&fraction.len()))?;
        let fraction = fraction.parse::<u64>().ok()? * 10u64.pow(9 - fraction.len() as u32);
        let time = seconds.parse::<u64>().ok()?.checked_mul(1_000_000_000)?.checked_add(fraction)?;
        let (before, ids) = last_word(before);
        let (thread, ids) = if ids.starts_with('[') { last_word(before) } else { (before, ids) };
        let (pid, tid) = ids.split_once('/').map_or((None, ids), |(pid, tid)| (pid.parse().ok(), tid));
        let (word, rest) = first_word(&line[colon + 1..]);
        let (period, after) = word.parse().map_or((1, &line[colon + 1..]), |period| (period, rest));
        let (event, rest) = first_word(after);
        let (event, rest) = event.strip_suffix(':').map_or(("", after), |event| (event, rest));
        Some(Header { thread: thread.trim(), pid, tid: tid.parse().ok()?, time, period, event, rest })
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
fn type_of(event: &str) -> (&str, &str) {
    let is_option =
        |letters: &str| letters.len() <= 5 && letters.chars().all(|it| "ukhIGHpPSDWe".contains(it));
    match event
        .rsplit_once([':', '/'])
        .filter(|(_, letters)| is_option(letters))
        .map_or(event, |(name, _)| name)
    {
        "cpu-clock" | "task-clock" => ("cpu", "nanoseconds"),
        "" => ("events", "count"),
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
        if frames.is_empty() && header.rest.ends_with(')') {
            frames.extend(self.location(header.rest)?);
        }
        let (stack, builder) = (self.draft.stack(frames)?, &mut self.draft.builder);
        let mut attributes: Vec<AttributeIndex> = vec![
            builder.attribute(keys::THREAD_NAME, header.thread),
            builder.attribute(keys::THREAD_ID, header.tid),
        ];
        attributes.extend(header.pid.map(|pid| builder.attribute(keys::PROCESS_PID, pid)));
        let value_type = type_of(header.event);
        let position =
            self.events.iter().position(|(known, _)| *known == value_type).unwrap_or(self.events.len());
        if position == MAX_EVENTS {
            return Err(DecodeError::Invalid(format!("it has more than {MAX_EVENTS} kinds of event")));
        }
        self.events.extend((position == self.events.len()).then(|| (value_type, Samples::default())));
        let sample = Sample {
            stack,
            attributes: &attributes,
            values: &[header.period],
            timestamps: &[header.time],
            ..Sample::default()
        };
        self.events[position].1.push(sample);
        frames.clear();
        Ok(())
    }
}

pub fn decode(text: &str) -> Result<Profiles> {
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
    let Reader { mut draft, events, .. } = reader;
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
        assert!(decode(&format!("{text}\nhello")).unwrap_err().to_string().contains("line 12"));
    }
}
