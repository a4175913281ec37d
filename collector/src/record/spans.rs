//! Takes the spans that applications send, so that a recording has their names.

use std::time::Duration;

use profcol_config::Config;
use profcol_pipeline::{Graph, Plan, Registry, Shared};

use crate::Failure;

/// The SDKs send every five seconds.
pub const DELAY: Duration = Duration::from_secs(6);
const PORTS: [(&str, u16); 2] = [("grpc", 4317), ("http", 4318)];

/// It takes OTLP's ports only once a sample has a span. So a collector that is being recorded gets them first.
#[derive(Default)]
pub struct Listener {
    graphs: Vec<Graph>,
    taken: Vec<u16>,
}

async fn listen(protocol: &str, port: u16, registry: &Registry) -> Result<Graph, Failure> {
    // An SDK sends the other signals too, and would log an error each time.
    let source = format!(
        "yaml:{{receivers: {{otlp: {{protocols: {{{protocol}: {{endpoint: 'localhost:{port}'}}}}}}}},
        exporters: {{record: , nop: }}, service: {{pipelines: {{traces: {{receivers: [otlp], exporters: [record]}},
        metrics: {{receivers: [otlp], exporters: [nop]}}, logs: {{receivers: [otlp], exporters: [nop]}}}}}}}}"
    );
    let mut graph = Graph::build(&Plan::new(Config::load(&[source], &[])?, registry)?, &Shared::default())?;
    let started = graph.start().await;
    if started.is_err() {
        graph.stop(None).await;
    }
    Ok(started.map(|()| graph)?)
}

impl Listener {
    /// Each port is tried once, so that a collector that restarts does not lose its own.
    pub async fn start(&mut self, registry: &Registry) {
        for (protocol, port) in PORTS.into_iter().skip(self.graphs.len() + self.taken.len()) {
            match listen(protocol, port, registry).await {
                Ok(graph) => self.graphs.push(graph),
                Err(_) => self.taken.push(port),
            }
        }
    }

    pub fn is_listening(&self) -> bool {
        !self.graphs.is_empty()
    }

    /// For when samples have spans, and none has come.
    pub fn advice(&self) -> Option<String> {
        match self.taken.first() {
            Some(port) => Some(format!("Spans have no names, because another program has port {port}.")),
            None => self
                .is_listening()
                .then(|| "Spans have no names. Send them over OTLP to localhost:4317 or 4318.".to_owned()),
        }
    }

    pub async fn stop(&mut self) {
        for mut graph in self.graphs.drain(..) {
            graph.stop(None).await;
        }
    }
}
