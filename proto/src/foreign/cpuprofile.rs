//! V8's `.cpuprofile`, from `node --cpu-prof` and from Chrome's tools.

use foldhash::HashMap;
use profcol_model::{Profiles, Sample, Samples};
use serde::Deserialize;

use super::{COUNT, Draft, counted, parse};
use crate::error::{DecodeError, Result};

/// V8 samples a thread whether it runs or waits.
const WALL: (&str, &str) = ("wall", "nanoseconds");

/// Times are in microseconds.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    nodes: Vec<Node>,
    start_time: f64,
    #[serde(default)]
    samples: Vec<i64>,
    #[serde(default)]
    time_deltas: Vec<f64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    id: i64,
    call_frame: CallFrame,
    #[serde(default)]
    hit_count: i64,
    #[serde(default)]
    children: Vec<i64>,
    parent: Option<i64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CallFrame {
    function_name: String,
    #[serde(default)]
    url: String,
    /// Of the function's start, counted from 0.
    line_number: Option<i32>,
}

pub fn decode(text: &str) -> Result<Profiles> {
    let (file, mut draft): (File, _) = (parse(text, ".cpuprofile")?, Draft::new(text));
    if file.samples.len() != file.time_deltas.len() {
        return Err(DecodeError::Invalid(
            "it is a .cpuprofile whose samples and times differ in number".into(),
        ));
    }
    let (mut frames, mut parents) = (HashMap::default(), HashMap::default());
    for Node { id, call_frame: CallFrame { function_name, url, line_number }, children, parent, .. } in
        &file.nodes
    {
        let name = if function_name.is_empty() { "(anonymous)" } else { function_name };
        let line = line_number.map_or(0, |line| i64::from(line) + 1);
        let frame = draft.frame(name, url.strip_prefix("file://").unwrap_or(url), line)?;
        frames.insert(*id, (name != "(root)").then_some(frame));
        parents.extend(children.iter().map(|child| (*child, *id)).chain(parent.map(|parent| (*id, parent))));
    }
    let mut stacks = HashMap::default();
    let mut stack_of = |leaf: i64| {
        if let Some(stack) = stacks.get(&leaf) {
            return Ok(*stack);
        }
        let mut locations = Vec::new();
        for (depth, id) in std::iter::successors(Some(leaf), |id| parents.get(id).copied()).enumerate() {
            let frame = frames.get(&id).ok_or(DecodeError::Id { table: "node", id: id as u64 })?;
            if depth >= frames.len() {
                return Err(DecodeError::Invalid(format!("node {id} of the .cpuprofile is its own caller")));
            }
            draft.budget.spend(usize::from(frame.is_none()))?;
            locations.extend(frame);
        }
        Ok(*stacks.entry(leaf).or_insert(draft.stack(&locations)?))
    };
    let (mut timed, mut hits, mut time) = (Samples::default(), Samples::default(), file.start_time);
    let nanoseconds = |microseconds: f64| (microseconds * 1000.0) as u64;
    let mut latest = nanoseconds(time);
    for (id, delta) in file.samples.iter().zip(&file.time_deltas) {
        // Samples can be out of order, and then have a negative distance.
        time += delta;
        let length = nanoseconds(time).saturating_sub(latest);
        latest += length;
        let values = &[length.try_into().unwrap_or(i64::MAX)];
        timed.push(Sample { stack: stack_of(*id)?, values, timestamps: &[latest], ..Sample::default() });
    }
    for node in file.nodes.iter().filter(|node| timed.is_empty() && node.hit_count > 0) {
        hits.push(Sample { stack: stack_of(node.id)?, values: &[node.hit_count], ..Sample::default() });
    }
    let counts = if timed.is_empty() { hits } else { counted(&timed) };
    draft.add(WALL, timed);
    draft.add(COUNT, counts);
    draft.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::foreign::described;

    const FILE: &str = r#"{"nodes": [{"id": 1, "callFrame": {"functionName": "(root)"}, "children": [2]},
        {"id": 2, "callFrame": {"functionName": "", "url": "file:///a.js", "lineNumber": 0}, "children": [3]},
        {"id": 3, "callFrame": {"functionName": "f", "url": "node:fs", "lineNumber": 6}}],
        "startTime": 10, "samples": [3, 2, 2], "timeDeltas": [5, -1, 3]}"#;

    #[test]
    fn each_sample_has_the_time_since_the_last() {
        let rows = described(&decode(FILE).unwrap());
        assert_eq!(
            rows[..3],
            [
                "5000 wall: f node:fs:7 < (anonymous) /a.js:1",
                "0 wall: (anonymous) /a.js:1",
                "2000 wall: (anonymous) /a.js:1"
            ]
        );
        assert_eq!(rows.len(), 6);
    }

    #[test]
    fn a_broken_tree_is_refused() {
        for (from, to, cause) in [
            ("6}}", "6}, \"children\": [1]}", "own caller"),
            ("[3, 2,", "[9, 2,", "id 9"),
            ("-1, ", "", "differ"),
        ] {
            assert!(decode(&FILE.replace(from, to)).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
