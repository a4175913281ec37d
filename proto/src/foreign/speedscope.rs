//! speedscope's JSON, which py-spy, rbspy, dotnet-trace and others write.

use std::borrow::Cow;
use std::collections::BTreeMap;

use foldhash::HashMap;
use profcol_model::{LocationIndex, Profiles, Sample, Samples, StackIndex, keys};
use serde::{Deserialize, Serialize};

use super::{COUNT, Draft, counted, parse};
use crate::error::{DecodeError, Result};
use crate::folded::FRACTIONAL_TYPE;

const SCHEMA: &str = "https://www.speedscope.app/file-format-schema.json";
const EXPORTER: &str = "profcol";
/// With their nanoseconds.
const TIMES: [(&str, f64); 4] =
    [("nanoseconds", 1.0), ("microseconds", 1e3), ("milliseconds", 1e6), ("seconds", 1e9)];

#[derive(Serialize, Deserialize)]
struct File<'a> {
    #[serde(rename = "$schema", default)]
    schema: String,
    #[serde(default)]
    exporter: Option<String>,
    shared: Shared<'a>,
    profiles: Vec<Track>,
}

#[derive(Serialize, Deserialize)]
struct Shared<'a> {
    frames: Vec<Frame<'a>>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Frame<'a> {
    name: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<i64>,
}

/// A thread, or in profcol's own files a type. It has either samples or events.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Track {
    r#type: String,
    name: String,
    unit: String,
    start_value: f64,
    end_value: f64,
    /// Root first.
    samples: Vec<Vec<u32>>,
    weights: Vec<f64>,
    #[serde(skip_serializing)]
    events: Vec<Event>,
}

#[derive(Deserialize)]
struct Event {
    r#type: Edge,
    frame: u32,
    at: f64,
}

#[derive(Deserialize)]
enum Edge {
    #[serde(rename = "O")]
    Open,
    #[serde(rename = "C")]
    Close,
}

fn invalid(track: &Track, what: &str) -> DecodeError {
    DecodeError::Invalid(format!("speedscope's profile `{}` {what}", track.name))
}

fn weighted_stacks(
    track: &Track,
    frames: &[LocationIndex],
    draft: &mut Draft,
) -> Result<Vec<(StackIndex, f64)>> {
    let mut stack_of = |path: &[u32]| {
        let found: Option<Vec<_>> = path.iter().rev().map(|at| frames.get(*at as usize).copied()).collect();
        draft.stack(&found.ok_or_else(|| invalid(track, "has a frame that is not listed"))?)
    };
    if track.samples.len() != track.weights.len() {
        return Err(invalid(track, "has not one weight for each sample"));
    }
    let sampled =
        track.samples.iter().zip(&track.weights).map(|(path, weight)| Ok((stack_of(path)?, *weight)));
    let (mut all, mut open, mut since) = (sampled.collect::<Result<Vec<_>>>()?, Vec::new(), f64::MIN);
    for Event { r#type, frame, at } in &track.events {
        if *at > since && !open.is_empty() {
            all.push((stack_of(&open)?, at - since));
        }
        match r#type {
            _ if *at < std::mem::replace(&mut since, *at) => {
                return Err(invalid(track, "has events out of order"));
            }
            Edge::Open => open.push(*frame),
            Edge::Close => {
                _ = open
                    .pop_if(|last| last == frame)
                    .ok_or_else(|| invalid(track, "closes a frame out of turn"))?
            }
        }
    }
    if !open.is_empty() && track.end_value > since {
        all.push((stack_of(&open)?, track.end_value - since));
    }
    Ok(all)
}

pub fn decode(text: &str) -> Result<Profiles> {
    let (file, mut draft): (File<'_>, _) = (parse(text, "file of speedscope")?, Draft::new(text));
    let frames = file.shared.frames.iter();
    let frames =
        frames.map(|it| draft.frame(&it.name, it.file.as_deref().unwrap_or_default(), it.line.unwrap_or(0)));
    let frames = frames.collect::<Result<Vec<_>>>()?;
    let tracks = file.profiles.iter().map(|track| weighted_stacks(track, &frames, &mut draft));
    let tracks = tracks.collect::<Result<Vec<_>>>()?;
    let is_own = file.exporter.as_deref() == Some(EXPORTER);
    let is_whole = |(track, stacks): (&Track, &Vec<(_, f64)>)| {
        track.unit != "none" || stacks.iter().all(|it| it.1.fract() == 0.0)
    };
    let has_whole_counts = file.profiles.iter().zip(&tracks).all(is_whole);
    for (track, stacks) in file.profiles.iter().zip(tracks) {
        let own_type = track.name.rsplit_once('/').filter(|_| is_own);
        let (value_type, factor) =
            match (own_type, &*track.unit, TIMES.iter().find(|(unit, _)| *unit == track.unit)) {
                (Some(value_type), ..) => (value_type, 1.0),
                (_, _, Some((_, factor))) => (("time", "nanoseconds"), *factor),
                (_, "bytes", _) => (("space", "bytes"), 1.0),
                (_, "none", _) if has_whole_counts => (COUNT, 1.0),
                (_, "none", _) => (FRACTIONAL_TYPE, 1e6),
                (_, unit, _) => return Err(invalid(track, &format!("has the unknown unit `{unit}`"))),
            };
        let thread = (own_type.is_none() && !track.name.is_empty())
            .then(|| draft.builder.attribute(keys::THREAD_NAME, &*track.name));
        let mut samples = Samples::default();
        for (stack, weight) in stacks {
            let values = &[(weight * factor).round() as i64];
            samples.push(Sample { stack, attributes: thread.as_slice(), values, ..Sample::default() });
        }
        // Where all weigh the same, each is one tick of a clock.
        let are_ticks = value_type.0 == "time"
            && !is_own
            && track.events.is_empty()
            && track.weights.windows(2).all(|pair| pair[0] == pair[1]);
        let counts = if are_ticks { counted(&samples) } else { Samples::default() };
        draft.add(value_type, samples);
        draft.add(COUNT, counts);
    }
    // Counts of only some threads would pass for those of all.
    let rows_of = |kind: &str| {
        let of_kind =
            draft.profiles.iter().filter(|it| draft.builder.dictionary().string(it.sample_type.kind) == kind);
        of_kind.map(|it| it.samples.len()).sum::<usize>()
    };
    if !is_own && file.profiles.iter().all(|it| it.unit != "none") && rows_of(COUNT.0) != rows_of("time") {
        let count = draft.builder.value_type(COUNT.0, COUNT.1);
        draft.profiles.retain(|profile| profile.sample_type != count);
    }
    draft.finish()
}

/// A profile for each type, with equal stacks summed. CPU time comes first.
pub fn encode(batch: &Profiles) -> Vec<u8> {
    let mean = batch.with_mean_levels();
    let (batch, mut sums) = (mean.as_ref().unwrap_or(batch), BTreeMap::<_, BTreeMap<StackIndex, i64>>::new());
    for column in batch.measurements().concat() {
        let of_type = sums.entry((column.value_type.0 != "cpu", column.value_type)).or_default();
        for sample in column.profile.samples.iter() {
            let sum = of_type.entry(sample.stack).or_default();
            *sum = sum.saturating_add(sample.total().saturating_mul(column.factor));
        }
    }
    let (mut frames, mut positions) = (Vec::new(), HashMap::default());
    let mut path_of = |stack: StackIndex| {
        let shown = batch.dictionary.frames(stack).map(|it| Frame {
            name: it.name,
            file: (!it.file.is_empty()).then_some(it.file.into()),
            line: (it.line > 0).then_some(it.line),
        });
        let mut shown: Vec<_> = shown.collect();
        shown.extend(shown.is_empty().then(|| Frame { name: "[no frames]".into(), file: None, line: None }));
        let position = |frame| {
            *positions.entry(frame).or_insert_with_key(|frame: &Frame<'_>| {
                frames.push(frame.clone());
                frames.len() as u32 - 1
            })
        };
        shown.into_iter().rev().map(position).collect()
    };
    let track = |((_, (kind, unit)), stacks): ((_, (&str, &str)), BTreeMap<StackIndex, i64>)| {
        let used = stacks.into_iter().filter(|(_, value)| *value != 0);
        let (samples, weights): (_, Vec<_>) =
            used.map(|(stack, value)| (path_of(stack), value as f64)).unzip();
        let is_known = unit == "bytes" || TIMES.iter().any(|(known, _)| *known == unit);
        Track {
            r#type: "sampled".to_owned(),
            name: format!("{kind}/{unit}"),
            unit: if is_known { unit } else { "none" }.to_owned(),
            end_value: weights.iter().sum(),
            samples,
            weights,
            ..Track::default()
        }
    };
    let profiles = sums.into_iter().map(track).collect();
    let file = File {
        schema: SCHEMA.to_owned(),
        exporter: Some(EXPORTER.to_owned()),
        shared: Shared { frames },
        profiles,
    };
    serde_json::to_vec(&file).expect("it has only text and numbers")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::foreign::described;

    fn read(track: &str) -> Result<Vec<String>> {
        let frames = r#"[{"name": "main", "file": "a.py", "line": 3}, {"name": "f", "file": null}]"#;
        decode(&format!(r#"{{"shared": {{"frames": {frames}}}, "profiles": [{{"name": "t", {track}}}]}}"#))
            .map(|it| described(&it))
    }

    #[test]
    fn samples_and_events_keep_their_weights() {
        let sampled = read(r#""unit": "seconds", "samples": [[0, 1]], "weights": [0.01]"#);
        assert_eq!(sampled.unwrap(), ["10000000 time t: f < main a.py:3", "1 samples t: f < main a.py:3"]);
        let events = r#""unit": "none", "endValue": 10, "events": [{"type": "O", "frame": 0, "at": 1},
            {"type": "O", "frame": 1, "at": 1}, {"type": "C", "frame": 1, "at": 3}]"#;
        assert_eq!(read(events).unwrap(), ["2 samples t: f < main a.py:3", "7 samples t: main a.py:3"]);
        for (from, to, cause) in [
            ("1, \"at\": 3", "0, \"at\": 3", "out of turn"),
            ("3}", "0}", "out of order"),
            ("0,", "7,", "not listed"),
        ] {
            let broken = events.replace("\"endValue\": 10,", "").replace(from, to);
            assert!(read(&broken).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
