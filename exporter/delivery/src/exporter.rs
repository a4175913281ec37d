//! The component that a pipeline sees: it admits batches to the queue, and starts and stops the rest.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use profcol_pipeline::{
    Batch, Client, Component, ConsumeError, Consumer, Context, Invalid, Meter, Phase, Signal, StartError,
    Stop, async_trait, lock,
};
use profcol_transport::payload::{self, Encoding};
use sha2::{Digest, Sha256};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::Instant;

use crate::backlog::{Content, Entry, Size};
use crate::disk::Tenancy;
use crate::dispatch::Outlet;
use crate::settings::Sizer;
use crate::{Complaints, QueueSettings, Sender, Storage};

pub(crate) struct Exporter {
    inner: Arc<dyn Component>,
    has_queue: bool,
    lanes: BTreeMap<Signal, Lane>,
    graph_phase: watch::Receiver<Phase>,
    /// It turns to `Stopping` later than the graph's, so that what upstream flushes is still retried.
    own_phase: watch::Sender<Phase>,
    dispatchers: Mutex<Vec<JoinHandle<()>>>,
}

struct Lane {
    outlet: Arc<Outlet>,
    disk: Option<Arc<Disk>>,
    refused: Meter,
}

struct Disk {
    directory: PathBuf,
    storage: Arc<Storage>,
    tenancy: Arc<Tenancy>,
}

impl Exporter {
    pub fn create(
        inner: Arc<dyn Component>,
        queue: Option<&QueueSettings>,
        context: &mut Context<'_>,
        sender: impl FnOnce(&watch::Receiver<Phase>, &Arc<Complaints>) -> Sender,
    ) -> Result<Arc<dyn Consumer>, Invalid> {
        // Without a queue there is still a backlog, for what a queue before a reload left.
        let settings = queue.cloned().unwrap_or_default();
        settings.check().map_err(|error| error.under("sending_queue"))?;
        let missing = |id| {
            Invalid::new("sending_queue.storage", format!("`{id}` is no file_storage in service.extensions"))
        };
        let storage =
            settings.storage.as_ref().map(|id| context.extension::<Storage>(id).ok_or_else(|| missing(id)));
        let storage = storage.transpose()?;
        if storage.is_some() {
            context.declare_durable();
        }
        let (id, own_phase) = (context.id().as_str(), watch::Sender::new(Phase::Starting));
        let complaints = Arc::new(Complaints::new(id));
        // A caller that waits for the result would hold up the stop of everything before us.
        let caller_waits = queue.is_none_or(|queue| queue.wait_for_result);
        let sender = sender(&if caller_waits { context.phase() } else { own_phase.subscribe() }, &complaints);
        let lane = |&signal: &Signal| {
            let counter =
                |what| context.counter(&format!("otelcol_exporter_{what}_{}", signal.items_name()), &[]);
            let gauge = |what| match queue {
                Some(_) => {
                    context.gauge(&format!("otelcol_exporter_queue_{what}"), &[("data_type", signal.name())])
                }
                None => Meter::default(),
            };
            gauge("capacity").set(settings.capacity());
            let outlet = Outlet {
                signal,
                backlog: context.shared(&format!("{id} {signal}")),
                settings: settings.clone(),
                sender: sender.clone(),
                complaints: complaints.clone(),
                sent: counter("sent"),
                failed: counter("send_failed"),
                queue_size: gauge("size"),
            };
            let disk = storage.clone().map(|storage| {
                let directory = storage.path_for(id, signal);
                Arc::new(Disk { tenancy: context.shared(&directory.to_string_lossy()), directory, storage })
            });
            (signal, Lane { outlet: Arc::new(outlet), disk, refused: counter("enqueue_failed") })
        };
        let lanes = context.signals().iter().map(lane).collect();
        let (has_queue, graph_phase, dispatchers) = (queue.is_some(), context.phase(), Mutex::default());
        Ok(Arc::new(Self { inner, has_queue, lanes, graph_phase, own_phase, dispatchers }))
    }
}

#[async_trait]
impl Component for Exporter {
    async fn start(&self) -> Result<(), StartError> {
        for lane in self.lanes.values() {
            lane.recover().await?;
        }
        self.inner.start().await?;
        let run = |lane: &Lane| tokio::spawn(lane.outlet.clone().run(self.own_phase.subscribe()));
        *lock(&self.dispatchers) = self.lanes.values().map(run).collect();
        Ok(())
    }

    async fn probe(&self) -> Option<Result<(), String>> {
        self.inner.probe().await
    }

    async fn stop(&self, stop: Stop) {
        self.own_phase.send_replace(Phase::Stopping);
        let dispatchers = std::mem::take(&mut *lock(&self.dispatchers));
        join_all(dispatchers).await;
        if stop != Stop::Reload {
            join_all(self.lanes.values().map(|lane| lane.outlet.clone().drain())).await;
        }
        self.inner.stop(stop).await;
    }
}

#[async_trait]
impl Consumer for Exporter {
    async fn consume(&self, batch: Batch) -> Result<(), ConsumeError> {
        let lane = self
            .lanes
            .get(&batch.data.signal())
            .ok_or(ConsumeError::permanent("no pipeline has this signal"))?;
        if !self.has_queue {
            return lane.outlet.send_now(batch.data).await;
        }
        let items = batch.data.item_count();
        let result = lane.enqueue(batch, self.graph_phase.clone()).await.inspect_err(|error| {
            lane.refused.add(items);
            lane.outlet.complaints.make(format!("refusing {}: {error}", lane.outlet.signal));
        })?;
        match result {
            Some(result) => {
                result.await.unwrap_or_else(|_| Err(ConsumeError::retryable("the exporter has stopped")))
            }
            None => Ok(()),
        }
    }
}

type Outcome = oneshot::Receiver<Result<(), ConsumeError>>;

impl Lane {
    async fn recover(&self) -> Result<(), StartError> {
        let Some(disk) = self.disk.clone() else { return Ok(()) };
        let name = disk.directory.display().to_string();
        let failed = |error| format!("cannot open the queue in {name}: {error}");
        let found = spawn_blocking(move || disk.tenancy.open(&disk.directory, &disk.storage))
            .await?
            .map_err(failed)?;
        let is_partitioned = !self.partition_keys().is_empty();
        for (number, stored) in (0..).zip(found) {
            let size = Size { requests: 1, items: stored.items, bytes: stored.bytes, memory: 0 };
            // Headers can hold secrets and are not stored, so it is unknown what belongs together.
            let partition = if is_partitioned { number } else { 0 };
            self.outlet.backlog.reserve(size, None);
            let content = Content::Disk(stored.path);
            self.outlet.backlog.push(Entry { content, size, partition, since: Instant::now(), reply: None });
        }
        self.outlet.show_size();
        Ok(())
    }

    fn partition_keys(&self) -> &[String] {
        self.outlet.settings.batch.0.as_ref().map_or(&[], |batch| &batch.partition.metadata_keys)
    }

    fn partition_of(&self, client: &Client) -> u64 {
        if self.partition_keys().is_empty() {
            return 0;
        }
        let values: Vec<Vec<_>> =
            self.partition_keys().iter().map(|key| client.values(key).collect()).collect();
        let digest = Sha256::digest(format!("{values:?}"));
        u64::from_le_bytes(std::array::from_fn(|at| digest[at]))
    }

    async fn enqueue(
        &self,
        batch: Batch,
        phase: watch::Receiver<Phase>,
    ) -> Result<Option<Outcome>, ConsumeError> {
        let (outlet, settings) = (self.outlet.clone(), &self.outlet.settings);
        let counts_bytes = settings.sizer() == Sizer::Bytes || settings.batch_sizer() == Some(Sizer::Bytes);
        let encoded =
            (counts_bytes || self.disk.is_some()).then(|| payload::encode(&batch.data, Encoding::Proto));
        let memory = if self.disk.is_some() { 0 } else { batch.data.heap_bytes() as u64 };
        let bytes = encoded.as_ref().map_or(memory, |encoded| encoded.len() as u64);
        let size = Size { requests: 1, items: batch.data.item_count() as u64, bytes, memory };
        self.make_room(size, phase).await?;

        let (reply, outcome) = settings.wait_for_result.then(oneshot::channel).unzip();
        let (partition, since) = (self.partition_of(&batch.client), Instant::now());
        let push = move |content, outlet: &Outlet| {
            outlet.backlog.push(Entry { content, size, partition, since, reply });
            outlet.show_size();
        };
        let (Some(disk), Some(encoded)) = (self.disk.clone(), encoded) else {
            push(Content::Memory(batch.data), &outlet);
            return Ok(outcome);
        };
        // This finishes even if the caller goes away, so the reservation is never left open.
        let store = spawn_blocking(move || {
            match disk.tenancy.store(&disk.directory, &disk.storage, &encoded, size.items) {
                Ok(path) => {
                    push(Content::Disk(path), &outlet);
                    Ok(None)
                }
                Err(error) => {
                    outlet.backlog.release(size);
                    Err(ConsumeError::retryable(format!("cannot write to the disk queue: {error}")))
                }
            }
        });
        store.await.map_err(|error| ConsumeError::retryable(error.to_string()))?
    }

    async fn make_room(&self, size: Size, mut phase: watch::Receiver<Phase>) -> Result<(), ConsumeError> {
        let Outlet { backlog, settings, .. } = &*self.outlet;
        if size.by(settings.sizer()) > settings.capacity() {
            return Err(ConsumeError::permanent("the request is larger than sending_queue.queue_size"));
        }
        loop {
            let freed = backlog.freed.notified();
            // What processors flush at a stop has been acknowledged, and is bounded by their own limits.
            let is_stopping = *phase.borrow_and_update() == Phase::Stopping;
            if backlog.reserve(size, Some(settings).filter(|_| !is_stopping)) {
                return Ok(());
            }
            let full = ConsumeError::retryable("the sending queue is full");
            if !settings.block_on_overflow {
                return Err(full);
            }
            tokio::select! {
                () = freed => {}
                changed = phase.changed() => changed.map_err(|_| full)?,
            }
        }
    }
}
