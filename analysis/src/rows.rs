//! The samples of one type, with everything that describes each.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;

use profcol_model::{Column, Dictionary, LevelSource, Profile, Profiles, Sample, Value, keys};

use crate::Amount;
use crate::condition::bare;

/// A type is written `KIND/UNIT`, so that values of different units never meet.
pub const CPU: &str = "cpu/nanoseconds";
pub const WAITS: &str = "off_cpu/nanoseconds";
pub const TICKS: &str = "samples/count";
/// Both of its parts, each under a root frame of its own.
pub const RAN_AND_WAITED: &str = "cpu+off_cpu/nanoseconds";

/// Each profile as it is, for filtering a file. Such values cannot be added up.
pub const EVERY_TYPE: &str = "";

/// `service.name`, or the program where no service is named.
pub const SERVICE: &str = "service";
/// A thread's name and id, since the threads of a pool share their name.
pub const THREAD: &str = "thread";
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

/// What the first profile asks for, or CPU time if there is any, or else what the first profile measures.
pub fn default_type(batches: &[Profiles]) -> String {
    let (known, mut all) =
        (types(batches), batches.iter().flat_map(|it| it.iter().map(move |profile| (it, profile))));
    let Some((batch, (_, scope, profile))) = all.next() else { return CPU.to_owned() };
    let (kind, unit) = batch.dictionary.measure_of(scope, profile);
    let asked = scope.attributes.get(keys::DEFAULT_SAMPLE_TYPE).and_then(Value::as_str);
    let found = asked.into_iter().chain([CPU]).find_map(|wanted| find_type(wanted, &known).ok());
    found.unwrap_or(format!("{kind}/{unit}"))
}

/// A sample without a time of its own counts in the middle of its profile.
fn middle(profile: &Profile) -> u64 {
    profile.time_unix_nano.saturating_add(profile.duration_nano / 2)
}

fn is_wait(dictionary: &Dictionary, profile: &Profile) -> bool {
    dictionary.kind_and_unit(profile.sample_type) == (keys::OFF_CPU, "nanoseconds")
}

/// A wait has the time of its end. One that stands for several is longer than it was, but not than its profile.
fn start_of_wait(profile: &Profile, end: u64, value: i64) -> u64 {
    end.saturating_sub(value.max(0) as u64).max(profile.time_unix_nano).min(end)
}

/// The times of all samples, in nanoseconds since the epoch.
pub fn extent(batches: &[Profiles]) -> Option<Range<u64>> {
    let profiles = batches.iter().flat_map(|batch| batch.iter().map(move |(.., it)| (&batch.dictionary, it)));
    let times =
        profiles.filter(|(_, profile)| !profile.samples.is_empty()).flat_map(|(dictionary, profile)| {
            let own = profile.samples.timestamps.items();
            let waits = is_wait(dictionary, profile).then(|| profile.samples.iter()).into_iter().flatten();
            let starts = waits.flat_map(|it| it.timestamps.iter().zip(it.values));
            let starts = starts.map(move |(end, value)| start_of_wait(profile, *end, *value));
            own.iter().copied().chain(starts).chain(own.is_empty().then(|| middle(profile)))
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
    pub is_wait: bool,
}

pub(crate) fn sources<'a>(batch: &'a Profiles, wanted: &str) -> Vec<Source<'a>> {
    let dictionary = &*batch.dictionary;
    if wanted == EVERY_TYPE {
        let as_it_is = |(resource, scope, profile)| Source {
            dictionary,
            column: Column {
                resource,
                scope,
                profile,
                value_type: dictionary.measure_of(scope, profile),
                factor: 1,
            },
            ticks: None,
            root: None,
            is_wait: is_wait(dictionary, profile),
        };
        return batch.iter().map(as_it_is).collect();
    }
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
                dictionary,
                column,
                ticks: ticks.filter(is_counted),
                root,
                is_wait: own_type == WAITS,
            });
        }
    }
    found
}

/// What the filter on [`SERVICE`] compares a sample's service by.
pub fn service_of<'a>(dictionary: &'a Dictionary, column: Column<'a>, sample: Sample<'a>) -> String {
    let source = Source { dictionary, column, ticks: None, root: None, is_wait: false };
    bare(&Row { source: &source, position: 0, sample }.attribute(SERVICE).unwrap_or_default()).to_owned()
}

#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    pub source: &'a Source<'a>,
    pub position: usize,
    pub sample: Sample<'a>,
}

/// One observation, or all of a row that does not tell its observations apart.
#[derive(Clone, Copy)]
pub(crate) struct Event {
    /// Only a wait starts before its time.
    pub start: u64,
    pub time: u64,
    pub value: i64,
    /// It is absent where the profile does not tell.
    samples: Option<i64>,
}

impl Event {
    /// The part that lies in a range. The parts of adjacent ranges add up to the whole.
    #[inline]
    pub fn within(self, range: &Range<u64>) -> Option<Self> {
        if range.start <= self.start && self.time < range.end {
            return Some(self);
        }
        let (start, end) = (self.start.max(range.start), self.time.min(range.end));
        let until = |time: u64| {
            i128::from(self.value) * i128::from(time - self.start) / i128::from(self.time - self.start)
        };
        (start < end).then(|| Self { start, time: end, value: (until(end) - until(start)) as i64, ..self })
    }

    #[inline]
    pub fn amount(self) -> Amount {
        let variance =
            self.samples.map_or(0.0, |samples| (self.value as f64).powi(2) / samples.max(1) as f64);
        Amount { value: self.value, samples: self.samples.unwrap_or(1), variance }
    }
}

impl<'a> Row<'a> {
    pub fn is_timed(&self) -> bool {
        let Sample { values, timestamps, .. } = self.sample;
        !timestamps.is_empty() && (values.is_empty() || values.len() == timestamps.len())
    }

    /// In the unit of the profile, which for clock ticks is not that of the source.
    pub fn stated_events(&self) -> impl Iterator<Item = Event> {
        let (Sample { values, timestamps, .. }, is_timed) = (self.sample, self.is_timed());
        let Source { column: Column { profile, .. }, ticks, is_wait, .. } = *self.source;
        let counts_ticks = ticks.is_some_and(|ticks| std::ptr::eq(ticks, profile));
        let timed = timestamps.iter().take(if is_timed { usize::MAX } else { 0 }).enumerate();
        let timed = timed.map(move |(at, &time)| {
            let value = values.get(at).copied().unwrap_or(1);
            let start = if is_wait { start_of_wait(profile, time, value) } else { time };
            Event { start, time, value, samples: Some(if counts_ticks { value } else { 1 }) }
        });
        timed.chain((!is_timed).then(|| {
            let (time, value) = (timestamps.first().copied().unwrap_or(middle(profile)), self.sample.total());
            let by_period = profile.period > 0 && profile.period_type == profile.sample_type;
            let samples = ticks.map(|ticks| ticks.samples.get(self.position).total());
            Event {
                start: time,
                time,
                value,
                samples: samples.or_else(|| by_period.then(|| (value / profile.period).max(1))),
            }
        }))
    }

    pub fn events(&self) -> impl Iterator<Item = Event> {
        let factor = self.source.column.factor;
        self.stated_events().map(move |event| Event { value: event.value.saturating_mul(factor), ..event })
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
            (None, THREAD) => match [keys::THREAD_NAME, keys::THREAD_ID].map(|key| self.attribute(key)) {
                [Some(name), Some(id)] => Some(format!("{name} ({id})").into()),
                [name, id] => name.or(id),
            },
            (None, _) => None,
        }
    }
}
