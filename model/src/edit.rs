//! Changing samples and attributes, which live in the dictionary.

use std::sync::Arc;

use foldhash::HashMap;

use crate::{
    AttributeIndex, Attributes, Dictionary, DictionaryBuilder, Profile, Profiles, Resource, Sample, Samples,
    Scope,
};

impl Dictionary {
    /// A copy of the listed attributes, to edit.
    pub fn inline(&self, listed: &[AttributeIndex]) -> Attributes {
        Attributes(self.entries(listed).map(|(key, value)| (key.to_owned(), value.clone())).collect())
    }
}

impl DictionaryBuilder {
    /// Lists attributes that were made from `before`. A key that stays keeps its unit.
    pub fn list(&mut self, edited: Attributes, before: &[AttributeIndex]) -> Vec<AttributeIndex> {
        let with_unit =
            before.iter().map(|index| self.dictionary().attribute(*index)).filter(|old| old.unit.is_set());
        let text = |index| self.dictionary().string(index).to_owned();
        let units: HashMap<_, _> = with_unit.map(|old| (text(old.key), text(old.unit))).collect();
        let unit = |key: &str| units.get(key).map_or("", String::as_str);
        edited.0.into_iter().map(|(key, value)| self.attribute_with_unit(&key, value, unit(&key))).collect()
    }

    /// Calls `edit` once for each distinct set of sample attributes. Its samples are dropped if that gives false.
    pub fn edit_sample_attributes(
        &mut self,
        profile: &mut Profile,
        mut edit: impl FnMut(&mut Attributes) -> bool,
    ) {
        let (mut edited, mut samples) = (HashMap::default(), Samples::default());
        for sample in profile.samples.iter() {
            let listed = edited.entry(sample.attributes).or_insert_with(|| {
                let mut attributes = self.dictionary().inline(sample.attributes);
                edit(&mut attributes).then(|| self.list(attributes, sample.attributes))
            });
            if let Some(attributes) = listed {
                samples.push(Sample { attributes, ..sample });
            }
        }
        profile.samples = Arc::new(samples);
    }
}

impl Profiles {
    /// Calls `edit` on each profile. Afterwards nothing that it removed is left anywhere: not in the
    /// dictionary, and not in an original payload. Profiles without samples go too.
    pub fn edit_profiles(
        &mut self,
        mut edit: impl FnMut(&mut Resource, &mut Scope, &mut Profile, &mut DictionaryBuilder),
    ) {
        let mut dictionary =
            DictionaryBuilder::from(Arc::unwrap_or_clone(std::mem::take(&mut self.dictionary)));
        for owner in &mut self.resources {
            for scoped in &mut owner.scopes {
                for profile in &mut scoped.profiles {
                    edit(&mut owner.resource, &mut scoped.scope, profile, &mut dictionary);
                    (profile.original_format, profile.original_payload) = Default::default();
                }
                scoped.drop_empty_profiles();
            }
        }
        self.dictionary = Arc::new(dictionary.finish());
        *self = self.compacted();
    }
}
