//! Reads request bodies within limits.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::grpc::{Code, Status};

/// The bytes of all requests that one server holds at a time, unless two of the largest need more.
const MAX_BYTES_UNDER_WAY: usize = 128 << 20;
/// The longest that a body may take to arrive, unless the settings say otherwise.
pub(super) const DEFAULT_READ_TIMEOUT: Duration = Duration::from_secs(300);

pub(super) struct Bodies {
    /// For one request, as it comes and unpacked.
    pub limit: usize,
    timeout: Duration,
    room: Arc<Semaphore>,
}

/// A request's share of the server's memory, until it is dropped.
#[derive(Default)]
pub(super) struct Share(Option<OwnedSemaphorePermit>);

impl Bodies {
    pub fn new(limit: usize, timeout: Duration) -> Self {
        let limit = limit.min(i32::MAX as usize);
        Self { limit, timeout, room: Arc::new(Semaphore::new(MAX_BYTES_UNDER_WAY.max(4 * limit))) }
    }

    pub fn grow(&self, share: &mut Share, bytes: usize) -> Result<(), Status> {
        let more = self.room.clone().try_acquire_many_owned(bytes as u32);
        let more = more.map_err(|_| Status::new(Code::Unavailable, "too many requests are under way"))?;
        match &mut share.0 {
            Some(held) => held.merge(more),
            none => *none = Some(more),
        }
        Ok(())
    }

    /// `framing` is how many bytes may come on top of the limit.
    pub async fn read(&self, mut body: Incoming, framing: usize, share: &mut Share) -> Result<Bytes, Status> {
        let limit = self.limit;
        let too_large =
            || Status::new(Code::ResourceExhausted, format!("the request is too large: over {limit} bytes"));
        if body.size_hint().lower() > (limit + framing) as u64 {
            return Err(too_large());
        }
        let read = async {
            let mut bytes = Vec::new();
            while let Some(frame) = body.frame().await {
                let truncated =
                    |error| Status::new(Code::InvalidArgument, format!("the body is truncated: {error}"));
                let Ok(data) = frame.map_err(truncated)?.into_data() else { continue };
                if bytes.len() + data.len() > limit + framing {
                    return Err(too_large());
                }
                self.grow(share, data.len())?;
                bytes.extend_from_slice(&data);
            }
            Ok(bytes.into())
        };
        let too_slow = |_| Err(Status::new(Code::DeadlineExceeded, "the body took too long to arrive"));
        tokio::time::timeout(self.timeout, read).await.unwrap_or_else(too_slow)
    }
}
