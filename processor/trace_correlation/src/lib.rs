//! The `trace_correlation` processor: gives samples the names of their spans. One instance stands in a
//! traces pipeline and fills a table, from which one with the same id in a profiles pipeline reads.

mod annotate;
mod correlator;
mod hold;
mod services;
mod spans;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
use profcol_pipeline::{
    Batch, Component, ConsumeError, Consumer, Context, Data, Factory, Invalid, Meter, Next, ProcessorFactory,
    Signal, StartError, Stop, Traces, async_trait, lock,
};
use serde::{Deserialize, Serialize};

pub use crate::correlator::Correlator;
use crate::hold::Holder;
use crate::services::Services;
use crate::spans::{Spans, seems_local_root};

const PROFILE_ID: &str = "pyroscope.profile.id";

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    wait: Duration,
    span_retention: Duration,
    max_memory_mib: u32,
    pyroscope_profile_id: bool,
    link_to: LinkTarget,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LinkTarget {
    Span,
    LocalRoot,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            wait: Duration::from_secs(10),
            span_retention: Duration::from_secs(30),
            max_memory_mib: 32,
            pyroscope_profile_id: false,
            link_to: LinkTarget::Span,
        }
    }
}

impl Config {
    /// For the spans, and as much again for the profiles that wait.
    fn half_of_memory(&self) -> usize {
        (self.max_memory_mib as usize) << 19
    }
}

/// What the instances of one id share.
#[derive(Default)]
struct Table {
    spans: Mutex<Spans>,
    services: Mutex<Services>,
    /// The instances in traces pipelines that are running. Without one, waiting is of no use.
    feeders: AtomicUsize,
}

pub struct TraceCorrelationFactory;

impl Factory for TraceCorrelationFactory {
    type Config = Config;
    const NAME: &str = "trace_correlation";
    const SIGNALS: &[Signal] = &[Signal::Profiles, Signal::Traces];
}

impl ProcessorFactory for TraceCorrelationFactory {
    fn create(
        &self,
        config: &Config,
        context: &mut Context<'_>,
        next: Next,
    ) -> Result<Arc<dyn Consumer>, Invalid> {
        Invalid::unless(config.max_memory_mib > 0, "max_memory_mib", "must be above 0")?;
        let table = context.shared(context.id().as_str());
        Ok(match context.signals() {
            [Signal::Traces] => {
                let evicted = context.counter("profcol_trace_correlation_spans_evicted", &[]);
                Arc::new(Feeder { config: *config, table, evicted, next })
            }
            _ => Arc::new(Holder::new(*config, table, next, context)),
        })
    }
}

struct Feeder {
    config: Config,
    table: Arc<Table>,
    evicted: Meter,
    next: Next,
}

#[async_trait]
impl Component for Feeder {
    async fn start(&self) -> Result<(), StartError> {
        self.table.feeders.fetch_add(1, SeqCst);
        Ok(())
    }

    async fn stop(&self, _: Stop) {
        self.table.feeders.fetch_sub(1, SeqCst);
    }
}

#[async_trait]
impl Consumer for Feeder {
    async fn consume(&self, mut batch: Batch) -> Result<(), ConsumeError> {
        if let Data::Traces(traces) = &mut batch.data {
            let Config { wait, span_retention, .. } = self.config;
            let expiry = Instant::now() + span_retention + wait;
            self.evicted.add(lock(&self.table.spans).add(traces, expiry, self.config.half_of_memory()));
            if self.config.pyroscope_profile_id {
                mark(Arc::make_mut(traces), self.config.link_to);
            }
        }
        self.next.send(batch).await
    }
}

/// Grafana offers a flame graph for a span that has this attribute, of the samples that link to its value.
fn mark(traces: &mut Traces, link_to: LinkTarget) {
    let spans = traces
        .resource_spans
        .iter_mut()
        .flat_map(|owner| &mut owner.scope_spans)
        .flat_map(|scoped| &mut scoped.spans);
    for span in spans.filter(|span| link_to == LinkTarget::Span || seems_local_root(span)) {
        if span.attributes.iter().all(|entry| entry.key != PROFILE_ID) {
            let value = AnyValue { value: Some(any_value::Value::StringValue(hex::encode(&span.span_id))) };
            span.attributes.push(KeyValue {
                key: PROFILE_ID.to_owned(),
                value: Some(value),
                key_strindex: 0,
            });
        }
    }
}
