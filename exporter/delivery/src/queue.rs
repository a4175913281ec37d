//! One exporter's queue for one signal. It outlives a reload, which only gives it another outlet, so that
//! requests under way are neither waited for nor sent again.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use profcol_pipeline::{ConsumeError, Ending, Ledger, Meter, Signal, lock};
use tokio::sync::{Notify, watch};

use crate::backlog::{Backlog, Entry, Size};
use crate::memory::{Memory, Share};
use crate::settings::RetrySettings;
use crate::sizing::{ByteLimit, ProfileLimit};
use crate::{Backend, LimitedLog, QueueSettings};

/// What a configuration gives a queue.
pub(crate) struct Outlet {
    pub signal: Signal,
    pub backend: Arc<dyn Backend>,
    /// For each attempt. Zero is none.
    pub timeout: Duration,
    pub settings: QueueSettings,
    pub retry: RetrySettings,
    pub memory: Memory,
    pub byte_limit: Mutex<ByteLimit>,
    pub profile_limit: Mutex<ProfileLimit>,
    pub ending: Ending,
    pub log: Arc<LimitedLog>,
    pub sent: Meter,
    pub failed: Meter,
    pub queue_size: Meter,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    #[default]
    Running,
    /// Nothing takes over. What is queued leaves as usual, but waits for no batch.
    Leaving,
    /// The process is to end, so what is in memory has to leave soon.
    Draining,
    GivenUp,
}

#[derive(Clone, Default)]
pub(crate) struct Control {
    /// Nothing before the start, and after the dispatcher's end.
    pub outlet: Option<Arc<Outlet>>,
    pub stage: Stage,
    /// Everything upstream has stopped.
    pub is_closed: bool,
}

#[derive(Default)]
pub(crate) struct Queue {
    pub backlog: Mutex<Backlog>,
    pub control: watch::Sender<Control>,
    pub memory: Ledger,
    /// Wakes the dispatcher.
    pub changed: Notify,
    /// Items that the final stop could not wait for.
    pub given_up: AtomicUsize,
}

/// Room for one entry. It is given back unless it is committed.
pub(crate) struct Reservation {
    queue: Arc<Queue>,
    outlet: Arc<Outlet>,
    /// Nothing once an entry has taken the room.
    size: Option<Size>,
}

impl Queue {
    /// Gives nothing if the queue is full. `memory_bytes` is absent for an entry on disk.
    pub fn reserve(
        self: &Arc<Self>,
        outlet: &Arc<Outlet>,
        size: Size,
        memory_bytes: Option<usize>,
        is_bounded: bool,
    ) -> Result<Option<(Reservation, Option<Share>)>, ConsumeError> {
        let (mut backlog, Outlet { settings, memory, .. }) = (lock(&self.backlog), &**outlet);
        if !backlog.has_dispatcher {
            return Err(ConsumeError::stopping());
        }
        let total = backlog.held.combine(size, u64::saturating_add);
        // Those who hold room here may be waiting for it elsewhere, so only entries are worth waiting for.
        let has_entries = backlog.held.requests > backlog.reserved as u64;
        let is_bounded = is_bounded && (has_entries || !settings.block_on_overflow);
        if is_bounded && total.by(settings.sizer()) > settings.capacity() && backlog.held.requests > 0 {
            return Ok(None);
        }
        let charge = |bytes| if is_bounded { memory.try_charge(bytes) } else { Some(memory.charge(bytes)) };
        let share = match memory_bytes.map(charge) {
            Some(None) => return Ok(None),
            share => share.flatten(),
        };
        (backlog.held, backlog.reserved) = (total, backlog.reserved + 1);
        Ok(Some((Reservation { queue: self.clone(), outlet: outlet.clone(), size: Some(size) }, share)))
    }

    /// For an entry that was accepted earlier, whatever the limits are now.
    pub fn restore(&self, entry: Entry, outlet: &Outlet) {
        let mut backlog = lock(&self.backlog);
        backlog.held = backlog.held.combine(entry.size, u64::saturating_add);
        backlog.waiting.push_back(entry);
        outlet.queue_size.set(backlog.held.by(outlet.settings.sizer()));
    }

    pub fn release(&self, size: Size, outlet: &Outlet) {
        give_back(&mut lock(&self.backlog), size, outlet);
    }
}

fn give_back(backlog: &mut Backlog, size: Size, outlet: &Outlet) {
    backlog.held = backlog.held.combine(size, u64::saturating_sub);
    outlet.queue_size.set(backlog.held.by(outlet.settings.sizer()));
    outlet.memory.pool.freed.notify_waiters();
}

impl Reservation {
    pub fn commit(mut self, entry: Entry) {
        let mut backlog = lock(&self.queue.backlog);
        backlog.waiting.push_back(entry);
        self.outlet.queue_size.set(backlog.held.by(self.outlet.settings.sizer()));
        self.size = None;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut backlog = lock(&self.queue.backlog);
        backlog.reserved -= 1;
        self.size.into_iter().for_each(|size| give_back(&mut backlog, size, &self.outlet));
        self.queue.changed.notify_one();
    }
}
