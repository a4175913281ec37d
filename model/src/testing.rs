//! Seeded batches, and a form in which to compare them, for property tests.

use std::sync::Arc;

use fastrand::Rng;

use crate::keys::SAMPLE_TYPE_ORDER;
use crate::{
    AttributeIndex, Attributes, Dictionary, DictionaryBuilder, Function, Line, Link, LinkIndex, Location,
    LocationIndex, Mapping, Profile, Profiles, Resource, ResourceProfiles, Sample, Samples, Scope,
    ScopeProfiles, Value,
};

struct Generator {
    rng: Rng,
    builder: DictionaryBuilder,
}

impl Generator {
    fn some<T>(&mut self, least: usize, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.rng.usize(least..=most)).map(|_| make(self)).collect()
    }

    fn word(&mut self) -> String {
        format!("{}{}", ["main", "", "é\"\\\n", "日本"][self.rng.usize(..4)], self.rng.u8(..6))
    }

    fn number(&mut self) -> i64 {
        self.rng.i64(..) >> self.rng.u32(..64)
    }

    fn value(&mut self, depth: u32) -> Value {
        match self.rng.u8(..if depth < 2 { 8 } else { 6 }) {
            0 => Value::Empty,
            1 => Value::Bool(self.rng.bool()),
            2 => Value::Int(self.number()),
            3 => Value::Double([0.0, -1.5e300, 0.1, f64::INFINITY][self.rng.usize(..4)]),
            4 => Value::Bytes(self.some(0, 4, |g| g.rng.u8(..))),
            5 => Value::Str(self.word()),
            6 => Value::Array(self.some(0, 2, |g| g.value(depth + 1))),
            _ => Value::Map(self.inline(depth + 1)),
        }
    }

    fn inline(&mut self, depth: u32) -> Attributes {
        Attributes((0..self.rng.u8(..3)).map(|n| (format!("inline{n}"), self.value(depth))).collect())
    }

    fn attributes(&mut self) -> Vec<AttributeIndex> {
        let attribute = |g: &mut Self, n| {
            let (value, unit) = (g.value(0), ["", "bytes"][g.rng.usize(..2)]);
            g.builder.attribute_with_unit(&format!("key{n}"), value, unit)
        };
        (0..self.rng.u8(..3)).map(|n| attribute(self, n)).collect()
    }

    fn location(&mut self) -> LocationIndex {
        let lines = self.some(0, 2, |g| {
            let [name, system_name, filename] = [g.word(), g.word(), g.word()].map(|w| g.builder.string(&w));
            let function = Function { name, system_name, filename, start_line: g.rng.i64(0..3) };
            Line { function: g.builder.function(function), line: g.rng.i64(0..999), column: g.rng.i64(0..3) }
        });
        let (filename, attributes) = (self.word(), self.attributes());
        let (filename, start) = (self.builder.string(&filename), self.rng.u64(..3) << 62);
        let mapping =
            Mapping { start, limit: start + 99, file_offset: 7, filename, attributes, local_file: None };
        let (mapping, attributes) = (self.builder.mapping(mapping), self.attributes());
        self.builder.location(Location {
            mapping,
            address: start + 5,
            lines: &lines,
            attributes: &attributes,
        })
    }

    fn profile(&mut self, locations: &[LocationIndex]) -> Profile {
        let mut samples = Samples::default();
        let shape = self.rng.u8(..3);
        for _ in 0..self.rng.usize(1..8) {
            let stack = self.some(0, 5, |g| locations[g.rng.usize(..locations.len())]);
            let link = Link { trace_id: [self.rng.u8(1..); 16], span_id: [self.rng.u8(1..); 8] };
            let timestamps = if shape == 0 { Vec::new() } else { self.some(1, 3, |g| g.rng.u64(1000..2000)) };
            let count = [1, 0, timestamps.len()][usize::from(shape)];
            samples.push(Sample {
                stack: self.builder.stack(&stack),
                link: if self.rng.bool() { self.builder.link(link) } else { LinkIndex::UNSET },
                attributes: &self.attributes(),
                values: &self.some(count, count, |g| g.number() / 64),
                timestamps: &timestamps,
            });
        }
        let kind = self.word();
        Profile {
            sample_type: self.builder.value_type(&kind, "count"),
            period_type: self.builder.value_type("space", "bytes"),
            period: self.number(),
            samples: Arc::new(samples),
            time_unix_nano: 1000,
            duration_nano: 1000 + self.rng.u64(..5),
            id: self.rng.bool().then(|| [self.rng.u8(1..); 16]),
            attributes: self.attributes(),
            ..Profile::default()
        }
    }

    fn scope(&mut self, locations: &[LocationIndex]) -> ScopeProfiles {
        let mut scope = Scope { name: self.word(), attributes: self.inline(0), ..Scope::default() };
        let mut profiles = self.some(1, 3, |g| g.profile(locations));
        if self.rng.u8(..4) == 0 {
            scope.attributes.set(SAMPLE_TYPE_ORDER, Value::Array(vec![1.into(), 0.into()]));
            let second = Profile { sample_type: self.builder.value_type("x", "y"), ..profiles[0].clone() };
            profiles = vec![profiles.swap_remove(0), second];
        }
        ScopeProfiles { scope, profiles }
    }
}

/// A small valid batch with at least one sample.
pub fn random_profiles(seed: u64) -> Profiles {
    let mut generator = Generator { rng: Rng::with_seed(seed), builder: DictionaryBuilder::default() };
    let locations = generator.some(1, 8, Generator::location);
    let resources = generator.some(1, 3, |g| ResourceProfiles {
        resource: Resource { attributes: g.inline(0), schema_url: g.word(), ..Resource::default() },
        scopes: g.some(1, 2, |g| g.scope(&locations)),
    });
    Profiles { dictionary: Arc::new(generator.builder.finish()), resources }
}

/// A sorted line for each sample, with all that it refers to spelled out and no index left.
pub fn described<'a>(batches: impl IntoIterator<Item = &'a Profiles>) -> Vec<String> {
    let mut lines = Vec::new();
    for batch in batches {
        let d = &*batch.dictionary;
        for (resource, scope, p) in batch.iter() {
            let types = [p.sample_type, p.period_type].map(|t| (d.string(t.kind), d.string(t.unit)));
            let header = (types, p.period, p.time_unix_nano, p.duration_nano, attributes(d, &p.attributes));
            for s in p.samples.iter() {
                let stack: Vec<_> = d.stack(s.stack).iter().map(|at| location(d, *at)).collect();
                let sample = (stack, d.link(s.link), attributes(d, s.attributes), s.values, s.timestamps);
                lines.push(format!("{resource:?} {scope:?} {header:?} {sample:?}"));
            }
        }
    }
    lines.sort();
    lines
}

fn attributes<'a>(d: &'a Dictionary, indices: &[AttributeIndex]) -> Vec<(&'a str, &'a Value, &'a str)> {
    indices.iter().map(|at| d.attribute(*at)).map(|a| (d.string(a.key), &a.value, d.string(a.unit))).collect()
}

fn location(d: &Dictionary, index: LocationIndex) -> String {
    let Location { mapping, address, lines, attributes: own } = d.location(index);
    let m = d.mapping(mapping);
    let mapping = (m.start, m.limit, m.file_offset, d.string(m.filename), attributes(d, &m.attributes));
    let lines = lines.iter().map(|line| {
        let f = d.function(line.function);
        ([f.name, f.system_name, f.filename].map(|text| d.string(text)), f.start_line, line.line, line.column)
    });
    format!("{mapping:?} {address} {:?} {:?}", lines.collect::<Vec<_>>(), attributes(d, own))
}
