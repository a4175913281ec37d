//! A table in, a batch out.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use profcol_model::{
    AttributeIndex, DictionaryBuilder, Function, Line, Link, LinkIndex, Location, LocationIndex, Mapping,
    Profile, Profiles, Resource, ResourceProfiles, Samples, Scope, ScopeProfiles, StackIndex, keys,
};
use serde::Deserialize;

use crate::from_model::BUILD_IDS;
use crate::json::{self, Frame, Origin};
use crate::table::{Sample, Table, Text};

struct Converter<'a> {
    table: &'a Table,
    dictionary: DictionaryBuilder,
    /// Each frame's line, and whether it is inlined.
    lines: HashMap<Text, (Line, bool)>,
    locations: HashMap<&'a [Text], LocationIndex>,
    stacks: HashMap<u32, StackIndex>,
    attributes: HashMap<Text, Vec<AttributeIndex>>,
}

fn parse<'a, T: Deserialize<'a>>(table: &'a Table, text: Text) -> Result<T, String> {
    serde_json::from_str(table.text(text)).map_err(|error| format!("a column has broken JSON: {error}"))
}

fn nanoseconds(micros: i64) -> u64 {
    (micros.max(0) as u64).saturating_mul(1000)
}

impl<'a> Converter<'a> {
    fn line(&mut self, text: Text) -> Result<(Line, bool), String> {
        if let Some(known) = self.lines.get(&text) {
            return Ok(*known);
        }
        let frame: Frame<'_> = parse(self.table, text)?;
        let name = if frame.unnamed { "" } else { &frame.function };
        let [name, system_name, filename] =
            [name, &frame.system_name, &frame.file].map(|it| self.dictionary.string(it));
        let function =
            self.dictionary.function(Function { name, system_name, filename, start_line: frame.start_line });
        Ok(*self.lines.entry(text).or_insert((Line { function, line: frame.line, column: 0 }, frame.inlined)))
    }

    /// `frames` are those that are inlined, and then the one that holds them.
    fn location(&mut self, frames: &'a [Text]) -> Result<LocationIndex, String> {
        if let Some(known) = self.locations.get(frames) {
            return Ok(*known);
        }
        let mut lines = frames.iter().map(|it| Ok(self.line(*it)?.0)).collect::<Result<Vec<_>, String>>()?;
        lines.retain(|line| frames.len() > 1 || *line != Line::default());
        let (outer, dictionary): (Frame<'_>, _) =
            (parse(self.table, frames[frames.len() - 1])?, &mut self.dictionary);
        let mut attribute =
            |key, value: &str| Vec::from_iter((!value.is_empty()).then(|| dictionary.attribute(key, value)));
        let key = BUILD_IDS.iter().find(|(kind, _)| *kind == outer.build_id_kind).unwrap_or(&BUILD_IDS[0]).1;
        let (attributes, of_location) =
            (attribute(key, &outer.build_id), attribute(keys::FRAME_TYPE, &outer.kind));
        let ([start, limit, file_offset], filename) = (outer.mapping, dictionary.string(&outer.module));
        let mapping =
            dictionary.mapping(Mapping { start, limit, file_offset, filename, attributes, local_file: None });
        let location = Location { mapping, address: outer.address, lines: &lines, attributes: &of_location };
        Ok(*self.locations.entry(frames).or_insert(dictionary.location(location)))
    }

    fn stack(&mut self, stack: u32) -> Result<StackIndex, String> {
        if let Some(known) = self.stacks.get(&stack) {
            return Ok(*known);
        }
        let (frames, mut locations, mut first) = (self.table.stack(stack), Vec::new(), 0);
        for (position, frame) in frames.iter().enumerate() {
            if !self.line(*frame)?.1 || position + 1 == frames.len() {
                locations.push(self.location(&frames[first..=position])?);
                first = position + 1;
            }
        }
        Ok(*self.stacks.entry(stack).or_insert(self.dictionary.stack(&locations)))
    }

    fn link(&mut self, Sample { texts, .. }: &Sample) -> Result<LinkIndex, String> {
        let mut link = Link::default();
        if texts.trace_id != 0 {
            hex::decode_to_slice(self.table.text(texts.trace_id), &mut link.trace_id)
                .and_then(|()| hex::decode_to_slice(self.table.text(texts.span_id), &mut link.span_id))
                .map_err(|error| format!("the id of a trace or a span is broken: {error}"))?;
        }
        Ok(self.dictionary.link(link))
    }

    /// All have one type, and neighbours that differ only in time and value share a row.
    fn samples(&mut self, all: &[&Sample], origin: &Origin) -> Result<Samples, String> {
        let (mut samples, period) = (Samples::default(), if origin.ticks { origin.period.max(1) } else { 1 });
        for row in all.chunk_by(|a, b| (a.stack, a.texts) == (b.stack, b.texts)) {
            let (stack, link, text) =
                (self.stack(row[0].stack)?, self.link(row[0])?, row[0].texts.attributes);
            if !self.attributes.contains_key(&text) {
                let entries = json::attributes_of(parse(self.table, text)?).0.into_iter();
                self.attributes.insert(
                    text,
                    entries.map(|(key, value)| self.dictionary.attribute(&key, value)).collect(),
                );
            }
            let mut values: Vec<_> = row.iter().map(|it| it.value / period).collect();
            let timestamps: Vec<_> =
                row.iter().filter(|_| !origin.untimed).map(|it| nanoseconds(it.time)).collect();
            if origin.untimed {
                values = vec![values.into_iter().fold(0, i64::saturating_add)];
            } else if origin.ticks && values.iter().all(|value| *value == 1) {
                values.clear();
            }
            let attributes = &self.attributes[&text];
            samples.push(profcol_model::Sample {
                stack,
                link,
                attributes,
                values: &values,
                timestamps: &timestamps,
            });
        }
        Ok(samples)
    }

    /// Samples without times of their own get a profile for each time, as a level's readings need.
    fn scope(&mut self, mut all: Vec<&Sample>) -> Result<ScopeProfiles, String> {
        let (table, mut profiles) = (self.table, Vec::new());
        let origin: Origin = parse(table, all[0].texts.profile)?;
        let window = |it: &Sample| if origin.untimed { it.time } else { 0 };
        all.sort_unstable_by_key(|it| {
            (window(it), it.texts.kind, it.texts.unit, it.stack, it.texts.in_order(), it.time)
        });
        let began = |it: &&Sample| match table.text(it.texts.kind) {
            keys::OFF_CPU if !origin.untimed => {
                it.time.saturating_sub((it.value / 1000).max(0)).max(origin.waits_since).min(it.time)
            }
            _ => it.time,
        };
        for together in all.chunk_by(|a, b| window(a) == window(b)) {
            let [start, end] = [together.iter().map(began).min(), together.iter().map(|it| it.time).max()]
                .map(|it| nanoseconds(it.unwrap_or(0)));
            for of_type in
                together.chunk_by(|a, b| (a.texts.kind, a.texts.unit) == (b.texts.kind, b.texts.unit))
            {
                let stated = [of_type[0].texts.kind, of_type[0].texts.unit].map(|it| table.text(it));
                let [kind, unit] = if origin.ticks { ["samples", "count"] } else { stated };
                profiles.push(Profile {
                    samples: Arc::new(self.samples(of_type, &origin)?),
                    sample_type: self.dictionary.value_type(kind, unit),
                    period_type: self.dictionary.value_type(&origin.period_type[0], &origin.period_type[1]),
                    period: origin.period,
                    time_unix_nano: start,
                    duration_nano: end - start + 1,
                    ..Profile::default()
                });
            }
        }
        let attributes = json::attributes_of(origin.scope_attributes);
        Ok(ScopeProfiles {
            scope: Scope {
                name: origin.scope,
                version: origin.scope_version,
                attributes,
                ..Scope::default()
            },
            profiles,
        })
    }
}

pub(crate) fn profiles_of(table: &Table) -> Result<Profiles, String> {
    let mut grouped = BTreeMap::<Text, BTreeMap<Text, Vec<&Sample>>>::new();
    for sample in &table.samples {
        grouped
            .entry(sample.texts.resource)
            .or_default()
            .entry(sample.texts.profile)
            .or_default()
            .push(sample);
    }
    let (lines, locations, stacks, attributes) = Default::default();
    let mut converter =
        Converter { table, dictionary: DictionaryBuilder::default(), lines, locations, stacks, attributes };
    let mut resources = Vec::new();
    for (resource, by_origin) in grouped {
        resources.push(ResourceProfiles {
            resource: Resource {
                attributes: json::attributes_of(parse(table, resource)?),
                ..Resource::default()
            },
            scopes: by_origin
                .into_values()
                .map(|samples| converter.scope(samples))
                .collect::<Result<_, _>>()?,
        });
    }
    Ok(Profiles { dictionary: Arc::new(converter.dictionary.finish()), resources })
}
