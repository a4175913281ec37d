//! The layers around a scripted backend, inside a real graph.

use std::collections::VecDeque;
use std::sync::Mutex;

use profcol_config::Config;
use profcol_model::Profiles;
use profcol_model::testing::{described, random_profiles};
use profcol_pipeline::{
    ExporterFactory, ExtensionFactory, Factory, Graph, Next, Outputs, Plan, ReceiverFactory, Registry, Shared,
};
use profcol_transport::grpc::{Code, Status};
use profcol_transport::payload::{self, Encoding};
use tokio::time::{Instant, sleep};

use super::*;

#[derive(Default)]
struct World {
    /// Answers to the next attempts. Then the backend takes everything, unless it is down.
    script: VecDeque<ConsumeError>,
    is_down: bool,
    hangs: bool,
    limit: Option<usize>,
    attempts: Vec<Instant>,
    received: Vec<Profiles>,
    entrance: Option<Next>,
    storage: std::path::PathBuf,
}

#[derive(Clone, Default)]
struct Fake(Arc<Mutex<World>>);

impl Component for Fake {}

#[async_trait]
impl Backend for Fake {
    fn request_limit(&self) -> usize {
        4 << 20
    }

    fn encode(&self, data: &Data) -> Vec<u8> {
        payload::encode(data, Encoding::Proto)
    }

    fn pack(&self, encoded: &[u8]) -> std::io::Result<Bytes> {
        Ok(Bytes::copy_from_slice(encoded))
    }

    async fn send(&self, signal: Signal, packed: Bytes) -> Result<(), ConsumeError> {
        self.world().attempts.push(Instant::now());
        if self.world().hangs {
            std::future::pending::<()>().await;
        }
        let mut world = self.world();
        if world.limit.is_some_and(|limit| packed.len() > limit) {
            return Err(Status::new(Code::ResourceExhausted, "too large").into());
        }
        world
            .script
            .pop_front()
            .or(world.is_down.then(|| ConsumeError::retryable("down")))
            .map_or(Ok(()), Err)?;
        let Ok(Data::Profiles(profiles)) = payload::decode_own(signal, &packed) else { panic!() };
        world.received.push(Arc::unwrap_or_clone(profiles));
        Ok(())
    }
}

impl Factory for Fake {
    type Config = Settings;
    const NAME: &str = "fake";
}

impl ExporterFactory for Fake {
    fn create(&self, config: &Settings, context: &mut Context<'_>) -> Result<Arc<dyn Consumer>, Invalid> {
        to_backend(self.clone(), Duration::from_secs(5), config, context)
    }
}

impl ReceiverFactory for Fake {
    fn create(
        &self,
        _: &Settings,
        _: &mut Context<'_>,
        outputs: Outputs,
    ) -> Result<Arc<dyn Component>, Invalid> {
        self.world().entrance = outputs.get(Signal::Profiles).cloned();
        Ok(Arc::new(self.clone()))
    }
}

impl ExtensionFactory for Fake {
    fn create(&self, _: &Settings, context: &mut Context<'_>) -> Result<Arc<dyn Component>, Invalid> {
        let directory = self.world().storage.clone();
        context.provide(Arc::new(Storage { directory, fsync: true, lock_timeout: Duration::ZERO }));
        Ok(Arc::new(self.clone()))
    }
}

impl Fake {
    fn world(&self) -> std::sync::MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    fn build(&self, settings: &str, shared: &Shared) -> Graph {
        let yaml = format!(
            "yaml:{{receivers: {{fake: }}, extensions: {{fake: }}, exporters: {{fake: {{{settings}}}}}, \
             service: {{extensions: [fake], pipelines: {{profiles: {{receivers: [fake], exporters: [fake]}}}}}}}}"
        );
        let mut registry = Registry::default();
        registry.receiver(self.clone()).exporter(self.clone()).extension(self.clone());
        Graph::build(&Plan::new(Config::load(&[yaml], &[]).unwrap(), &registry).unwrap(), shared).unwrap()
    }

    async fn start(settings: &str) -> (Self, Graph, Shared) {
        let (fake, shared) = (Self::default(), Shared::default());
        let mut graph = fake.build(settings, &shared);
        graph.start().await.unwrap();
        (fake, graph, shared)
    }

    async fn offer(&self, batch: Profiles) -> Result<(), ConsumeError> {
        let entrance = self.world().entrance.clone().unwrap();
        entrance.send(batch.into()).await
    }

    fn assert_received(&self, seeds: impl IntoIterator<Item = u64>) {
        let expected: Vec<_> = seeds.into_iter().map(random_profiles).collect();
        assert!(described(&self.world().received) == described(&expected));
    }

    fn gaps(&self) -> Vec<u64> {
        self.world().attempts.windows(2).map(|pair| (pair[1] - pair[0]).as_secs()).collect()
    }
}

const FAILED: &str = "otelcol_exporter_send_failed_profile_samples";
const MINUTE: Duration = Duration::from_secs(60);

#[tokio::test(start_paused = true)]
async fn retries_back_off_obey_the_server_and_end() {
    let settings = "retry_on_failure: {randomization_factor: 0, multiplier: 2, max_elapsed_time: 130s}";
    let (fake, _graph, shared) = Fake::start(settings).await;
    let throttle =
        Status { retry_after: Some(Duration::from_secs(42)), ..Status::new(Code::Unavailable, "") };
    fake.world().script = [ConsumeError::retryable(""), throttle.into()].into();
    fake.world().is_down = true;
    fake.offer(random_profiles(1)).await.unwrap();
    sleep(10 * MINUTE).await;
    assert_eq!(fake.gaps(), [5, 42, 20, 30, 30]);
    assert_eq!(shared.telemetry.total(FAILED), random_profiles(1).sample_count() as u64);
}

#[tokio::test(start_paused = true)]
async fn without_a_queue_a_permanent_error_reaches_the_caller_at_once() {
    let (fake, _graph, _) = Fake::start("sending_queue: {enabled: false}").await;
    fake.world().script = [ConsumeError::permanent("no")].into();
    assert_eq!(fake.offer(random_profiles(1)).await, Err(ConsumeError::permanent("no")));
    assert_eq!(fake.world().attempts.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_or_blocks_and_loses_nothing() {
    for blocks in [false, true] {
        let (fake, _graph, _) =
            Fake::start(&format!("sending_queue: {{queue_size: 2, block_on_overflow: {blocks}}}")).await;
        fake.world().script = [ConsumeError::retryable(""), ConsumeError::retryable("")].into();
        let mut results = Vec::new();
        for seed in 0..3 {
            results.push(fake.offer(random_profiles(seed)).await.map_err(|error| error.retryable));
        }
        assert_eq!(results, [Ok(()), Ok(()), if blocks { Ok(()) } else { Err(true) }]);
        sleep(MINUTE).await;
        fake.assert_received(0..2 + u64::from(blocks));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_request_is_split_and_the_limit_remembered() {
    let (fake, _graph, _) = Fake::start("sending_queue: {wait_for_result: true}").await;
    fake.world().limit = Some(10_000);
    let parts = (0..40).map(|seed| Data::Profiles(random_profiles(seed).into()));
    let Some(Data::Profiles(large)) = Data::merged(parts) else { panic!() };
    fake.offer((*large).clone()).await.unwrap();
    fake.assert_received(0..40);
    let refusals = || fake.0.lock().map(|world| world.attempts.len() - world.received.len()).unwrap();
    let before = refusals();
    fake.offer((*large).clone()).await.unwrap();
    assert!(before > 0 && refusals() == before);
}

#[tokio::test(start_paused = true)]
async fn batches_fill_up_or_time_out() {
    let (fake, _graph, _) =
        Fake::start("sending_queue: {batch: {min_size: 100, max_size: 100, flush_timeout: 9s}}").await;
    fake.offer(random_profiles(0)).await.unwrap();
    sleep(Duration::from_secs(8)).await;
    assert!(fake.world().received.is_empty());
    for seed in 1..20 {
        fake.offer(random_profiles(seed)).await.unwrap();
    }
    sleep(MINUTE).await;
    fake.assert_received(0..20);
    assert!(fake.world().received.iter().all(|batch| batch.sample_count() <= 100));
    assert!(fake.world().received.len() < 15);
}

#[tokio::test(start_paused = true)]
async fn the_queue_survives_a_reload_and_drains_at_the_end() {
    let (fake, mut graph, shared) = Fake::start("").await;
    fake.world().is_down = true;
    for seed in 0..30 {
        fake.offer(random_profiles(seed)).await.unwrap();
    }
    sleep(MINUTE).await;
    let mut next = fake.build("sending_queue: {enabled: false}", &shared);
    graph.stop(Some(&next)).await;
    drop(graph);
    next.start().await.unwrap();
    sleep(Duration::from_secs(1)).await;
    fake.world().is_down = false;
    next.stop(None).await;
    fake.assert_received(0..30);
}

#[tokio::test(start_paused = true)]
async fn a_hanging_backend_delays_the_stop_only_so_long() {
    let (fake, mut graph, shared) = Fake::start("").await;
    fake.world().hangs = true;
    for _ in 0..500 {
        fake.offer(random_profiles(1)).await.unwrap();
    }
    let start = Instant::now();
    graph.stop(None).await;
    assert!(start.elapsed() <= Duration::from_secs(20));
    assert_eq!(shared.telemetry.total(FAILED), 500 * random_profiles(1).sample_count() as u64);
}

#[tokio::test]
async fn the_disk_queue_outlives_the_process_and_a_torn_file_costs_only_itself() {
    let (directory, fake) = (tempfile::tempdir().unwrap(), Fake::default());
    let queue = directory.path().join("queue-fake-profiles");
    fake.world().storage = directory.path().into();
    fake.world().is_down = true;
    let mut first = fake.build("sending_queue: {storage: fake}", &Shared::default());
    first.start().await.unwrap();
    for seed in 0..4 {
        fake.offer(random_profiles(seed)).await.unwrap();
    }
    let rival = fake.build("sending_queue: {storage: fake}", &Shared::default()).start().await;
    assert!(rival.unwrap_err().contains("another process"));
    first.stop(None).await;
    drop(first);

    let file = |number: u64| queue.join(format!("{number:020}.req"));
    std::fs::File::options().write(true).open(file(1)).unwrap().set_len(40).unwrap();
    // Version 1 of the format, spelled out.
    let request = payload::encode(&Data::Profiles(random_profiles(9).into()), Encoding::Proto);
    let header = [&b"PCQ\x01\x05\0\0\0\0\0\0\0"[..], &crc32fast::hash(&request).to_le_bytes()].concat();
    std::fs::write(file(7), [header, request].concat()).unwrap();
    std::fs::write(file(8), b"PCQ\x02 from a later release").unwrap();

    fake.world().is_down = false;
    let mut second = fake.build("sending_queue: {storage: fake}", &Shared::default());
    second.start().await.unwrap();
    for _ in 0..2000 {
        if std::fs::read_dir(&queue).unwrap().count() > 1 {
            sleep(Duration::from_millis(10)).await;
        }
    }
    second.stop(None).await;
    fake.assert_received([0, 2, 3, 9]);
    assert!(file(8).exists());
}
