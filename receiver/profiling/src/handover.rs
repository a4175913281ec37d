//! From the profiler's thread to the pipeline. The profiler cannot wait, so what finds no room is dropped.

use std::sync::Arc;

use profcol_model::{Dictionary, Profile, Profiles, keys};
use profcol_pipeline::{Batch, Context, Inlet, Ledger, Meter};
use tokio::sync::watch;

use crate::meters::{SAMPLES_LOST, WAITS_LOST};

fn is_off_cpu(profile: &Profile, dictionary: &Dictionary) -> bool {
    dictionary.string(profile.sample_type.kind) == keys::OFF_CPU
}

/// Where batches go. It outlives a reload.
#[derive(Default)]
struct Destination {
    /// Nothing between two configurations, when batches wait.
    pipeline: watch::Sender<Option<Pipeline>>,
    memory: Ledger,
    /// Each batch holds a receiver until it has been taken or refused.
    unsent: watch::Sender<()>,
}

#[derive(Clone)]
struct Pipeline {
    inlet: Inlet,
    /// Each batch that is inside holds a receiver.
    inside: watch::Sender<()>,
}

#[derive(Clone)]
pub(crate) struct Handover {
    destination: Arc<Destination>,
    most_bytes: usize,
    sent: Meter,
    lost: Meter,
    lost_waits: Meter,
}

impl Handover {
    pub fn new(most_bytes: u32, context: &Context<'_>) -> Self {
        Self {
            destination: context.shared(context.id().as_str()),
            most_bytes: most_bytes as usize,
            sent: context.counter("profcol_profiler_samples_sent", &[]),
            lost_waits: context.counter(WAITS_LOST, &[("reason", "pipeline refused")]),
            lost: context.counter(SAMPLES_LOST, &[("reason", "pipeline refused")]),
        }
    }

    pub fn connect(&self, inlet: Inlet) {
        self.destination.pipeline.send_replace(Some(Pipeline { inlet, inside: Default::default() }));
    }

    /// Waits for the batches that are in the pipeline. Later ones wait for the next `connect`.
    pub async fn disconnect(&self) {
        if let Some(pipeline) = self.destination.pipeline.send_replace(None) {
            pipeline.inside.closed().await;
        }
    }

    /// Each batch travels on its own, so an exporter that is retrying one does not keep the next from the others.
    pub fn send(&self, batch: Profiles) {
        let [ticks, waits]: [usize; 2] = [false, true].map(|are_waits| {
            let profiles =
                batch.iter().filter(|(_, _, profile)| is_off_cpu(profile, &batch.dictionary) == are_waits);
            profiles.map(|(_, _, profile)| profile.samples.timestamps.items().len()).sum()
        });
        let (rows, room) = (
            batch.sample_count(),
            self.destination.memory.charge_within(batch.heap_bytes(), self.most_bytes),
        );
        let (this, admitted, unsent) =
            (self.clone(), room.map(|room| (batch, room)), self.destination.unsent.subscribe());
        tokio::spawn(async move {
            let (mut pipelines, mut entered) = (this.destination.pipeline.subscribe(), None);
            // It enters under the lock, so `disconnect` cannot miss it.
            let enter = |pipeline: &Option<Pipeline>| {
                entered = pipeline.as_ref().map(|it| (it.inlet.clone(), it.inside.subscribe()));
                entered.is_some()
            };
            let _ = pipelines.wait_for(enter).await;
            let Some((inlet, _inside)) = entered else { return };
            let result = match admitted {
                Some((batch, _room)) => {
                    inlet.send(Batch::from(batch).without_retry()).await.map_err(|error| error.to_string())
                }
                None => {
                    inlet.refuse(rows);
                    Err("earlier batches are still under way".to_owned())
                }
            };
            match result {
                Ok(()) => this.sent.add(ticks),
                Err(cause) => {
                    this.lost.add(ticks);
                    this.lost_waits.add(waits);
                    tracing::warn!(samples = ticks + waits, "the pipeline did not take a profile: {cause}");
                }
            }
            drop(unsent);
        });
    }

    /// Waits until no batch is under way.
    pub async fn finish(&self) {
        self.destination.unsent.closed().await;
    }
}
