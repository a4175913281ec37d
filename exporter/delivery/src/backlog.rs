//! The requests of one signal that an exporter has accepted and not yet delivered. It outlives a reload.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Mutex;

use profcol_pipeline::{ConsumeError, Data, lock};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::QueueSettings;
use crate::settings::Sizer;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Size {
    pub requests: u64,
    pub items: u64,
    pub bytes: u64,
    pub memory: u64,
}

impl Size {
    pub fn by(self, sizer: Sizer) -> u64 {
        match sizer {
            Sizer::Requests => self.requests,
            Sizer::Items => self.items,
            Sizer::Bytes => self.bytes,
        }
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            requests: with(self.requests, other.requests),
            items: with(self.items, other.items),
            bytes: with(self.bytes, other.bytes),
            memory: with(self.memory, other.memory),
        }
    }
}

#[derive(Clone)]
pub(crate) enum Content {
    Memory(Data),
    Disk(PathBuf),
}

pub(crate) struct Entry {
    pub content: Content,
    pub size: Size,
    /// Only entries of one partition are batched together.
    pub partition: u64,
    pub since: Instant,
    pub reply: Option<oneshot::Sender<Result<(), ConsumeError>>>,
}

#[derive(Default)]
pub(crate) struct Backlog {
    state: Mutex<State>,
    pub arrived: Notify,
    pub freed: Notify,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Entry>,
    /// Of what waits, what is being sent, and what is being written.
    held: Size,
}

pub(crate) enum Next {
    Group(Vec<Entry>),
    NotBefore(Instant),
    Nothing,
}

impl Backlog {
    pub fn held(&self) -> Size {
        lock(&self.state).held
    }

    /// Makes room for an entry. Without `limits` it always succeeds.
    pub fn reserve(&self, size: Size, limits: Option<&QueueSettings>) -> bool {
        let mut state = lock(&self.state);
        let total = state.held.combine(size, u64::saturating_add);
        let fits = limits.is_none_or(|limits| {
            total.by(limits.sizer()) <= limits.capacity()
                && (total.memory <= limits.memory_limit() || total.requests == 1)
        });
        if fits {
            state.held = total;
        }
        fits
    }

    pub fn release(&self, size: Size) {
        let mut state = lock(&self.state);
        state.held = state.held.combine(size, u64::saturating_sub);
        self.freed.notify_waiters();
    }

    pub fn push(&self, entry: Entry) {
        lock(&self.state).waiting.push_back(entry);
        self.arrived.notify_one();
    }

    pub fn put_back(&self, group: Vec<Entry>) {
        let mut state = lock(&self.state);
        group.into_iter().rev().for_each(|entry| state.waiting.push_front(entry));
    }

    /// Takes all that waits. What is on disk stays there.
    pub fn take_in_memory(&self) -> Vec<Entry> {
        let waiting = std::mem::take(&mut lock(&self.state).waiting);
        waiting.into_iter().filter(|entry| matches!(entry.content, Content::Memory(_))).collect()
    }

    /// The oldest entry, with those that are to be batched with it.
    pub fn take(&self, settings: &QueueSettings, flushes: bool) -> Next {
        let waiting = &mut lock(&self.state).waiting;
        let (Some(batch), Some(sizer), Some(oldest)) =
            (&settings.batch.0, settings.batch_sizer(), waiting.front())
        else {
            return waiting.pop_front().map_or(Next::Nothing, |entry| Next::Group(vec![entry]));
        };
        let (due, partition) = (oldest.since + batch.flush_timeout, oldest.partition);
        let (mut positions, mut total) = (Vec::new(), 0);
        for (position, entry) in waiting.iter().enumerate().filter(|(_, entry)| entry.partition == partition)
        {
            positions.push(position);
            total += entry.size.by(sizer);
            if total >= batch.min_size {
                break;
            }
        }
        // A full queue cannot grow into a batch.
        let is_full = settings.sizer() == Sizer::Requests && waiting.len() as u64 >= settings.capacity();
        if total < batch.min_size && Instant::now() < due && !flushes && !is_full {
            return Next::NotBefore(due);
        }
        let taken =
            positions.iter().enumerate().filter_map(|(gone, position)| waiting.remove(position - gone));
        Next::Group(taken.collect())
    }
}
