//! Clients, this receiver, `batch`, both queues and splitting on a paused clock, against backends that refuse,
//! stall and limit at random, with reloads and restarts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs};
use profcol_delivery::{Backend, Settings};
use profcol_model::{Profile, Profiles, ResourceProfiles, Sample, ScopeProfiles};
use profcol_pipeline::Storage;
use profcol_pipeline::{
    Consumer, Data, ExporterFactory, ExtensionFactory, Graph, Logs, Plan, Registry, Shared, StartError, Stop,
    lock,
};
use profcol_transport::payload;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::*;

const BACKENDS: [&str; 2] = ["fake/a", "fake/b"];
/// Faults end after this long, well before a queue in memory would give a request up.
const STORM: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Store {
    /// How often each item has arrived.
    copies: BTreeMap<u64, u32>,
    /// How often an item was stored and the answer never read.
    lost_answers: BTreeMap<u64, u32>,
    limit: usize,
}

struct World {
    chance: Rng,
    calm_from: Instant,
    stores: BTreeMap<String, Store>,
    directory: PathBuf,
    /// What happened across all seeds, to show that the faults are reached.
    seen: BTreeSet<&'static str>,
}

#[derive(Clone)]
struct Fake {
    world: Arc<Mutex<World>>,
    intake: watch::Sender<Option<Arc<Intake>>>,
}

impl Factory for Fake {
    type Config = Settings;
    const NAME: &str = "fake";
}

impl Component for Fake {}

impl ExtensionFactory for Fake {
    fn create(&self, _: &Settings, context: &mut Context<'_>) -> Result<Arc<dyn Component>, Invalid> {
        let directory = lock(&self.world).directory.clone();
        context.provide(Arc::new(Storage { directory, fsync: false, lock_timeout: Duration::ZERO }));
        Ok(Arc::new(self.clone()))
    }
}

impl ExporterFactory for Fake {
    fn create(&self, settings: &Settings, context: &mut Context<'_>) -> Result<Arc<dyn Consumer>, Invalid> {
        let server = Server { world: self.world.clone(), name: context.id().to_string() };
        profcol_delivery::to_backend(server, Duration::from_secs(5), settings, context)
    }
}

impl ReceiverFactory for Fake {
    fn create(
        &self,
        _: &Settings,
        context: &mut Context<'_>,
        to: Outputs,
    ) -> Result<Arc<dyn Component>, Invalid> {
        Ok(Arc::new(Door(self.clone(), Arc::new(Intake::new("test", &to, context)))))
    }
}

/// Stands for the port. Like a server at a reload, it does not wait for requests under way.
struct Door(Fake, Arc<Intake>);

#[async_trait]
impl Component for Door {
    async fn start(&self) -> Result<(), StartError> {
        self.0.intake.send_replace(Some(self.1.clone()));
        Ok(())
    }

    async fn stop(&self, _: Stop) {
        self.0.intake.send_replace(None);
    }
}

struct Server {
    world: Arc<Mutex<World>>,
    name: String,
}

impl Component for Server {}

#[async_trait]
impl Backend for Server {
    fn request_limit(&self) -> usize {
        64 << 10
    }

    async fn send(&self, signal: Signal, packed: Bytes) -> Result<(), Status> {
        let items = items_of(&payload::decode_own(signal, &packed).unwrap());
        let (delay, answer) = {
            let World { chance, calm_from, stores, seen, .. } = &mut *lock(&self.world);
            let store = stores.entry(self.name.clone()).or_default();
            if store.limit == 0 || chance.u8(..10) == 0 {
                store.limit = chance.usize(5_000..60_000);
            }
            let throttle = Status {
                retry_after: Some(Duration::from_millis(chance.u64(..8000))),
                ..Status::new(Code::ResourceExhausted, "rate limit")
            };
            let fault = if Instant::now() < *calm_from { chance.u8(..10) } else { u8::MAX };
            let (what, is_stored, answer) = match fault {
                _ if packed.len() > store.limit => ("too large", false, Some(Err(Status::too_large("")))),
                0..3 => ("refused", false, Some(Err(Status::new(Code::Unavailable, "")))),
                3 => ("throttled", false, Some(Err(throttle))),
                4 => ("stalled", false, None),
                5 => ("answer lost", true, None),
                _ => ("taken", true, Some(Ok(()))),
            };
            seen.insert(what);
            for item in items.iter().filter(|_| is_stored) {
                *store.copies.entry(*item).or_default() += 1;
                *store.lost_answers.entry(*item).or_default() += u32::from(answer.is_none());
            }
            (Duration::from_millis(chance.u64(..2000)), answer)
        };
        sleep(delay).await;
        let Some(answer) = answer else { return std::future::pending().await };
        answer
    }
}

fn items_of(data: &Data) -> Vec<u64> {
    match data {
        Data::Logs(logs) => {
            let scopes = logs.resource_logs.iter().flat_map(|owner| &owner.scope_logs);
            scopes.flat_map(|scoped| &scoped.log_records).map(|record| record.time_unix_nano).collect()
        }
        Data::Profiles(profiles) => profiles
            .iter()
            .flat_map(|(_, _, it)| it.samples.values.items())
            .map(|value| *value as u64)
            .collect(),
        _ => unreachable!(),
    }
}

/// Each item takes a kilobyte.
fn request(signal: Signal, items: &[u64]) -> Data {
    if signal == Signal::Logs {
        let record = |item: &u64| LogRecord {
            time_unix_nano: *item,
            event_name: "x".repeat(1000),
            ..Default::default()
        };
        let scope_logs =
            vec![ScopeLogs { log_records: items.iter().map(record).collect(), ..Default::default() }];
        return Data::Logs(
            Logs { resource_logs: vec![ResourceLogs { scope_logs, ..Default::default() }] }.into(),
        );
    }
    let profile = |item: &u64| Profile {
        samples: Arc::new([Sample { values: &[*item as i64], ..Sample::default() }].into_iter().collect()),
        original_format: "x".repeat(1000),
        ..Profile::default()
    };
    let scopes = vec![ScopeProfiles { profiles: items.iter().map(profile).collect(), ..Default::default() }];
    Data::Profiles(
        Profiles { resources: vec![ResourceProfiles { scopes, ..Default::default() }], ..Default::default() }
            .into(),
    )
}

/// Sends its requests one by one, each until it is acknowledged.
async fn client(fake: Fake, items: std::ops::Range<u64>, mut chance: Rng) {
    let signal = [Signal::Logs, Signal::Profiles][chance.usize(..2)];
    for items in items.collect::<Vec<_>>().chunks(chance.usize(4..20)) {
        let body = Bytes::from(payload::encode(&request(signal, items), Encoding::Proto));
        loop {
            sleep(Duration::from_millis(chance.u64(..3000))).await;
            let Some(intake) = fake.intake.borrow().clone() else { continue };
            match intake.take(signal, body.clone(), Encoding::Proto, Arc::default()).await {
                Ok(()) => break,
                Err(status) => assert!(status.is_retryable(), "{status:?}"),
            }
            lock(&fake.world).seen.insert("pushed back");
        }
    }
}

fn configuration(chance: &mut Rng, on_disk: [bool; 2], has_batch: bool) -> String {
    let exporters = [0, 1].map(|position| {
        let (size, consumers) = (chance.u8(1..6), chance.u8(1..4));
        let storage = if on_disk[position] { "storage: fake, " } else { "" };
        let batch =
            if chance.u8(..4) == 0 { "batch: {min_size: 20, max_size: 25, flush_timeout: 2s}" } else { "" };
        format!(
            "{}: {{sending_queue: {{queue_size: {size}, num_consumers: {consumers}, {storage}{batch}}}}}",
            BACKENDS[position]
        )
    });
    let pipeline = format!(
        "{{receivers: [fake], processors: [{}], exporters: [{}]}}",
        if has_batch { "batch" } else { "" },
        BACKENDS.join(", ")
    );
    format!(
        "yaml:{{receivers: {{fake: }}, extensions: {{fake: }}, processors: {{batch: {{timeout: 1s, send_batch_size: 30}}}}, \
         exporters: {{{}}}, service: {{extensions: [fake], pipelines: {{profiles: {pipeline}, logs: {pipeline}}}}}}}",
        exporters.join(", ")
    )
}

async fn simulate(seed: u64) -> BTreeSet<&'static str> {
    fastrand::seed(seed);
    let (mut chance, directory, start) = (Rng::with_seed(seed), tempfile::tempdir().unwrap(), Instant::now());
    let world = World {
        chance: chance.fork(),
        calm_from: start + STORM,
        stores: BTreeMap::new(),
        directory: directory.path().into(),
        seen: BTreeSet::new(),
    };
    let fake = Fake { world: Arc::new(Mutex::new(world)), intake: watch::Sender::default() };
    let mut registry = Registry::default();
    registry.receiver(fake.clone()).exporter(fake.clone()).extension(fake.clone());
    registry.processor(profcol_batch_processor::BatchFactory);
    let on_disk = [chance.bool(), chance.bool()];
    let build = |chance: &mut Rng, shared: &Shared| {
        let has_batch = chance.bool();
        let config = profcol_config::Config::load(&[configuration(chance, on_disk, has_batch)], &[]).unwrap();
        Graph::build(&Plan::new(config, &registry).unwrap(), shared).unwrap()
    };
    let mut shared = Shared::default();
    let mut graph = build(&mut chance, &shared);
    graph.start().await.unwrap();
    let mut clients = JoinSet::new();
    (0..3).for_each(|number| {
        _ = clients.spawn(client(fake.clone(), 40 * number + 1..40 * number + 41, chance.fork()))
    });

    for _ in 0..chance.u8(..5) {
        sleep(Duration::from_millis(chance.u64(..15_000))).await;
        if chance.bool() {
            let (next, before) = (build(&mut chance, &shared), Instant::now());
            graph.stop(Some(&next)).await;
            assert_eq!(before.elapsed(), Duration::ZERO, "seed {seed}: a reload waited for the backend");
            graph = next;
        } else {
            // Memory is lost with the process, unless the backend recovers while the queue drains.
            let recovers = on_disk != [true; 2];
            lock(&fake.world).calm_from = if recovers { Instant::now() } else { start + STORM };
            graph.stop(None).await;
            drop(graph);
            sleep(Duration::from_secs(1)).await;
            (lock(&fake.world).calm_from, shared) = (start + STORM, Shared::default());
            graph = build(&mut chance, &shared);
        }
        graph.start().await.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
    timeout(Duration::from_secs(3600), clients.join_all())
        .await
        .unwrap_or_else(|_| panic!("seed {seed} is stuck"));
    sleep(Duration::from_secs(900)).await;
    graph.stop(None).await;

    let world = lock(&fake.world);
    for (backend, item) in BACKENDS.iter().flat_map(|backend| (1..=120).map(move |item| (backend, item))) {
        let store = &world.stores[*backend];
        let [copies, lost_answers] =
            [&store.copies, &store.lost_answers].map(|all| all.get(&item).copied().unwrap_or(0));
        assert_eq!(copies, 1 + lost_answers, "seed {seed}: item {item} at {backend}");
    }
    world.seen.clone()
}

#[tokio::test(start_paused = true)]
async fn nothing_acknowledged_is_lost_and_only_a_lost_answer_sends_it_twice() {
    simulate_each(0..150).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "takes a minute, so `scripts/test --all` runs it"]
async fn more_seeds() {
    simulate_each(150..1000).await;
}

async fn simulate_each(seeds: std::ops::Range<u64>) {
    let mut seen = BTreeSet::new();
    for seed in seeds {
        seen.extend(simulate(seed).await);
    }
    let expected = ["answer lost", "pushed back", "refused", "stalled", "taken", "throttled", "too large"];
    assert!(seen.iter().eq(&expected), "{seen:?}");
}
