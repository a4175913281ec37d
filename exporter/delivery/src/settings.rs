use std::sync::Arc;
use std::time::Duration;

use profcol_config::{ComponentId, Ignored, Optional};
use profcol_pipeline::{Context, Invalid, Storage};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub(crate) retry_on_failure: RetrySettings,
    pub(crate) sending_queue: DefaultQueue,
}

/// A queue that is on unless it is switched off.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct DefaultQueue(Optional<QueueSettings>);

impl Default for DefaultQueue {
    fn default() -> Self {
        Self(Optional(Some(QueueSettings::default())))
    }
}

impl DefaultQueue {
    pub fn active(&self) -> Option<&QueueSettings> {
        self.0.0.as_ref()
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RetrySettings {
    pub(crate) enabled: bool,
    pub(crate) initial_interval: Duration,
    pub(crate) multiplier: f64,
    pub(crate) randomization_factor: f64,
    pub(crate) max_interval: Duration,
    max_elapsed_time: Option<Duration>,
}

impl Default for RetrySettings {
    fn default() -> Self {
        Self {
            enabled: true,
            initial_interval: Duration::from_secs(5),
            multiplier: 1.5,
            randomization_factor: 0.5,
            max_interval: Duration::from_secs(30),
            max_elapsed_time: None,
        }
    }
}

impl RetrySettings {
    /// Whoever puts a queue on disk wants it to outlast an outage, so only the key itself sets a limit there.
    pub(crate) fn longest_time(&self, is_on_disk: bool) -> Option<Duration> {
        let usual = (!is_on_disk).then_some(Duration::from_secs(300));
        self.max_elapsed_time.or(usual).filter(|time| !time.is_zero())
    }

    pub(crate) fn check(&self) -> Result<(), Invalid> {
        let require = |holds: bool, key, message| {
            Invalid::unless(holds || !self.enabled, key, message)
                .map_err(|error| error.under("retry_on_failure"))
        };
        require(
            (0.0..=1.0).contains(&self.randomization_factor),
            "randomization_factor",
            "must be from 0 to 1",
        )?;
        require(self.multiplier >= 0.0, "multiplier", "must not be negative")?;
        let longest = self.initial_interval.max(self.max_interval);
        let lasts = self.max_elapsed_time.is_none_or(|time| time.is_zero() || time >= longest);
        require(lasts, "max_elapsed_time", "must be 0, or at least initial_interval and max_interval")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Sizer {
    #[default]
    Requests,
    Items,
    Bytes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueSettings {
    pub(crate) num_consumers: u16,
    queue_size: Option<u64>,
    sizer: Option<Sizer>,
    pub(crate) block_on_overflow: bool,
    wait_for_result: Option<bool>,
    pub(crate) storage: Option<ComponentId>,
    pub(crate) batch: Optional<BatchSettings>,
    max_memory_mib: Option<u32>,
}

impl Default for QueueSettings {
    fn default() -> Self {
        Self {
            num_consumers: 10,
            queue_size: None,
            sizer: None,
            block_on_overflow: false,
            wait_for_result: None,
            storage: None,
            batch: Optional::default(),
            max_memory_mib: None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct BatchSettings {
    pub flush_timeout: Duration,
    pub min_size: u64,
    pub max_size: u64,
    sizer: Option<Sizer>,
    pub partition: Partition,
}

impl Default for BatchSettings {
    fn default() -> Self {
        let flush_timeout = Duration::from_millis(200);
        Self { flush_timeout, min_size: 8192, max_size: 0, sizer: None, partition: Partition::default() }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Partition {
    pub metadata_keys: Vec<String>,
    cache_size: Ignored,
    idle_timeout: Ignored,
}

impl QueueSettings {
    /// Each sender waits for the backend, so the senders' own limits bound what is held.
    pub(crate) fn without_queue() -> Self {
        Self {
            num_consumers: u16::MAX,
            queue_size: Some(u64::MAX),
            wait_for_result: Some(true),
            ..Self::default()
        }
    }

    pub(crate) fn waits_for_result(&self) -> bool {
        self.wait_for_result.unwrap_or(false)
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.queue_size.unwrap_or(1000)
    }

    pub(crate) fn sizer(&self) -> Sizer {
        self.sizer.unwrap_or_default()
    }

    pub(crate) fn batch_sizer(&self) -> Option<Sizer> {
        let inherited = self.sizer.filter(|sizer| *sizer != Sizer::Requests);
        self.batch.0.as_ref().map(|batch| batch.sizer.or(inherited).unwrap_or(Sizer::Items))
    }

    /// Whoever sets `queue_size` has chosen how much to hold, so the default limit stands back.
    pub(crate) fn memory_limit(&self) -> usize {
        let mebibytes = self.max_memory_mib.or(self.queue_size.is_none().then_some(64));
        mebibytes.map_or(usize::MAX, |mebibytes| (mebibytes as usize) << 20)
    }

    /// Checks all of the settings.
    pub(crate) fn checked_storage(&self, context: &Context<'_>) -> Result<Option<Arc<Storage>>, Invalid> {
        let missing =
            |id| Invalid::new("storage", format!("`{id}` is no file_storage in service.extensions"));
        let storage = self.storage.as_ref().map(|id| context.extension(id).ok_or_else(|| missing(id)));
        let waits_on_disk = self.waits_for_result() && self.storage.is_some();
        let checks = Invalid::all([
            Invalid::unless(self.num_consumers > 0, "num_consumers", "must be above 0"),
            Invalid::unless(self.capacity() > 0, "queue_size", "must be above 0"),
            Invalid::unless(!waits_on_disk, "wait_for_result", "cannot be combined with storage"),
            self.check_batch(),
        ]);
        Ok(Invalid::both(checks, storage.transpose()).map_err(|error| error.under("sending_queue"))?.1)
    }

    fn check_batch(&self) -> Result<(), Invalid> {
        let Some(batch) = &self.batch.0 else { return Ok(()) };
        Invalid::unless(
            self.batch_sizer() != Some(Sizer::Requests),
            "batch.sizer",
            "expected items or bytes",
        )?;
        Invalid::unless(!batch.flush_timeout.is_zero(), "batch.flush_timeout", "must be above 0")?;
        let is_ordered = batch.max_size == 0 || batch.max_size >= batch.min_size;
        Invalid::unless(is_ordered, "batch.max_size", "must be 0, or at least min_size")?;
        let fits = self.batch_sizer() != Some(self.sizer()) || batch.min_size <= self.capacity();
        Invalid::unless(fits, "batch.min_size", "must not be above queue_size")
    }
}

impl Settings {
    /// For an exporter that promises that what it has acknowledged outlasts a crash.
    pub fn acknowledging_durably(&self) -> Result<Self, Invalid> {
        let mut settings = self.clone();
        if let Some(queue) = settings.sending_queue.0.0.as_mut().filter(|queue| queue.storage.is_none()) {
            let why = "without `storage`, this exporter acknowledges only what it has written";
            Invalid::unless(
                *queue.wait_for_result.get_or_insert(true),
                "sending_queue.wait_for_result",
                why,
            )?;
            Invalid::unless(
                queue.batch.0.as_ref().is_none_or(|batch| batch.flush_timeout <= Duration::from_secs(1)),
                "sending_queue.batch.flush_timeout",
                "every sender would wait for so long; give at most 1s, or `storage`",
            )?;
        }
        Ok(settings)
    }

    /// [`crate::to_backend`] does this too. It is for an exporter to show these errors together with its own.
    pub fn check(&self, context: &Context<'_>) -> Result<(), Invalid> {
        let queue = self.sending_queue.active().map(|queue| queue.checked_storage(context));
        Invalid::both(self.retry_on_failure.check(), queue.transpose()).map(drop)
    }
}
