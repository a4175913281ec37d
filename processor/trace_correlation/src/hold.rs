//! Holds profiles until their spans have come, their time is up, or the room is needed.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use profcol_model::Link;
use profcol_pipeline::{
    Batch, Charge, Component, ConsumeError, Consumer, Context, Data, Meter, Next, Outbox, StartError, Step,
    Stop, async_trait, lock,
};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::annotate::{Learned, annotate, spans_in};
use crate::{Config, Table};

const CHECK_INTERVAL: Duration = Duration::from_millis(200);
const BYTES_PER_LINK: usize = 256;

struct Held {
    batch: Batch,
    deadline: Instant,
    learned: HashMap<Link, Learned>,
    open: Vec<Link>,
}

struct Room {
    config: Config,
    table: Arc<Table>,
    next: Next,
    outbox: Outbox,
    /// Oldest first. Nothing once the processor has stopped.
    held: Mutex<Option<Vec<(Held, Charge)>>>,
    changed: Notify,
    matched: Meter,
    unmatched: Meter,
    sent_early: Meter,
}

pub(crate) struct Holder {
    room: Arc<Room>,
    task: Mutex<Option<JoinHandle<()>>>,
}

impl Holder {
    pub fn new(config: Config, table: Arc<Table>, next: Next, context: &mut Context<'_>) -> Self {
        if !config.wait.is_zero() {
            context.declare_holding();
        }
        context.declare_reserving();
        let counter = |name| context.counter(&format!("profcol_trace_correlation_{name}"), &[]);
        let room = Room {
            config,
            table,
            outbox: Outbox::new(next.clone(), context),
            next,
            held: Mutex::new(Some(Vec::new())),
            changed: Notify::new(),
            matched: counter("samples_matched"),
            unmatched: counter("samples_unmatched"),
            sent_early: counter("batches_evicted"),
        };
        Self { room: Arc::new(room), task: Mutex::default() }
    }
}

impl Room {
    /// Tells whether all is known.
    fn learn(&self, Held { learned, open, .. }: &mut Held) -> bool {
        let spans = lock(&self.table.spans);
        open.retain(|span| !learned.entry(*span).or_default().update(*span, &spans));
        open.is_empty()
    }

    fn annotated(&self, Held { mut batch, learned, .. }: Held) -> (Batch, [usize; 2]) {
        let counts = match &mut batch.data {
            Data::Profiles(profiles) => {
                let profiles = Arc::make_mut(profiles);
                annotate(profiles, &learned, self.config.link_to, &self.table.services)
            }
            _ => [0; 2],
        };
        (batch, counts)
    }

    fn count(&self, [matched, unmatched]: [usize; 2]) {
        self.matched.add(matched);
        self.unmatched.add(unmatched);
    }

    /// For what has not been acknowledged, so that a refusal reaches the sender.
    async fn pass_on(&self, held: Held) -> Result<(), ConsumeError> {
        let (batch, counts) = self.annotated(held);
        self.next.send(batch).await.inspect(|()| self.count(counts))
    }

    fn release(&self, (mut held, charge): (Held, Charge)) {
        self.learn(&mut held);
        let (batch, counts) = self.annotated(held);
        self.count(counts);
        self.outbox.push(batch, charge);
    }

    /// Takes the batches that are complete or overdue, and the oldest ones if room is short.
    fn take_due(&self, all: &mut Vec<(Held, Charge)>) -> Vec<(Held, Charge)> {
        let now = Instant::now();
        let mut due: Vec<_> =
            all.extract_if(.., |(held, _)| held.deadline <= now || self.learn(held)).collect();
        let mut bytes: usize = all.iter().map(|(_, charge)| charge.bytes()).sum();
        // The last quarter is for what arrives while those leave.
        while bytes > self.config.half_of_memory() / 4 * 3 {
            bytes -= all[0].1.bytes();
            due.push(all.remove(0));
            self.sent_early.add(1);
        }
        due
    }

    async fn run(self: Arc<Self>) {
        loop {
            let (due, deadline) = {
                let Some(all) = &mut *lock(&self.held) else { return };
                (self.take_due(all), all.first().map(|(oldest, _)| oldest.deadline))
            };
            due.into_iter().for_each(|held| self.release(held));
            match deadline.map(|deadline| deadline.min(Instant::now() + CHECK_INTERVAL)) {
                Some(time) => drop(tokio::time::timeout_at(time, self.changed.notified()).await),
                None => self.changed.notified().await,
            }
        }
    }
}

#[async_trait]
impl Component for Holder {
    async fn start(&self) -> Result<(), StartError> {
        self.room.outbox.start();
        *lock(&self.task) = Some(tokio::spawn(self.room.clone().run()));
        Ok(())
    }

    async fn stop(&self, _: Stop) {
        let Some(task) = lock(&self.task).take() else { return };
        let all = lock(&self.room.held).take();
        self.room.changed.notify_one();
        let _ = task.await;
        all.into_iter().flatten().for_each(|held| self.room.release(held));
        self.room.outbox.stop().await;
    }
}

#[async_trait]
impl Consumer for Holder {
    async fn consume(&self, batch: Batch) -> Result<(), ConsumeError> {
        let (room, config) = (&self.room, &self.room.config);
        let open = if let Data::Profiles(profiles) = &batch.data { spans_in(profiles) } else { Vec::new() };
        if open.is_empty() && lock(&room.table.services).is_empty() {
            return room.next.send(batch).await;
        }
        let bytes = batch.data.heap_bytes() + open.len() * BYTES_PER_LINK;
        let mut new =
            Held { batch, deadline: Instant::now() + config.wait, learned: HashMap::default(), open };
        if room.learn(&mut new) || config.wait.is_zero() || room.table.feeders.load(SeqCst) == 0 {
            return room.pass_on(new).await;
        }
        let (memory, limit) = (room.outbox.memory(), config.half_of_memory());
        let Some(charge) = memory.charge_within(bytes, limit) else {
            return room.pass_on(new).await.inspect(|()| room.sent_early.add(1));
        };
        new.batch.wait_for(Step::Commit).await?;
        let mut held = lock(&room.held);
        let all = held.as_mut().ok_or_else(ConsumeError::stopping)?;
        all.push((new, charge));
        if all.len() == 1 || memory.held() > limit / 4 * 3 {
            room.changed.notify_one();
        }
        Ok(())
    }
}
