use profcol_model::{
    Attributes, Dictionary, Link, Profile, Profiles, Resource, ResourceProfiles, Scope, Value, ValueType,
};

use crate::wire::Writer;

/// Attributes of resources and scopes are written inline, because Pyroscope reads no other form.
pub fn encode(batch: &Profiles) -> Vec<u8> {
    write(with_distinct_mappings(batch).as_ref().unwrap_or(batch))
}

/// Copies of one file, as containers have them, differ only in what is not encoded.
fn with_distinct_mappings(batch: &Profiles) -> Option<Profiles> {
    let mappings = &batch.dictionary.mappings;
    let mut seen = foldhash::HashSet::default();
    mappings
        .iter()
        .filter(|it| it.local_file.is_some())
        .find(|it| !seen.insert((it.start, it.limit, it.file_offset, it.filename, &it.attributes)))?;
    let mut copy = batch.clone();
    std::sync::Arc::make_mut(&mut copy.dictionary)
        .mappings
        .iter_mut()
        .for_each(|mapping| mapping.local_file = None);
    Some(copy.compacted())
}

fn write(batch: &Profiles) -> Vec<u8> {
    let mut writer = Writer(Vec::with_capacity(batch.heap_bytes() / 2));
    for owner in &batch.resources {
        writer.message(1, |writer| resource_profiles(writer, owner));
    }
    writer.message(2, |writer| dictionary(writer, &batch.dictionary));
    writer.0
}

fn resource_profiles(writer: &mut Writer, owner: &ResourceProfiles) {
    writer.message(1, |writer| resource(writer, &owner.resource));
    for scoped in &owner.scopes {
        writer.message(2, |writer| {
            writer.message(1, |writer| scope(writer, &scoped.scope));
            for each in &scoped.profiles {
                writer.message(2, |writer| profile(writer, each));
            }
            writer.bytes(3, &scoped.scope.schema_url);
        });
    }
    writer.bytes(3, &owner.resource.schema_url);
}

fn resource(writer: &mut Writer, resource: &Resource) {
    key_values(writer, 1, &resource.attributes);
    writer.number(2, resource.dropped_attributes);
    for entity in &resource.entities {
        writer.message(3, |writer| {
            writer.bytes(1, &entity.schema_url);
            writer.bytes(2, &entity.kind);
            entity.id_keys.iter().for_each(|key| writer.always_bytes(3, key));
            entity.description_keys.iter().for_each(|key| writer.always_bytes(4, key));
        });
    }
}

fn scope(writer: &mut Writer, scope: &Scope) {
    writer.bytes(1, &scope.name);
    writer.bytes(2, &scope.version);
    key_values(writer, 3, &scope.attributes);
    writer.number(4, scope.dropped_attributes);
}

fn key_values(writer: &mut Writer, field: u32, attributes: &Attributes) {
    for (key, value) in attributes.iter() {
        writer.message(field, |writer| {
            writer.bytes(1, key);
            writer.message(2, |writer| any_value(writer, value));
        });
    }
}

fn any_value(writer: &mut Writer, value: &Value) {
    match value {
        Value::Empty => {}
        Value::Str(text) => writer.always_bytes(1, text),
        Value::Bool(flag) => writer.always_number(2, u64::from(*flag)),
        Value::Int(number) => writer.always_number(3, *number as u64),
        Value::Double(number) => writer.always_fixed64(4, number.to_bits()),
        Value::Array(items) => writer.message(5, |writer| {
            items.iter().for_each(|item| writer.message(1, |writer| any_value(writer, item)));
        }),
        Value::Map(entries) => writer.message(6, |writer| key_values(writer, 1, entries)),
        Value::Bytes(bytes) => writer.always_bytes(7, bytes),
    }
}

fn value_type(writer: &mut Writer, field: u32, value_type: ValueType) {
    writer.message(field, |writer| {
        writer.number(1, value_type.kind);
        writer.number(2, value_type.unit);
    });
}

fn profile(writer: &mut Writer, profile: &Profile) {
    value_type(writer, 1, profile.sample_type);
    for sample in profile.samples.iter() {
        writer.message(2, |writer| {
            writer.number(1, sample.stack);
            writer.indices(2, sample.attributes);
            writer.number(3, sample.link);
            writer.packed(4, sample.values.iter().map(|value| *value as u64));
            writer.packed_fixed64(5, sample.timestamps);
        });
    }
    if profile.time_unix_nano != 0 {
        writer.always_fixed64(3, profile.time_unix_nano);
    }
    writer.number(4, profile.duration_nano);
    if profile.period_type != ValueType::default() {
        value_type(writer, 5, profile.period_type);
    }
    writer.signed(6, profile.period);
    profile.id.iter().for_each(|id| writer.bytes(7, id));
    writer.number(8, profile.dropped_attributes);
    writer.bytes(9, &profile.original_format);
    writer.bytes(10, &profile.original_payload);
    writer.indices(11, &profile.attributes);
}

fn dictionary(writer: &mut Writer, dictionary: &Dictionary) {
    for mapping in &dictionary.mappings {
        writer.message(1, |writer| {
            writer.number(1, mapping.start);
            writer.number(2, mapping.limit);
            writer.number(3, mapping.file_offset);
            writer.number(4, mapping.filename);
            writer.indices(5, &mapping.attributes);
        });
    }
    for location in dictionary.locations() {
        writer.message(2, |writer| {
            writer.number(1, location.mapping);
            writer.number(2, location.address);
            for line in location.lines {
                writer.message(3, |writer| {
                    writer.number(1, line.function);
                    writer.signed(2, line.line);
                    writer.signed(3, line.column);
                });
            }
            writer.indices(4, location.attributes);
        });
    }
    for function in &dictionary.functions {
        writer.message(3, |writer| {
            writer.number(1, function.name);
            writer.number(2, function.system_name);
            writer.number(3, function.filename);
            writer.signed(4, function.start_line);
        });
    }
    for link in &dictionary.links {
        writer.message(4, |writer| {
            // Checkers of the format want the empty entry without ids, not with ids of zeros.
            if *link != Link::default() {
                writer.bytes(1, link.trace_id);
                writer.bytes(2, link.span_id);
            }
        });
    }
    dictionary.strings.iter().for_each(|text| writer.always_bytes(5, text));
    for attribute in &dictionary.attributes {
        writer.message(6, |writer| {
            writer.number(1, attribute.key);
            if attribute.value != Value::Empty {
                writer.message(2, |writer| any_value(writer, &attribute.value));
            }
            writer.number(3, attribute.unit);
        });
    }
    dictionary.stacks.rows().for_each(|stack| writer.message(7, |writer| writer.indices(1, stack)));
}
