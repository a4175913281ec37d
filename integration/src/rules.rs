//! The rules that OTLP sets for a profiles request, those that it only recommends included.

use std::collections::{BTreeSet, HashSet};

use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest as Request;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value::Value};
use opentelemetry_proto::tonic::profiles::v1development::{Profile, ProfilesDictionary};
use prost::Message;

/// The indices into each table that something refers to.
#[derive(Default)]
struct Used {
    strings: BTreeSet<i32>,
    attributes: BTreeSet<i32>,
    stacks: BTreeSet<i32>,
    links: BTreeSet<i32>,
}

impl Used {
    fn attribute_list(&mut self, indices: &[i32], dictionary: &ProfilesDictionary) {
        let keys: HashSet<_> =
            indices.iter().map(|index| dictionary.attribute_table[*index as usize].key_strindex).collect();
        assert_eq!(keys.len(), indices.len(), "a key is repeated in one attribute list");
        self.attributes.extend(indices);
    }

    fn inline(&mut self, entries: &[KeyValue]) {
        for entry in entries {
            self.strings.insert(entry.key_strindex);
            entry.value.iter().for_each(|value| self.value(value));
        }
    }

    fn value(&mut self, value: &AnyValue) {
        match &value.value {
            Some(Value::StringValueStrindex(index)) => drop(self.strings.insert(*index)),
            Some(Value::ArrayValue(array)) => array.values.iter().for_each(|item| self.value(item)),
            Some(Value::KvlistValue(map)) => self.inline(&map.values),
            _ => {}
        }
    }

    fn profile(&mut self, profile: &Profile, dictionary: &ProfilesDictionary) {
        for value_type in profile.sample_type.iter().chain(&profile.period_type) {
            self.strings.extend([value_type.type_strindex, value_type.unit_strindex]);
        }
        self.attribute_list(&profile.attribute_indices, dictionary);
        let window = profile.time_unix_nano..profile.time_unix_nano + profile.duration_nano;
        let mut shapes = HashSet::new();
        for sample in &profile.samples {
            let (values, times) = (sample.values.len(), &sample.timestamps_unix_nano);
            assert!(times.iter().all(|time| window.contains(time)), "a timestamp is outside its profile");
            assert!(
                matches!((values, times.len()), (0, 1..) | (1, 0)) || (values > 0 && values == times.len()),
                "{sample:?}"
            );
            shapes.insert((values > 0, times.is_empty()));
            self.attribute_list(&sample.attribute_indices, dictionary);
            self.stacks.insert(sample.stack_index);
            self.links.insert(sample.link_index);
        }
        assert!(shapes.len() <= 1, "the samples of one profile have different shapes");
    }
}

fn check_table<T: Message + Default + PartialEq>(name: &str, table: &[T], mut used: BTreeSet<i32>) {
    assert!(table.first() == Some(&T::default()), "the {name} table does not start with its zero value");
    used.insert(0);
    assert!(used.into_iter().eq(0..table.len() as i32), "a {name} is unused, or an index is out of range");
    let distinct: HashSet<_> = table.iter().map(Message::encode_to_vec).collect();
    assert_eq!(distinct.len(), table.len(), "the {name} table has duplicates");
}

pub fn check(request: &Request) {
    let Some(dictionary) = request.dictionary.as_ref().filter(|_| !request.resource_profiles.is_empty())
    else {
        return assert!(request.resource_profiles.is_empty(), "there is no dictionary");
    };
    let mut used = Used::default();
    for owner in &request.resource_profiles {
        owner.resource.iter().for_each(|resource| used.inline(&resource.attributes));
        assert!(!owner.scope_profiles.is_empty(), "a resource has no scope");
        for scoped in &owner.scope_profiles {
            scoped.scope.iter().for_each(|scope| used.inline(&scope.attributes));
            assert!(!scoped.profiles.is_empty(), "a scope has no profile");
            scoped.profiles.iter().for_each(|profile| used.profile(profile, dictionary));
        }
    }
    let ProfilesDictionary { mapping_table, location_table, function_table, link_table, .. } = dictionary;
    for mapping in mapping_table {
        assert!(
            mapping.memory_start < mapping.memory_limit
                || (mapping.memory_start, mapping.memory_limit) == (0, 0)
        );
        used.strings.insert(mapping.filename_strindex);
        used.attribute_list(&mapping.attribute_indices, dictionary);
    }
    location_table.iter().for_each(|location| used.attribute_list(&location.attribute_indices, dictionary));
    let lines = || location_table.iter().flat_map(|location| &location.lines);
    assert!(lines().all(|line| line.line >= 0 && line.column >= 0));
    for function in function_table {
        used.strings.extend([
            function.name_strindex,
            function.system_name_strindex,
            function.filename_strindex,
        ]);
    }
    for attribute in &dictionary.attribute_table {
        used.strings.extend([attribute.key_strindex, attribute.unit_strindex]);
        attribute.value.iter().for_each(|value| used.value(value));
    }
    assert!(link_table.iter().skip(1).all(|link| (link.trace_id.len(), link.span_id.len()) == (16, 8)));

    let locations = dictionary.stack_table.iter().flat_map(|stack| stack.location_indices.iter().copied());
    check_table("stack", &dictionary.stack_table, used.stacks);
    check_table("location", location_table, locations.collect());
    check_table(
        "mapping",
        mapping_table,
        location_table.iter().map(|location| location.mapping_index).collect(),
    );
    check_table("function", function_table, lines().map(|line| line.function_index).collect());
    check_table("link", link_table, used.links);
    // Go writes an empty message where there is no value.
    let mut attributes = dictionary.attribute_table.clone();
    attributes.iter_mut().for_each(|attribute| drop(attribute.value.take_if(|value| value.value.is_none())));
    check_table("attribute", &attributes, used.attributes);
    check_table("string", &dictionary.string_table, used.strings);
}
