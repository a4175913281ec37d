//! The usual pipeline, ending in memory instead of a backend.

use profcol_config::Config;
use profcol_model::Profiles;
use profcol_pipeline::{Graph, Plan, Registry, Shared};
use profcol_profiling_receiver::ProfilingFactory;
use serde_json::{Value, json};

use super::sink::Sink;
use crate::Failure;

const RING_BYTES: u64 = 64 << 20;

pub struct Recorder {
    graph: Graph,
    pub(super) sink: Sink,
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
        let mut graph = Graph::build(&Plan::new(Config::load(&[source], &[])?, &registry)?, &shared)?;
        graph.start().await?;
        Ok(Self { graph, sink, shared })
    }

    /// What has arrived since the last call.
    pub fn take(&self) -> Profiles {
        self.sink.finish()
    }

    pub async fn finish(mut self) -> Profiles {
        self.graph.stop(None).await;
        self.sink.finish()
    }
}
