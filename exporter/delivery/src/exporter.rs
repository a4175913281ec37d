//! The component that a pipeline sees: it admits batches to the queues, and starts and stops them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use profcol_codec::grpc::Code;
use profcol_pipeline::{
    Batch, Component, ConsumeError, Consumer, Context, Data, Ending, Invalid, Meter, Signal, StartError,
    Stop, async_trait,
};
use tokio::sync::watch;

use crate::disk::Directory;
use crate::lane::Lane;
use crate::memory::Memory;
use crate::queue::{Outlet, Queue};
use crate::request::Request;
use crate::settings::RetrySettings;
use crate::sizing::{ByteLimit, ProfileLimit};
use crate::{Backend, LimitedLog, QueueSettings, dispatch};

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// Exporters that a reload has removed, and that are still draining. Each holds a receiver.
#[derive(Default)]
struct Leaving(watch::Sender<()>);

/// Waits for the exporters that reloads have removed. Each exporter does so at the final stop.
pub(crate) struct Predecessors {
    leaving: Arc<Leaving>,
    ending: Ending,
}

impl Predecessors {
    pub fn new(context: &Context<'_>) -> Self {
        Self { leaving: context.shared(""), ending: context.ending() }
    }

    pub async fn wait(&self) {
        if !self.ending.is_reloading() {
            self.leaving.0.closed().await;
        }
    }
}

pub(crate) struct Exporter {
    backend: Arc<dyn Backend>,
    lanes: BTreeMap<Signal, Lane>,
    predecessors: Predecessors,
}

impl Exporter {
    pub fn create(
        backend: Arc<dyn Backend>,
        timeout: Duration,
        queue: Option<&QueueSettings>,
        retry: RetrySettings,
        context: &mut Context<'_>,
    ) -> Result<Arc<dyn Consumer>, Invalid> {
        let settings = queue.cloned().unwrap_or_else(QueueSettings::without_queue);
        let storage = settings.checked_storage(context)?;
        if storage.is_some() {
            context.declare_durable();
        }
        // An answer cannot be reserved.
        if !settings.waits_for_result() {
            context.declare_reserving();
        }
        let (id, signals) = (context.id().as_str(), context.signals());
        let log = Arc::new(LimitedLog::new(id));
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
            let queue: Arc<Queue> = context.shared(&format!("{id} {signal}"));
            let outlet = Outlet {
                signal,
                backend: backend.clone(),
                timeout,
                settings: settings.clone(),
                retry,
                memory: Memory {
                    pool: context.shared(id),
                    own: queue.memory.clone(),
                    limit: settings.memory_limit(),
                    other_signals: signals.len() - 1,
                },
                byte_limit: Mutex::new(ByteLimit::new(backend.request_limit())),
                profile_limit: Mutex::new(ProfileLimit::new(timeout)),
                ending: context.ending(),
                log: log.clone(),
                sent: counter("sent"),
                failed: counter("send_failed"),
                queue_size: gauge("size"),
            };
            let directory = storage.clone().map(|storage| Directory::new(storage, signal, context));
            (signal, Lane { queue, outlet: Arc::new(outlet), directory, refused: counter("enqueue_failed") })
        };
        let lanes = signals.iter().map(lane).collect();
        Ok(Arc::new(Self { backend, lanes, predecessors: Predecessors::new(context) }))
    }
}

#[async_trait]
impl Component for Exporter {
    async fn start(&self) -> Result<(), StartError> {
        self.backend.start().await?;
        for lane in self.lanes.values() {
            lane.recover().await?;
        }
        self.lanes.values().for_each(|lane| dispatch::start(&lane.queue, lane.outlet.clone()));
        Ok(())
    }

    /// A request without samples shows whether there is an endpoint, and leaves nothing in the backend.
    async fn probe(&self) -> Option<Result<(), String>> {
        if !self.backend.is_remote() {
            return crate::within(PROBE_TIMEOUT, self.backend.probe())
                .await
                .unwrap_or_else(|late| Some(Err(late.message)));
        }
        let is_about_content = |code| matches!(code, Code::InvalidArgument | Code::Unknown);
        let attempt = async {
            self.backend.start().await?;
            let Request { signal, protobuf, .. } = Request::encode(&Data::Profiles(Arc::default()));
            let packed = self.backend.pack(self.backend.encode(signal, protobuf))?;
            match crate::within(PROBE_TIMEOUT, self.backend.send(signal, packed)).await.flatten() {
                // Pyroscope and Parca refuse a request for being empty, which they can only once it is let in.
                Err(status)
                    if is_about_content(status.code) && status.message.contains("resource profiles") =>
                {
                    Ok(())
                }
                answer => Ok::<_, StartError>(answer.map_err(ConsumeError::from)?),
            }
        };
        let failure = |error| format!("{error}; check `endpoint`, `tls` and the credentials");
        Some(attempt.await.map_err(failure))
    }

    async fn stop(&self, why: Stop) {
        let has_successor = |lane: &&Lane| lane.outlet.ending.now(lane.outlet.signal) == Some(Stop::Reload);
        let ended: Vec<_> =
            self.lanes.values().filter(|lane| !has_successor(lane)).map(|lane| lane.queue.clone()).collect();
        ended.iter().for_each(|queue| dispatch::close(queue));
        let (backend, leaving) = (self.backend.clone(), self.predecessors.leaving.0.subscribe());
        tokio::spawn(async move {
            join_all(ended.iter().map(|queue| dispatch::ended(queue))).await;
            backend.stop(why).await;
            drop((ended, backend, leaving));
        });
        self.predecessors.wait().await;
    }
}

#[async_trait]
impl Consumer for Exporter {
    async fn consume(&self, batch: Batch) -> Result<(), ConsumeError> {
        let lane = self.lanes.get(&batch.data.signal());
        lane.ok_or(ConsumeError::permanent("no pipeline has this signal"))?.accept(batch).await
    }
}
