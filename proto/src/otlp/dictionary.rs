//! Decodes `ProfilesDictionary`. Its indices are checked afterwards.

use profcol_model::{Attribute, Dictionary, Function, Line, Link, Location, Mapping, MappingIndex, Strings};

use super::common::{Inline, id};
use crate::error::Result;
use crate::limits::Budget;
use crate::wire::{Field, Fields};

pub(super) fn decode(request: &[u8], budget: &mut Budget) -> Result<Dictionary> {
    let mut dictionary = Dictionary::without_entries();
    // Values can refer to strings that come later.
    let (mut attributes, mut strings) = (Vec::new(), Vec::new());
    let mut parts = Fields::new("ExportProfilesServiceRequest", request);
    while let Some(part) = parts.next()? {
        if part.number != 2 {
            continue;
        }
        let mut fields = part.message("ProfilesDictionary")?;
        reserve(fields, &mut dictionary, &mut strings)?;
        while let Some(field) = fields.next()? {
            match field.number {
                1 => {
                    budget.spend(size_of::<Mapping>())?;
                    dictionary.mappings.push(mapping(field)?);
                }
                2 => location(field, &mut dictionary)?,
                3 => dictionary.functions.push(function(field)?),
                4 => dictionary.links.push(link(field)?),
                5 => {
                    budget.spend(size_of::<&[u8]>())?;
                    strings.push(field.bytes()?);
                }
                6 => {
                    budget.spend(size_of::<Attribute>() + size_of::<Field<'_>>())?;
                    attributes.push(field);
                }
                7 => stack(field, &mut dictionary)?,
                _ => {}
            }
        }
    }
    dictionary.strings = Strings::from_bytes(if strings.is_empty() { &[&[]] } else { &strings });
    let mut inline = Inline { strings: &dictionary.strings, budget };
    dictionary.attributes =
        attributes.into_iter().map(|field| attribute(field, &mut inline)).collect::<Result<_>>()?;
    fill_empty_tables(&mut dictionary);
    Ok(dictionary)
}

/// Counting the entries costs less than growing the tables.
fn reserve(mut fields: Fields<'_>, dictionary: &mut Dictionary, strings: &mut Vec<&[u8]>) -> Result<()> {
    let (mut counts, mut stack_bytes) = ([0; 8], 0);
    while let Some(field) = fields.next()? {
        counts[(field.number as usize).min(8) % 8] += 1;
        stack_bytes += if field.number == 7 { field.bytes()?.len() } else { 0 };
    }
    let [_, _, locations, functions, _, texts, _, stacks] = counts;
    dictionary.location_addresses.reserve(locations);
    dictionary.location_lines.reserve(locations, 0);
    dictionary.location_attributes.reserve(locations, locations);
    dictionary.functions.reserve(functions);
    strings.reserve(texts);
    // Most indices take two bytes.
    dictionary.stacks.reserve(stacks, stack_bytes / 2);
    Ok(())
}

/// Senders leave out tables that they do not use, though index 0 must exist in each.
fn fill_empty_tables(dictionary: &mut Dictionary) {
    fn fill<T: Default>(table: &mut Vec<T>) {
        table.resize_with(table.len().max(1), T::default);
    }
    fill(&mut dictionary.mappings);
    fill(&mut dictionary.functions);
    fill(&mut dictionary.links);
    fill(&mut dictionary.attributes);
    if dictionary.location_addresses.is_empty() {
        dictionary.push_location(Location::default());
    }
    if dictionary.stacks.is_empty() {
        dictionary.stacks.end_row();
    }
}

fn mapping(field: Field<'_>) -> Result<Mapping> {
    let (mut mapping, mut fields) = (Mapping::default(), field.message("Mapping")?);
    while let Some(field) = fields.next()? {
        match field.number {
            1 => mapping.start = field.unsigned()?,
            2 => mapping.limit = field.unsigned()?,
            3 => mapping.file_offset = field.unsigned()?,
            4 => mapping.filename = field.index()?,
            5 => field.varints(|index| mapping.attributes.push((index as u32).into()))?,
            _ => {}
        }
    }
    Ok(mapping)
}

fn location(field: Field<'_>, dictionary: &mut Dictionary) -> Result<()> {
    let (mut mapping, mut address) = (MappingIndex::UNSET, 0);
    let mut fields = field.message("Location")?;
    while let Some(field) = fields.next()? {
        match field.number {
            1 => mapping = field.index()?,
            2 => address = field.unsigned()?,
            3 => dictionary.location_lines.push_item(line(field)?),
            4 => field.varints(|index| dictionary.location_attributes.push_item((index as u32).into()))?,
            _ => {}
        }
    }
    dictionary.location_addresses.push((mapping, address));
    dictionary.location_lines.end_row();
    dictionary.location_attributes.end_row();
    Ok(())
}

fn line(field: Field<'_>) -> Result<Line> {
    let (mut line, mut fields) = (Line::default(), field.message("Line")?);
    while let Some(field) = fields.next()? {
        match field.number {
            1 => line.function = field.index()?,
            2 => line.line = field.signed()?,
            3 => line.column = field.signed()?,
            _ => {}
        }
    }
    Ok(line)
}

fn function(field: Field<'_>) -> Result<Function> {
    let (mut function, mut fields) = (Function::default(), field.message("Function")?);
    while let Some(field) = fields.next()? {
        match field.number {
            1 => function.name = field.index()?,
            2 => function.system_name = field.index()?,
            3 => function.filename = field.index()?,
            4 => function.start_line = field.signed()?,
            _ => {}
        }
    }
    Ok(function)
}

fn link(field: Field<'_>) -> Result<Link> {
    let (mut link, mut fields) = (Link::default(), field.message("Link")?);
    while let Some(field) = fields.next()? {
        match field.number {
            1 => link.trace_id = id(field, "a link's trace_id")?,
            2 => link.span_id = id(field, "a link's span_id")?,
            _ => {}
        }
    }
    Ok(link)
}

fn attribute(field: Field<'_>, inline: &mut Inline<'_>) -> Result<Attribute> {
    let (mut attribute, mut fields) = (Attribute::default(), field.message("KeyValueAndUnit")?);
    while let Some(field) = fields.next()? {
        match field.number {
            1 => attribute.key = field.index()?,
            2 => attribute.value = inline.value(field, 0)?,
            3 => attribute.unit = field.index()?,
            _ => {}
        }
    }
    Ok(attribute)
}

fn stack(field: Field<'_>, dictionary: &mut Dictionary) -> Result<()> {
    let mut fields = field.message("Stack")?;
    while let Some(field) = fields.next()? {
        if field.number == 1 {
            field.varints(|index| dictionary.stacks.push_item((index as u32).into()))?;
        }
    }
    dictionary.stacks.end_row();
    Ok(())
}
