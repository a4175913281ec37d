//! The one place where a peer's indices are checked.

use profcol_model::{Attribute, AttributeIndex, Dictionary, Function, Link, Location, Mapping, Profiles};

use crate::error::{DecodeError, Result};

fn within<I: Into<u64>>(
    table: &'static str,
    len: usize,
    indices: impl Iterator<Item = I> + Clone,
) -> Result<()> {
    let (numbers, limit) = (indices.map(|index| index.into() as u32), u32::try_from(len).unwrap_or(u32::MAX));
    // Without an early end, the compiler checks many at a time.
    if numbers.clone().fold(0, |beyond, index| beyond | u32::from(index >= limit)) == 0 {
        return Ok(());
    }
    Err(DecodeError::Index { table, index: (numbers.max().unwrap_or(0) as i32).into(), len })
}

pub(super) fn indices(batch: &Profiles) -> Result<()> {
    let d = &*batch.dictionary;
    let attributes = |list: &[AttributeIndex]| within("attribute", d.attributes.len(), list.iter().copied());
    let strings = d.strings.len();
    within("string", strings, d.mappings.iter().map(|mapping| mapping.filename))?;
    within("string", strings, d.functions.iter().flat_map(|f| [f.name, f.system_name, f.filename]))?;
    within("string", strings, d.attributes.iter().flat_map(|attribute| [attribute.key, attribute.unit]))?;
    within("mapping", d.mappings.len(), d.location_addresses.iter().map(|(mapping, _)| *mapping))?;
    within("function", d.functions.len(), d.location_lines.items().iter().map(|line| line.function))?;
    within("location", d.location_addresses.len(), d.stacks.items().iter().copied())?;
    attributes(d.location_attributes.items())?;
    d.mappings.iter().try_for_each(|mapping| attributes(&mapping.attributes))?;
    for (_, _, profile) in batch.iter() {
        let types = [profile.sample_type, profile.period_type];
        within("string", strings, types.iter().flat_map(|each| [each.kind, each.unit]))?;
        within("stack", d.stacks.len(), profile.samples.stacks.iter().copied())?;
        within("link", d.links.len(), profile.samples.links.iter().copied())?;
        attributes(profile.samples.attributes.items())?;
        attributes(&profile.attributes)?;
    }
    Ok(())
}

/// Whether no sample has two attributes of one key. Needs indices that are in range.
pub(super) fn has_unique_sample_keys(batch: &Profiles) -> bool {
    let mut keys = Vec::new();
    batch.iter().flat_map(|(_, _, profile)| profile.samples.attributes.rows()).all(|attributes| {
        keys.clear();
        keys.extend(attributes.iter().map(|index| batch.dictionary.attribute(*index).key));
        keys.sort_unstable();
        keys.windows(2).all(|pair| pair[0] != pair[1])
    })
}

/// Some senders put a real entry at index 0.
pub(super) fn starts_with_empty_entries(d: &Dictionary) -> bool {
    d.strings.get(0).is_empty()
        && d.mappings[0] == Mapping::default()
        && d.functions[0] == Function::default()
        && d.links[0] == Link::default()
        && d.attributes[0] == Attribute::default()
        && d.stacks.row(0).is_empty()
        && d.location(0.into()) == Location::default()
}
