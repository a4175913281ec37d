use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use profcol_pipeline::{ConsumeError, Phase};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tower::{Service, ServiceExt};

use crate::{Complaints, Request, RetrySettings};

const COMPLAINT: &str = "will retry: ";
/// Keeps intervals of zero from spinning.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

/// Repeats a request after retryable errors, until it runs out of time or the phase is `Stopping`.
#[derive(Clone)]
pub(crate) struct Retry<S> {
    settings: RetrySettings,
    phase: watch::Receiver<Phase>,
    complaints: Arc<Complaints>,
    inner: S,
}

impl<S> Retry<S> {
    pub fn new(
        settings: RetrySettings,
        phase: watch::Receiver<Phase>,
        complaints: Arc<Complaints>,
        inner: S,
    ) -> Self {
        Self { settings, phase, complaints, inner }
    }
}

impl<S> Service<Request> for Retry<S>
where
    S: Service<Request, Response = (), Error = ConsumeError, Future: Send> + Clone + Send + 'static,
{
    type Response = ();
    type Error = ConsumeError;
    type Future = BoxFuture<'static, Result<(), ConsumeError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), ConsumeError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let Self { settings, mut phase, complaints, inner } = self.clone();
        async move {
            let (start, mut interval) = (Instant::now(), settings.initial_interval.as_secs_f64());
            loop {
                let error = match inner.clone().oneshot(request.clone()).await {
                    Err(error) if error.retryable && settings.enabled => error,
                    result => return result.inspect(|()| complaints.withdraw(COMPLAINT)),
                };
                let jitter = 1.0 + settings.randomization_factor * (2.0 * fastrand::f64() - 1.0);
                let backoff = Duration::from_secs_f64(interval * jitter).max(SHORTEST_WAIT);
                let wait = backoff.max(error.retry_after.unwrap_or_default());
                if !settings.max_elapsed_time.is_zero() && start.elapsed() + wait > settings.max_elapsed_time
                {
                    return Err(error);
                }
                if *phase.borrow() != Phase::Stopping {
                    complaints.make(format!("{COMPLAINT}{error}"));
                }
                if timeout(wait, phase.wait_for(|phase| *phase == Phase::Stopping)).await.is_ok() {
                    return Err(error);
                }
                interval = (interval * settings.multiplier).min(settings.max_interval.as_secs_f64());
            }
        }
        .boxed()
    }
}
