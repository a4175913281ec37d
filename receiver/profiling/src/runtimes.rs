//! Finds the runtimes and the published context of a process, and keeps up as they appear.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use profcol_executable::{FileId, Store};
use profcol_model::Attributes;
use profcol_process::{AddressSpace, CodeKind, Task};
use profcol_runtime::process_context::{self, Fault, MAPPING_NAMES, ProcessContext};
use profcol_runtime::{Frames, Hooks, Loaded, Memory, Reader, Runtime, Walked};

use crate::code::{Code, Opener, Place};
use crate::regions::Regions;

const FIRST_WAIT: u64 = Duration::from_millis(2).as_nanos() as u64;
const LONGEST_WAIT: u64 = Duration::from_secs(5).as_nanos() as u64;

/// It is opened only if a runtime has to read.
struct Inside<'a>(&'a [Task], OnceCell<Option<AddressSpace>>);

impl Memory for Inside<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.1
            .get_or_init(|| self.0.iter().rev().find_map(|task| task.address_space()))
            .as_ref()?
            .read(address, into)
    }
}

type Findings = Rc<[(&'static str, Rc<dyn Runtime>)]>;

/// A runtime's name and bias, with its reader unless it has none or is turned off.
type Found = (&'static str, u64, Option<Box<dyn Reader>>);

/// The runtimes in each executable.
pub(crate) struct Catalog {
    disabled: Vec<String>,
    by_file: HashMap<FileId, Findings>,
    /// Libraries that have none. It saves opening them for each process, and is forgotten each minute.
    plain: foldhash::HashSet<Place>,
}

impl Catalog {
    pub fn new(disabled: Vec<String>) -> Self {
        Self { disabled, by_file: HashMap::default(), plain: Default::default() }
    }

    fn findings(&mut self, code: &Code, tasks: &[Task], opener: &mut Opener) -> Option<Findings> {
        if code.mapping.kind() != CodeKind::File
            || (code.image().is_none() && self.plain.contains(&code.place()))
        {
            return None;
        }
        let was_open = code.image().is_some();
        let executable = opener.image(code, tasks).ok().map(|image| &image.executable);
        let examine = |file: &_| profcol_runtime::recognize(file).into();
        let found =
            executable.map(|file| self.by_file.entry(file.id).or_insert_with(|| examine(file)).clone());
        let found = found.filter(|found| !found.is_empty());
        if found.is_none() && !was_open {
            self.plain.insert(code.place());
        }
        found
    }

    pub fn tidy(&mut self, store: &Store, thorough: bool) {
        self.by_file.retain(|file, _| store.contains(*file));
        if thorough {
            self.plain.clear();
        }
    }
}

/// What is known of one process. The kernel reports new code, but not a new context, so that is polled.
#[derive(Default)]
pub(crate) struct Runtimes {
    /// What its executables offer, and whether all of that has been resolved.
    offered: Hooks,
    is_resolved: bool,
    found: Vec<Found>,
    turned_off: Vec<&'static str>,
    is_generated_code_claimed: bool,
    is_plain_fork: Option<bool>,
    /// The context's address, and the time of the version that was read.
    context: Option<(u64, u64)>,
    has_known_records: Option<bool>,
    mapped_pages: Option<u64>,
    next_look: u64,
    wait: u64,
}

impl Runtimes {
    pub fn note_new_code(&mut self) {
        (self.is_resolved, self.next_look, self.wait) = (false, 0, 0);
    }

    /// Whether a loader or a publisher is likely to be in the middle of its work.
    pub fn is_settling(&self) -> bool {
        self.wait < 64 * FIRST_WAIT
            && (!self.is_resolved
                || (self.offered.reads_thread_context() && self.has_known_records.is_none()))
    }

    /// Makes the next look search for a context, however young the process is.
    pub fn expect_context(&mut self) {
        self.wait = self.wait.max(16 * FIRST_WAIT);
    }

    pub fn describe_spans(&self) -> Vec<&'static str> {
        let (is_offered, is_read) =
            (self.offered.reads_thread_context(), self.hooks().reads_thread_context());
        let sentences = [
            (is_read, "it publishes them in its thread context"),
            (
                is_offered && !is_read && self.context.is_some(),
                "its thread context is not read, because its process context is invalid or names an unknown schema",
            ),
            (
                is_offered && !is_read && self.context.is_none(),
                "its thread context is not read, because it is a fork without a process context of its own",
            ),
            (self.offered.reads_go_labels(), "they are read from its pprof labels, if it sets any"),
            (
                !is_offered && !self.offered.reads_go_labels(),
                "it publishes none; docs/spans.md says what each language needs",
            ),
            (self.context.is_some(), "it has a process context"),
        ];
        sentences.into_iter().filter_map(|(holds, sentence)| holds.then_some(sentence)).collect()
    }

    pub fn is_due(&self, time: u64) -> bool {
        time >= self.next_look
    }

    /// A fork starts with a copy of its parent's record, which is wrong until it publishes for itself.
    pub fn hooks(&self) -> Hooks {
        let is_trusted =
            self.has_known_records.unwrap_or(self.context.is_none() && self.is_plain_fork == Some(false));
        if is_trusted { self.offered } else { self.offered.without_thread_context() }
    }

    fn attach(
        &mut self,
        name: &'static str,
        runtime: &Rc<dyn Runtime>,
        loaded: &Loaded<'_>,
        is_wanted: bool,
    ) {
        if is_wanted {
            self.is_resolved &= runtime.attach(loaded, &mut self.offered).is_some();
        }
        // V8 maps a part of its executable a second time.
        let is_known = |(other, bias, _): &(_, u64, _)| {
            *other == name && (*bias == loaded.bias || runtime.generates_code())
        };
        if !self.found.iter().any(is_known) {
            if runtime.generates_code() {
                self.is_generated_code_claimed = true;
                self.found.retain(|(other, ..)| !other.is_empty());
            } else {
                // BPF follows only the last of each kind.
                self.found.retain(|(other, ..)| *other != name);
            }
            self.turned_off.extend((!is_wanted && !self.turned_off.contains(&name)).then_some(name));
            self.found.push((name, loaded.bias, is_wanted.then(|| runtime.clone().reader(loaded)).flatten()));
        }
    }

    fn readers(&mut self, walked: &Walked<'_>) -> impl Iterator<Item = &mut Box<dyn Reader>> {
        if walked.is_generated.is_some() && !std::mem::replace(&mut self.is_generated_code_claimed, true) {
            self.found.push(("", 0, Some(profcol_runtime::jit::reader_of_other_code())));
        }
        self.found.iter_mut().filter_map(|(_, _, reader)| reader.as_mut())
    }

    pub fn frames(&mut self, walked: &Walked<'_>) -> Frames {
        let mut frames = Frames::default();
        self.readers(walked).for_each(|reader| reader.read(walked, &mut frames));
        frames.added.sort_by_key(|frame| (frame.native, frame.replaces));
        frames
    }

    pub fn describe(&mut self, walked: &Walked<'_>) -> Vec<String> {
        let mut sentences: Vec<_> = self.readers(walked).map(|reader| reader.describe(walked)).collect();
        sentences
            .extend(self.turned_off.iter().map(|name| format!("{name} is turned off in the configuration")));
        sentences
    }

    pub fn heap_bytes(&self) -> usize {
        self.found.iter().filter_map(|(_, _, reader)| reader.as_ref()).map(|reader| reader.heap_bytes()).sum()
    }

    pub fn tidy(&mut self) {
        self.found.iter_mut().filter_map(|(_, _, reader)| reader.as_mut()).for_each(|reader| reader.tidy());
    }

    /// Gives the context's resource if there is a new one.
    pub fn look(
        &mut self,
        regions: &Regions,
        tasks: &[Task],
        catalog: &mut Catalog,
        opener: &mut Opener,
        now: u64,
    ) -> Option<Result<Attributes, Fault>> {
        self.wait = (self.wait * 2).clamp(FIRST_WAIT, LONGEST_WAIT);
        self.next_look = now + self.wait;
        let memory = Inside(tasks, OnceCell::new());
        if !self.is_resolved {
            // musl's loader has many names, and glibc's has two.
            let is_glibc = |path: &[u8]| {
                [&b"/ld-linux"[..], b"/ld-2."]
                    .iter()
                    .any(|name| path.windows(name.len()).any(|part| part == *name))
            };
            let uses_musl = !regions.all().iter().any(|region| is_glibc(&region.code.mapping.path));
            (self.offered, self.is_resolved) = (Hooks::default(), true);
            for code in regions.all().iter().map(|region| &region.code) {
                for (name, runtime) in catalog.findings(code, tasks, opener).as_deref().unwrap_or_default() {
                    let loaded = Loaded { bias: code.bias(), memory: &memory, tasks, uses_musl };
                    self.attach(name, runtime, &loaded, !catalog.disabled.iter().any(|off| off == name));
                }
            }
        }
        let publishes = self.offered.reads_thread_context();
        if publishes {
            self.is_plain_fork.get_or_insert_with(|| tasks[0].is_plain_fork());
        }
        // Most processes are gone before they could publish anything.
        if self.context.is_none() && (publishes || self.wait > 16 * FIRST_WAIT) {
            let pages = tasks.iter().find_map(|task| task.mapped_pages());
            if std::mem::replace(&mut self.mapped_pages, pages) != pages {
                self.context = tasks
                    .iter()
                    .find_map(|task| task.find_mapping(&MAPPING_NAMES))
                    .map(|header| (header, u64::MAX));
            }
        }
        let (header, read_version) = self.context?;
        let version = process_context::published_at(&memory, header);
        if version == Some(read_version) {
            return None;
        }
        let read = ProcessContext::read(&memory, header);
        self.context =
            version.map(|version| (header, if read == Err(Fault::NotReady) { u64::MAX } else { version }));
        if read != Err(Fault::NotReady) && version.is_some() {
            self.has_known_records = Some(read.as_ref().is_ok_and(ProcessContext::has_known_records));
        }
        Some(read.map(|context| {
            profcol_pipeline::attributes_from_proto(&context.resource.unwrap_or_default().attributes)
        }))
    }
}
