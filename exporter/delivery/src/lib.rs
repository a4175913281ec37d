//! What stands between a pipeline and an exporter's backend: the queue, splitting and retries.
//!
//! A batch enters through a `Lane` and waits encoded in a `Queue`. The queue's dispatcher opens entries as
//! parcels, and starts a transfer for each part of them.

mod backlog;
mod disk;
mod dispatch;
mod exporter;
mod lane;
mod limited_log;
mod local;
mod memory;
mod parcel;
mod queue;
mod request;
mod settings;
mod sizing;
mod transfer;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub use disk::is_queue_file;
use exporter::Exporter;
use limited_log::LimitedLog;
use profcol_codec::grpc::{Code, Status};
use profcol_pipeline::{Component, Consumer, Context, Data, Invalid, Signal, async_trait};
use settings::RetrySettings;
pub use settings::{QueueSettings, Settings};

/// A server that takes requests.
#[async_trait]
pub trait Backend: Component + 'static {
    /// Whether `profcol doctor` sends it an empty request. Otherwise it has its own `probe`, or none.
    fn is_remote(&self) -> bool {
        true
    }

    /// The most bytes of [`Self::encode`] that such a server takes by default.
    fn request_limit(&self) -> usize;

    /// Reshapes a batch for this server, before it is queued.
    fn adapt(&self, data: Data) -> Data {
        data
    }

    /// Translates an OTLP request into the server's encoding.
    fn encode(&self, _: Signal, protobuf: Bytes) -> Bytes {
        protobuf
    }

    fn pack(&self, encoded: Bytes) -> std::io::Result<Bytes> {
        Ok(encoded)
    }

    /// One attempt.
    async fn send(&self, signal: Signal, packed: Bytes) -> Result<(), Status>;
}

/// An exporter to a server. `timeout` is for each attempt, and zero is none.
pub fn to_backend(
    backend: impl Backend,
    timeout: Duration,
    settings: &Settings,
    context: &mut Context<'_>,
) -> Result<Arc<dyn Consumer>, Invalid> {
    let Settings { sending_queue, retry_on_failure } = settings;
    settings.check(context)?;
    Exporter::create(Arc::new(backend), timeout, sending_queue.active(), *retry_on_failure, context)
}

/// An exporter that writes on this machine. It gets the usual counters, and a queue if one is set.
pub fn to_local(
    writer: impl Consumer + 'static,
    queue: Option<&QueueSettings>,
    context: &mut Context<'_>,
) -> Result<Arc<dyn Consumer>, Invalid> {
    match queue {
        Some(_) => Exporter::create(
            Arc::new(local::Queued(writer)),
            Duration::ZERO,
            queue,
            RetrySettings::default(),
            context,
        ),
        None => Ok(Arc::new(local::Direct::new(writer, context))),
    }
}

/// Fails only if the time runs out.
async fn within<T>(timeout: Duration, attempt: impl Future<Output = T>) -> Result<T, Status> {
    if timeout.is_zero() {
        return Ok(attempt.await);
    }
    let message = || format!("no answer within {}", profcol_config::format_duration(timeout));
    tokio::time::timeout(timeout, attempt).await.map_err(|_| Status::new(Code::DeadlineExceeded, message()))
}

#[cfg(test)]
mod tests;
