//! The active span of OpenTelemetry's SDK or agent for Java, from the thread's locals in HotSpot's heap.

mod abi;
mod classes;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod fuzz;
mod path;

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use profcol_executable::Executable;
use profcol_process::Memory;
use profcol_sys::LoadBias;

use self::abi::JavaSpansLayout;
use self::classes::{Classes, Metadata};
use self::path::{Encoding, NoPath, Statics};
use crate::hotspot::{Exports, Tables};
use crate::{
    Caches, Definition, Findings, Instance, Loaded, NotReady, Options, Resolved, Runtime, Status, Walked,
    spans,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

/// After more, the next look waits its usual time, which bounds what a VM can make them cost.
const MAX_CLASSES_OF_A_QUICK_LOOK: usize = 4096;
/// The beginnings of the names of the VM's types that matter.
const TYPES: &[&str] = &[
    "Abstract_VM",
    "CodeCache",
    "CollectedHeap",
    "Compressed",
    "ConstantPool",
    "Flag",
    "InstanceKlass",
    "JavaThread",
    "JVMFlag",
    "Klass",
    "Symbol",
    "SystemDictionary",
    "Thread",
    "Universe",
    "vmClasses",
];

struct Library {
    exports: Exports,
    tables: OnceCell<Arc<Tables>>,
}

fn recognize(Executable { elf, .. }: &Executable, options: &Options) -> Option<Rc<dyn Runtime>> {
    let exports = Exports::of(elf).filter(|_| options.reads_sdk_of("hotspot"))?;
    Some(Rc::new(Library { exports, tables: OnceCell::new() }))
}

impl Runtime for Library {
    fn attach(self: Rc<Self>, _: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let search = Search {
            tables: self.tables.get().cloned(),
            classes: None,
            encoding: None,
            path: Err(NoPath::NoSdk),
        };
        Ok(Box::new(Reader { library: self, search, is_loading: true }))
    }
}

/// It goes on for the life of the VM, which can load an SDK or another kind of span at any time.
#[derive(Clone)]
struct Search {
    tables: Option<Arc<Tables>>,
    classes: Option<Classes>,
    encoding: Option<Encoding>,
    path: Result<JavaSpansLayout, NoPath>,
}

impl Search {
    /// Gives whether the next step should come soon.
    fn step(&mut self, exports: &Exports, memory: &dyn Memory, bias: LoadBias) -> Option<bool> {
        self.tables = self.tables.take().or_else(|| exports.read(memory, bias, TYPES).map(Arc::new));
        let statics = Statics { metadata: Metadata { tables: self.tables.as_ref()?, memory }, bias };
        self.classes = self.classes.take().or_else(|| statics.class_of_objects().map(Classes::under));
        let classes = self.classes.as_mut()?;
        let known = classes.found.len();
        let loaded = classes.look(statics.metadata)?;
        if classes.found.len() > known && classes.prefix_of_api().is_some() {
            let encoding = self.encoding.map_or_else(|| statics.encoding(classes), Ok);
            self.encoding = encoding.ok();
            self.path = encoding.and_then(|encoding| encoding.path(classes, statics.metadata));
        }
        Some((1..=MAX_CLASSES_OF_A_QUICK_LOOK).contains(&loaded))
    }
}

struct Reader {
    library: Rc<Library>,
    search: Search,
    is_loading: bool,
}

impl Instance for Reader {
    fn layout(&self) -> Option<&[u8]> {
        self.search.path.as_ref().ok().map(bytemuck::bytes_of)
    }

    fn is_watching(&self) -> bool {
        self.search.path != Err(NoPath::Barriers)
    }

    fn expects_change(&self) -> bool {
        self.is_loading && self.is_watching()
    }

    fn refresh(&mut self, loaded: &Loaded<'_>) {
        let (mut search, exports, bias) = (self.search.clone(), self.library.exports.clone(), loaded.bias);
        let step = move |memory: &dyn Memory| (search.step(&exports, memory, bias), search);
        let Some((is_loading, search)) = loaded.process.own_memory().and_then(|memory| memory.inspect(step))
        else {
            self.is_loading = false;
            return;
        };
        (self.is_loading, self.search) = (is_loading == Some(true), search);
        // A process's tables serve others only once they have led to its classes.
        if let Some(tables) = self.search.tables.as_ref().filter(|_| is_loading.is_some()) {
            self.library.tables.get_or_init(|| tables.clone());
        }
    }

    fn resolve(&mut self, _: &Walked<'_>, findings: Findings<'_>, _: &mut Caches, into: &mut Resolved) {
        spans::offer(findings, into);
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::of_spans(match self.search.path {
            Ok(_) => "they are read from the thread locals of OpenTelemetry's SDK",
            Err(NoPath::NoSdk) => "it has not used OpenTelemetry's SDK or agent",
            Err(NoPath::Barriers) => "under ZGC it needs the publisher in sdk/java",
            Err(NoPath::Unknown) => "this version of the VM or the SDK needs the publisher in sdk/java",
        })
    }
}

#[cfg(test)]
mod tests {
    use profcol_sys::ProcessAddress;

    use super::*;
    use crate::objects::Noise;

    #[test]
    fn no_vm_makes_the_search_panic_or_go_on_for_ever() {
        let mut looks = 0;
        for seed in 0..400 {
            let tables = fuzz::tables(seed >= 200);
            let metadata = Metadata { tables: &tables, memory: &Noise::new(seed, &[0, 1, 300]) };
            assert_eq!(metadata.field_offset(ProcessAddress(0x2_0000), "value"), None);
            looks += usize::from(Classes::under(ProcessAddress(0x2_0000)).look(metadata) > Some(0));
        }
        assert!(looks > 20, "{looks}");
    }
}
