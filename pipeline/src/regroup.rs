//! Merging and splitting data of any signal.

use std::sync::Arc;

use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs};
use opentelemetry_proto::tonic::metrics::v1::{Metric, ResourceMetrics, ScopeMetrics, metric};
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use profcol_model::Merger;

use crate::{Data, Logs, Metrics, Traces};

/// Something that holds items, or is one.
pub(crate) trait Items: Sized {
    fn count(&self) -> usize;

    /// Keeps the first `wanted` items, which are fewer than all, and gives the others.
    fn split_off(&mut self, wanted: usize) -> Self;
}

impl<T: Items> Items for Vec<T> {
    fn count(&self) -> usize {
        self.iter().map(T::count).sum()
    }

    fn split_off(&mut self, mut wanted: usize) -> Self {
        let fits = |part: &&T| wanted.checked_sub(part.count()).map(|left| wanted = left).is_some();
        let whole = self.iter().take_while(fits).count();
        let mut others = Vec::split_off(self, whole);
        if let Some(divided) = others.first_mut().filter(|_| wanted > 0) {
            let tail = divided.split_off(wanted);
            self.push(std::mem::replace(divided, tail));
        }
        others
    }
}

macro_rules! holders {
    ($($holder:ty: $list:ident),*) => {$(
        impl Items for $holder {
            fn count(&self) -> usize {
                Items::count(&self.$list)
            }

            fn split_off(&mut self, wanted: usize) -> Self {
                let mut list = std::mem::take(&mut self.$list);
                let mut others = self.clone();
                others.$list = Items::split_off(&mut list, wanted);
                self.$list = list;
                others
            }
        }
    )*};
}

holders!(Traces: resource_spans, ResourceSpans: scope_spans, ScopeSpans: spans);
holders!(Logs: resource_logs, ResourceLogs: scope_logs, ScopeLogs: log_records);
holders!(Metrics: resource_metrics, ResourceMetrics: scope_metrics, ScopeMetrics: metrics);

macro_rules! single_items {
    ($($item:ty),*) => {$(
        impl Items for $item {
            fn count(&self) -> usize {
                1
            }

            fn split_off(&mut self, _: usize) -> Self {
                std::mem::take(self)
            }
        }
    )*};
}

single_items!(Span, LogRecord);

macro_rules! with_points {
    ($data:expr, $points:ident => $result:expr) => {
        with_points!($data, $points => $result, Gauge Sum Histogram ExponentialHistogram Summary)
    };
    ($data:expr, $points:ident => $result:expr, $($kind:ident)*) => {
        match $data {
            None => Default::default(),
            $(Some(metric::Data::$kind(opentelemetry_proto::tonic::metrics::v1::$kind { data_points: $points, .. })) => $result,)*
        }
    };
}

impl Items for Metric {
    fn count(&self) -> usize {
        with_points!(&self.data, points => points.len())
    }

    fn split_off(&mut self, wanted: usize) -> Self {
        let mut others = self.clone();
        with_points!(&mut self.data, points => points.truncate(wanted));
        with_points!(&mut others.data, points => drop(points.drain(..wanted)));
        others
    }
}

fn divide<T: Items + Clone>(all: Arc<T>, wanted: usize, wrap: fn(Arc<T>) -> Data) -> (Data, Data) {
    let mut first = Arc::unwrap_or_clone(all);
    let second = first.split_off(wanted);
    (wrap(first.into()), wrap(second.into()))
}

impl Data {
    /// One for all. Parts of another signal than the first are left out, as a pipeline has only one.
    pub fn merged(parts: impl IntoIterator<Item = Self>) -> Option<Self> {
        let mut parts = parts.into_iter().peekable();
        let mut all = parts.next()?;
        if parts.peek().is_none() {
            return Some(all);
        }
        let mut merger = Merger::default();
        if let Self::Profiles(first) = &all {
            merger.add(first);
        }
        for part in parts {
            match (&mut all, part) {
                (Self::Profiles(_), Self::Profiles(part)) => merger.add(&part),
                (Self::Traces(all), Self::Traces(part)) => {
                    Arc::make_mut(all).resource_spans.extend(Arc::unwrap_or_clone(part).resource_spans)
                }
                (Self::Metrics(all), Self::Metrics(part)) => {
                    Arc::make_mut(all).resource_metrics.extend(Arc::unwrap_or_clone(part).resource_metrics)
                }
                (Self::Logs(all), Self::Logs(part)) => {
                    Arc::make_mut(all).resource_logs.extend(Arc::unwrap_or_clone(part).resource_logs)
                }
                _ => {}
            }
        }
        Some(if let Self::Profiles(_) = all { Self::Profiles(merger.finish().into()) } else { all })
    }

    /// Two parts, of which the first has 1 to `wanted` items. There must be more than `wanted`.
    pub fn split_at(self, wanted: usize) -> (Self, Self) {
        match self {
            Self::Profiles(profiles) => {
                let (first, second) = profiles.split_at(wanted);
                (Self::Profiles(first.into()), Self::Profiles(second.into()))
            }
            Self::Traces(traces) => divide(traces, wanted, Self::Traces),
            Self::Metrics(metrics) => divide(metrics, wanted, Self::Metrics),
            Self::Logs(logs) => divide(logs, wanted, Self::Logs),
        }
    }

    /// Parts of at most `limit` items, where 0 is no limit. Halving keeps the time near linear.
    pub fn chunks(self, limit: usize) -> Vec<Self> {
        let count = self.item_count();
        if limit == 0 || count <= limit {
            return vec![self];
        }
        let (first, second) = self.split_at(count.div_ceil(limit) / 2 * limit);
        [first, second].into_iter().flat_map(|half| half.chunks(limit)).collect()
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry_proto::tonic::metrics::v1::{NumberDataPoint, Sum};

    use super::*;

    fn metrics(sizes: &[u64]) -> Data {
        let metric = |&size: &u64| {
            let point = |time_unix_nano| NumberDataPoint { time_unix_nano, ..Default::default() };
            let sum =
                Sum { data_points: (0..size).map(point).collect(), is_monotonic: true, ..Default::default() };
            Metric { name: size.to_string(), data: Some(metric::Data::Sum(sum)), ..Default::default() }
        };
        let scope_metrics =
            vec![ScopeMetrics { metrics: sizes.iter().map(metric).collect(), ..Default::default() }];
        let owner =
            ResourceMetrics { scope_metrics, schema_url: sizes.len().to_string(), ..Default::default() };
        Data::Metrics(Metrics { resource_metrics: vec![owner] }.into())
    }

    fn points(data: &Data) -> Vec<(String, String, u64)> {
        let Data::Metrics(all) = data else { panic!() };
        let mut points = Vec::new();
        for owner in &all.resource_metrics {
            for metric in owner.scope_metrics.iter().flat_map(|scope| &scope.metrics) {
                let Some(metric::Data::Sum(Sum { data_points, is_monotonic: true, .. })) = &metric.data
                else {
                    panic!()
                };
                points.extend(
                    data_points
                        .iter()
                        .map(|p| (owner.schema_url.clone(), metric.name.clone(), p.time_unix_nano)),
                );
            }
        }
        points
    }

    #[test]
    fn chunks_are_full_and_keep_each_point_with_its_metric_and_resource() {
        let parts = [metrics(&[5, 0, 1, 7]), metrics(&[3])];
        let expected: Vec<_> = parts.iter().flat_map(points).collect();
        for limit in 1..=17 {
            let chunks = Data::merged(parts.clone()).unwrap().chunks(limit);
            assert_eq!(chunks.len(), 16usize.div_ceil(limit));
            assert!(chunks.iter().all(|chunk| chunk.item_count() <= limit));
            assert_eq!(chunks.iter().flat_map(points).collect::<Vec<_>>(), expected);
        }
    }
}
