//! What stands between a pipeline and an exporter's backend: queue, split, retry and timeout, in that order.

mod backlog;
mod complaints;
mod disk;
mod dispatch;
mod exporter;
mod retry;
mod settings;
mod split;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use complaints::Complaints;
pub use disk::{Storage, is_queue_file};
use exporter::Exporter;
use futures_util::FutureExt;
use profcol_pipeline::{
    Component, ConsumeError, Consumer, Context, Data, Invalid, Signal, StartError, Stop, async_trait,
};
use retry::Retry;
use settings::RetrySettings;
pub use settings::{QueueSettings, Settings};
use split::Split;
use tower::util::BoxCloneSyncService;
use tower::{ServiceBuilder, service_fn};

/// A server that takes requests.
#[async_trait]
pub trait Backend: Component + 'static {
    /// The most bytes of [`Self::encode`] that such a server takes by default.
    fn request_limit(&self) -> usize;

    fn encode(&self, data: &Data) -> Vec<u8>;

    fn pack(&self, encoded: &[u8]) -> std::io::Result<Bytes>;

    /// One attempt. A permanent `RESOURCE_EXHAUSTED` means that the request is too large.
    async fn send(&self, signal: Signal, packed: Bytes) -> Result<(), ConsumeError>;
}

/// Some or all of the items did not arrive.
#[derive(Debug)]
struct Failure {
    error: ConsumeError,
    items: usize,
}

type Sender = BoxCloneSyncService<Data, (), Failure>;
type Request = (Signal, Bytes);

/// An exporter to a server. `timeout` is for each attempt, and zero is none.
pub fn to_backend(
    backend: impl Backend,
    timeout: Duration,
    settings: &Settings,
    context: &mut Context<'_>,
) -> Result<Arc<dyn Consumer>, Invalid> {
    settings.retry_on_failure.check()?;
    let backend = Arc::new(backend);
    let server = backend.clone();
    let attempt = service_fn(move |(signal, packed): Request| {
        let server = server.clone();
        async move { within(timeout, server.send(signal, packed)).await }.boxed()
    });
    Exporter::create(
        Arc::new(Probed(backend.clone())),
        settings.sending_queue.active(),
        context,
        |phase, complaints| {
            let layers = ServiceBuilder::new().layer_fn(|inner| Split::new(backend.clone(), inner)).layer_fn(
                |inner| Retry::new(settings.retry_on_failure, phase.clone(), complaints.clone(), inner),
            );
            Sender::new(layers.service(attempt))
        },
    )
}

struct Probed<B>(Arc<B>);

#[async_trait]
impl<B: Backend> Component for Probed<B> {
    async fn start(&self) -> Result<(), StartError> {
        self.0.start().await
    }

    async fn stop(&self, why: Stop) {
        self.0.stop(why).await;
    }

    /// A request without samples shows whether there is an endpoint, and leaves nothing in the backend.
    async fn probe(&self) -> Option<Result<(), String>> {
        let attempt = async {
            self.0.start().await?;
            let packed = self.0.pack(&self.0.encode(&Data::Profiles(Arc::default())))?;
            Ok::<_, StartError>(within(Duration::from_secs(10), self.0.send(Signal::Profiles, packed)).await?)
        };
        Some(attempt.await.map_err(|error| format!("{error}; check `endpoint`, `tls` and the credentials")))
    }
}

/// An exporter that writes on this machine. It gets the usual counters, and a queue if one is set.
pub fn to_local(
    writer: impl Consumer + 'static,
    queue: Option<&QueueSettings>,
    context: &mut Context<'_>,
) -> Result<Arc<dyn Consumer>, Invalid> {
    let writer = Arc::new(writer);
    Exporter::create(writer.clone(), queue, context, |_, _| {
        Sender::new(service_fn(move |data: Data| {
            let (writer, items) = (writer.clone(), data.item_count());
            async move { writer.consume(data.into()).await.map_err(|error| Failure { error, items }) }
        }))
    })
}

async fn within(
    timeout: Duration,
    attempt: impl Future<Output = Result<(), ConsumeError>>,
) -> Result<(), ConsumeError> {
    if timeout.is_zero() {
        return attempt.await;
    }
    let message = || format!("no answer within {}", profcol_config::format_duration(timeout));
    tokio::time::timeout(timeout, attempt).await.unwrap_or_else(|_| Err(ConsumeError::retryable(message())))
}

#[cfg(test)]
mod tests;
