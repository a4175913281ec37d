//! Which samples a question is about.

use std::borrow::Cow;
use std::ops::Range;

use foldhash::HashMap;
use profcol_model::{Dictionary, Frame, Profiles, StackIndex, is_level};

use crate::condition::bare;
use crate::naming::file_standing_for;
use crate::rows::{EVERY_TYPE, Row, extent, sources};
use crate::{Amount, Condition};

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
                        let matches = |name: &str| name.to_lowercase().contains(&**lowercase);
                        let is_found = |it: Frame<'_>| {
                            matches(&it.name) || file_standing_for(&it).is_some_and(|it| matches(&it))
                        };
                        dictionary.frames_at(*location).any(is_found)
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

    /// Its filters other than the range, for people.
    pub fn filters(&self) -> Vec<String> {
        let function = (!self.function.is_empty()).then(|| format!("function {}", self.function));
        self.conditions.iter().map(ToString::to_string).chain(function).collect()
    }

    /// The part of its range for which there are profiles. It can be empty.
    pub fn times_in(&self, batches: &[Profiles]) -> Range<u64> {
        let all = extent(batches).unwrap_or_default();
        let start = self.range.start.max(all.start);
        start..self.range.end.min(all.end).max(start)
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
        let has_level = |batch: &Profiles| {
            batch.iter().any(|(.., it)| is_level(batch.dictionary.string(it.sample_type.kind)))
        };
        let is_needed =
            self.is_of_level() || (self.value_type == EVERY_TYPE && batches.iter().any(has_level));
        let mean = is_needed.then(|| self.unfiltered().extract(batches).with_mean_levels());
        mean.flatten().map_or(batches.into(), |mean| vec![mean].into())
    }

    /// Visits each row that has a sample in the selection.
    pub(crate) fn visit(&self, batch: &Profiles, mut visit: impl FnMut(Row<'_>, Amount)) {
        let mut filter = FunctionFilter {
            dictionary: &batch.dictionary,
            lowercase: bare(&self.function).to_lowercase(),
            locations: Vec::new(),
            stacks: HashMap::default(),
        };
        for source in &sources(batch, &self.value_type) {
            for (position, sample) in source.column.profile.samples.iter().enumerate() {
                let row = Row { source, position, sample };
                let holds = |it: &Condition| it.admits(&row.attribute(&it.key).unwrap_or_default());
                let events = row.events().filter_map(|event| event.within(&self.range));
                let amount = events.map(|event| event.amount()).reduce(Amount::plus);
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
}
