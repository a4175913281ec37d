//! Holds profiles until their spans have come, their time is up, or the room is needed.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use profcol_model::Link;
use profcol_pipeline::{
    Batch, Component, ConsumeError, Consumer, Context, Data, Meter, Next, StartError, Stop, async_trait, lock,
};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::annotate::{Learned, annotate, spans_in};
use crate::{Config, Table};

const CHECK_INTERVAL: Duration = Duration::from_millis(200);
const BYTES_PER_LINK: usize = 256;

struct Held {
    batch: Batch,
    deadline: Instant,
    bytes: usize,
    learned: HashMap<Link, Learned>,
    open: Vec<Link>,
}

struct Room {
    config: Config,
    table: Arc<Table>,
    next: Next,
    /// Oldest first. Nothing once the processor has stopped.
    held: Mutex<Option<Vec<Held>>>,
    changed: Notify,
    matched: Meter,
    unmatched: Meter,
    sent_early: Meter,
    dropped: Meter,
}

pub(crate) struct Holder {
    room: Arc<Room>,
    task: Mutex<Option<JoinHandle<()>>>,
}

impl Holder {
    pub fn new(config: Config, table: Arc<Table>, next: Next, context: &mut Context<'_>) -> Self {
        if !config.wait.is_zero() {
            context.declare_holding();
        }
        let counter = |name| context.counter(&format!("profcol_trace_correlation_{name}"), &[]);
        let room = Room {
            config,
            table,
            next,
            held: Mutex::new(Some(Vec::new())),
            changed: Notify::new(),
            matched: counter("samples_matched"),
            unmatched: counter("samples_unmatched"),
            sent_early: counter("batches_evicted"),
            dropped: context.counter("profcol_processor_dropped_items", &[]),
        };
        Self { room: Arc::new(room), task: Mutex::default() }
    }
}

impl Room {
    /// Tells whether all is known.
    fn learn(&self, Held { learned, open, .. }: &mut Held) -> bool {
        let spans = lock(&self.table.spans);
        open.retain(|span| !learned.entry(*span).or_default().update(*span, &spans));
        open.is_empty()
    }

    async fn send(&self, Held { mut batch, learned, .. }: Held) -> Result<(), ConsumeError> {
        if let Data::Profiles(profiles) = &mut batch.data {
            let [matched, unmatched] = annotate(Arc::make_mut(profiles), &learned, self.config.link_to);
            self.matched.add(matched);
            self.unmatched.add(unmatched);
        }
        self.next.send(batch).await
    }

    /// For what has been acknowledged.
    async fn release(&self, batches: Vec<Held>) {
        for mut held in batches {
            self.learn(&mut held);
            let items = held.batch.data.item_count();
            if let Err(error) = self.send(held).await {
                self.dropped.add(items);
                tracing::warn!(
                    items,
                    "`trace_correlation` dropped what the next component did not take: {error}"
                );
            }
        }
    }

    async fn run(self: Arc<Self>) {
        loop {
            let now = Instant::now();
            let take_due = |all: &mut Vec<Held>| {
                let due: Vec<_> =
                    all.extract_if(.., |held| held.deadline <= now || self.learn(held)).collect();
                (due, all.first().map(|oldest| oldest.deadline.min(now + CHECK_INTERVAL)))
            };
            let Some((due, next_check)) = lock(&self.held).as_mut().map(take_due) else { return };
            self.release(due).await;
            match next_check {
                Some(time) => tokio::time::sleep_until(time).await,
                None => self.changed.notified().await,
            }
        }
    }
}

#[async_trait]
impl Component for Holder {
    async fn start(&self) -> Result<(), StartError> {
        *lock(&self.task) = Some(tokio::spawn(self.room.clone().run()));
        Ok(())
    }

    async fn stop(&self, _: Stop) {
        let (held, task) = (lock(&self.room.held).take(), lock(&self.task).take());
        self.room.changed.notify_one();
        self.room.release(held.unwrap_or_default()).await;
        if let Some(task) = task {
            let _ = task.await;
        }
    }
}

#[async_trait]
impl Consumer for Holder {
    async fn consume(&self, batch: Batch) -> Result<(), ConsumeError> {
        let (room, config) = (&self.room, &self.room.config);
        let open = if let Data::Profiles(profiles) = &batch.data { spans_in(profiles) } else { Vec::new() };
        if open.is_empty() {
            return room.next.send(batch).await;
        }
        let bytes = batch.data.heap_bytes() + open.len() * BYTES_PER_LINK;
        let mut new =
            Held { batch, deadline: Instant::now() + config.wait, bytes, learned: HashMap::default(), open };
        if room.learn(&mut new) || config.wait.is_zero() || room.table.feeders.load(SeqCst) == 0 {
            return room.send(new).await;
        }
        let evicted = match &mut *lock(&room.held) {
            Some(all) => {
                all.push(new);
                let mut total: usize = all.iter().map(|held| held.bytes).sum();
                let is_surplus = |held: &mut Held| (total > config.half_of_memory(), total -= held.bytes).0;
                all.extract_if(.., is_surplus).collect()
            }
            None => vec![new],
        };
        room.sent_early.add(evicted.len());
        room.changed.notify_one();
        room.release(evicted).await;
        Ok(())
    }
}
