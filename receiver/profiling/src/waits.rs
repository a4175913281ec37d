//! The threads that are off a CPU, each with the stack at which it left.

use foldhash::HashMap;
use profcol_ebpf::Wake;

use crate::report::Taken;

struct Wait {
    since: u64,
    reported_until: u64,
    taken: Taken,
}

/// BPF tracks a bounded number of waits, and this has no others.
pub(crate) struct Waits {
    by_thread: HashMap<u32, Wait>,
    /// The chance that a wait is seen, by which its length is divided.
    chance: f64,
}

impl Waits {
    pub fn new(chance: f64) -> Self {
        Self { by_thread: HashMap::default(), chance }
    }

    pub fn begin(&mut self, since: u64, taken: Taken) {
        self.by_thread.insert(taken.tid, Wait { since, reported_until: since, taken });
    }

    /// Gives the nanoseconds that it stands for, beyond those that have been reported.
    pub fn end(&mut self, wake: Wake) -> Option<(Taken, i64)> {
        let wait = self.by_thread.remove(&wake.tid).filter(|wait| wait.since == wake.since)?;
        Some((wait.taken, (wake.time.checked_sub(wait.reported_until)? as f64 / self.chance) as i64))
    }

    /// The part of each wait that lies between the last call and `now`.
    pub fn so_far(&mut self, now: u64) -> impl Iterator<Item = (&Taken, i64)> {
        self.by_thread.values_mut().filter(move |wait| wait.reported_until < now).map({
            let chance = self.chance;
            move |wait| {
                let nanos = now - std::mem::replace(&mut wait.reported_until, now);
                (&wait.taken, (nanos as f64 / chance) as i64)
            }
        })
    }

    /// After the ring had no room for a wake, keeps only the waits that BPF still has.
    pub fn keep_only(&mut self, since_by_thread: &HashMap<u32, u64>) {
        self.by_thread.retain(|tid, wait| since_by_thread.get(tid) == Some(&wait.since));
    }
}
