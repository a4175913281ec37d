//! Merging, splitting and dropping unused entries are one operation: import into a fresh dictionary.

use std::sync::Arc;

use foldhash::HashMap;

use crate::{
    AttributeIndex, Dictionary, DictionaryBuilder, Function, FunctionIndex, Line, LinkIndex, Location,
    LocationIndex, Mapping, MappingIndex, Profile, Profiles, Resource, ResourceProfiles, Sample, Samples,
    ScopeProfiles, StackIndex, StringIndex, ValueType,
};

/// Copies entries from one dictionary to another as they are asked for, each at most once.
pub struct Importer<'a> {
    from: &'a Dictionary,
    into: &'a mut DictionaryBuilder,
    strings: Vec<Option<StringIndex>>,
    mappings: Vec<Option<MappingIndex>>,
    functions: Vec<Option<FunctionIndex>>,
    attributes: Vec<Option<AttributeIndex>>,
    locations: Vec<Option<LocationIndex>>,
    stacks: Vec<Option<StackIndex>>,
}

macro_rules! once {
    ($memo:expr, $index:expr, $import:expr) => {
        match $memo[$index.position()] {
            Some(imported) => imported,
            None => {
                let imported = $import;
                $memo[$index.position()] = Some(imported);
                imported
            }
        }
    };
}

impl<'a> Importer<'a> {
    pub fn new(from: &'a Dictionary, into: &'a mut DictionaryBuilder) -> Self {
        Self {
            from,
            into,
            strings: vec![None; from.strings.len()],
            mappings: vec![None; from.mappings.len()],
            functions: vec![None; from.functions.len()],
            attributes: vec![None; from.attributes.len()],
            locations: vec![None; from.location_addresses.len()],
            stacks: vec![None; from.stacks.len()],
        }
    }

    fn string(&mut self, index: StringIndex) -> StringIndex {
        once!(self.strings, index, self.into.string(self.from.string(index)))
    }

    fn attribute(&mut self, index: AttributeIndex) -> AttributeIndex {
        once!(self.attributes, index, {
            let attribute = self.from.attribute(index);
            let (key, unit) = (self.from.string(attribute.key), self.from.string(attribute.unit));
            self.into.attribute_with_unit(key, attribute.value.clone(), unit)
        })
    }

    fn attribute_list(&mut self, indices: &[AttributeIndex]) -> Vec<AttributeIndex> {
        indices.iter().map(|index| self.attribute(*index)).collect()
    }

    fn mapping(&mut self, index: MappingIndex) -> MappingIndex {
        once!(self.mappings, index, {
            let old = self.from.mapping(index);
            let (filename, attributes) = (self.string(old.filename), self.attribute_list(&old.attributes));
            self.into.mapping(Mapping { filename, attributes, ..*old })
        })
    }

    fn function(&mut self, index: FunctionIndex) -> FunctionIndex {
        once!(self.functions, index, {
            let old = self.from.function(index);
            let function = Function {
                name: self.string(old.name),
                system_name: self.string(old.system_name),
                filename: self.string(old.filename),
                start_line: old.start_line,
            };
            self.into.function(function)
        })
    }

    fn location(&mut self, index: LocationIndex) -> LocationIndex {
        once!(self.locations, index, {
            let old = self.from.location(index);
            let lines: Vec<_> = old
                .lines
                .iter()
                .map(|line| Line { function: self.function(line.function), ..*line })
                .collect();
            let (mapping, attributes) = (self.mapping(old.mapping), self.attribute_list(old.attributes));
            self.into.location(Location {
                mapping,
                address: old.address,
                lines: &lines,
                attributes: &attributes,
            })
        })
    }

    fn stack(&mut self, index: StackIndex) -> StackIndex {
        once!(self.stacks, index, {
            let locations: Vec<_> =
                self.from.stack(index).iter().map(|location| self.location(*location)).collect();
            self.into.stack(&locations)
        })
    }

    fn link(&mut self, index: LinkIndex) -> LinkIndex {
        if index.is_set() { self.into.link(*self.from.link(index)) } else { index }
    }

    fn value_type(&mut self, old: ValueType) -> ValueType {
        ValueType { kind: self.string(old.kind), unit: self.string(old.unit) }
    }

    /// Imports `profile` with `samples` in place of its own.
    pub fn profile<'s>(&mut self, profile: &Profile, samples: impl Iterator<Item = Sample<'s>>) -> Profile {
        let mut imported = Samples::default();
        let mut attributes = Vec::new();
        for sample in samples {
            attributes.clear();
            attributes.extend(sample.attributes.iter().map(|index| self.attribute(*index)));
            let (stack, link) = (self.stack(sample.stack), self.link(sample.link));
            imported.push(Sample { stack, link, attributes: &attributes, ..sample });
        }
        Profile {
            sample_type: self.value_type(profile.sample_type),
            period_type: self.value_type(profile.period_type),
            attributes: self.attribute_list(&profile.attributes),
            samples: Arc::new(imported),
            ..profile.clone()
        }
    }
}

/// Joins batches under one dictionary that holds only what they use. Equal resources become one.
#[derive(Default)]
pub struct Merger {
    dictionary: DictionaryBuilder,
    resources: Vec<ResourceProfiles>,
    positions: HashMap<Resource, usize>,
}

impl Merger {
    pub fn add(&mut self, batch: &Profiles) {
        let mut importer = Importer::new(&batch.dictionary, &mut self.dictionary);
        for owner in &batch.resources {
            let mut found = None;
            for scoped in owner.scopes.iter().filter(|scoped| !scoped.profiles.is_empty()) {
                let position = *found.get_or_insert_with(|| {
                    *self.positions.entry(owner.resource.clone()).or_insert_with(|| {
                        let resource = owner.resource.clone();
                        self.resources.push(ResourceProfiles { resource, scopes: Vec::new() });
                        self.resources.len() - 1
                    })
                });
                let scopes = &mut self.resources[position].scopes;
                let profiles = scoped.profiles.iter().map(|p| importer.profile(p, p.samples.iter()));
                match scopes.last_mut().filter(|last| last.scope == scoped.scope && !last.is_table()) {
                    Some(last) => last.profiles.extend(profiles),
                    None => scopes
                        .push(ScopeProfiles { scope: scoped.scope.clone(), profiles: profiles.collect() }),
                }
            }
        }
    }

    pub fn finish(self) -> Profiles {
        Profiles { dictionary: Arc::new(self.dictionary.finish()), resources: self.resources }
    }
}
