//! The usual pipeline, ending in memory instead of a backend.

use std::time::{Duration, Instant};

use profcol_config::Config;
use profcol_model::Profiles;
use profcol_pipeline::{Graph, Plan, Registry, Shared};
use profcol_profiling_receiver::{ProfilingFactory, SAMPLES_IN_SPANS};
use serde_json::{Value, json};

use super::sink::Sink;
use super::spans::{DELAY, Listener};
use crate::Failure;
use crate::signals::StopSignals;

const RING_BYTES: u64 = 64 << 20;

pub struct Recorder {
    graph: Graph,
    registry: Registry,
    listener: Listener,
    started: Instant,
    pub sink: Sink,
    pub(super) shared: Shared,
}

impl Recorder {
    pub fn config(frequency: u32) -> Value {
        json!({
            "receivers": {"profiling": {"samples_per_second": frequency, "reporter_interval": "1s", "memory_limit_mib": 1024}},
            "processors": {"symbolize": {"memory_limit_mib": 1536, "timeout": "2m"}},
            "exporters": {"record": null},
            "service": {"pipelines": {"profiles": {"receivers": ["profiling"], "processors": ["symbolize"], "exporters": ["record"]}}},
        })
    }

    pub async fn start(
        mut registry: Registry,
        factory: ProfilingFactory,
        config: Value,
    ) -> Result<Self, Failure> {
        crate::telemetry::logs::keep_to_warnings();
        let (sink, shared) = (Sink::default(), Shared::default());
        registry
            .receiver(ProfilingFactory { ring_bytes: factory.ring_bytes.or(Some(RING_BYTES)), ..factory })
            .exporter(sink.clone());
        // Its values have been expanded already.
        let source = format!("yaml:{}", config.to_string().replace('$', "$$"));
        // The user has written flags, and no configuration.
        let of_flags = |error: profcol_config::Error| {
            error.to_string().replace("--config yaml:1: receivers.profiling.probes", "--event")
        };
        let plan = Plan::new(Config::load(&[source], &[])?, &registry).map_err(of_flags)?;
        let mut graph = Graph::build(&plan, &shared).map_err(of_flags)?;
        graph.start().await?;
        Ok(Self { graph, registry, listener: Listener::default(), started: Instant::now(), sink, shared })
    }

    /// It is called often, and does nothing until a sample has a span.
    pub async fn listen_for_spans(&mut self) {
        if self.shared.telemetry.total(SAMPLES_IN_SPANS) > 0 {
            self.listener.start(&self.registry).await;
        }
    }

    /// Why spans have no names, and the cure.
    pub fn advice(&self) -> Option<String> {
        self.listener.advice().filter(|_| !self.sink.has_spans())
    }

    /// Stops sampling, and gives what has not been taken.
    pub async fn finish(&mut self) -> Profiles {
        self.graph.stop(None).await;
        self.sink.take()
    }

    /// Waits for the spans that are still to be sent, unless there is no sign of any, and names the samples.
    pub async fn name_spans(
        &mut self,
        profiles: &mut Profiles,
        may_send_more: bool,
        signals: &mut StopSignals,
    ) {
        let (stopped, correlator) = (Instant::now(), self.sink.correlator());
        let deadline = || if self.sink.has_spans() { stopped } else { self.started } + DELAY;
        while may_send_more
            && self.listener.is_listening()
            && Instant::now() < deadline()
            && !correlator.knows_all_of(profiles)
        {
            if tokio::time::timeout(Duration::from_millis(250), signals.next()).await.is_ok() {
                break;
            }
        }
        if self.sink.has_spans() {
            correlator.annotate(profiles);
        }
    }

    /// A command that is ended sends its last spans, and would wait for a receiver that has gone.
    pub async fn close(mut self) {
        self.listener.stop().await;
    }
}
