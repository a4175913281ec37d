//! The `resource_detection` processor: adds what the environment and the host say.

mod system;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use profcol_model::Attributes;
use profcol_pipeline::{
    Background, Batch, Component, ConsumeError, Consumer, Context, Factory, Invalid, Next, ProcessorFactory,
    StartError, Stop, Together, async_trait, lock,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    detectors: Vec<Detector>,
    #[serde(rename = "override")]
    overrides: bool,
    timeout: Duration,
    refresh_interval: Duration,
    fail_on_missing_metadata: bool,
    system: system::Settings,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            detectors: vec![Detector::Env],
            overrides: true,
            timeout: Duration::from_secs(5),
            refresh_interval: Duration::ZERO,
            fail_on_missing_metadata: false,
            system: system::Settings::default(),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Detector {
    Env,
    System,
}

pub struct ResourceDetectionFactory;

impl Factory for ResourceDetectionFactory {
    type Config = Config;
    const NAME: &str = "resource_detection";
    const ALIASES: &[&str] = &["resourcedetection"];
}

impl ProcessorFactory for ResourceDetectionFactory {
    fn create(&self, config: &Config, _: &mut Context<'_>, next: Next) -> Result<Arc<dyn Consumer>, Invalid> {
        config.system.check().map_err(|error| error.under("system"))?;
        let detection = Arc::new(Detection { config: config.clone(), found: Mutex::default() });
        let (mut refreshing, shared) = (Together::default(), detection.clone());
        if !config.refresh_interval.is_zero() {
            refreshing.add(Background::new(move || shared.clone().keep_fresh()));
        }
        Ok(Arc::new(Processor { detection, refreshing, next }))
    }
}

struct Detection {
    config: Config,
    found: Mutex<Arc<Attributes>>,
}

impl Detection {
    async fn detect(&self) -> Result<(), String> {
        let mut all = Attributes::default();
        for detector in &self.config.detectors {
            let found = match detector {
                Detector::Env => {
                    let text = ["OTEL_RESOURCE_ATTRIBUTES", "OTEL_RESOURCE"]
                        .iter()
                        .find_map(|name| std::env::var(name).ok().filter(|it| !it.is_empty()));
                    Attributes::from_environment(&text.unwrap_or_default())
                        .ok_or("OTEL_RESOURCE_ATTRIBUTES is not KEY=VALUE,KEY=VALUE")?
                }
                Detector::System => {
                    self.config
                        .system
                        .detect(self.config.timeout, self.config.fail_on_missing_metadata)
                        .await?
                }
            };
            // The first detector that has a key decides.
            let new: Vec<_> = found.0.into_iter().filter(|(key, _)| all.get(key).is_none()).collect();
            all.0.extend(new);
        }
        *lock(&self.found) = Arc::new(all);
        Ok(())
    }

    async fn keep_fresh(self: Arc<Self>) {
        loop {
            tokio::time::sleep(self.config.refresh_interval).await;
            if let Err(error) = self.detect().await {
                tracing::warn!("the attributes that were detected before stay in use: {error}");
            }
        }
    }
}

struct Processor {
    detection: Arc<Detection>,
    refreshing: Together,
    next: Next,
}

#[async_trait]
impl Component for Processor {
    async fn start(&self) -> Result<(), StartError> {
        self.detection.detect().await?;
        self.refreshing.start().await
    }

    async fn stop(&self, why: Stop) {
        self.refreshing.stop(why).await;
    }
}

#[async_trait]
impl Consumer for Processor {
    async fn consume(&self, mut batch: Batch) -> Result<(), ConsumeError> {
        let found = lock(&self.detection.found).clone();
        batch.data.edit_resources(|attributes| {
            for (key, value) in found.iter() {
                if self.detection.config.overrides || attributes.get(key).is_none() {
                    attributes.set(key, value.clone());
                }
            }
        });
        self.next.send(batch).await
    }
}
