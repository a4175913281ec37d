//! The active span of OpenTelemetry's SDK for Python, from the thread's `contextvars`.

mod abi;

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use profcol_executable::Executable;

use self::abi::{PythonObjects, PythonSpansLayout};
use crate::python::{Interpreter, WayToThread, examine};
use crate::{
    Caches, Definition, Findings, Instance, Loaded, NotReady, Options, Resolved, Runtime, Status, Walked,
    spans,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

struct Library(Interpreter);

fn recognize(executable: &Executable, options: &Options) -> Option<Rc<dyn Runtime>> {
    options.reads_sdk_of("python").then_some(())?;
    Some(Rc::new(Library(examine(executable)?.ok()?)))
}

pub(crate) fn objects_of(Interpreter { layout, .. }: &Interpreter) -> PythonObjects {
    let (context, cached_keys) = match layout.minor {
        9 => (240, 848),
        10 => (240, 856),
        11 => (224, 856),
        12..=14 => (208, 864),
        _ => (232, 872),
    };
    let (header_bytes, managed_dict) = if layout.is_free_threaded { (32, 8) } else { (16, 24) };
    PythonObjects {
        cached_keys,
        minor: layout.minor,
        header_bytes,
        context,
        text: layout.ascii_data.saturating_sub(header_bytes),
        tuple_items: if layout.minor >= 14 { 16 } else { 8 },
        managed_dict,
    }
}

impl Runtime for Library {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let layout = PythonSpansLayout {
            thread_id: self.0.layout.offsets.thread_id.into(),
            may_use_musl: loaded.uses_musl.into(),
            objects: objects_of(&self.0),
            ..PythonSpansLayout::default()
        };
        let mut reader = Reader { library: self, way: WayToThread::default(), layout };
        reader.refresh(loaded);
        Ok(Box::new(reader))
    }
}

struct Reader {
    library: Rc<Library>,
    way: WayToThread,
    layout: PythonSpansLayout,
}

impl Instance for Reader {
    fn layout(&self) -> Option<&[u8]> {
        self.way.is_usable.then(|| bytemuck::bytes_of(&self.layout))
    }

    fn minds_forks(&self) -> bool {
        true
    }

    fn is_settled(&self) -> bool {
        self.way.is_settled
    }

    fn refresh(&mut self, loaded: &Loaded<'_>) {
        self.way.refresh(&self.library.0, loaded);
        (self.layout.key, self.layout.variable) = (self.way.key, self.way.variable);
    }

    fn resolve(&mut self, walked: &Walked<'_>, findings: Findings<'_>, _: &mut Caches, into: &mut Resolved) {
        let Some((record, words)) = findings.section else { return };
        // A fork has a copy of the span in which it was made, and that copy never ends.
        let is_inherited = |start: &u64| {
            let start = SystemTime::UNIX_EPOCH + Duration::from_nanos(u64::from_be(*start));
            walked.process.is_plain_fork && start < walked.process.clock.wall_time(walked.process.started)
        };
        match words.split_last() {
            Some((start, _)) if is_inherited(start) => {}
            Some((_, ids)) => spans::offer(Findings { section: Some((record, ids)), ..findings }, into),
            None => spans::offer(findings, into),
        }
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::of_spans("they are read from its contextvars, if it uses OpenTelemetry")
    }
}
