use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use profcol_pipeline::{ConsumeError, Data};
use profcol_transport::grpc::Code;
use tower::{Service, ServiceExt};

use crate::{Backend, Failure, Request};

/// A refusal of less than this is about something else than size.
const SMALLEST_LIMIT: usize = 4 << 10;

/// Encodes data, in as many requests as the backend's limit asks for.
#[derive(Clone)]
pub(crate) struct Split<S> {
    backend: Arc<dyn Backend>,
    /// It comes down when the backend has refused a request and taken a part of it.
    limit: Arc<AtomicUsize>,
    inner: S,
}

impl<S> Split<S> {
    pub fn new(backend: Arc<dyn Backend>, inner: S) -> Self {
        Self { limit: Arc::new(backend.request_limit().into()), backend, inner }
    }
}

fn is_too_large(error: &ConsumeError) -> bool {
    !error.retryable && error.grpc_code == Some(Code::ResourceExhausted.into())
}

impl<S> Service<Data> for Split<S>
where
    S: Service<Request, Response = (), Error = ConsumeError, Future: Send> + Clone + Send + 'static,
{
    type Response = ();
    type Error = Failure;
    type Future = BoxFuture<'static, Result<(), Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, data: Data) -> Self::Future {
        let Self { backend, limit: known_limit, inner } = self.clone();
        async move {
            let (mut limit, mut parts) = (known_limit.load(Relaxed), vec![data]);
            let mut failure: Option<Failure> = None;
            while let Some(part) = parts.pop() {
                let (encoded, items) = (backend.encode(&part), part.item_count());
                let bytes = encoded.len();
                if bytes > limit && items > 1 {
                    let (first, second) = part.split_at(items / 2);
                    parts.extend([second, first]);
                    continue;
                }
                let packed =
                    backend.pack(&encoded).map_err(|error| ConsumeError::permanent(error.to_string()));
                drop(encoded);
                let sent = match packed {
                    Ok(packed) => inner.clone().oneshot((part.signal(), packed)).await,
                    Err(error) => Err(error),
                };
                match sent {
                    Ok(()) => drop(known_limit.fetch_min(limit, Relaxed)),
                    Err(error) if is_too_large(&error) && items > 1 && bytes > SMALLEST_LIMIT => {
                        limit = bytes * 3 / 4;
                        parts.push(part);
                    }
                    Err(error) => {
                        // Retrying has been tried, and would go no better for the other parts.
                        let skipped = parts.extract_if(.., |_| error.retryable).map(|part| part.item_count());
                        let items =
                            items + skipped.sum::<usize>() + failure.map_or(0, |earlier| earlier.items);
                        failure = Some(Failure { error, items });
                    }
                }
            }
            failure.map_or(Ok(()), Err)
        }
        .boxed()
    }
}
