//! A selection as a batch of its own, for files and downloads.

use std::collections::BTreeMap;
use std::sync::Arc;

use profcol_model::{
    DictionaryBuilder, Function, Line, Location, Merger, Profile, Profiles, ResourceProfiles, Sample,
    Samples, Scope, ScopeProfiles, keys,
};

use crate::rows::Row;
use crate::{RAN_AND_WAITED, Selection};

/// `go tool pprof` shows a profile as a comparison if the base's samples are negative and have this label.
const BASE_LABEL: &str = "pprof::base";

/// Some rows of one batch.
#[derive(Default)]
struct Part {
    owners: Vec<ResourceProfiles>,
    /// The addresses of the last row's scope and profile.
    last: [usize; 2],
}

impl Part {
    fn push(&mut self, selection: &Selection, row: Row<'_>) {
        let column = row.source.column;
        let places = [std::ptr::from_ref(column.scope).addr(), std::ptr::from_ref(column.profile).addr()];
        // The columns of a table stay in one scope.
        if places[0] != self.last[0] {
            let scopes = vec![ScopeProfiles { scope: column.scope.clone(), profiles: Vec::new() }];
            self.owners.push(ResourceProfiles { resource: column.resource.clone(), scopes });
        }
        let Some(profiles) = self.owners.last_mut().map(|owner| &mut owner.scopes[0].profiles) else {
            return;
        };
        if places != std::mem::replace(&mut self.last, places) {
            profiles.push(selection.emptied(column.profile));
        }
        profiles
            .last_mut()
            .into_iter()
            .for_each(|it| selection.push_in_range(row, Arc::make_mut(&mut it.samples)));
    }

    fn finish(self, batch: &Profiles) -> Profiles {
        Profiles { dictionary: batch.dictionary.clone(), resources: self.owners }
    }
}

impl Selection {
    /// The selected samples, with their attributes, as one batch.
    pub fn extract(&self, batches: &[Profiles]) -> Profiles {
        let is_filtered = !self.function.is_empty() || !self.conditions.is_empty();
        let mut merger = Merger::default();
        for batch in &*if is_filtered { self.summable(batches) } else { batches.into() } {
            let mut part = Part::default();
            self.visit(batch, |row, _| part.push(self, row));
            merger.add(&part.finish(batch));
        }
        merger.finish()
    }

    /// The selected samples by their value of an attribute. The parts share the dictionaries of the batches.
    pub fn split(&self, batches: &[Profiles], key: &str) -> BTreeMap<String, Vec<Profiles>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for batch in &*self.summable(batches) {
            let mut parts = BTreeMap::<_, Part>::new();
            self.visit(batch, |row, _| {
                parts.entry(row.attribute(key).unwrap_or_default().into_owned()).or_default().push(self, row)
            });
            parts
                .into_iter()
                .for_each(|(value, part)| all.entry(value).or_default().push(part.finish(batch)));
        }
        all
    }

    /// With its time cut to the range.
    fn emptied(&self, old: &Profile) -> Profile {
        let start = old.time_unix_nano.max(self.range.start);
        let end = old.time_unix_nano.saturating_add(old.duration_nano).min(self.range.end);
        Profile {
            time_unix_nano: start,
            duration_nano: end.saturating_sub(start),
            samples: Arc::default(),
            // It would have what the filters leave out.
            original_format: String::new(),
            original_payload: Vec::new(),
            attributes: old.attributes.clone(),
            ..*old
        }
    }

    fn push_in_range(&self, row: Row<'_>, into: &mut Samples) {
        if !row.is_timed() {
            return into.push(row.sample);
        }
        let parts = row.stated_events().filter_map(|event| event.within(&self.range));
        let (mut values, timestamps): (Vec<_>, Vec<_>) = parts.map(|event| (event.value, event.time)).unzip();
        values.truncate(row.sample.values.len());
        into.push(Sample { values: &values, timestamps: &timestamps, ..row.sample });
    }

    /// As [`Self::extract`], and marked so that tools open it on the selected type.
    pub fn export(&self, batches: &[Profiles]) -> Profiles {
        let mut batch = self.extract(batches);
        if self.value_type == RAN_AND_WAITED {
            self.make_one_type(&mut batch, None);
        }
        let kind = self.value_type.rsplit_once('/').unwrap_or_default().0;
        let scopes = batch.resources.iter_mut().flat_map(|owner| &mut owner.scopes);
        scopes.for_each(|it| it.scope.attributes.set(keys::DEFAULT_SAMPLE_TYPE, kind));
        batch
    }

    /// The difference from a base whose values are multiplied by `scale`, in pprof's way.
    pub fn export_against(&self, base: &Self, scale: f64, batches: &[Profiles]) -> Profiles {
        let mut merger = Merger::default();
        for (selection, base_scale) in [(self, None), (base, Some(scale))] {
            let mut side = selection.extract(&selection.summable(batches));
            selection.make_one_type(&mut side, base_scale);
            merger.add(&side);
        }
        merger.finish()
    }

    /// Gives each sample one value, of the selected type, and the root frame that it is shown under.
    fn make_one_type(&self, batch: &mut Profiles, base_scale: Option<f64>) {
        let mut builder = DictionaryBuilder::from((*batch.dictionary).clone());
        let (kind, unit) = self.value_type.rsplit_once('/').unwrap_or_default();
        let (sample_type, mut owners) = (builder.value_type(kind, unit), Vec::<ResourceProfiles>::new());
        let (label, mut last) = (base_scale.map(|_| builder.attribute(BASE_LABEL, "true")), std::ptr::null());
        // Each row's remainder goes to the next, so that rounding leaves the total right.
        let mut remainder = 0.0;
        Self::all(&self.value_type).visit(batch, |Row { source, sample, .. }, amount| {
            if !std::ptr::eq(source.column.profile, std::mem::replace(&mut last, source.column.profile)) {
                // Two times would make the sides of a level count as two readings.
                let time_unix_nano =
                    if self.is_of_level() { 0 } else { source.column.profile.time_unix_nano };
                let profiles =
                    vec![Profile { sample_type, time_unix_nano, ..self.emptied(source.column.profile) }];
                let scopes = vec![ScopeProfiles { scope: Scope::default(), profiles }];
                owners.push(ResourceProfiles { resource: source.column.resource.clone(), scopes });
            }
            let mut stack = source.dictionary.stack(sample.stack).to_vec();
            stack.extend(source.root.map(|root| {
                let function = Function { name: builder.string(root), ..Function::default() };
                let lines = [Line { function: builder.function(function), ..Line::default() }];
                builder.location(Location { lines: &lines, ..Location::default() })
            }));
            let value = base_scale.map_or(amount.value, |scale| {
                let exact = remainder - amount.value as f64 * scale;
                remainder = exact - exact.round();
                exact.round() as i64
            });
            let attributes: Vec<_> = sample.attributes.iter().copied().chain(label).collect();
            let sample = Sample {
                stack: builder.stack(&stack),
                link: sample.link,
                attributes: &attributes,
                values: &[value],
                timestamps: &[],
            };
            owners
                .last_mut()
                .into_iter()
                .for_each(|it| Arc::make_mut(&mut it.scopes[0].profiles[0].samples).push(sample));
        });
        *batch = Profiles { dictionary: Arc::new(builder.finish()), resources: owners };
    }
}
