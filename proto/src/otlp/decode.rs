use std::sync::Arc;

use profcol_model::{
    Attribute, AttributeIndex, Dictionary, LinkIndex, Profile, Profiles, ResourceProfiles, Samples,
    ScopeProfiles, StackIndex, StringIndex, Value, ValueType,
};

use super::common::{Inline, id};
use super::layout::{Layout, detect};
use super::{check, dictionary};
use crate::error::{DecodeError, Result};
use crate::limits::{Budget, check_expansion};
use crate::pprof::keys::COMMENT;
use crate::wire::{Field, Fields};

#[derive(Debug)]
pub struct Decoded {
    pub profiles: Profiles,
    pub layout: Layout,
    /// The wire types allowed two layouts, and the indices decided.
    pub was_ambiguous: bool,
}

/// Reads a request in whichever layout it has.
pub fn decode(request: &[u8]) -> Result<Decoded> {
    let (profiles, layout, was_ambiguous) = match detect(request)? {
        Some(layout) => (decode_as(request, layout)?, layout, false),
        None => match decode_as(request, Layout::V1_10) {
            Ok(profiles) if check::has_unique_sample_keys(&profiles) => (profiles, Layout::V1_10, true),
            _ => (decode_as(request, Layout::V1_9)?, Layout::V1_9, true),
        },
    };
    Ok(Decoded { profiles, layout, was_ambiguous })
}

/// Reads a request that is known to have the layout which [`super::encode`] writes.
pub fn decode_current(request: &[u8]) -> Result<Profiles> {
    decode_as(request, Layout::V1_10)
}

/// Reads what [`super::encode`] wrote. Merging can have taken it past the limits for a peer's request.
pub fn decode_trusted(request: &[u8]) -> Result<Profiles> {
    read(request, Layout::V1_10, Budget::unlimited())
}

fn decode_as(request: &[u8], layout: Layout) -> Result<Profiles> {
    let batch = read(request, layout, Budget::for_message(request))?;
    check_expansion(&batch)?;
    let batch = if check::starts_with_empty_entries(&batch.dictionary) { batch } else { batch.compacted() };
    Ok(batch.with_named_abort_frames())
}

fn read(request: &[u8], layout: Layout, mut budget: Budget) -> Result<Profiles> {
    let mut decoder = Decoder {
        dictionary: dictionary::decode(request, &mut budget)?,
        budget,
        layout,
        samples: Samples::default(),
    };
    let mut resources = Vec::new();
    let mut fields = Fields::new("ExportProfilesServiceRequest", request);
    while let Some(field) = fields.next()? {
        if field.number == 1 {
            resources.push(decoder.resource_profiles(field)?);
        }
    }
    let batch = Profiles { dictionary: Arc::new(decoder.dictionary), resources };
    check::indices(&batch)?;
    Ok(batch)
}

struct Decoder {
    dictionary: Dictionary,
    budget: Budget,
    layout: Layout,
    /// Those of the profile in hand. Copying them once is cheaper than growing new columns, and leaves no spare room.
    samples: Samples,
}

impl Decoder {
    fn inline(&mut self) -> Inline<'_> {
        Inline { strings: &self.dictionary.strings, budget: &mut self.budget }
    }

    fn resource_profiles(&mut self, field: Field<'_>) -> Result<ResourceProfiles> {
        self.budget.spend(size_of::<ResourceProfiles>())?;
        let (mut owner, mut fields) = (ResourceProfiles::default(), field.message("ResourceProfiles")?);
        while let Some(field) = fields.next()? {
            match field.number {
                1 => self.inline().resource(field, &mut owner.resource)?,
                2 => push_exact(&mut owner.scopes, self.scope_profiles(field)?),
                3 => owner.resource.schema_url = field.text()?.into(),
                _ => {}
            }
        }
        Ok(owner)
    }

    fn scope_profiles(&mut self, field: Field<'_>) -> Result<ScopeProfiles> {
        self.budget.spend(size_of::<ScopeProfiles>())?;
        let (mut scoped, mut fields) = (ScopeProfiles::default(), field.message("ScopeProfiles")?);
        while let Some(field) = fields.next()? {
            match field.number {
                1 => self.inline().scope(field, &mut scoped.scope)?,
                2 => push_exact(&mut scoped.profiles, self.profile(field)?),
                3 => scoped.scope.schema_url = field.text()?.into(),
                _ => {}
            }
        }
        Ok(scoped)
    }

    fn profile(&mut self, field: Field<'_>) -> Result<Profile> {
        self.budget.spend(size_of::<Profile>() + size_of::<Samples>())?;
        let (mut profile, mut comments) = (Profile::default(), Vec::new());
        self.samples.clear();
        let mut fields = field.message("Profile")?;
        while let Some(field) = fields.next()? {
            // 1.8 has comments in field 7, and all later fields one further on.
            let shift = u32::from(self.layout == Layout::V1_8 && field.number > 7);
            match field.number - shift {
                1 => profile.sample_type = value_type(field)?,
                2 => sample(field, self.layout, &mut self.samples)?,
                3 => profile.time_unix_nano = field.fixed64()?,
                4 => profile.duration_nano = field.unsigned()?,
                5 => profile.period_type = value_type(field)?,
                6 => profile.period = field.signed()?,
                7 if self.layout == Layout::V1_8 && shift == 0 => {
                    field.varints(|at| comments.push(at as u32))?
                }
                7 => profile.id = Some(id(field, "profile_id")?).filter(|id| *id != [0; 16]),
                8 => profile.dropped_attributes = field.index()?,
                9 => profile.original_format = field.text()?.into(),
                10 => profile.original_payload = field.bytes()?.into(),
                11 => field.varints(|index| profile.attributes.push((index as u32).into()))?,
                _ => {}
            }
        }
        if !comments.is_empty() {
            profile.attributes.push(self.comments(&comments)?);
        }
        Ok(Profile { samples: Arc::new(self.samples.clone()), ..profile })
    }

    /// Later layouts keep comments in an attribute.
    fn comments(&mut self, indices: &[u32]) -> Result<AttributeIndex> {
        let Dictionary { strings, attributes, .. } = &mut self.dictionary;
        let mut comments = Vec::new();
        for &index in indices {
            if index as usize >= strings.len() {
                return Err(DecodeError::Index { table: "string", index: index.into(), len: strings.len() });
            }
            self.budget.spend(size_of::<Value>() + strings.get(index as usize).len())?;
            comments.push(strings.get(index as usize).into());
        }
        let key = StringIndex(strings.len() as u32);
        strings.push(COMMENT);
        attributes.push(Attribute { key, value: Value::Array(comments), unit: StringIndex::UNSET });
        Ok(AttributeIndex(attributes.len() as u32 - 1))
    }
}

/// Most of these lists have one large item, and a `Vec` would make room for four.
fn push_exact<T>(list: &mut Vec<T>, item: T) {
    list.reserve_exact(usize::from(list.is_empty()));
    list.push(item);
}

fn value_type(field: Field<'_>) -> Result<ValueType> {
    let (mut value_type, mut fields) = (ValueType::default(), field.message("ValueType")?);
    while let Some(field) = fields.next()? {
        match field.number {
            1 => value_type.kind = field.index()?,
            2 => value_type.unit = field.index()?,
            _ => {}
        }
    }
    Ok(value_type)
}

#[inline]
fn sample(field: Field<'_>, layout: Layout, samples: &mut Samples) -> Result<()> {
    let (mut stack, mut link) = (StackIndex::UNSET, LinkIndex::UNSET);
    let mut fields = field.message("Sample")?;
    while let Some(field) = fields.next()? {
        match (field.number, layout == Layout::V1_10) {
            (1, _) => stack = field.index()?,
            (2, true) | (3, false) => field.varints(|at| samples.attributes.push_item((at as u32).into()))?,
            (3, true) | (4, false) => link = field.index()?,
            (4, true) | (2, false) => field.varints(|value| samples.values.push_item(value as i64))?,
            (5, _) => field.fixed64s(|time| samples.timestamps.push_item(time))?,
            _ => {}
        }
    }
    samples.stacks.push(stack);
    samples.links.push(link);
    samples.attributes.end_row();
    samples.values.end_row();
    samples.timestamps.end_row();
    Ok(())
}
