//! The `offcpu` extension, which is how upstream's newer configurations ask for off-CPU profiles.

use std::sync::Arc;

use profcol_pipeline::{Component, Context, ExtensionFactory, Factory, Invalid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct OffCpuProbe {
    pub(crate) threshold: f64,
}

impl OffCpuProbe {
    pub(crate) fn checked(self) -> Result<Self, Invalid> {
        Invalid::unless(
            (1e-6..=1.0).contains(&self.threshold),
            "threshold",
            "must lie between 0.000001 and 1",
        )?;
        Ok(self)
    }
}

impl Component for OffCpuProbe {}

pub struct OffCpuFactory;

impl Factory for OffCpuFactory {
    type Config = OffCpuProbe;
    const NAME: &str = "offcpu";
}

impl ExtensionFactory for OffCpuFactory {
    fn create(&self, probe: &OffCpuProbe, context: &mut Context<'_>) -> Result<Arc<dyn Component>, Invalid> {
        context.provide(Arc::new(probe.checked()?));
        Ok(Arc::new(*probe))
    }
}
