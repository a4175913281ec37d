//! One connection, from its handshake until it is idle, old or told to stop.

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body_util::combinators::BoxBody;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::tls::ServerTls;
use crate::{BoxError, Stream};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
/// Stands for "no limit".
pub(super) const FOREVER: Duration = Duration::from_secs(u32::MAX as u64);

pub(super) type Answer = Response<BoxBody<Bytes, Infallible>>;
type Route = Box<dyn Fn(Request<Incoming>, Option<IpAddr>) -> BoxFuture<'static, Answer> + Send + Sync>;

pub(super) struct Connections {
    pub protocols: Builder<TokioExecutor>,
    pub tls: Option<ServerTls>,
    pub max_idle: Duration,
    pub max_age: Duration,
    /// How long requests may go on once the connection is to close.
    pub grace: Duration,
    route: Route,
}

/// Counts a request as under way, until it is answered or cancelled.
struct UnderWay(watch::Sender<usize>);

impl Drop for UnderWay {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Connections {
    pub fn new(route: Route) -> Self {
        let mut protocols = Builder::new(TokioExecutor::new());
        protocols.http1().timer(TokioTimer::new()).header_read_timeout(None);
        protocols.http2().timer(TokioTimer::new()).max_frame_size(256 << 10);
        Self { protocols, tls: None, max_idle: FOREVER, max_age: FOREVER, grace: FOREVER, route }
    }

    async fn secure(&self, stream: Stream) -> Result<Stream, BoxError> {
        let Some(tls) = &self.tls else { return Ok(stream) };
        Ok(Box::new(timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(tls.current()?).accept(stream)).await??))
    }

    pub async fn serve(
        self: Arc<Self>,
        stream: Stream,
        peer: Option<IpAddr>,
        mut stopping: watch::Receiver<bool>,
    ) {
        let stream = tokio::select! {
            _ = stopping.changed() => return,
            secured = self.secure(stream) => match secured {
                Ok(stream) => stream,
                Err(error) => return tracing::info!(?peer, "a client's TLS handshake failed: {error}"),
            },
        };
        let (under_way, mut activity) = watch::channel(0);
        let service = hyper::service::service_fn(|request| {
            under_way.send_modify(|count| *count += 1);
            let counted = UnderWay(under_way.clone());
            (self.route)(request, peer).map(move |answer| {
                drop(counted);
                Ok::<_, Infallible>(answer)
            })
        });
        let mut connection = pin!(self.protocols.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            _ = &mut connection => return,
            _ = stopping.changed() => {}
            () = sleep(self.max_age) => {}
            () = idle_for(self.max_idle, &mut activity) => {}
        }
        connection.as_mut().graceful_shutdown();
        // A client that has sent half a request, or ignores the goodbye, is not waited for.
        tokio::select! {
            _ = timeout(self.grace, connection) => {}
            () = idle_for(Duration::from_secs(1), &mut activity) => {}
        }
    }
}

async fn idle_for(duration: Duration, activity: &mut watch::Receiver<usize>) {
    loop {
        let _ = activity.wait_for(|count| *count == 0).await;
        if timeout(duration, activity.changed()).await.is_err() {
            return;
        }
    }
}
