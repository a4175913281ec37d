//! Sends one part until it has arrived or cannot.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use profcol_codec::grpc::{Code, Status};
use profcol_pipeline::{ConsumeError, lock};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::memory::Share;
use crate::parcel::{Fate, Part};
use crate::queue::{Control, Outlet, Queue, Stage};
use crate::request::{Limits, Request};
use crate::sizing::SMALLEST_LIMIT;

const RETRY_NOTICE: &str = "will retry: ";
/// Keeps intervals of zero from spinning.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);
/// The usual intervals would leave room for one attempt at the final stop.
const LONGEST_WAIT_AT_STOP: Duration = Duration::from_secs(1);

/// A part as its backend takes it.
struct Body {
    packed: Bytes,
    /// In the backend's encoding, before compression.
    plain_bytes: usize,
    _memory: Share,
}

struct Transfer<'a> {
    queue: &'a Queue,
    controls: watch::Receiver<Control>,
    outlet: Arc<Outlet>,
    body: Option<Body>,
    interval: Duration,
}

pub(crate) async fn run(queue: &Queue, outlet: Arc<Outlet>, mut part: Part) {
    let (controls, interval) = (queue.control.subscribe(), outlet.retry.initial_interval);
    let mut transfer = Transfer { queue, controls, outlet, body: None, interval };
    let fate = loop {
        match transfer.follow_control(&mut part) {
            Stage::Draining | Stage::GivenUp if part.is_on_disk() => break Fate::KeptOnDisk,
            Stage::GivenUp => {
                queue.given_up.fetch_add(part.request.items, Relaxed);
                break Fate::Dropped(ConsumeError::retryable(
                    "the backend did not take them before the stop",
                ));
            }
            _ if part.is_withdrawn() => {
                break Fate::Dropped(ConsumeError::retryable("the sender stopped waiting"));
            }
            _ => {}
        }
        let prepared;
        (part, prepared) = transfer.prepare(part);
        let (packed, plain_bytes) = match prepared {
            Ok(body) => body,
            Err(error) => break Fate::Dropped(ConsumeError::permanent(error.to_string())),
        };
        let started = *part.first_attempt.get_or_insert_with(Instant::now);
        let Err(status) = transfer.attempt(&part.request, packed).await else { break Fate::Arrived };
        if status.is_too_large && part.request.items > 1 && plain_bytes > SMALLEST_LIMIT {
            lock(&transfer.outlet.byte_limit).note_refusal(plain_bytes);
        } else if let Err(error) = transfer.wait_after(status.into(), started, part.is_on_disk()).await {
            break Fate::Dropped(error);
        }
    };
    let outlet = transfer.outlet.clone();
    drop(transfer);
    part.end(queue, &outlet, fate).await;
}

impl Transfer<'_> {
    /// After a reload the part starts afresh, as the backend may be another.
    fn follow_control(&mut self, part: &mut Part) -> Stage {
        let Control { outlet, stage, .. } = self.controls.borrow_and_update().clone();
        if let Some(outlet) = outlet.filter(|outlet| !Arc::ptr_eq(outlet, &self.outlet)) {
            (self.body, self.interval, part.first_attempt) = (None, outlet.retry.initial_interval, None);
            self.outlet = outlet;
        }
        stage
    }

    /// Cuts the part to what the backend is now known to take. Gives its body, and the body's plain size.
    fn prepare(&mut self, mut part: Part) -> (Part, std::io::Result<(Bytes, usize)>) {
        let Outlet { backend, signal, memory, byte_limit, profile_limit, .. } = &*self.outlet;
        let (byte_limit, profiles) = (lock(byte_limit).get(), lock(profile_limit).get());
        loop {
            let (plain, plain_bytes) = match &self.body {
                Some(body) => (None, body.plain_bytes),
                None => {
                    let plain = backend.encode(*signal, part.request.protobuf.clone());
                    (Some(plain.clone()), plain.len())
                }
            };
            // The limit counts the backend's encoding, and a part is cut by its protobuf.
            let scaled =
                byte_limit as u128 * part.request.protobuf.len() as u128 / plain_bytes.max(1) as u128;
            let limits = Limits { bytes: scaled.try_into().unwrap_or(usize::MAX), profiles, ..Limits::NONE };
            let items = part.request.items;
            part = part.within(limits, self.queue, &self.outlet);
            if part.request.items < items {
                self.body = None;
                continue;
            }
            if let Some(plain) = plain {
                match backend.pack(plain) {
                    Ok(packed) => {
                        let is_copy = packed.as_ptr() != part.request.protobuf.as_ptr();
                        let memory = memory.charge(if is_copy { packed.len() } else { 0 });
                        self.body = Some(Body { packed, plain_bytes, _memory: memory });
                    }
                    Err(error) => return (part, Err(error)),
                }
            }
            return (
                part,
                Ok((self.body.as_ref().map(|body| body.packed.clone()).unwrap_or_default(), plain_bytes)),
            );
        }
    }

    async fn attempt(&self, request: &Request, packed: Bytes) -> Result<(), Status> {
        let (outlet, started, mut controls) = (&self.outlet, Instant::now(), self.controls.clone());
        let answer = tokio::select! {
            biased;
            answer = crate::within(outlet.timeout, outlet.backend.send(outlet.signal, packed)) => answer,
            _ = controls.wait_for(|control| control.stage == Stage::GivenUp) => {
                return Err(Status::new(Code::Unavailable, "no answer by the time of the stop"));
            }
        };
        match &answer {
            Ok(Ok(())) => {
                lock(&outlet.profile_limit).note_answer(request.profiles, started.elapsed());
                outlet.log.reset(RETRY_NOTICE);
            }
            Ok(Err(_)) => {}
            Err(_) => lock(&outlet.profile_limit).note_timeout(request.profiles),
        }
        answer?
    }

    /// Gives the error back if there is to be no further attempt.
    async fn wait_after(
        &mut self,
        error: ConsumeError,
        started: Instant,
        is_on_disk: bool,
    ) -> Result<(), ConsumeError> {
        let (retry, now) = (self.outlet.retry, Instant::now());
        if !error.retryable {
            return Err(error);
        }
        let (outlet, mut controls) = (self.outlet.clone(), self.controls.clone());
        let ends_wait = |control: &Control| {
            let is_replaced = control.outlet.as_ref().is_none_or(|current| !Arc::ptr_eq(current, &outlet));
            is_replaced || control.stage == Stage::GivenUp || (is_on_disk && control.stage == Stage::Draining)
        };
        if ends_wait(&controls.borrow()) {
            return Ok(());
        }
        let jitter = 1.0 + retry.randomization_factor * (2.0 * fastrand::f64() - 1.0);
        let (backoff, asked) =
            (self.interval.mul_f64(jitter).max(SHORTEST_WAIT), error.retry_after.unwrap_or_default());
        let is_over = |longest| now + backoff.max(asked) > started + longest;
        if !retry.enabled || retry.longest_time(is_on_disk).is_some_and(is_over) {
            return Err(error);
        }
        outlet.log.warn(format!("{RETRY_NOTICE}{error}"));
        let next = Duration::try_from_secs_f64(self.interval.as_secs_f64() * retry.multiplier);
        self.interval = next.unwrap_or(Duration::MAX).min(retry.max_interval);

        let stops = controls.wait_for(|control| ends_wait(control) || control.stage == Stage::Draining);
        if timeout_at(now + backoff.max(asked), stops).await.is_ok() {
            let sooner = now + backoff.min(LONGEST_WAIT_AT_STOP).max(asked);
            let _ = timeout_at(sooner, controls.wait_for(ends_wait)).await;
        }
        Ok(())
    }
}
