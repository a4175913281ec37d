use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderValue, Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::Incoming;
use profcol_config::{Ignored, Joined};
use profcol_pipeline::{Client, Context, Invalid, async_trait};
use serde::{Deserialize, Serialize};

use super::body::{Bodies, DEFAULT_READ_TIMEOUT, Share};
use super::connection::{Answer, Connections, FOREVER};
use super::{CommonSettings, Gate, Placement, Server};
use crate::grpc::{self, Code, Status};
use crate::limit;

pub type GrpcSettings = Joined<GrpcKeys, CommonSettings>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GrpcKeys {
    max_recv_msg_size_mib: u16,
    max_concurrent_streams: u32,
    read_buffer_size: Ignored,
    write_buffer_size: Ignored,
    keepalive: Keepalive,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Keepalive {
    server_parameters: ServerParameters,
    /// No client is sent away for its pings.
    enforcement_policy: Ignored,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct ServerParameters {
    max_connection_idle: Duration,
    max_connection_age: Duration,
    max_connection_age_grace: Duration,
    time: Duration,
    timeout: Duration,
}

/// Serves unary calls whose response is the empty message.
#[async_trait]
pub trait GrpcHandler: Send + Sync + 'static {
    type Method: Send;

    fn method(&self, path: &str) -> Result<Self::Method, Status>;

    async fn call(&self, method: Self::Method, message: Bytes, client: Arc<Client>) -> Result<(), Status>;

    /// Sees every call that fails, for whatever reason.
    fn note_failure(&self, status: &Status);
}

struct Service<H> {
    handler: H,
    gate: Gate,
    bodies: Bodies,
}

pub fn grpc_server(
    settings: &GrpcSettings,
    placement: Placement<'_>,
    handler: impl GrpcHandler,
    context: &mut Context<'_>,
) -> Result<Server, Invalid> {
    let Joined(keys, common) = settings;
    let has_params = common.auth.0.as_ref().is_some_and(|auth| !auth.request_params.is_empty());
    Invalid::unless(!has_params, &placement.key("auth.request_params"), "gRPC has no query parameters")?;
    let mebibytes = if keys.max_recv_msg_size_mib == 0 { 4 } else { usize::from(keys.max_recv_msg_size_mib) };
    let bodies = Bodies::new(mebibytes << 20, DEFAULT_READ_TIMEOUT);
    let service = Arc::new(Service { handler, gate: Gate::new(common, placement, context)?, bodies });
    let mut connections =
        Connections::new(Box::new(move |request, peer| service.clone().answer(request, peer).boxed()));
    let parameters = &keys.keepalive.server_parameters;
    connections.max_idle = limit(parameters.max_connection_idle).unwrap_or(FOREVER);
    connections.max_age = limit(parameters.max_connection_age).unwrap_or(FOREVER);
    connections.grace = limit(parameters.max_connection_age_grace).unwrap_or(FOREVER);
    connections
        .protocols
        .http2()
        .max_concurrent_streams(if keys.max_concurrent_streams == 0 {
            1000
        } else {
            keys.max_concurrent_streams
        })
        .keep_alive_interval(limit(parameters.time).unwrap_or(Duration::from_secs(7200)))
        .keep_alive_timeout(limit(parameters.timeout).unwrap_or(Duration::from_secs(20)));
    Server::new(common, placement, connections, context)
}

impl<H: GrpcHandler> Service<H> {
    async fn answer(self: Arc<Self>, request: Request<Incoming>, peer: Option<IpAddr>) -> Answer {
        let content_type = request.headers().get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
        if request.method() != Method::POST
            || !content_type.unwrap_or_default().starts_with(grpc::CONTENT_TYPE.as_bytes())
        {
            let message = "this port speaks gRPC; OTLP over HTTP has a port of its own, usually 4318\n";
            return super::text(StatusCode::UNSUPPORTED_MEDIA_TYPE, message)
                .map(|body| Full::new(body).boxed());
        }
        let mut answer = match self.call(request, peer).await {
            Ok(()) => {
                let trailers = std::future::ready(Some(Ok(Status::new(Code::Ok, "").to_headers())));
                Answer::new(
                    Full::new(Bytes::from_static(&[0; grpc::PREFIX_BYTES])).with_trailers(trailers).boxed(),
                )
            }
            Err(status) => {
                self.handler.note_failure(&status);
                let mut answer = Answer::new(Empty::new().boxed());
                *answer.headers_mut() = status.to_headers();
                answer
            }
        };
        answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(grpc::CONTENT_TYPE));
        answer.headers_mut().insert("grpc-accept-encoding", HeaderValue::from_static("gzip,zstd,snappy"));
        answer
    }

    async fn call(&self, request: Request<Incoming>, peer: Option<IpAddr>) -> Result<(), Status> {
        let (head, body) = request.into_parts();
        if !self.gate.admits(&head.headers).await {
            return Err(Status::new(Code::Unauthenticated, "the credentials are missing or wrong"));
        }
        let method = self.handler.method(head.uri.path())?;
        let mut share = Share::default();
        let body = self.bodies.read(body, grpc::PREFIX_BYTES, &mut share).await?;
        let message = grpc::unframe(body, &head.headers, self.bodies.limit)?;
        self.bodies.grow(&mut share, message.len())?;
        self.handler.call(method, message, self.gate.client(peer, &head.headers)).await
    }
}
