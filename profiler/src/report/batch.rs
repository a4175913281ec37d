//! Collects the samples of one interval into a batch, in the shape of the upstream profiler's.

use std::rc::Rc;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use foldhash::HashMap;
use profcol_abi::End;
use profcol_ebpf::{Measure, Trigger, TriggerId};
use profcol_executable::FileId;
use profcol_model::{
    AttributeIndex, DictionaryBuilder, Function, INCOMPLETE_PREFIX, Line, Link, LinkIndex, Location,
    LocationIndex, Mapping, MappingIndex, Profile, Profiles, Resource, ResourceProfiles, Sample, Samples,
    Scope, ScopeProfiles, StackIndex, is_level, keys,
};
use profcol_process::CodeKind;
use profcol_runtime::{Frame, Span};
use profcol_sys::{Clock, LoadBias, ProcessAddress, Timestamp};

use super::kernel_symbols::KernelSymbols;
use super::sample::{ResolvedSample, Thread};
use crate::code::Code;
use crate::identity::{Identity, base_name};

const NOWHERE: std::ops::Range<ProcessAddress> = ProcessAddress(0)..ProcessAddress(0);
const SCHEMA_URL: &str = "https://opentelemetry.io/schemas/1.37.0";

/// A sample's row, its time, and its value if its trigger has values.
type Observation = (Row, Timestamp, i64);

/// Samples that agree in all of this share a row.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Row {
    process: usize,
    trigger: TriggerId,
    /// A position in the trigger's types.
    column: u8,
    thread: Option<Thread>,
    /// A position in the report's sets of labels.
    labels: usize,
    link: LinkIndex,
    stack: StackIndex,
}

pub(super) struct Batch {
    number: u64,
    start: Timestamp,
    dictionary: DictionaryBuilder,
    processes: Vec<Rc<Identity>>,
    samples: Vec<Observation>,
    /// By function and line.
    runtime_locations: HashMap<(u64, u32), LocationIndex>,
    user_locations: HashMap<(MappingIndex, u64), LocationIndex>,
    kernel_locations: HashMap<u64, LocationIndex>,
    frame_types: Vec<(&'static str, AttributeIndex)>,
    stack: Vec<LocationIndex>,
    /// The position of each distinct set. The empty one is at 0, and not listed.
    label_sets: HashMap<Vec<AttributeIndex>, usize>,
}

impl Batch {
    /// `number` is above 0 and never used twice.
    pub fn new(number: u64, start: Timestamp) -> Self {
        Self {
            number,
            start,
            dictionary: DictionaryBuilder::default(),
            processes: Vec::new(),
            samples: Vec::new(),
            user_locations: HashMap::default(),
            kernel_locations: HashMap::default(),
            runtime_locations: HashMap::default(),
            frame_types: Vec::new(),
            stack: Vec::new(),
            label_sets: HashMap::default(),
        }
    }

    /// An estimate, with the spare room of its lists and indices.
    pub fn heap_bytes(&self) -> usize {
        let dictionary = self.dictionary.dictionary();
        80 * self.samples.len()
            + 8 * dictionary.stacks.items().len()
            + 160 * dictionary.location_addresses.len()
    }

    fn add_kernel_frames(&mut self, frames: &[u64], kernel: &mut KernelSymbols) {
        // Frames that cannot be told apart are shown as one.
        for (depth, address) in
            frames.iter().enumerate().take(if kernel.hides_addresses() { 1 } else { usize::MAX })
        {
            let address = address.wrapping_sub(u64::from(depth > 0));
            let known = self.kernel_locations.get(&address).copied();
            let location = known.unwrap_or_else(|| self.kernel_location(address, kernel));
            self.stack.push(location);
        }
    }

    /// The address is an offset in its module, so that the kernel's random placement stays on the host.
    fn kernel_location(&mut self, address: u64, kernel: &mut KernelSymbols) -> LocationIndex {
        let location = match kernel.module_at(address) {
            Some((module, build_id)) => {
                let mapping = Mapping {
                    filename: self.dictionary.string(&module.name),
                    attributes: self.attributes([(keys::BUILD_ID_GNU, build_id)]),
                    local_file: Some(FileId::KERNEL.0),
                    ..Mapping::default()
                };
                let mapping = self.dictionary.mapping(mapping);
                self.location(mapping, address - module.start, keys::FRAME_KERNEL, &[])
            }
            None => {
                let (name, offset) = kernel.loose_name(address).unwrap_or(("[kernel]", 0));
                self.named_location(name, offset, keys::FRAME_KERNEL)
            }
        };
        self.kernel_locations.insert(address, location);
        location
    }

    fn add_runtime_frame(&mut self, Frame { function, line, .. }: &Frame) {
        if function.name.is_empty() {
            return;
        }
        let location = self.runtime_locations.get(&(function.id, *line)).copied().unwrap_or_else(|| {
            let (name, filename) =
                (self.dictionary.string(&function.name), self.dictionary.string(&function.file));
            let named =
                Function { name, filename, start_line: function.start_line.into(), ..Function::default() };
            let lines = [Line { function: self.dictionary.function(named), line: (*line).into(), column: 0 }];
            let location = self.location(MappingIndex::UNSET, 0, function.kind, &lines);
            self.runtime_locations.insert((function.id, *line), location);
            location
        });
        self.stack.push(location);
    }

    fn add_user_frames(
        &mut self,
        ResolvedSample { user_frames, runtime_frames, regions, ends_in_unknown_code, .. }: &ResolvedSample,
    ) {
        let mut runtime_frames = runtime_frames.iter().peekable();
        // Most frames are in the region of the one before.
        let (mut placed, mut code, mut mapping, mut bias) = (NOWHERE, None, MappingIndex::UNSET, LoadBias(0));
        for (position, &address) in user_frames.iter().enumerate() {
            let mut is_replaced = false;
            while let Some(frame) = runtime_frames.next_if(|frame| frame.native == position) {
                self.add_runtime_frame(frame);
                is_replaced |= frame.replaces;
            }
            if is_replaced {
                continue;
            }
            let is_unknown = *ends_in_unknown_code && position + 1 == user_frames.len();
            if is_unknown || !placed.contains(&address) {
                let region = regions.find(address).filter(|_| !is_unknown);
                placed = region.map_or(NOWHERE, |region| region.start..region.end);
                code = region.map(|region| &*region.code);
                (mapping, bias) = code
                    .filter(|code| code.image().is_some() || code.mapping.kind() != CodeKind::Anonymous)
                    .map_or((MappingIndex::UNSET, LoadBias(0)), |code| (self.mapping(code), code.bias()));
            }
            let key = (mapping, bias.to_file(address).0);
            let location = self.user_locations.get(&key).copied().unwrap_or_else(|| {
                let go = code.and_then(|code| code.image()?.executable.go.as_ref());
                let kind = if go.is_some_and(|go| go.text.contains(&key.1)) {
                    keys::FRAME_GO
                } else {
                    keys::FRAME_NATIVE
                };
                let location = self.location(key.0, key.1, kind, &[]);
                self.user_locations.insert(key, location);
                location
            });
            self.stack.push(location);
        }
        runtime_frames.for_each(|frame| self.add_runtime_frame(frame));
    }

    #[inline]
    fn mapping(&mut self, code: &Code) -> MappingIndex {
        match code.in_report.get() {
            (number, index) if number == self.number => index,
            _ => self.new_mapping(code),
        }
    }

    fn new_mapping(&mut self, code: &Code) -> MappingIndex {
        let executable = code.image().map(|image| &image.executable);
        let mapping = Mapping {
            start: code.bias().to_file(code.mapping.start).0,
            limit: code.bias().to_file(code.mapping.end).0,
            file_offset: code.mapping.offset.0,
            filename: self.dictionary.string(base_name(&String::from_utf8_lossy(code.mapping.file_path()))),
            attributes: self.attributes([
                (keys::BUILD_ID_GNU, executable.and_then(|file| file.build_ids.gnu.as_deref())),
                (keys::BUILD_ID_GO, executable.and_then(|file| file.build_ids.go.as_deref())),
                (keys::BUILD_ID_HTLHASH, executable.map(|file| &*file.htlhash)),
            ]),
            local_file: executable.map(|file| file.id.0),
        };
        let index = self.dictionary.mapping(mapping);
        // The file may still be opened through another process, and the addresses change with that.
        if executable.is_some() {
            code.in_report.set((self.number, index));
        }
        index
    }

    fn attributes<const N: usize>(&mut self, entries: [(&str, Option<&str>); N]) -> Vec<AttributeIndex> {
        entries.into_iter().filter_map(|(key, value)| Some(self.dictionary.attribute(key, value?))).collect()
    }

    fn frame_type(&mut self, kind: &'static str) -> AttributeIndex {
        if let Some((_, attribute)) = self.frame_types.iter().find(|(known, _)| *known == kind) {
            return *attribute;
        }
        let attribute = self.dictionary.attribute(keys::FRAME_TYPE, kind);
        self.frame_types.push((kind, attribute));
        attribute
    }

    fn location(
        &mut self,
        mapping: MappingIndex,
        address: u64,
        kind: &'static str,
        lines: &[Line],
    ) -> LocationIndex {
        let attributes = &[self.frame_type(kind)];
        self.dictionary.location(Location { mapping, address, lines, attributes })
    }

    fn named_location(&mut self, name: &str, address: u64, kind: &'static str) -> LocationIndex {
        let function = Function { name: self.dictionary.string(name), ..Function::default() };
        let line = Line { function: self.dictionary.function(function), ..Line::default() };
        self.location(MappingIndex::UNSET, address, kind, &[line])
    }

    /// Adds the root frame that says why a stack is not whole.
    fn add_end(&mut self, end: End) {
        if let Some(reason) = end.reason() {
            let location =
                self.named_location(&format!("{INCOMPLETE_PREFIX}{reason}]"), end as u64, keys::FRAME_ABORT);
            self.stack.push(location);
        }
    }

    /// Gives nothing if it has no frames.
    pub fn row_of(&mut self, sample: &ResolvedSample, kernel: &mut KernelSymbols) -> Option<Row> {
        self.stack.clear();
        self.add_kernel_frames(&sample.kernel_frames, kernel);
        self.add_user_frames(sample);
        self.add_end(sample.end);
        if self.stack.is_empty() {
            return None;
        }
        let ResolvedSample { trigger, identity, thread, .. } = sample;
        if identity.in_report.get().0 != self.number {
            identity.in_report.set((self.number, self.processes.len()));
            self.processes.push(identity.clone());
        }
        Some(Row {
            labels: self.labels(sample),
            link: LinkIndex::UNSET,
            process: identity.in_report.get().1,
            trigger: *trigger,
            column: 0,
            thread: *thread,
            stack: self.dictionary.stack(&self.stack),
        })
    }

    pub fn add(&mut self, row: Row, span: Option<Span>, column: u8, time: Timestamp, value: i64) {
        let link = span.and_then(|Span { trace_id, span_id }| Some(Link { trace_id: trace_id?, span_id }));
        let link = link.map_or(LinkIndex::UNSET, |link| self.dictionary.link(link));
        self.samples.push((Row { link, column, ..row }, time, value));
    }

    fn labels(&mut self, sample: &ResolvedSample) -> usize {
        let without_trace = sample.span.filter(|span| span.trace_id.is_none());
        let mut set = Vec::from_iter(
            without_trace.map(|span| self.dictionary.attribute(keys::SPAN_ID, hex::encode(span.span_id))),
        );
        let key = |name| format!("{}{name}", keys::LABEL_PREFIX);
        set.extend(sample.labels.iter().map(|(name, value)| self.dictionary.attribute(&key(name), &**value)));
        let next = self.label_sets.len() + 1;
        if set.is_empty() { 0 } else { *self.label_sets.entry(set).or_insert(next) }
    }

    /// Gives nothing if there was no sample.
    pub fn finish(mut self, now: Timestamp, triggers: &[Trigger], clock: &dyn Clock) -> Option<Profiles> {
        let times = || self.samples.iter().map(|(_, time, _)| time.0);
        let (start, end) = (times().min()?.min(self.start.0), now.0.max(times().max()? + 1));
        // One offset for the whole batch keeps its timestamps inside its window, even if the clock was set.
        let wall_time = clock.wall_time(now).duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        let to_wall_clock = wall_time.saturating_sub(now.0);
        let time_unix_nano = rounded(start + to_wall_clock);
        let window = Profile {
            time_unix_nano,
            duration_nano: end + to_wall_clock - time_unix_nano,
            ..Profile::default()
        };
        let scope = Scope {
            name: "profcol".to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            schema_url: SCHEMA_URL.to_owned(),
            ..Scope::default()
        };

        self.samples.sort_unstable();
        let mut label_sets = vec![Vec::new(); self.label_sets.len() + 1];
        self.label_sets.into_iter().for_each(|(set, position)| label_sets[position] = set);
        let mut resources = Vec::new();
        for of_process in self.samples.chunk_by(|a, b| a.0.process == b.0.process) {
            let profile = |of_type: &[Observation]| {
                let (dictionary, Row { trigger, column, .. }) = (&mut self.dictionary, of_type[0].0);
                let trigger = &triggers[usize::from(trigger.0)];
                let sample_type = &trigger.sample_types[usize::from(column)];
                let shape = match trigger.period() {
                    Some(_) => Shape::Times,
                    None if is_level(&sample_type[0]) => Shape::Sum,
                    None => Shape::TimesAndValues,
                };
                let samples = Arc::new(rows(of_type, shape, to_wall_clock, &label_sets, dictionary));
                let [sample_type, period_type] =
                    [sample_type, &trigger.period_type].map(|[kind, unit]| dictionary.value_type(kind, unit));
                let period = trigger.period().unwrap_or(0) as i64;
                let has_name = matches!(trigger.measure(), Some(Measure::Weight | Measure::Duration));
                let attributes =
                    Vec::from_iter(has_name.then(|| dictionary.attribute(keys::EVENT, &*trigger.name)));
                Profile { samples, sample_type, period_type, period, attributes, ..window.clone() }
            };
            let of_types = of_process.chunk_by(|a, b| (a.0.trigger, a.0.column) == (b.0.trigger, b.0.column));
            let profiles = of_types.map(profile).collect();
            resources.push(ResourceProfiles {
                resource: Resource {
                    schema_url: SCHEMA_URL.to_owned(),
                    ..self.processes[of_process[0].0.process].resource()
                },
                scopes: vec![ScopeProfiles { scope: scope.clone(), profiles }],
            });
        }
        Some(Profiles { dictionary: Arc::new(self.dictionary.finish()), resources })
    }
}

/// The last 256 ns of a time are noise, which does not compress.
fn rounded(nanos: u64) -> u64 {
    nanos & !0xff
}

/// What a row holds of its samples.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Times,
    TimesAndValues,
    Sum,
}

fn rows(
    sorted: &[Observation],
    shape: Shape,
    to_wall_clock: u64,
    label_sets: &[Vec<AttributeIndex>],
    dictionary: &mut DictionaryBuilder,
) -> Samples {
    let (mut samples, mut timestamps, mut values) = (Samples::default(), Vec::new(), Vec::new());
    for of_thread in sorted.chunk_by(|a, b| (a.0.thread, a.0.labels) == (b.0.thread, b.0.labels)) {
        let (Row { thread, labels, .. }, mut attributes) = (of_thread[0].0, Vec::new());
        if let Some(Thread { tid, cpu, name }) = thread {
            let name = String::from_utf8_lossy(name.split(|byte| *byte == 0).next().unwrap_or_default());
            attributes.extend((!name.is_empty()).then(|| dictionary.attribute(keys::THREAD_NAME, &*name)));
            attributes.push(dictionary.attribute(keys::THREAD_ID, i64::from(tid)));
            attributes.push(dictionary.attribute(keys::CPU_NUMBER, i64::from(cpu)));
        }
        attributes.extend(&label_sets[labels]);
        for of_stack in of_thread.chunk_by(|a, b| a.0 == b.0) {
            let each_value = of_stack.iter().map(|(.., value)| *value);
            timestamps.clear();
            values.clear();
            if shape != Shape::Sum {
                timestamps.extend(of_stack.iter().map(|(_, time, _)| rounded(time.0 + to_wall_clock)));
            }
            match shape {
                Shape::Times => {}
                Shape::TimesAndValues => values.extend(each_value),
                Shape::Sum => values.push(each_value.fold(0, i64::saturating_add)),
            }
            let Row { stack, link, .. } = of_stack[0].0;
            samples.push(Sample {
                stack,
                link,
                attributes: &attributes,
                timestamps: &timestamps,
                values: &values,
            });
        }
    }
    samples
}
