use std::sync::Arc;

use crate::{AttributeIndex, Attributes, Dictionary, Samples, StringIndex, keys};

/// A batch: what one OTLP export request holds. A clone shares the dictionary and the samples.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profiles {
    pub dictionary: Arc<Dictionary>,
    pub resources: Vec<ResourceProfiles>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResourceProfiles {
    pub resource: Resource,
    pub scopes: Vec<ScopeProfiles>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resource {
    pub attributes: Attributes,
    pub dropped_attributes: u32,
    pub entities: Vec<EntityRef>,
    pub schema_url: String,
    /// The `service.name` that exporters get if no processor has set one. It is never encoded.
    pub fallback_name: Option<String>,
    /// It tells a process from others that had its PID. It is never encoded either.
    #[doc(hidden)]
    pub process_start: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct EntityRef {
    pub schema_url: String,
    pub kind: String,
    pub id_keys: Vec<String>,
    pub description_keys: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScopeProfiles {
    pub scope: Scope,
    pub profiles: Vec<Profile>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope {
    pub name: String,
    pub version: String,
    pub attributes: Attributes,
    pub dropped_attributes: u32,
    pub schema_url: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ValueType {
    pub kind: StringIndex,
    pub unit: StringIndex,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub sample_type: ValueType,
    pub samples: Arc<Samples>,
    pub time_unix_nano: u64,
    pub duration_nano: u64,
    pub period_type: ValueType,
    pub period: i64,
    pub id: Option<[u8; 16]>,
    pub attributes: Vec<AttributeIndex>,
    pub dropped_attributes: u32,
    pub original_format: String,
    pub original_payload: Vec<u8>,
}

impl Profiles {
    /// Every profile, with the resource and scope it belongs to.
    pub fn iter(&self) -> impl Iterator<Item = (&Resource, &Scope, &Profile)> {
        self.resources.iter().flat_map(|owner| {
            owner.scopes.iter().flat_map(move |scoped| {
                scoped.profiles.iter().map(move |profile| (&owner.resource, &scoped.scope, profile))
            })
        })
    }

    #[doc(hidden)]
    pub fn has_fallback_names(&self) -> bool {
        self.resources.iter().any(|owner| owner.resource.fallback_name.is_some())
    }

    /// Undoes what another profcol's exporter has done, so that a gateway's processors see the name unset too.
    #[doc(hidden)]
    pub fn take_back_fallback_names(&mut self) {
        for ResourceProfiles { resource: Resource { attributes, fallback_name, .. }, .. } in
            &mut self.resources
        {
            let text = |key| attributes.get(key).and_then(|value| value.as_str());
            let Some(name) = text(keys::SERVICE_NAME) else { continue };
            let program = name.strip_prefix(keys::UNKNOWN_SERVICE).and_then(|rest| rest.strip_prefix(':'));
            if program.is_some() && text(keys::EXECUTABLE_NAME).is_some() {
                *fallback_name = Some(name.to_owned());
                attributes.retain(|key| key != keys::SERVICE_NAME);
            }
        }
    }

    #[doc(hidden)]
    pub fn apply_fallback_names(&mut self) {
        for ResourceProfiles { resource, .. } in &mut self.resources {
            if let Some(name) = resource.fallback_name.take()
                && resource.attributes.get(keys::SERVICE_NAME).is_none()
            {
                resource.attributes.set(keys::SERVICE_NAME, name);
            }
        }
    }

    /// The number of sample rows, which is what the collector counts as items.
    pub fn sample_count(&self) -> usize {
        self.iter().map(|(_, _, profile)| profile.samples.len()).sum()
    }

    pub fn heap_bytes(&self) -> usize {
        let resources = self.resources.iter().map(|owner| {
            let scopes =
                owner.scopes.iter().map(|s| size_of::<ScopeProfiles>() + s.scope.attributes.heap_bytes());
            size_of::<ResourceProfiles>() + owner.resource.attributes.heap_bytes() + scopes.sum::<usize>()
        });
        let profiles = self
            .iter()
            .map(|(_, _, p)| size_of::<Profile>() + p.samples.heap_bytes() + p.original_payload.len());
        self.dictionary.heap_bytes() + resources.sum::<usize>() + profiles.sum::<usize>()
    }
}
