//! The `parquet` exporter: a file for each request and hour, in a directory or a bucket.

mod owner;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use profcol_codec::grpc::{Code, Status};
use profcol_codec::payload;
use profcol_config::Joined;
use profcol_delivery::Backend;
use profcol_history::{Agent, Hour, Location, Retention, Store, Upkeep};
use profcol_pipeline::{
    Component, Consumer, Context, Data, ExporterFactory, Factory, Invalid, Meter, Signal, StartError,
    async_trait, lock,
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

const USUAL_AGE_ON_DISK: Duration = Duration::from_secs(30 * 24 * 3600);
const USUAL_MIB_ON_DISK: u64 = 2048;
const UPKEEP_INTERVAL: Duration = Duration::from_secs(60);
const MAX_REQUEST_BYTES: usize = 32 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Keys {
    agent: Option<String>,
    retention: RetentionKeys,
}

/// 0 is no limit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct RetentionKeys {
    max_age: Option<Duration>,
    max_size_mib: Option<u64>,
}

pub struct ParquetExporterFactory;

impl Factory for ParquetExporterFactory {
    type Config = Joined<Location, Joined<Keys, profcol_delivery::Settings>>;
    const NAME: &str = "parquet";
    const SIGNALS: &[Signal] = &[Signal::Profiles];
}

impl ExporterFactory for ParquetExporterFactory {
    fn create(
        &self,
        Joined(location, Joined(keys, delivery)): &Self::Config,
        context: &mut Context<'_>,
    ) -> Result<Arc<dyn Consumer>, Invalid> {
        location.check().map_err(|(key, why)| Invalid::new(key, why))?;
        let agent =
            keys.agent.as_deref().map(Agent::new).transpose().map_err(|why| Invalid::new("agent", why))?;
        let (RetentionKeys { max_age, max_size_mib }, is_local) =
            (keys.retention.clone(), location.directory.is_some());
        let retention = Retention {
            age: max_age.or(is_local.then_some(USUAL_AGE_ON_DISK)).filter(|age| !age.is_zero()),
            bytes: max_size_mib
                .or(is_local.then_some(USUAL_MIB_ON_DISK))
                .filter(|mib| *mib > 0)
                .map(|mib| mib.saturating_mul(1 << 20)),
        };
        let id = context.id().as_str().to_owned();
        let exporter = Exporter {
            shared: context.shared(&format!("{id} {location}")),
            meters: Meters {
                written: context.counter("profcol_parquet_files_written", &[]),
                merged: context.counter("profcol_parquet_files_merged", &[]),
                deleted: context.counter("profcol_parquet_files_deleted", &[]),
                bytes: context.gauge("profcol_parquet_bytes", &[]),
            },
            id,
            location: location.clone(),
            agent,
            retention,
            started: OnceLock::new(),
        };
        // The store's client has timeouts of its own.
        profcol_delivery::to_backend(exporter, Duration::ZERO, &delivery.acknowledging_durably()?, context)
    }
}

/// What a reload hands on.
#[derive(Default)]
struct Shared {
    locked_name: Mutex<Option<(Agent, std::fs::File)>>,
    /// Two merges of one hour would each keep its samples.
    upkeep: Mutex<()>,
}

#[derive(Clone)]
struct Meters {
    written: Meter,
    merged: Meter,
    deleted: Meter,
    bytes: Meter,
}

struct Exporter {
    id: String,
    location: Location,
    agent: Option<Agent>,
    retention: Retention,
    shared: Arc<Shared>,
    meters: Meters,
    started: OnceLock<Started>,
}

#[derive(Clone)]
struct Started {
    store: Store,
    agent: Agent,
    /// The hour and the size of each new file. The upkeep ends when this is dropped.
    written: mpsc::UnboundedSender<(Hour, u64)>,
}

impl Exporter {
    fn own_name(&self) -> Result<Agent, String> {
        let Some(directory) = &self.location.directory else {
            return self.agent.clone().map_or_else(|| owner::of_host(&self.id), Ok);
        };
        owner::create(directory).map_err(|error| error.to_string())?;
        let mut locked = lock(&self.shared.locked_name);
        Ok(match (&self.agent, &*locked) {
            (Some(agent), _) | (None, Some((agent, _))) => agent.clone(),
            (None, None) => locked
                .insert(owner::of_directory(directory, &self.id).map_err(|error| error.to_string())?)
                .0
                .clone(),
        })
    }
}

async fn keep_up(
    mut upkeep: Upkeep,
    mut written: mpsc::UnboundedReceiver<(Hour, u64)>,
    shared: Arc<Shared>,
    meters: Meters,
    id: String,
) {
    let mut ticks = tokio::time::interval(UPKEEP_INTERVAL);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut has_warned = false;
    loop {
        let (mut files, shared) = (Vec::new(), shared.clone());
        let thorough = tokio::select! {
            biased;
            _ = ticks.tick() => true,
            count = written.recv_many(&mut files, usize::MAX) => if count == 0 { return } else { false },
        };
        let round = tokio::task::spawn_blocking(move || {
            let _turn = lock(&shared.upkeep);
            (upkeep.run(&files, thorough), upkeep)
        });
        let Ok((tidied, back)) = round.await else { return };
        upkeep = back;
        meters.merged.add(tidied.merged);
        meters.deleted.add(tidied.deleted);
        meters.bytes.set(tidied.bytes);
        if tidied.merged > 0 {
            profcol_sys::heap::release_free_memory();
        }
        if tidied.expired > 0 && !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                exporter = id,
                "samples that are older than `retention.max_age` arrive, and are deleted at once"
            );
        }
        has_warned &= !thorough;
        if let Some(first) = tidied.problems.first().filter(|_| thorough) {
            tracing::warn!(
                exporter = id,
                problems = tidied.problems.len(),
                "cannot merge or delete files: {first}"
            );
        }
    }
}

#[async_trait]
impl Component for Exporter {
    async fn start(&self) -> Result<(), StartError> {
        let opened = self.own_name().and_then(|agent| Ok((agent, Store::open(&self.location, 0)?)));
        let (agent, store) = opened.map_err(|cause| format!("cannot write to {}: {cause}", self.location))?;
        let (upkeep, (written, files)) =
            (Upkeep::new(store.clone(), agent.clone(), self.retention), mpsc::unbounded_channel());
        if self.started.set(Started { store, agent, written }).is_ok() {
            tokio::spawn(keep_up(upkeep, files, self.shared.clone(), self.meters.clone(), self.id.clone()));
        }
        Ok(())
    }

    /// A directory is left alone, since the doctor may run as another user than the exporter.
    async fn probe(&self) -> Option<Result<(), String>> {
        let bucket = Some(self.location.clone()).filter(|it| it.directory.is_none())?;
        let tried = tokio::task::spawn_blocking(move || Store::open(&bucket, 0)?.try_writing()).await;
        let tried = tried.unwrap_or_else(|error| Err(error.to_string()));
        Some(tried.map_err(|cause| format!("cannot write to {}: {cause}", self.location)))
    }
}

#[async_trait]
impl Backend for Exporter {
    fn is_remote(&self) -> bool {
        false
    }

    fn request_limit(&self) -> usize {
        MAX_REQUEST_BYTES
    }

    /// Each attempt gets the same id, so that one whose answer was lost is written over and not repeated.
    fn pack(&self, encoded: Bytes) -> std::io::Result<Bytes> {
        Ok([&fastrand::u64(..).to_le_bytes()[..], &encoded].concat().into())
    }

    async fn send(&self, signal: Signal, mut packed: Bytes) -> Result<(), Status> {
        let Started { store, agent, written } =
            self.started.get().cloned().ok_or(Status::new(Code::Unavailable, "it has not started"))?;
        let (id, location, meter) =
            (bytes::Buf::get_u64_le(&mut packed), self.location.clone(), self.meters.written.clone());
        let write = move || {
            let Data::Profiles(profiles) = payload::decode_trusted(signal, &packed)? else { return Ok(()) };
            let files = profcol_history::files_of(&profiles, &agent, id)
                .map_err(|why| Status::new(Code::InvalidArgument, why))?;
            for file in files {
                // Somebody may have removed it.
                let _ = location.directory.as_deref().map(owner::create);
                store.put(&file).map_err(|cause| {
                    Status::new(Code::Unavailable, format!("cannot write to {location}: {cause}"))
                })?;
                meter.add(1);
                let _ = written.send((file.hour, file.bytes.len() as u64));
            }
            Ok(())
        };
        tokio::task::spawn_blocking(write)
            .await
            .unwrap_or_else(|error| Err(Status::new(Code::Internal, error.to_string())))
    }
}
