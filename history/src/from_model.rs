//! A batch in, a table out.

use foldhash::HashMap;
use profcol_analysis::service_of;
use profcol_model::{AttributeIndex, Column, Dictionary, LocationIndex, Profiles, StackIndex, keys};

use crate::json::{self, Frame, Origin};
use crate::table::{Sample, Table, Text, Texts};

/// A request can repeat long texts in many frames, or deep inlining in many stacks.
const MAX_TABLE_BYTES: usize = 512 << 20;
pub(crate) const BUILD_IDS: [(&str, &str); 3] =
    [("", keys::BUILD_ID_GNU), ("go", keys::BUILD_ID_GO), ("htlhash", keys::BUILD_ID_HTLHASH)];

struct Converter<'a> {
    dictionary: &'a Dictionary,
    table: Table,
    locations: HashMap<LocationIndex, Vec<Text>>,
    stacks: HashMap<StackIndex, u32>,
}

fn frames_at(dictionary: &Dictionary, index: LocationIndex) -> impl Iterator<Item = Frame<'_>> {
    let location = dictionary.location(index);
    let (mapping, text_of) =
        (dictionary.mapping(location.mapping), |list, key| dictionary.find(list, key)?.as_str());
    let build_id = BUILD_IDS.iter().find_map(|(kind, key)| Some((*kind, text_of(&mapping.attributes, key)?)));
    dictionary.frames_at(index).enumerate().map(move |(position, shown)| {
        let function =
            dictionary.function(location.lines.get(position).copied().unwrap_or_default().function);
        let system_name = dictionary.string(function.system_name);
        let frame = Frame {
            unnamed: !function.name.is_set() && !function.system_name.is_set(),
            system_name: if system_name == shown.name { "" } else { system_name }.into(),
            function: shown.name,
            file: shown.file.into(),
            start_line: function.start_line,
            line: shown.line,
            inlined: position + 1 < location.lines.len(),
            ..Frame::default()
        };
        if frame.inlined {
            return frame;
        }
        Frame {
            kind: text_of(location.attributes, keys::FRAME_TYPE).unwrap_or_default().into(),
            module: dictionary.string(mapping.filename).into(),
            build_id_kind: build_id.unwrap_or_default().0.into(),
            build_id: build_id.unwrap_or_default().1.into(),
            mapping: [mapping.start, mapping.limit, mapping.file_offset],
            address: location.address,
            ..frame
        }
    })
}

impl Converter<'_> {
    fn check_size(&self, more: usize) -> Result<(), String> {
        match self.table.heap_bytes() + more <= MAX_TABLE_BYTES {
            true => Ok(()),
            false => {
                Err(format!("its stacks and attributes take over {} MiB as text", MAX_TABLE_BYTES >> 20))
            }
        }
    }

    fn stack(&mut self, index: StackIndex) -> Result<u32, String> {
        if let Some(known) = self.stacks.get(&index) {
            return Ok(*known);
        }
        let mut frames = Vec::new();
        for location in self.dictionary.stack(index) {
            if !self.locations.contains_key(location) {
                let mut texts = Vec::new();
                for frame in frames_at(self.dictionary, *location) {
                    texts.push(self.table.add_text(&json::to_text(&frame)));
                    self.check_size(0)?;
                }
                self.locations.insert(*location, texts);
            }
            frames.extend(&self.locations[location]);
            self.check_size(size_of_val(&frames[..]))?;
        }
        Ok(*self.stacks.entry(index).or_insert(self.table.add_stack(&frames)))
    }

    fn add(&mut self, column: Column<'_>, is_ticks: bool, now: u64) -> Result<(), String> {
        let (dictionary, Column { resource, scope, profile, value_type: (kind, unit), factor }) =
            (self.dictionary, column);
        let [timed, untimed] = [false, true].map(|untimed| {
            self.table.add_text(&json::to_text(&Origin {
                scope: scope.name.clone(),
                scope_version: scope.version.clone(),
                scope_attributes: json::object_of(
                    scope.attributes.iter().filter(|(key, _)| *key != keys::SAMPLE_TYPE_ORDER),
                ),
                period_type: <[&str; 2]>::from(dictionary.kind_and_unit(profile.period_type))
                    .map(str::to_owned),
                period: profile.period,
                ticks: is_ticks,
                untimed,
                waits_since: if kind == keys::OFF_CPU && !untimed {
                    (profile.time_unix_nano / 1000) as i64
                } else {
                    0
                },
            }))
        });
        let shared = Texts {
            kind: self.table.add_text(kind),
            unit: self.table.add_text(unit),
            resource: self.table.add_text(&json::to_text(&json::object_of(resource.attributes.iter()))),
            ..Texts::default()
        };
        let middle = match profile.time_unix_nano {
            0 => now,
            start => start.saturating_add(profile.duration_nano / 2),
        };
        let mut described = HashMap::<&[AttributeIndex], [Text; 2]>::default();
        for sample in profile.samples.iter() {
            let [service, attributes] = *described.entry(sample.attributes).or_insert_with(|| {
                let all =
                    dictionary.entries(&profile.attributes).chain(dictionary.entries(sample.attributes));
                [service_of(dictionary, column, sample), json::to_text(&json::object_of(all))]
                    .map(|it| self.table.add_text(&it))
            });
            let link = sample.link.is_set().then(|| dictionary.link(sample.link));
            let ids = link.map(|link| {
                [&link.trace_id[..], &link.span_id].map(|id| self.table.add_text(&hex::encode(id)))
            });
            let (stack, [trace_id, span_id]) = (self.stack(sample.stack)?, ids.unwrap_or_default());
            let mut push = |profile, time: u64, value: i64| {
                let (texts, value) = (
                    Texts { attributes, trace_id, span_id, profile, ..shared },
                    value.saturating_mul(factor),
                );
                let time = (if time == 0 { middle } else { time } / 1000) as i64;
                self.table.samples.push(Sample { service, stack, time, value, texts });
            };
            match (sample.timestamps, sample.values) {
                (times @ [_, ..], values) if values.is_empty() || values.len() == times.len() => {
                    let values = values.iter().copied().chain(std::iter::repeat(1));
                    times.iter().zip(values).for_each(|(time, value)| push(timed, *time, value));
                }
                (times, _) => push(untimed, times.first().copied().unwrap_or(middle), sample.total()),
            }
            self.check_size(0)?;
        }
        Ok(())
    }
}

/// `now` is for profiles without a time, in nanoseconds since the epoch.
pub(crate) fn table_of(profiles: &Profiles, now: u64) -> Result<Table, String> {
    let (dictionary, table) = (&*profiles.dictionary, Table::default());
    let mut converter =
        Converter { dictionary, table, locations: HashMap::default(), stacks: HashMap::default() };
    for columns in profiles.measurements() {
        // Clock ticks come twice, as a count and as time. Time can be added up across rates.
        let is_derived = |it: &Column<'_>| it.value_type != dictionary.measure_of(it.scope, it.profile);
        let of_ticks: foldhash::HashSet<_> = columns
            .iter()
            .filter(|it| is_derived(it) && it.factor > 0)
            .map(|it| &raw const *it.profile)
            .collect();
        for column in columns.iter().filter(|it| is_derived(it) == of_ticks.contains(&&raw const *it.profile))
        {
            converter.add(*column, is_derived(column), now)?;
        }
    }
    Ok(converter.table)
}
