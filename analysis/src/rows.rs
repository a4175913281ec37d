//! The samples of one type, with everything that describes each.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;

use profcol_model::{Column, Dictionary, LevelSource, Profile, Profiles, Sample, Value, keys};

/// A type is written `KIND/UNIT`, so that values of different units never meet.
pub const CPU: &str = "cpu/nanoseconds";
pub const WAITS: &str = "off_cpu/nanoseconds";
pub const TICKS: &str = "samples/count";
/// Both of its parts, each under a root frame of its own.
pub const RAN_AND_WAITED: &str = "cpu+off_cpu/nanoseconds";

/// `service.name`, or the program where no service is named.
pub const SERVICE: &str = "service";
pub const TRACE_ID: &str = "trace_id";

fn type_of(column: &Column<'_>) -> String {
    format!("{}/{}", column.value_type.0, column.value_type.1)
}

/// In the order in which they first occur.
pub fn types(batches: &[Profiles]) -> Vec<String> {
    let mut seen = BTreeSet::new();
    let columns = batches.iter().flat_map(Profiles::measurements).flatten();
    let mut types: Vec<_> =
        columns.filter(|column| seen.insert(column.value_type)).map(|it| type_of(&it)).collect();
    if [CPU, WAITS].iter().all(|part| types.iter().any(|each| each == part)) {
        types.push(RAN_AND_WAITED.to_owned());
    }
    types
}

/// The one of `known` that is `wanted`, or that is the only one of that kind.
pub fn find_type(wanted: &str, known: &[String]) -> Result<String, String> {
    let fits =
        |each: &&String| *each == wanted || each.rsplit_once('/').is_some_and(|(kind, _)| kind == wanted);
    match known.iter().filter(fits).collect::<Vec<_>>()[..] {
        [only] => Ok(only.clone()),
        _ => Err(format!("the type `{wanted}` is not one of: {}", known.join(", "))),
    }
}

/// CPU time if there is any, or else what the first profile measures.
pub fn default_type(batches: &[Profiles]) -> String {
    let first = batches.iter().find_map(|batch| {
        let (_, scope, profile) = batch.iter().next()?;
        let (kind, unit) = batch.dictionary.measure_of(scope, profile);
        Some(format!("{kind}/{unit}"))
    });
    first.filter(|_| !types(batches).iter().any(|each| each == CPU)).unwrap_or(CPU.to_owned())
}

/// A sample without a time of its own counts in the middle of its profile.
fn middle(profile: &Profile) -> u64 {
    profile.time_unix_nano.saturating_add(profile.duration_nano / 2)
}

/// The times of all samples, in nanoseconds since the epoch.
pub fn extent(batches: &[Profiles]) -> Option<Range<u64>> {
    let profiles = batches.iter().flat_map(Profiles::iter).map(|(_, _, profile)| profile);
    let times = profiles.filter(|profile| !profile.samples.is_empty()).flat_map(|profile| {
        let own = profile.samples.timestamps.items();
        own.iter().copied().chain(own.is_empty().then(|| middle(profile)))
    });
    let (first, last) = times.fold((u64::MAX, 0), |(first, last), time| (first.min(time), last.max(time)));
    (first <= last).then(|| first..last.saturating_add(1))
}

/// The values of one profile, as one type.
pub(crate) struct Source<'a> {
    pub dictionary: &'a Dictionary,
    pub column: Column<'a>,
    /// The profile that says how many clock ticks each row stands for.
    ticks: Option<&'a Profile>,
    pub root: Option<&'static str>,
}

pub(crate) fn sources<'a>(batch: &'a Profiles, wanted: &str) -> Vec<Source<'a>> {
    let mut found = Vec::new();
    for columns in batch.measurements() {
        let ticks = columns.iter().find(|column| type_of(column) == TICKS).map(|column| column.profile);
        for column in columns {
            let own_type = type_of(&column);
            let root = match (wanted, &*own_type) {
                (RAN_AND_WAITED, CPU) => Some("[running]"),
                (RAN_AND_WAITED, WAITS) => Some("[waiting]"),
                _ if wanted == own_type => None,
                _ => continue,
            };
            let is_counted = |ticks: &&Profile| {
                [CPU, TICKS].contains(&&*own_type) && ticks.samples.stacks == column.profile.samples.stacks
            };
            found.push(Source {
                dictionary: &batch.dictionary,
                column,
                ticks: ticks.filter(is_counted),
                root,
            });
        }
    }
    found
}

#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    pub source: &'a Source<'a>,
    pub position: usize,
    pub sample: Sample<'a>,
}

/// One observation, or all of a row that does not tell its observations apart.
pub(crate) struct Event {
    pub time: u64,
    pub value: i64,
    pub samples: i64,
}

impl<'a> Row<'a> {
    pub fn events(&self) -> impl Iterator<Item = Event> {
        let (Sample { values, timestamps, .. }, column) = (self.sample, self.source.column);
        let is_timed = !timestamps.is_empty() && (values.is_empty() || values.len() == timestamps.len());
        let samples_of = |value: i64| if self.source.ticks.is_some() { value } else { 1 };
        let timed = timestamps.iter().take(if is_timed { usize::MAX } else { 0 }).enumerate().map(
            move |(at, time)| {
                let value = values.get(at).copied().unwrap_or(1);
                Event { time: *time, value: value.saturating_mul(column.factor), samples: samples_of(value) }
            },
        );
        timed.chain((!is_timed).then(|| {
            Event {
                time: timestamps.first().copied().unwrap_or(middle(column.profile)),
                value: self.sample.total().saturating_mul(column.factor),
                samples: self
                    .source
                    .ticks
                    .map_or(values.len() as i64, |ticks| ticks.samples.get(self.position).total()),
            }
        }))
    }

    pub fn level_source(&self) -> LevelSource {
        LevelSource::of(self.source.column.resource, self.source.dictionary, self.sample.attributes)
    }

    fn stated(&self, key: &str) -> Option<&'a Value> {
        let Source { dictionary, column, .. } = self.source;
        let own = dictionary.find(self.sample.attributes, key);
        own.or_else(|| column.resource.attributes.get(key))
            .or_else(|| dictionary.find(&column.profile.attributes, key))
    }

    pub fn attribute(&self, key: &str) -> Option<Cow<'a, str>> {
        let link = || self.sample.link.is_set().then(|| self.source.dictionary.link(self.sample.link));
        match (self.stated(key), key) {
            (Some(Value::Str(text)), _) => Some(text.into()),
            (Some(other), _) => Some(other.to_string().into()),
            (None, TRACE_ID) => link().map(|link| hex::encode(link.trace_id).into()),
            (None, keys::SPAN_ID) => link().map(|link| hex::encode(link.span_id).into()),
            (None, SERVICE) => {
                let name =
                    self.stated(keys::SERVICE_NAME).and_then(Value::as_str).unwrap_or(keys::UNKNOWN_SERVICE);
                let name = name
                    .strip_prefix(keys::UNKNOWN_SERVICE)
                    .map_or(Some(name), |rest| rest.strip_prefix(':'));
                name.map(Cow::from).or_else(|| self.attribute(keys::EXECUTABLE_NAME))
            }
            (None, _) => None,
        }
    }
}
