//! Which samples a question is about.

use std::borrow::Cow;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use foldhash::HashMap;
use profcol_model::{
    Dictionary, Merger, Profile, Profiles, ResourceProfiles, Sample, Samples, ScopeProfiles, StackIndex,
    is_level,
};

use crate::Amount;
use crate::rows::{Row, Source, sources};

/// `KEY=VALUE` or `KEY!=VALUE`. An empty value stands for a missing attribute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    key: String,
    value: String,
    is_wanted: bool,
}

impl Condition {
    pub fn equal(key: &str, value: &str) -> Self {
        Self { key: key.to_owned(), value: value.to_owned(), is_wanted: true }
    }
}

impl FromStr for Condition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) =
            text.split_once('=').ok_or(format!("write the filter `{text}` as KEY=VALUE or KEY!=VALUE"))?;
        Ok(Self { is_wanted: !key.ends_with('!'), ..Self::equal(key.trim_end_matches('!').trim(), value) })
    }
}

#[derive(Clone, Debug)]
pub struct Selection {
    pub value_type: String,
    /// In nanoseconds since the epoch.
    pub range: Range<u64>,
    /// Part of the name of some function in the stack, in any case.
    pub function: String,
    pub conditions: Vec<Condition>,
}

/// Remembers which locations and stacks of one dictionary have the function.
struct FunctionFilter<'a> {
    dictionary: &'a Dictionary,
    lowercase: String,
    locations: Vec<Option<bool>>,
    stacks: HashMap<StackIndex, bool>,
}

impl FunctionFilter<'_> {
    fn admits(&mut self, stack: StackIndex) -> bool {
        let Self { dictionary, lowercase, locations, stacks } = self;
        lowercase.is_empty()
            || *stacks.entry(stack).or_insert_with(|| {
                locations.resize(dictionary.location_addresses.len(), None);
                dictionary.stack(stack).iter().any(|location| {
                    *locations[location.position()].get_or_insert_with(|| {
                        dictionary
                            .frames_at(*location)
                            .any(|frame| frame.name.to_lowercase().contains(&**lowercase))
                    })
                })
            })
    }
}

impl Selection {
    pub fn all(value_type: &str) -> Self {
        Self {
            value_type: value_type.to_owned(),
            range: 0..u64::MAX,
            function: String::new(),
            conditions: Vec::new(),
        }
    }

    /// The value that a condition asks an attribute to have.
    pub fn wanted(&self, key: &str) -> Option<&str> {
        self.conditions.iter().find(|it| it.is_wanted && it.key == key).map(|it| &*it.value)
    }

    /// Whether its only filters ask for values of these keys.
    pub fn only_wants(&self, keys: &[&str]) -> bool {
        self.function.is_empty() && self.conditions.iter().all(|it| it.is_wanted && keys.contains(&&*it.key))
    }

    pub fn is_of_level(&self) -> bool {
        self.value_type.rsplit_once('/').is_some_and(|(kind, _)| is_level(kind))
    }

    /// Only the type and the range.
    pub(crate) fn unfiltered(&self) -> Self {
        Self { range: self.range.clone(), ..Self::all(&self.value_type) }
    }

    /// Batches whose values can be added up: a level becomes each source's mean over the range. That comes
    /// before the filters, as a reading in which nothing matches counts too.
    pub(crate) fn summable<'a>(&self, batches: &'a [Profiles]) -> Cow<'a, [Profiles]> {
        let mean = self.is_of_level().then(|| self.unfiltered().extract(batches).with_mean_levels());
        mean.flatten().map_or(batches.into(), |mean| vec![mean].into())
    }

    /// Visits each row that has a sample in the selection.
    pub(crate) fn visit(&self, batch: &Profiles, mut visit: impl FnMut(Row<'_>, Amount)) {
        let mut filter = FunctionFilter {
            dictionary: &batch.dictionary,
            lowercase: self.function.to_lowercase(),
            locations: Vec::new(),
            stacks: HashMap::default(),
        };
        for source in &sources(batch, &self.value_type) {
            for (position, sample) in source.column.profile.samples.iter().enumerate() {
                let row = Row { source, position, sample };
                let holds =
                    |it: &Condition| (row.attribute(&it.key).unwrap_or_default() == it.value) == it.is_wanted;
                let events = row.events().filter(|event| self.range.contains(&event.time));
                let amount = events
                    .map(|event| Amount { value: event.value, samples: event.samples })
                    .reduce(Amount::plus);
                if let Some(amount) =
                    amount.filter(|_| self.conditions.iter().all(holds) && filter.admits(sample.stack))
                {
                    visit(row, amount);
                }
            }
        }
    }

    pub fn amount(&self, batches: &[Profiles]) -> Amount {
        let mut sum = Amount::default();
        self.summable(batches).iter().for_each(|batch| self.visit(batch, |_, amount| sum = sum.plus(amount)));
        sum
    }

    /// The selected samples, with their attributes, as one batch.
    pub fn extract(&self, batches: &[Profiles]) -> Profiles {
        let is_filtered = !self.function.is_empty() || !self.conditions.is_empty();
        let mut merger = Merger::default();
        for batch in &*if is_filtered { self.summable(batches) } else { batches.into() } {
            let (mut parts, mut last) = (Vec::<(ResourceProfiles, Samples)>::new(), std::ptr::null());
            self.visit(batch, |row, _| {
                if !std::ptr::eq(row.source.column.profile, last) {
                    last = row.source.column.profile;
                    parts.push((self.frame_for(row.source), Samples::default()));
                }
                parts.last_mut().into_iter().for_each(|(_, samples)| self.push_in_range(row.sample, samples));
            });
            let filled = parts.into_iter().map(|(mut owner, samples)| {
                owner.scopes[0].profiles[0].samples = Arc::new(samples);
                owner
            });
            merger.add(&Profiles { dictionary: batch.dictionary.clone(), resources: filled.collect() });
        }
        merger.finish()
    }

    /// The source's profile alone, with its time cut to the range.
    fn frame_for(&self, Source { column, .. }: &Source<'_>) -> ResourceProfiles {
        let old = column.profile;
        let start = old.time_unix_nano.max(self.range.start);
        let end = old.time_unix_nano.saturating_add(old.duration_nano).min(self.range.end);
        let profile =
            Profile { time_unix_nano: start, duration_nano: end.saturating_sub(start), ..old.clone() };
        let scopes = vec![ScopeProfiles { scope: column.scope.clone(), profiles: vec![profile] }];
        ResourceProfiles { resource: column.resource.clone(), scopes }
    }

    fn push_in_range(&self, sample: Sample<'_>, into: &mut Samples) {
        if !sample.values.is_empty() && sample.values.len() != sample.timestamps.len() {
            return into.push(sample);
        }
        let timestamps: Vec<_> =
            sample.timestamps.iter().copied().filter(|time| self.range.contains(time)).collect();
        let pairs = sample.values.iter().zip(sample.timestamps).filter(|(_, time)| self.range.contains(time));
        let values: Vec<_> = pairs.map(|(value, _)| *value).collect();
        into.push(Sample { values: &values, timestamps: &timestamps, ..sample });
    }
}
