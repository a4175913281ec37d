//! The totals in a file's footer, from which a timeline of weeks is drawn without reading any rows.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use profcol_model::{
    DictionaryBuilder, Profile, Profiles, Resource, ResourceProfiles, Samples, Scope, ScopeProfiles,
    is_level, keys,
};
use serde::{Deserialize, Serialize};

use crate::layout::Hour;
use crate::table::{Sample, Table, Text};

pub const VERSION_KEY: &str = "service.version";
const STEP_MICROS: i64 = 300_000_000;
/// The others count as one without a name.
const MAX_SERVICES: usize = 64;
const MAX_SERIES: usize = 1024;
const SECOND: u64 = 1_000_000_000;

/// A service, its version, a type, its unit, and steps. A step is its first and its last second within the hour, and
/// a total. That of a level is its mean.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Series(String, String, String, String, Vec<(u16, u16, i64)>);

#[derive(Default)]
struct Step {
    seconds: Option<(u16, u16)>,
    /// By resource, with the times at which a level was read.
    sums: HashMap<Text, (i64, HashSet<i64>)>,
}

pub(crate) fn summarize(table: &Table, samples: &[Sample]) -> Vec<Series> {
    let mut counts = HashMap::<Text, usize>::default();
    samples.iter().for_each(|sample| *counts.entry(sample.service).or_default() += 1);
    let mut ranked = Vec::from_iter(counts);
    ranked.sort_unstable_by_key(|(service, count)| (Reverse(*count), *service));
    let named: HashSet<_> = ranked.into_iter().take(MAX_SERVICES).map(|(service, _)| service).collect();

    let version_in = |resource| {
        let object: serde_json::Value = serde_json::from_str(table.text(resource)).unwrap_or_default();
        object
            .get(VERSION_KEY)
            .map(|it| it.as_str().map_or(it.to_string(), str::to_owned))
            .unwrap_or_default()
    };
    let resources: HashSet<_> = samples.iter().map(|sample| sample.texts.resource).collect();
    let versions: HashMap<_, _> =
        resources.into_iter().map(|resource| (resource, version_in(resource))).collect();
    let mut all = BTreeMap::<_, BTreeMap<i64, Step>>::new();
    for Sample { service, time, value, texts, .. } in samples {
        let (service, version) =
            if named.contains(service) { (*service, &*versions[&texts.resource]) } else { (0, "") };
        let step = all
            .entry((service, version, texts.kind, texts.unit))
            .or_default()
            .entry(time / STEP_MICROS)
            .or_default();
        let second = ((time - Hour::of(*time).micros().start) / 1_000_000) as u16;
        step.seconds = Some(
            step.seconds.map_or((second, second), |(first, last)| (first.min(second), last.max(second))),
        );
        let (sum, readings) = step.sums.entry(texts.resource).or_default();
        *sum = sum.saturating_add(*value);
        readings.extend(is_level(table.text(texts.kind)).then_some(*time));
    }
    let total = |Step { seconds, sums }: Step| {
        let (means, (first, last)) = (
            sums.values().map(|(sum, readings)| sum / readings.len().max(1) as i64),
            seconds.unwrap_or_default(),
        );
        (first, last, means.fold(0, i64::saturating_add))
    };
    let series = all.into_iter().take(MAX_SERIES).map(|((service, version, kind, unit), steps)| {
        let [service, kind, unit] = [service, kind, unit].map(|text| table.text(text).to_owned());
        Series(service, version.to_owned(), kind, unit, steps.into_values().map(total).collect())
    });
    series.collect()
}

/// Samples without stacks that have these totals, at most `spacing` nanoseconds apart. Each file comes with its agent.
pub(crate) fn profiles_of<'a>(
    files: impl Iterator<Item = (Hour, &'a str, &'a [Series])>,
    spacing: u64,
) -> Profiles {
    let mut all = BTreeMap::<_, BTreeMap<_, Vec<(u64, i64)>>>::new();
    for (hour, agent, series) in files {
        for Series(service, version, kind, unit, steps) in series {
            // The levels of different agents add up, and those of one agent's files do not.
            let source = if is_level(kind) { agent } else { "" };
            let points = all.entry((service, version, source)).or_default().entry((kind, unit)).or_default();
            for &(first, last, total) in steps {
                let [start, end] = [first, last.max(first)]
                    .map(|it| hour.micros().start.max(0) as u64 * 1000 + u64::from(it) * SECOND);
                let parts = ((end - start) / spacing.max(SECOND) + 1).min(60);
                let value = if is_level(kind) { total } else { total / parts as i64 };
                points.extend(
                    (0..parts).map(|part| (start + (end - start) * (2 * part + 1) / (2 * parts), value)),
                );
            }
        }
    }
    let (mut dictionary, mut resources) = (DictionaryBuilder::default(), Vec::new());
    for ((service, version, source), by_type) in all {
        let mut resource = Resource::default();
        for (key, value) in [(keys::SERVICE_NAME, &**service), (VERSION_KEY, version), ("host.name", source)]
        {
            resource.attributes.set(key, value);
        }
        let profile = |((kind, unit), points): ((&String, &String), Vec<(u64, i64)>)| {
            let (timestamps, values): (Vec<_>, Vec<_>) = points.into_iter().unzip();
            let samples = Samples::from_iter([profcol_model::Sample {
                timestamps: &timestamps,
                values: &values,
                ..Default::default()
            }]);
            Profile {
                sample_type: dictionary.value_type(kind, unit),
                samples: Arc::new(samples),
                ..Profile::default()
            }
        };
        let profiles = by_type.into_iter().map(profile).collect();
        resources.push(ResourceProfiles {
            resource,
            scopes: vec![ScopeProfiles { scope: Scope::default(), profiles }],
        });
    }
    Profiles { dictionary: Arc::new(dictionary.finish()), resources }
}
