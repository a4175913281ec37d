//! The `batch` processor: merges small requests, dictionaries included.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use profcol_pipeline::{
    Batch, Client, Component, ConsumeError, Consumer, Context, Data, Factory, Invalid, Meter, Next,
    ProcessorFactory, StartError, Stop, async_trait, lock,
};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;
use tokio::time::Instant;

const MAX_HELD_BYTES: usize = 64 << 20;

#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    timeout: Duration,
    send_batch_size: u32,
    send_batch_max_size: u32,
    metadata_keys: Vec<String>,
    metadata_cardinality_limit: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            timeout: Duration::from_millis(200),
            send_batch_size: 8192,
            send_batch_max_size: 0,
            metadata_keys: Vec::new(),
            metadata_cardinality_limit: 1000,
        }
    }
}

pub struct BatchFactory;

impl Factory for BatchFactory {
    type Config = Config;
    const NAME: &str = "batch";
}

impl ProcessorFactory for BatchFactory {
    fn create(
        &self,
        config: &Config,
        context: &mut Context<'_>,
        next: Next,
    ) -> Result<Arc<dyn Consumer>, Invalid> {
        let is_ordered =
            config.send_batch_max_size == 0 || config.send_batch_max_size >= config.send_batch_size;
        Invalid::unless(is_ordered, "send_batch_max_size", "must be 0, or at least send_batch_size")?;
        context.declare_holding();
        let batcher = Batcher {
            config: config.clone(),
            next,
            pending: Mutex::default(),
            room: Arc::new(Semaphore::new(MAX_HELD_BYTES)),
            changed: Notify::new(),
            is_stopping: AtomicBool::new(false),
            sent_by_size: context.counter("otelcol_processor_batch_batch_size_trigger_send", &[]),
            sent_by_time: context.counter("otelcol_processor_batch_timeout_trigger_send", &[]),
            dropped: context.counter("profcol_processor_dropped_items", &[]),
        };
        Ok(Arc::new(Processor { batcher: Arc::new(batcher), task: Mutex::default() }))
    }
}

struct Pending {
    parts: Vec<Data>,
    items: usize,
    deadline: Instant,
    room: Vec<OwnedSemaphorePermit>,
}

struct Batcher {
    config: Config,
    next: Next,
    /// By the values of `metadata_keys`.
    pending: Mutex<HashMap<Client, Pending>>,
    room: Arc<Semaphore>,
    changed: Notify,
    is_stopping: AtomicBool,
    sent_by_size: Meter,
    sent_by_time: Meter,
    dropped: Meter,
}

impl Batcher {
    fn is_full(&self, pending: &Pending) -> bool {
        pending.items >= self.config.send_batch_size as usize
            || self.room.available_permits() < MAX_HELD_BYTES / 2
    }

    async fn run(self: Arc<Self>) {
        loop {
            let (now, is_stopping) = (Instant::now(), self.is_stopping.load(SeqCst));
            let is_due = |_: &Client, pending: &mut Pending| {
                is_stopping || pending.deadline <= now || self.is_full(pending)
            };
            let due: Vec<_> = lock(&self.pending).extract_if(is_due).collect();
            for (client, pending) in due {
                self.send(client.into(), pending).await;
            }
            if is_stopping {
                return;
            }
            let deadline = lock(&self.pending).values().map(|pending| pending.deadline).min();
            match deadline {
                Some(deadline) => drop(tokio::time::timeout_at(deadline, self.changed.notified()).await),
                None => self.changed.notified().await,
            }
        }
    }

    async fn send(&self, client: Arc<Client>, pending: Pending) {
        if self.is_full(&pending) { &self.sent_by_size } else { &self.sent_by_time }.add(1);
        let Some(merged) = Data::merged(pending.parts) else { return };
        for data in merged.chunks(self.config.send_batch_max_size as usize) {
            let (items, mut batch) = (data.item_count(), Batch::from(data));
            batch.client = client.clone();
            if let Err(error) = self.next.send(batch).await {
                self.dropped.add(items);
                tracing::warn!(items, "`batch` dropped what the next component did not take: {error}");
            }
        }
    }
}

struct Processor {
    batcher: Arc<Batcher>,
    task: Mutex<Option<JoinHandle<()>>>,
}

#[async_trait]
impl Component for Processor {
    async fn start(&self) -> Result<(), StartError> {
        *lock(&self.task) = Some(tokio::spawn(self.batcher.clone().run()));
        Ok(())
    }

    async fn stop(&self, _: Stop) {
        let Some(task) = lock(&self.task).take() else { return };
        self.batcher.is_stopping.store(true, SeqCst);
        self.batcher.changed.notify_one();
        let _ = task.await;
    }
}

#[async_trait]
impl Consumer for Processor {
    async fn consume(&self, batch: Batch) -> Result<(), ConsumeError> {
        let Batcher { config, pending, room, changed, is_stopping, .. } = &*self.batcher;
        let bytes = batch.data.heap_bytes().min(MAX_HELD_BYTES) as u32;
        let room = room
            .clone()
            .try_acquire_many_owned(bytes)
            .map_err(|_| ConsumeError::retryable("`batch` is full"))?;
        let mut key = Client::default();
        for name in &config.metadata_keys {
            key.metadata
                .extend(batch.client.values(name).map(|value| (name.to_lowercase(), value.to_owned())));
        }
        let mut all = lock(pending);
        if is_stopping.load(SeqCst) {
            return Err(ConsumeError::retryable("the collector is stopping"));
        }
        let limit = config.metadata_cardinality_limit as usize;
        if limit > 0 && all.len() >= limit && !all.contains_key(&key) {
            return Err(ConsumeError::retryable("`batch` has reached its metadata_cardinality_limit"));
        }
        let deadline = Instant::now() + config.timeout;
        let pending =
            all.entry(key).or_insert(Pending { parts: Vec::new(), items: 0, deadline, room: Vec::new() });
        pending.items += batch.data.item_count();
        pending.parts.push(batch.data);
        pending.room.push(room);
        if pending.parts.len() == 1 || self.batcher.is_full(pending) {
            changed.notify_one();
        }
        Ok(())
    }
}
