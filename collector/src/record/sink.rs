//! The exporter that ends `record`'s pipeline.

use std::sync::{Arc, Mutex};

use profcol_model::{Merger, Profiles};
use profcol_pipeline::{
    Batch, Component, ConsumeError, Consumer, Context, Data, ExporterFactory, Factory, Invalid, Signal,
    async_trait, lock,
};
use serde::{Deserialize, Serialize};

/// Counted before merging, which only makes it less.
pub const MAX_BYTES: usize = 4 << 30;

#[derive(Clone, Default)]
pub struct Sink(Arc<Mutex<(Merger, usize)>>);

impl Sink {
    pub fn is_full(&self) -> bool {
        lock(&self.0).1 >= MAX_BYTES
    }

    pub fn finish(&self) -> Profiles {
        std::mem::take(&mut lock(&self.0).0).finish()
    }
}

#[derive(Serialize, Deserialize)]
pub struct NoSettings {}

impl Factory for Sink {
    type Config = NoSettings;
    const NAME: &str = "record";
    const SIGNALS: &[Signal] = &[Signal::Profiles];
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
        if let Data::Profiles(profiles) = batch.data {
            let (merger, bytes) = &mut *lock(&self.0);
            merger.add(&profiles);
            *bytes += profiles.heap_bytes();
        }
        Ok(())
    }
}
