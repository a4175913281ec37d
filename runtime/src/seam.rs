//! What the profiler asks of a runtime.

use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use profcol_abi::PinnedMap;
use profcol_executable::Executable;
use profcol_model::Attributes;
use profcol_sys::{LoadBias, ProcessAddress};

use crate::cache::Caches;
use crate::frames::{Findings, Resolved, Walked};
use crate::heap::HeapSource;
use crate::inspected::Inspected;

/// The settings that concern runtimes.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The names of those that are turned off.
    pub disabled: Vec<String>,
    /// Whether spans are read only where a process publishes them.
    pub ignores_sdks: bool,
    /// Whether runtimes are asked how their allocations can be seen.
    pub profiles_memory: bool,
    /// The labels of Go that become attributes.
    pub labels: Vec<String>,
    /// The BPF file system in which OBI's map of active spans is, or is to be, pinned.
    pub obi_root: Option<PathBuf>,
}

/// Each runtime's folder has one, named `DEFINITION`.
#[derive(Clone, Copy)]
pub struct Definition {
    pub recognize: fn(&Executable, &Options) -> Option<Rc<dyn Runtime>>,
    /// For a runtime that needs no executable.
    pub in_every_process: fn(&Options) -> Option<Box<dyn Instance>>,
    pub pinned_map: fn(&Options) -> Option<PinnedMap>,
}

impl Definition {
    pub(crate) const NONE: Self =
        Self { recognize: |_, _| None, in_every_process: |_| None, pinned_map: |_| None };
}

/// The process cannot be read yet, as while its loader is at work. It is asked again.
#[derive(Clone, Copy, Debug)]
pub struct NotReady;

/// An executable as one process has loaded it.
pub struct Loaded<'a> {
    pub process: &'a Inspected<'a>,
    pub bias: LoadBias,
    pub uses_musl: bool,
    /// From the first to the last of the generated code in memory that it shares with other processes.
    pub shared_code: &'a dyn Fn() -> Option<Range<ProcessAddress>>,
}

/// A runtime as one executable has it.
pub trait Runtime {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady>;

    /// Whether it names generated code from perf maps, so that no one else has to.
    fn reads_perf_maps(&self) -> bool {
        false
    }
}

/// What `profcol explain` says of an instance.
#[derive(Default)]
pub struct Status {
    pub of_frames: Option<String>,
    pub of_spans: Option<&'static str>,
    /// Whether `of_frames` says why frames lack names or callers, and what to do.
    pub is_problem: bool,
}

impl Status {
    pub(crate) fn of_frames(sentence: String) -> Self {
        Self { of_frames: Some(sentence), ..Self::default() }
    }

    pub(crate) fn of_spans(sentence: &'static str) -> Self {
        Self { of_spans: Some(sentence), ..Self::default() }
    }

    pub(crate) fn problem(sentence: String) -> Self {
        Self { is_problem: true, ..Self::of_frames(sentence) }
    }
}

/// A runtime in one process.
pub trait Instance {
    /// What its C code is given, if it has any. A layout without addresses also serves the first samples of
    /// the next process that runs the program.
    fn layout(&self) -> Option<&[u8]> {
        None
    }

    /// The code whose frames its stepper walks. It can lie inside a file's text.
    fn claims(&self) -> Vec<Range<ProcessAddress>> {
        Vec::new()
    }

    /// Whether it also claims all generated code that no one else does.
    fn claims_generated_code(&self) -> bool {
        false
    }

    /// Whether it is about to have claims. Generated code is then not given to BPF, which would walk it wrongly.
    fn is_starting(&self) -> bool {
        false
    }

    /// Until it is, [`Self::refresh`] is called at growing intervals.
    fn is_settled(&self) -> bool {
        true
    }

    /// Whether [`Self::refresh`] is called every few seconds, for as long as the process has samples.
    fn is_watching(&self) -> bool {
        false
    }

    /// Whether it is called several times a second instead.
    fn expects_change(&self) -> bool {
        false
    }

    /// Brings the layout and the claims up to date. It is also called when the process has mapped a file.
    fn refresh(&mut self, _: &Loaded<'_>) {}

    /// Whether the process's context should be looked for from the start.
    fn needs_process_context(&self) -> bool {
        false
    }

    /// Whether it must know of a fork from before the profiler's start too.
    fn minds_forks(&self) -> bool {
        self.needs_process_context()
    }

    /// The resource that the process declares to the runtime. It is given once.
    fn take_resource(&mut self) -> Option<Attributes> {
        None
    }

    /// How its allocations can be seen.
    fn heap_source(&self) -> Option<HeapSource> {
        None
    }

    /// Makes frames, a span or labels of what its C code has found.
    fn resolve(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        caches: &mut Caches,
        into: &mut Resolved,
    );

    fn status(&mut self, walked: &Walked<'_>, caches: &mut Caches) -> Status;
}
