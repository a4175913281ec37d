//! The batches that are kept, bounded in age and in bytes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use profcol_analysis::TimedSpan;
use profcol_model::{Merger, Profiles};
use profcol_pipeline::Traces;

use crate::spans::Spans;

/// What the allocator and the many small attributes take beyond their contents.
const OVERHEAD_PER_RESOURCE: usize = 1024;
const OVERHEAD_PER_PROFILE: usize = 256;
/// Batches are merged, so that they share their names, but only up to this part of either bound.
const MIN_PARTS: u32 = 16;
/// Spans take at most this part of the bytes.
const PART_FOR_SPANS: usize = 4;

pub type SharedWindow = Mutex<Window>;

#[derive(Clone, Copy)]
pub struct Bounds {
    pub age: Duration,
    pub bytes: usize,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { age: Duration::MAX, bytes: usize::MAX }
    }
}

#[derive(Default)]
pub struct Window {
    pub bounds: Bounds,
    parts: VecDeque<Part>,
    /// Of the parts.
    bytes: usize,
    spans: Spans,
}

struct Part {
    /// Age counts from arrival, because a sender's clock can be wrong.
    arrivals: Range<Instant>,
    batches: usize,
    bytes: usize,
    profiles: Profiles,
}

impl Part {
    /// It has no unused entries and no spare capacity. An eighth is added for the gaps that merging leaves in the heap.
    fn merged(sources: &[&Profiles], arrivals: Range<Instant>, batches: usize) -> Self {
        let mut merger = Merger::default();
        sources.iter().for_each(|source| merger.add(source));
        let mut profiles = merger.finish();
        profiles.dictionary = Arc::new((*profiles.dictionary).clone());
        for profile in profiles
            .resources
            .iter_mut()
            .flat_map(|owner| &mut owner.scopes)
            .flat_map(|scoped| &mut scoped.profiles)
        {
            (profile.samples, profile.original_payload) = (Arc::new((*profile.samples).clone()), Vec::new());
        }
        let overhead = OVERHEAD_PER_RESOURCE * (1 + profiles.resources.len())
            + OVERHEAD_PER_PROFILE * profiles.iter().count();
        Self { arrivals, batches, bytes: profiles.heap_bytes() / 8 * 9 + overhead, profiles }
    }
}

impl Window {
    pub fn holding(batches: Vec<Profiles>) -> Self {
        let now = Instant::now();
        let part = |profiles| Part { arrivals: now..now, batches: 1, bytes: 0, profiles };
        Self { parts: batches.into_iter().map(part).collect(), ..Self::default() }
    }

    /// Gives the number of samples that had to go before their time.
    pub fn add(&mut self, batch: &Profiles, now: Instant) -> Result<usize, String> {
        let mut part = Part::merged(&[batch], now..now, 1);
        if part.bytes > self.bounds.bytes {
            return Err(format!(
                "a batch of {} MiB does not fit in the viewer; raise max_memory_mib",
                part.bytes.div_ceil(1 << 20)
            ));
        }
        self.expire(now);
        // As in a binary counter, so each sample is copied only a few times.
        while let Some(last) = self.parts.pop_back_if(|last| {
            last.batches <= part.batches
                && last.bytes + part.bytes <= self.bounds.bytes / MIN_PARTS as usize
                && now.saturating_duration_since(last.arrivals.start) <= self.bounds.age / MIN_PARTS
        }) {
            self.bytes -= last.bytes;
            part = Part::merged(
                &[&last.profiles, &part.profiles],
                last.arrivals.start..now,
                last.batches + part.batches,
            );
        }
        let mut evicted = 0;
        while self.bytes() + part.bytes > self.bounds.bytes && !self.parts.is_empty() {
            evicted += self.drop_oldest();
        }
        self.bytes += part.bytes;
        self.parts.push_back(part);
        Ok(evicted)
    }

    /// Gives the number of spans that had to go before their time.
    pub fn add_spans(&mut self, traces: &Traces, now: Instant) -> usize {
        self.expire(now);
        self.spans.add(traces, now, self.bounds.bytes / PART_FOR_SPANS)
    }

    fn expire(&mut self, now: Instant) {
        self.spans.expire(now, self.bounds.age);
        while self
            .parts
            .front()
            .is_some_and(|part| now.saturating_duration_since(part.arrivals.end) > self.bounds.age)
        {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) -> usize {
        let Some(part) = self.parts.pop_front() else { return 0 };
        self.bytes -= part.bytes;
        part.profiles.sample_count()
    }

    pub fn bytes(&self) -> usize {
        self.bytes + self.spans.bytes()
    }

    pub fn spans(&self) -> Vec<Arc<[TimedSpan]>> {
        self.spans.all()
    }

    /// The copies share their samples and dictionaries with the window.
    pub fn batches(&mut self, now: Instant) -> Vec<Profiles> {
        self.expire(now);
        self.parts.iter().map(|part| part.profiles.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_when_the_window_is_full_or_they_are_too_old() {
        let (batch, now) = (profcol_proto::folded::decode("a;b 1\na 2").unwrap(), Instant::now());
        let mut window = Window::default();
        window.add(&batch, now).unwrap();
        window.bounds = Bounds { age: Duration::from_secs(60), bytes: 2 * window.bytes() };
        let evicted = [10, 20].map(|seconds| window.add(&batch, now + Duration::from_secs(seconds)));
        assert_eq!(evicted, [Ok(0), Ok(2)]);
        assert_eq!(
            [69, 71, 81].map(|seconds| window.batches(now + Duration::from_secs(seconds)).len()),
            [2, 1, 0]
        );
        window.bounds.bytes = 100;
        assert!(window.add(&batch, now).unwrap_err().contains("max_memory_mib"));
    }

    #[test]
    fn batches_that_arrive_together_share_their_names() {
        let (batch, now) = (profcol_proto::folded::decode("a;b 1\na 2").unwrap(), Instant::now());
        let mut window = Window::default();
        (0..9).for_each(|_| assert_eq!(window.add(&batch, now), Ok(0)));
        assert_eq!(window.batches(now).iter().map(Profiles::sample_count).collect::<Vec<_>>(), [16, 2]);
    }
}
