use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

pub use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest as Logs;
pub use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest as Metrics;
pub use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest as Traces;
use profcol_model::Profiles;
use prost::Message;

use crate::regroup::Items;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Signal {
    Profiles,
    Traces,
    Metrics,
    Logs,
}

impl Signal {
    pub const ALL: &[Self] = &[Self::Profiles, Self::Traces, Self::Metrics, Self::Logs];

    pub fn name(self) -> &'static str {
        match self {
            Self::Profiles => "profiles",
            Self::Traces => "traces",
            Self::Metrics => "metrics",
            Self::Logs => "logs",
        }
    }

    /// What the collector's own metrics call one item.
    pub fn items_name(self) -> &'static str {
        match self {
            Self::Profiles => "profile_samples",
            Self::Traces => "spans",
            Self::Metrics => "metric_points",
            Self::Logs => "log_records",
        }
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Clones share the data. A writer uses `Arc::make_mut`, which copies only what is shared.
#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    Profiles(Arc<Profiles>),
    Traces(Arc<Traces>),
    Metrics(Arc<Metrics>),
    Logs(Arc<Logs>),
}

impl Data {
    pub fn signal(&self) -> Signal {
        match self {
            Self::Profiles(_) => Signal::Profiles,
            Self::Traces(_) => Signal::Traces,
            Self::Metrics(_) => Signal::Metrics,
            Self::Logs(_) => Signal::Logs,
        }
    }

    /// Samples, spans, data points or log records.
    pub fn item_count(&self) -> usize {
        match self {
            Self::Profiles(profiles) => profiles.sample_count(),
            Self::Traces(traces) => traces.count(),
            Self::Metrics(metrics) => metrics.count(),
            Self::Logs(logs) => logs.count(),
        }
    }

    /// An estimate of the memory that the data takes.
    pub fn heap_bytes(&self) -> usize {
        const STRUCT_BYTES_PER_WIRE_BYTE: usize = 3;
        match self {
            Self::Profiles(profiles) => profiles.heap_bytes(),
            Self::Traces(traces) => traces.encoded_len() * STRUCT_BYTES_PER_WIRE_BYTE,
            Self::Metrics(metrics) => metrics.encoded_len() * STRUCT_BYTES_PER_WIRE_BYTE,
            Self::Logs(logs) => logs.encoded_len() * STRUCT_BYTES_PER_WIRE_BYTE,
        }
    }
}

/// Who sent a batch. It is empty for data that was not received over the network.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Client {
    pub address: Option<IpAddr>,
    /// The request's headers, with names in lower case, if the receiver has `include_metadata`.
    pub metadata: Vec<(String, String)>,
}

impl Client {
    pub fn values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.metadata.iter().filter(move |(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| &**value)
    }
}

/// Headers can hold secrets, so they are left out.
impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("address", &self.address).finish_non_exhaustive()
    }
}

/// What moves through a pipeline.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    pub data: Data,
    pub client: Arc<Client>,
}

impl From<Data> for Batch {
    fn from(data: Data) -> Self {
        Self { data, client: Arc::default() }
    }
}

impl From<Profiles> for Batch {
    fn from(profiles: Profiles) -> Self {
        Data::Profiles(Arc::new(profiles)).into()
    }
}
