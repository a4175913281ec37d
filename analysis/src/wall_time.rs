//! Where the time of spans went: on a CPU, waiting at a known stack, or suspended.
//!
//! Samples give the first two. A task of an event loop or a goroutine waits without a thread, so no sample sees
//! it, and the rest of its span's own time stands for that.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use profcol_model::{Link, Profiles};

use crate::rows::{CPU, WAITS, types};
use crate::selection::Selection;

/// Some SDKs take a span's start from a clock that counts milliseconds.
const CLOCK_SLACK: u64 = 5_000_000;

#[derive(Clone, Debug)]
pub struct TimedSpan {
    pub link: Link,
    pub parent_id: [u8; 8],
    /// In nanoseconds since the epoch.
    pub times: Range<u64>,
    pub label: Arc<SpanLabel>,
}

#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SpanLabel {
    pub service: String,
    pub name: String,
}

/// In nanoseconds, over so many spans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Times {
    pub spans: u64,
    pub wall: u64,
    pub on_cpu: u64,
    waiting: u64,
}

impl Times {
    /// A thread that waits for its span's children does so in their time, and threads wait side by side.
    pub fn waiting(&self) -> u64 {
        self.waiting.min(self.wall.saturating_sub(self.on_cpu))
    }

    /// Threads also work side by side, and a sample stands for a whole period. So CPU time can exceed the wall time.
    pub fn suspended(&self) -> u64 {
        self.wall.saturating_sub(self.on_cpu) - self.waiting()
    }

    fn add(&mut self, other: Self) {
        self.spans += other.spans;
        self.wall = self.wall.saturating_add(other.wall);
        self.on_cpu = self.on_cpu.saturating_add(other.on_cpu);
        self.waiting = self.waiting.saturating_add(other.waiting);
    }
}

/// The spans of one name and service.
pub struct WallTime<'a> {
    pub label: &'a SpanLabel,
    /// With what their descendants in the service did.
    pub total: Times,
    /// By name, for the spans and those descendants: the time that no child of theirs covers. Longest first.
    pub parts: Vec<(&'a SpanLabel, Times)>,
}

/// The time in `span` that none of `children` covers. They are in order of their start.
fn uncovered(span: &Range<u64>, children: impl Iterator<Item = Range<u64>>) -> u64 {
    let (mut sum, mut position) = (0, span.start);
    for child in children {
        sum += child.start.min(span.end).saturating_sub(position);
        position = position.max(child.end);
    }
    sum + span.end.saturating_sub(position)
}

/// Without them, a thread that waits counts as suspended too.
pub fn has_waits(batches: &[Profiles]) -> bool {
    types(batches).iter().any(|each| each == WAITS)
}

/// The spans that have been kept, as trees. A child in another service starts a tree of its own.
pub struct SpanTrees<'a> {
    by_link: HashMap<Link, &'a TimedSpan>,
    /// In order of their parents, and then of their start.
    children: Vec<(Link, &'a TimedSpan)>,
    sampled: HashMap<Link, Times>,
}

impl<'a> SpanTrees<'a> {
    pub fn new(spans: impl Iterator<Item = &'a TimedSpan>, batches: &[Profiles]) -> Self {
        let by_link = spans.map(|span| (span.link, span)).collect();
        let mut trees = Self { by_link, children: Vec::new(), sampled: HashMap::default() };
        trees.children =
            trees.by_link.values().filter_map(|span| Some((trees.parent(span)?.link, *span))).collect();
        trees
            .children
            .sort_unstable_by_key(|(parent, span)| (parent.trace_id, parent.span_id, span.times.start));
        for (batch, value_type) in batches.iter().flat_map(|batch| [(batch, CPU), (batch, WAITS)]) {
            Selection::all(value_type).visit(batch, |row, _| {
                let link = *batch.dictionary.link(row.sample.link);
                let Some(TimedSpan { times, .. }) = trees.by_link.get(&link) else { return };
                // A task can outlive the span whose context it has. A wait's time is that of its end.
                let during = row.events().filter(|event| {
                    let start = event.time.saturating_sub(if value_type == WAITS {
                        event.value.unsigned_abs()
                    } else {
                        0
                    });
                    start <= times.end.saturating_add(CLOCK_SLACK)
                        && event.time >= times.start.saturating_sub(CLOCK_SLACK)
                });
                let value = during.map(|event| event.value.max(0) as u64).fold(0, u64::saturating_add);
                let (on_cpu, waiting) = if value_type == CPU { (value, 0) } else { (0, value) };
                trees.sampled.entry(link).or_default().add(Times { on_cpu, waiting, ..Times::default() });
            });
        }
        trees
    }

    fn parent(&self, span: &TimedSpan) -> Option<&'a TimedSpan> {
        let parent = self.by_link.get(&Link { span_id: span.parent_id, ..span.link })?;
        (parent.label.service == span.label.service).then_some(parent)
    }

    pub fn is_root(&self, span: &TimedSpan) -> bool {
        self.parent(span).is_none()
    }

    fn children_of(&self, span: &TimedSpan) -> impl Iterator<Item = &'a TimedSpan> + Clone {
        let Link { trace_id, span_id } = span.link;
        let first = self
            .children
            .partition_point(|(parent, _)| (parent.trace_id, parent.span_id) < (trace_id, span_id));
        let link = span.link;
        self.children[first..].iter().take_while(move |(parent, _)| *parent == link).map(|(_, child)| *child)
    }

    /// For each name and service among the spans that are wanted, longest first. One that lies below another counts
    /// as a part of that.
    pub fn wall_times(&self, is_wanted: impl Fn(&TimedSpan) -> bool) -> Vec<WallTime<'a>> {
        let mut groups = HashMap::<&SpanLabel, (Times, HashMap<&SpanLabel, Times>)>::default();
        // Each span has one parent, so going down from the roots meets none twice and no cycle.
        let roots = self.by_link.values().filter(|span| self.is_root(span));
        let mut open: Vec<(&TimedSpan, Option<&TimedSpan>)> = roots.map(|span| (*span, None)).collect();
        while let Some((span, subject)) = open.pop() {
            let subject = subject.or_else(|| is_wanted(span).then_some(span));
            let children = self.children_of(span);
            open.extend(children.clone().map(|child| (child, subject)));
            let Some(subject) = subject else { continue };
            let (total, parts) = groups.entry(&subject.label).or_default();
            let sampled = self.sampled.get(&span.link).copied().unwrap_or_default();
            let within = span.times.start.max(subject.times.start)..span.times.end.min(subject.times.end);
            let own = uncovered(&within, children.map(|child| child.times.clone()));
            parts.entry(&span.label).or_default().add(Times { spans: 1, wall: own, ..sampled });
            total.add(match std::ptr::eq(span, subject) {
                true => Times { spans: 1, wall: span.times.end.saturating_sub(span.times.start), ..sampled },
                false => sampled,
            });
        }
        let of_group = |(label, (total, parts)): (_, (_, HashMap<_, Times>))| {
            let mut parts: Vec<_> = parts.into_iter().collect();
            parts.sort_unstable_by_key(|(label, times)| (Reverse(times.wall), *label));
            WallTime { label, total, parts }
        };
        let mut all: Vec<_> = groups.into_iter().map(of_group).collect();
        all.sort_unstable_by_key(|it| (Reverse(it.total.wall), it.label));
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_fill_at_most_what_is_left() {
        let parts = |on_cpu, waiting| {
            let times = Times { spans: 1, wall: 40, on_cpu, waiting };
            [times.waiting(), times.suspended()]
        };
        assert_eq!([parts(5, 10), parts(5, 120), parts(50, 10)], [[10, 25], [35, 0], [0, 0]]);
    }

    #[test]
    fn each_part_has_the_time_that_no_child_covers() {
        let span = |id, parent, service: &str, name: &str, times| TimedSpan {
            link: Link { trace_id: [1; 16], span_id: [id; 8] },
            parent_id: [parent; 8],
            times,
            label: Arc::new(SpanLabel { service: service.into(), name: name.into() }),
        };
        let spans = [
            span(1, 0, "shop", "GET", 0..100),
            span(2, 1, "shop", "call", 10..50),
            span(3, 1, "shop", "call", 40..60),
            span(4, 1, "shop", "late", 95..900),
            span(5, 2, "bank", "POST", 15..45),
            span(6, 7, "shop", "cycle", 0..9),
            span(7, 6, "shop", "cycle", 0..9),
        ];
        let trees = SpanTrees::new(spans.iter(), &[]);
        let described = |all: Vec<WallTime<'_>>| {
            let parts = |it: &WallTime<'_>| {
                it.parts
                    .iter()
                    .map(|(label, times)| format!(" {} {}", label.name, times.wall))
                    .collect::<String>()
            };
            all.iter().map(|it| format!("{}:{}", it.total.wall, parts(it))).collect::<Vec<_>>()
        };
        assert_eq!(
            described(trees.wall_times(|span| trees.is_root(span))),
            ["100: call 60 GET 45 late 5", "30: POST 30"]
        );
        assert_eq!(described(trees.wall_times(|span| span.label.name == "call")), ["60: call 60"]);
    }
}
