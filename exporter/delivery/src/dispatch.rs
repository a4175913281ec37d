//! Takes entries out of a backlog and sends them.

use std::sync::Arc;
use std::time::Duration;

use profcol_pipeline::{ConsumeError, Data, Meter, Phase, Signal};
use profcol_transport::payload::{self, Encoding};
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep_until};
use tower::ServiceExt;

use crate::backlog::{Backlog, Content, Entry, Next};
use crate::disk::{self, Unreadable};
use crate::settings::Sizer;
use crate::{Complaints, Failure, QueueSettings, Sender};

/// At the final stop, what is in memory is given up once nothing has got through for this long.
const PATIENCE: Duration = Duration::from_secs(10);

/// The way out for one signal.
pub(crate) struct Outlet {
    pub signal: Signal,
    pub backlog: Arc<Backlog>,
    pub settings: QueueSettings,
    pub sender: Sender,
    pub complaints: Arc<Complaints>,
    pub sent: Meter,
    pub failed: Meter,
    pub queue_size: Meter,
}

impl Outlet {
    pub fn show_size(&self) {
        self.queue_size.set(self.backlog.held().by(self.settings.sizer()));
    }

    /// Sends without the queue.
    pub async fn send_now(&self, data: Data) -> Result<(), ConsumeError> {
        let items = data.item_count();
        self.count(items, self.sender.clone().oneshot(data).await)
    }

    fn count(&self, items: usize, result: Result<(), Failure>) -> Result<(), ConsumeError> {
        let failed = result.as_ref().err().map_or(0, |failure| failure.items);
        self.sent.add(items - failed);
        self.failed.add(failed);
        result.map_err(|Failure { error, .. }| {
            self.complaints.make(format!("cannot export {}: {error}", self.signal));
            error
        })
    }

    /// Runs until the phase is `Stopping`. What was waiting for a retry then goes back into the backlog.
    pub async fn run(self: Arc<Self>, mut phase: watch::Receiver<Phase>) {
        let mut sending = JoinSet::new();
        while *phase.borrow_and_update() != Phase::Stopping {
            let has_consumer = sending.len() < self.settings.num_consumers.into();
            let due =
                match if has_consumer { self.backlog.take(&self.settings, false) } else { Next::Nothing } {
                    Next::Group(group) => {
                        sending.spawn(self.clone().deliver(group, Some(phase.clone())));
                        continue;
                    }
                    Next::NotBefore(due) => Some(due),
                    Next::Nothing => None,
                };
            tokio::select! {
                changed = phase.changed() => if changed.is_err() { break },
                () = self.backlog.arrived.notified() => {}
                Some(_) = sending.join_next() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
        while sending.join_next().await.is_some() {}
    }

    /// Gives each entry in memory one last attempt.
    pub async fn drain(self: Arc<Self>) {
        self.backlog.put_back(self.backlog.take_in_memory());
        let (mut sending, mut last_success) = (JoinSet::new(), Instant::now());
        loop {
            while sending.len() < self.settings.num_consumers.into()
                && last_success.elapsed() < PATIENCE
                && let Next::Group(group) = self.backlog.take(&self.settings, true)
            {
                sending.spawn(self.clone().deliver(group, None));
            }
            match sending.join_next().await {
                Some(Ok(true)) => last_success = Instant::now(),
                Some(_) => {}
                None => break,
            }
        }
        for entry in self.backlog.take_in_memory() {
            let (error, items) =
                (ConsumeError::retryable("the backend is too slow to wait for"), entry.size.items as usize);
            let _ = self.count(items, Err(Failure { error, items }));
        }
    }

    /// Tells whether the group arrived.
    async fn deliver(self: Arc<Self>, mut group: Vec<Entry>, phase: Option<watch::Receiver<Phase>>) -> bool {
        let data = Data::merged(self.load(&mut group).await);
        let mut results = Vec::new();
        for part in data.map(|data| self.cut(data)).unwrap_or_default() {
            let (items, result) = (part.item_count(), self.sender.clone().oneshot(part).await);
            let is_stopping = phase.as_ref().is_some_and(|phase| *phase.borrow() == Phase::Stopping);
            if is_stopping && result.as_ref().is_err_and(|failure| failure.error.retryable) {
                self.backlog.put_back(group);
                return false;
            }
            results.push(self.count(items, result));
        }
        let result = ConsumeError::join(results);
        for Entry { content, size, reply, .. } in group {
            if let Content::Disk(path) = content {
                let _ = spawn_blocking(|| std::fs::remove_file(path)).await;
            }
            self.backlog.release(size);
            reply.map(|reply| reply.send(result.clone()));
        }
        self.show_size();
        result.is_ok()
    }

    /// Takes out of `group` what cannot be read.
    async fn load(&self, group: &mut Vec<Entry>) -> Vec<Data> {
        let mut loaded = Vec::new();
        for entry in std::mem::take(group) {
            let (content, signal) = (entry.content.clone(), self.signal);
            let result = match content {
                Content::Memory(data) => Ok(data),
                Content::Disk(path) => spawn_blocking(move || {
                    let remove = |why: &Unreadable| {
                        matches!(why, Unreadable::Damaged(_)).then(|| std::fs::remove_file(&path))
                    };
                    disk::load(&path, signal).inspect_err(|why| drop(remove(why)))
                })
                .await
                .unwrap_or_else(|error| Err(Unreadable::Kept(error.to_string()))),
            };
            match result {
                Ok(data) => {
                    loaded.push(data);
                    group.push(entry);
                    continue;
                }
                Err(Unreadable::Kept(why)) => self.complaints.make(format!("{why}; it stays on disk")),
                Err(Unreadable::Damaged(why)) => {
                    self.complaints.make(format!("{why}, and is dropped"));
                    self.failed.add(entry.size.items as usize);
                }
            }
            self.backlog.release(entry.size);
        }
        loaded
    }

    fn cut(&self, data: Data) -> Vec<Data> {
        let limit = self.settings.batch.0.as_ref().map_or(0, |batch| batch.max_size as usize);
        if limit == 0 || self.settings.batch_sizer() != Some(Sizer::Bytes) {
            return data.chunks(limit);
        }
        let items = data.item_count();
        if items < 2 || payload::encode(&data, Encoding::Proto).len() <= limit {
            return vec![data];
        }
        let (first, second) = data.split_at(items / 2);
        [first, second].into_iter().flat_map(|half| self.cut(half)).collect()
    }
}
