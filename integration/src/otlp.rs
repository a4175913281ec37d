//! Reads OTLP profiles with the OpenTelemetry project's own structs, which share no code with profcol's.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest as Request;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value::Value};
use opentelemetry_proto::tonic::profiles::v1development::{Location, ProfilesDictionary, ValueType};
use prost::Message;

type Attributes = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frame {
    /// Empty where there is none.
    pub name: String,
    pub system_name: String,
    pub file: String,
    pub line: i64,
    pub mapping: String,
    pub address: u64,
    /// The location's and the mapping's.
    pub attributes: Attributes,
}

/// A sample row with everything that it refers to.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sample {
    pub resource: Arc<Attributes>,
    /// The scope's name and attributes, and the profile's fields and attributes.
    pub profile: Arc<Attributes>,
    pub attributes: Attributes,
    /// From the root to the leaf.
    pub frames: Vec<Frame>,
    pub values: Vec<i64>,
    pub timestamps: Vec<u64>,
    /// The trace and span id, in hex.
    pub link: Option<(String, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recording {
    pub samples: Vec<Sample>,
}

impl Frame {
    pub fn kind(&self) -> &str {
        self.attributes.get("profile.frame.type").map_or("", String::as_str)
    }

    fn is_in_libc(&self) -> bool {
        ["libc.so", "ld-musl"].iter().any(|name| self.mapping.starts_with(name))
    }
}

impl Sample {
    pub fn weight(&self) -> i64 {
        if self.values.is_empty() { self.timestamps.len() as i64 } else { self.values.iter().sum() }
    }

    pub fn is_complete(&self) -> bool {
        self.frames.first().is_some_and(|root| !root.name.starts_with("[incomplete: "))
    }

    pub fn has(&self, function: &str) -> bool {
        self.frames.iter().any(|frame| frame.name == function)
    }

    pub fn executable(&self) -> &str {
        self.resource.get("process.executable.name").map_or("", String::as_str)
    }

    /// The names from the root, each followed by `;`. Frames in a row in libc, whose inner names depend on
    /// what is installed, give one `libc`. A frame without a name gives its mapping.
    pub fn chain(&self) -> String {
        let mut frames: Vec<_> = self.frames.iter().collect();
        frames.dedup_by(|a, b| a.is_in_libc() && b.is_in_libc());
        let name = |frame: &Frame| match &*frame.name {
            _ if frame.is_in_libc() => "libc;".to_owned(),
            "" => format!("{};", frame.mapping),
            name => format!("{name};"),
        };
        frames.into_iter().map(name).collect()
    }
}

impl Recording {
    /// Fails the test if a request breaks a rule of the dictionary.
    pub fn from_requests<'a>(requests: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut recording = Self::default();
        for bytes in requests {
            let request = Request::decode(bytes).expect("an OTLP export request");
            crate::rules::check(&request);
            recording.add(&request);
        }
        recording
    }

    /// Reads what a `file` exporter wrote with `format: proto`.
    pub fn from_records(file: &[u8]) -> Self {
        Self::from_records_keeping(file, |_| true)
    }

    /// A frame takes about a kilobyte here, so a long recording cannot keep them all.
    pub fn from_records_keeping(mut file: &[u8], is_kept: impl Fn(&Frame) -> bool) -> Self {
        let mut samples = Vec::new();
        while let Some((length, rest)) = file.split_first_chunk() {
            let record;
            (record, file) = rest.split_at(u32::from_be_bytes(*length) as usize);
            for mut sample in Self::from_requests([record]).samples {
                sample.frames.retain(&is_kept);
                sample.frames.shrink_to_fit();
                samples.push(sample);
            }
        }
        Self { samples }
    }

    fn add(&mut self, request: &Request) {
        let Some(dictionary) = request.dictionary.as_ref().map(Dictionary) else { return };
        for owner in &request.resource_profiles {
            let resource =
                Arc::new(dictionary.inline(owner.resource.iter().flat_map(|resource| &resource.attributes)));
            for (scope, profile) in
                owner.scope_profiles.iter().flat_map(|s| s.profiles.iter().map(move |p| (&s.scope, p)))
            {
                let mut about = dictionary.inline(scope.iter().flat_map(|scope| &scope.attributes));
                about.extend(dictionary.listed(&profile.attribute_indices));
                about.extend(
                    [
                        ("scope", scope.as_ref().map(|scope| scope.name.clone()).unwrap_or_default()),
                        ("type", dictionary.value_type(profile.sample_type)),
                        ("period_type", dictionary.value_type(profile.period_type)),
                        ("period", profile.period.to_string()),
                        ("time", profile.time_unix_nano.to_string()),
                        ("duration", profile.duration_nano.to_string()),
                        ("id", hex::encode(&profile.profile_id)),
                    ]
                    .map(|(key, value)| (key.to_owned(), value)),
                );
                let about = Arc::new(about);
                self.samples.extend(profile.samples.iter().map(|sample| {
                    let locations = &dictionary.0.stack_table[sample.stack_index as usize].location_indices;
                    let locations =
                        locations.iter().map(|index| &dictionary.0.location_table[*index as usize]);
                    let link = &dictionary.0.link_table[sample.link_index as usize];
                    Sample {
                        resource: resource.clone(),
                        profile: about.clone(),
                        attributes: dictionary.listed(&sample.attribute_indices),
                        frames: locations.flat_map(|location| dictionary.frames(location)).rev().collect(),
                        values: sample.values.clone(),
                        timestamps: sample.timestamps_unix_nano.clone(),
                        link: (sample.link_index != 0)
                            .then(|| (hex::encode(&link.trace_id), hex::encode(&link.span_id))),
                    }
                }));
            }
        }
    }

    pub fn only(&self, wanted: impl Fn(&Sample) -> bool) -> Self {
        Self { samples: self.samples.iter().filter(|sample| wanted(sample)).cloned().collect() }
    }

    /// The ticks whose timestamps lie in `times`.
    pub fn during(&self, times: Range<u64>) -> Self {
        let mut part = self.clone();
        for sample in &mut part.samples {
            sample.timestamps.retain(|time| times.contains(time));
            sample.values.clear();
        }
        part.samples.retain(|sample| !sample.timestamps.is_empty());
        part
    }

    /// Leaves out the stacks of starting, loading and exiting, which take a while on an emulated processor.
    pub fn without_start_and_exit(&self) -> Self {
        self.only(|sample| {
            let root = &sample.frames[0];
            !(root.kind() == "kernel"
                || root.mapping.starts_with("ld-linux")
                || sample.executable() == "nice"
                || sample.has("print_cpu_seconds"))
        })
    }

    pub fn total(&self) -> i64 {
        self.weight(|_| true)
    }

    pub fn weight(&self, counts: impl Fn(&Sample) -> bool) -> i64 {
        self.samples.iter().filter(|sample| counts(sample)).map(Sample::weight).sum()
    }

    /// Fails, and shows the others, unless `holds` for `share` of a fair number of samples.
    #[track_caller]
    pub fn assert_share(&self, share: f64, holds: impl Fn(&Sample) -> bool) {
        let mut others: BTreeMap<String, i64> = BTreeMap::new();
        for sample in self.samples.iter().filter(|sample| !holds(sample)) {
            *others.entry(sample.chain()).or_default() += sample.weight();
        }
        let (total, failing) = (self.total(), others.values().sum::<i64>());
        let mut worst: Vec<_> = others.iter().map(|(chain, weight)| (-weight, both_ends(chain))).collect();
        worst.sort_unstable();
        worst.truncate(4);
        let allowed = ((1.0 - share) * total as f64) as i64;
        assert!(total >= 30, "there are only {total} samples");
        // A check that passes narrowly is the next to fail.
        if 4 * failing > allowed || total < 45 {
            let check = std::panic::Location::caller();
            println!("{check}: {failing} of {total} differ, and {allowed} may: {worst:?}");
        }
        assert!(
            failing <= allowed,
            "{failing} of {total} samples differ: {worst:?}\nThe first is of {:?}",
            self.samples.iter().find(|sample| !holds(sample)).map(|sample| &sample.resource)
        );
    }
}

/// The root says why a stack is incomplete, and the leaf what it was doing.
fn both_ends(chain: &str) -> String {
    match [100, chain.len().saturating_sub(500)].map(|at| chain.floor_char_boundary(at)) {
        [head, tail] if head < tail => format!("{}…{}", &chain[..head], &chain[tail..]),
        _ => chain.to_owned(),
    }
}

struct Dictionary<'a>(&'a ProfilesDictionary);

impl Dictionary<'_> {
    fn string(&self, index: i32) -> String {
        self.0.string_table[index as usize].clone()
    }

    fn value_type(&self, value_type: Option<ValueType>) -> String {
        let ValueType { type_strindex, unit_strindex } = value_type.unwrap_or_default();
        format!("{}/{}", self.string(type_strindex), self.string(unit_strindex))
    }

    fn value(&self, value: Option<&AnyValue>) -> String {
        match value.and_then(|value| value.value.as_ref()) {
            None => String::new(),
            Some(Value::StringValue(text)) => text.clone(),
            Some(Value::StringValueStrindex(index)) => self.string(*index),
            Some(Value::IntValue(number)) => number.to_string(),
            Some(Value::ArrayValue(array)) => {
                format!("{:?}", array.values.iter().map(|item| self.value(Some(item))).collect::<Vec<_>>())
            }
            Some(Value::KvlistValue(map)) => format!("{:?}", self.inline(&map.values)),
            Some(other) => format!("{other:?}"),
        }
    }

    fn inline<'a>(&self, entries: impl IntoIterator<Item = &'a KeyValue>) -> Attributes {
        let entry = |entry: &KeyValue| {
            (entry.key.clone() + &self.string(entry.key_strindex), self.value(entry.value.as_ref()))
        };
        entries.into_iter().map(entry).collect()
    }

    fn listed(&self, indices: &[i32]) -> Attributes {
        let entries = indices.iter().map(|index| &self.0.attribute_table[*index as usize]);
        entries
            .map(|entry| {
                (
                    self.string(entry.key_strindex),
                    self.value(entry.value.as_ref()) + &self.string(entry.unit_strindex),
                )
            })
            .collect()
    }

    fn frames(&self, location: &Location) -> Vec<Frame> {
        let mapping = &self.0.mapping_table[location.mapping_index as usize];
        let bare = Frame {
            mapping: self.string(mapping.filename_strindex),
            address: location.address,
            attributes: self.listed(&[&location.attribute_indices[..], &mapping.attribute_indices].concat()),
            ..Frame::default()
        };
        let named = location.lines.iter().map(|line| {
            let function = &self.0.function_table[line.function_index as usize];
            let (name, file) = (self.string(function.name_strindex), self.string(function.filename_strindex));
            Frame {
                name,
                system_name: self.string(function.system_name_strindex),
                file,
                line: line.line,
                ..bare.clone()
            }
        });
        if location.lines.is_empty() { vec![bare.clone()] } else { named.collect() }
    }
}
