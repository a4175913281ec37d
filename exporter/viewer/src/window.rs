//! The batches that are kept, bounded in age and in bytes.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use profcol_model::Profiles;

/// What the allocator and the many small attributes of a resource take beyond their contents.
const OVERHEAD_PER_PROFILE: usize = 1024;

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
    /// Age counts from arrival, because a sender's clock can be wrong.
    batches: VecDeque<(Instant, usize, Profiles)>,
    bytes: usize,
}

/// Has no unused entries and no spare capacity, so that its counted size is its real one.
pub fn exact_copy(batch: &Profiles) -> Profiles {
    let mut copy = batch.compacted();
    copy.dictionary = Arc::new((*copy.dictionary).clone());
    for profile in copy.resources.iter_mut().flat_map(|owner| &mut owner.scopes).flat_map(|scoped| &mut scoped.profiles) {
        (profile.samples, profile.original_payload) = (Arc::new((*profile.samples).clone()), Vec::new());
    }
    copy
}

impl Window {
    pub fn holding(batches: Vec<Profiles>) -> Self {
        Self { batches: batches.into_iter().map(|batch| (Instant::now(), 0, batch)).collect(), ..Self::default() }
    }

    /// Gives the number of samples that had to go before their time.
    pub fn add(&mut self, batch: Profiles, now: Instant) -> Result<usize, String> {
        let bytes = batch.heap_bytes() + OVERHEAD_PER_PROFILE * (1 + batch.iter().count());
        if bytes > self.bounds.bytes {
            return Err(format!("a batch of {} MiB does not fit in the viewer; raise max_memory_mib", bytes.div_ceil(1 << 20)));
        }
        self.expire(now);
        let mut evicted = 0;
        while self.bytes + bytes > self.bounds.bytes {
            evicted += self.drop_oldest();
        }
        self.bytes += bytes;
        self.batches.push_back((now, bytes, batch));
        Ok(evicted)
    }

    fn expire(&mut self, now: Instant) {
        while self.batches.front().is_some_and(|(arrival, ..)| now.saturating_duration_since(*arrival) > self.bounds.age) {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) -> usize {
        let Some((_, bytes, batch)) = self.batches.pop_front() else { return 0 };
        self.bytes -= bytes;
        batch.sample_count()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The copies share their samples and dictionaries with the window.
    pub fn batches(&mut self, now: Instant) -> Vec<Profiles> {
        self.expire(now);
        self.batches.iter().map(|(_, _, batch)| batch.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_when_the_window_is_full_or_they_are_too_old() {
        let (batch, now) = (profcol_proto::folded::decode("a;b 1\na 2").unwrap(), Instant::now());
        let mut window = Window::default();
        window.add(batch.clone(), now).unwrap();
        window.bounds = Bounds { age: Duration::from_secs(60), bytes: 2 * window.bytes() };
        let evicted = [10, 20].map(|seconds| window.add(batch.clone(), now + Duration::from_secs(seconds)));
        assert_eq!(evicted, [Ok(0), Ok(2)]);
        assert_eq!([69, 71, 81].map(|seconds| window.batches(now + Duration::from_secs(seconds)).len()), [2, 1, 0]);
        window.bounds.bytes = 100;
        assert!(window.add(batch, now).unwrap_err().contains("max_memory_mib"));
    }
}
