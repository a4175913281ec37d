//! The exporter that ends the pipelines of `record` and `top`.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use profcol_model::{Merger, Profiles};
use profcol_pipeline::{
    Batch, Component, ConsumeError, Consumer, Context, Data, ExporterFactory, Factory, Invalid, Signal,
    async_trait, lock,
};
use profcol_trace_correlation::Correlator;
use serde::{Deserialize, Serialize};

/// Counted before merging, which only makes it less.
pub const MAX_BYTES: usize = 4 << 30;
const MAX_SPAN_BYTES: usize = 1 << 30;
const LONGEST_RECORDING: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Default)]
struct Received {
    profiles: Mutex<(Merger, usize)>,
    spans: Correlator,
    has_spans: AtomicBool,
    lost_spans: AtomicUsize,
    span_retention: OnceLock<Duration>,
}

#[derive(Clone, Default)]
pub struct Sink(Arc<Received>);

impl Sink {
    pub fn is_full(&self) -> bool {
        lock(&self.0.profiles).1 >= MAX_BYTES
    }

    /// What has arrived since the last call.
    pub fn take(&self) -> Profiles {
        std::mem::take(&mut lock(&self.0.profiles).0).finish()
    }

    pub fn correlator(&self) -> &Correlator {
        &self.0.spans
    }

    pub fn has_spans(&self) -> bool {
        self.0.has_spans.load(Relaxed)
    }

    pub fn lost_spans(&self) -> usize {
        self.0.lost_spans.load(Relaxed)
    }

    pub fn forget_spans_after(&self, retention: Duration) {
        self.0.span_retention.get_or_init(|| retention);
    }
}

#[derive(Serialize, Deserialize)]
pub struct NoSettings {}

impl Factory for Sink {
    type Config = NoSettings;
    const NAME: &str = "record";
    const SIGNALS: &[Signal] = &[Signal::Profiles, Signal::Traces];
}

impl ExporterFactory for Sink {
    fn create(&self, _: &NoSettings, _: &mut Context<'_>) -> Result<Arc<dyn Consumer>, Invalid> {
        Ok(Arc::new(self.clone()))
    }
}

impl Component for Sink {}

#[async_trait]
impl Consumer for Sink {
    async fn consume(&self, batch: Batch) -> Result<(), ConsumeError> {
        match batch.data {
            Data::Profiles(profiles) => {
                let (merger, bytes) = &mut *lock(&self.0.profiles);
                merger.add(&profiles);
                *bytes += profiles.heap_bytes();
            }
            Data::Traces(traces) => {
                let retention = self.0.span_retention.get().copied().unwrap_or(LONGEST_RECORDING);
                self.0.lost_spans.fetch_add(self.0.spans.add(&traces, retention, MAX_SPAN_BYTES), Relaxed);
                self.0.has_spans.store(true, Relaxed);
            }
            _ => {}
        }
        Ok(())
    }
}
