//! Samples whose end has not come yet, such as those of threads that are off a CPU.

use foldhash::HashMap;
use profcol_ebpf::TriggerId;
use profcol_sys::Timestamp;

use super::ResolvedSample;

struct Pair {
    since: Timestamp,
    reported_until: Timestamp,
    /// The chance that it was seen, by which its length is divided.
    share: f64,
    sample: ResolvedSample,
}

impl Pair {
    /// The nanoseconds that it stands for, beyond those that have been reported.
    fn advance_to(&mut self, time: Timestamp) -> Option<i64> {
        let length = time.0.checked_sub(self.reported_until.0)?;
        self.reported_until = time;
        Some((length as f64 / self.share) as i64)
    }
}

/// By trigger and thread. BPF tracks a bounded number of pairs, and this has no others of living threads.
#[derive(Default)]
pub(super) struct OpenPairs(HashMap<(TriggerId, u32), Pair>);

impl OpenPairs {
    pub fn begin(&mut self, since: Timestamp, share: f64, sample: ResolvedSample) {
        let key = (sample.trigger, sample.thread.map_or(0, |thread| thread.tid));
        self.0.insert(key, Pair { since, reported_until: since, share, sample });
    }

    pub fn end(
        &mut self,
        key: (TriggerId, u32),
        since: Timestamp,
        time: Timestamp,
    ) -> Option<(ResolvedSample, i64)> {
        let mut pair = self.0.remove(&key).filter(|pair| pair.since == since)?;
        pair.advance_to(time).map(|value| (pair.sample, value))
    }

    /// The part of each of a trigger's pairs that lies between the last call and `now`.
    pub fn so_far(
        &mut self,
        trigger: TriggerId,
        now: Timestamp,
    ) -> impl Iterator<Item = (&ResolvedSample, i64)> {
        let behind = self
            .0
            .values_mut()
            .filter(move |pair| pair.sample.trigger == trigger && pair.reported_until < now);
        behind.filter_map(move |pair| pair.advance_to(now).map(|value| (&pair.sample, value)))
    }

    /// `is_open` is given the thread and the beginning of each of the trigger's pairs.
    pub fn keep_only(&mut self, trigger: TriggerId, is_open: impl Fn(u32, Timestamp) -> bool) {
        self.0.retain(|(its, tid), pair| *its != trigger || is_open(*tid, pair.since));
    }
}
