//! The collector's own metrics.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::lock;

/// One counter or gauge.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<AtomicU64>);

impl Meter {
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

struct Family {
    is_counter: bool,
    by_labels: BTreeMap<String, Meter>,
}

/// Prometheus libraries add `_total` to every counter, which the Go collector's names lack by default.
#[derive(Default)]
pub struct Telemetry(Mutex<BTreeMap<String, Family>>);

impl Telemetry {
    pub fn counter(&self, name: &str, labels: &[(&str, &str)]) -> Meter {
        self.meter(name, labels, true)
    }

    pub fn gauge(&self, name: &str, labels: &[(&str, &str)]) -> Meter {
        self.meter(name, labels, false)
    }

    fn meter(&self, name: &str, labels: &[(&str, &str)], is_counter: bool) -> Meter {
        let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels: Vec<_> =
            labels.iter().map(|(key, value)| format!("{key}=\"{}\"", escape(value))).collect();
        let mut families = lock(&self.0);
        let family =
            families.entry(name.to_owned()).or_insert(Family { is_counter, by_labels: BTreeMap::new() });
        family.by_labels.entry(labels.join(",")).or_default().clone()
    }

    /// The sum over all labels.
    pub fn total(&self, name: &str) -> u64 {
        lock(&self.0).get(name).map_or(0, |family| family.by_labels.values().map(Meter::get).sum())
    }

    /// Prometheus's text format.
    pub fn render(&self, counter_suffix: &str) -> String {
        let mut text = String::new();
        for (name, family) in &*lock(&self.0) {
            let (suffix, kind) = if family.is_counter { (counter_suffix, "counter") } else { ("", "gauge") };
            let _ = writeln!(text, "# TYPE {name}{suffix} {kind}");
            for (labels, meter) in &family.by_labels {
                let _ = writeln!(text, "{name}{suffix}{{{labels}}} {}", meter.get());
            }
        }
        text
    }
}
