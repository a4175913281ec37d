//! HotSpot, whose frames BPF steps by the layouts that the VM's own tables give.

#[expect(dead_code, reason = "C makes the variants")]
mod abi;
mod allocations;
mod compiled;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod fuzz;
mod method;
mod names;
mod properties;
mod stubs;
mod tables;
mod vm;

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use object::elf::SHT_SYMTAB;
use profcol_abi::UserProbe;
use profcol_executable::{ElfAddress, Executable, FileId};
use profcol_model::Attributes;
use profcol_sys::ProcessAddress;

pub(crate) use self::method::read_symbol;
use self::names::Namer;
pub(crate) use self::tables::{Exports, Tables};
pub(crate) use self::vm::Numbers;
use self::vm::{Fault, Vm};
use crate::jit::{Compiler, Names};
use crate::{
    Caches, Definition, Findings, HeapSource, Instance, Loaded, NotReady, Options, Resolved, Runtime, Status,
    Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

/// For a VM whose tables cannot be used.
const COMPILER: Compiler = Compiler {
    title: "HotSpot",
    kind: "jvm",
    frame_pointer_flags: &["-XX:+PreserveFramePointer"],
    variables: &["JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"],
    without_frame_pointers: "give -XX:+PreserveFramePointer on its command line or in JAVA_TOOL_OPTIONS",
    without_names: "run `jcmd PID Compiler.perfmap` once it is warm",
    ..Compiler::OTHER
};

struct Library {
    file: FileId,
    /// It is there if memory is profiled, with probes unless the library is stripped.
    allocations: Option<Option<Rc<[UserProbe]>>>,
    exports: Option<Exports>,
    /// Of the list that names stubs, which only `.symtab` has.
    stub_list: Option<ElfAddress>,
    /// They are the same in every process, but only a process has them.
    tables: OnceCell<Arc<Tables>>,
}

fn recognize(Executable { elf, id, .. }: &Executable, options: &Options) -> Option<Rc<dyn Runtime>> {
    elf.exported("gHotSpotVMStructs")?;
    let stub_list = elf.find_symbol(SHT_SYMTAB, "_ZN12StubCodeDesc5_listE").map(|it| ElfAddress(it.value));
    let allocations = options.profiles_memory.then(|| allocations::probes_in(elf));
    Some(Rc::new(Library {
        file: *id,
        allocations,
        exports: Exports::of(elf),
        stub_list,
        tables: OnceCell::new(),
    }))
}

impl Library {
    /// A process's own `tables` serve others only once they have led to a running VM.
    fn read_vm(
        &self,
        Loaded { process, bias, .. }: &Loaded<'_>,
        own_tables: &mut Option<Arc<Tables>>,
    ) -> Result<(Vm, Option<Attributes>), Fault> {
        let exports = self.exports.clone().ok_or(Fault::Lacks("the layout of its tables".to_owned()))?;
        let (bias, known, stub_list) =
            (*bias, self.tables.get().cloned().or(own_tables.take()), self.stub_list);
        let memory = process.own_memory().ok_or(Fault::Unreadable)?;
        let read = memory.inspect(move |memory| {
            let tables = known
                .or_else(|| exports.read(memory, bias, tables::TYPES).map(Arc::new))
                .ok_or(Fault::Starting)?;
            let vm = Vm::read(&tables, memory, bias, stub_list);
            Ok((vm.map(|vm| (vm, properties::resource(&tables, memory, bias))), tables))
        });
        let (vm, tables) = read.ok_or(Fault::Unreadable)??;
        *own_tables = vm.is_err().then(|| tables.clone());
        vm.inspect(|_| drop(self.tables.set(tables)))
    }
}

impl Runtime for Library {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let (namer, from_perf_map) = (Err(Fault::Starting), Names::new(&COMPILER, loaded));
        let mut instance = HotSpot { library: self, own_tables: None, namer, resource: None, from_perf_map };
        instance.refresh(loaded);
        Ok(Box::new(instance))
    }

    fn reads_perf_maps(&self) -> bool {
        true
    }
}

struct HotSpot {
    library: Rc<Library>,
    own_tables: Option<Arc<Tables>>,
    namer: Result<Namer, Fault>,
    resource: Option<Attributes>,
    from_perf_map: Names,
}

impl Instance for HotSpot {
    fn layout(&self) -> Option<&[u8]> {
        Some(bytemuck::bytes_of(&self.namer.as_ref().ok()?.vm.layout))
    }

    fn claims(&self) -> Vec<Range<ProcessAddress>> {
        let heaps = self.namer.iter().flat_map(|namer| namer.vm.layout.heaps);
        heaps.map(|heap| ProcessAddress(heap.start)..ProcessAddress(heap.start) + heap.bytes.into()).collect()
    }

    fn is_starting(&self) -> bool {
        matches!(self.namer, Err(Fault::Starting))
    }

    fn is_settled(&self) -> bool {
        !matches!(self.namer, Err(Fault::Starting | Fault::Unreadable))
    }

    fn refresh(&mut self, loaded: &Loaded<'_>) {
        if !self.is_settled() {
            self.namer = self.library.read_vm(loaded, &mut self.own_tables).map(|(vm, resource)| {
                self.resource = resource;
                Namer::new(vm)
            });
        }
    }

    fn heap_source(&self) -> Option<HeapSource> {
        self.library.allocations.clone().flatten().map(HeapSource::Probes)
    }

    fn take_resource(&mut self) -> Option<Attributes> {
        self.resource.take().filter(|resource| !resource.0.is_empty())
    }

    fn resolve(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        caches: &mut Caches,
        into: &mut Resolved,
    ) {
        if let Some(class) = walked.allocated.filter(|class| class.0 != 0) {
            into.hidden.extend(walked.innermost_in(self.library.file));
            into.frames.extend(
                self.namer.as_mut().ok().map(|namer| namer.class_frame(walked, class, &mut caches.code)),
            );
        }
        match &mut self.namer {
            Ok(namer) => namer.name(walked, findings.raw_frames, &mut caches.code, into),
            Err(_) => self.from_perf_map.resolve(walked, findings, caches, into),
        }
    }

    fn status(&mut self, walked: &Walked<'_>, caches: &mut Caches) -> Status {
        match &self.namer {
            Ok(_) if self.library.allocations == Some(None) => Status::problem(
                "HotSpot, whose allocations are not seen, because its libjvm.so has been stripped".to_owned(),
            ),
            Ok(namer) => {
                Status::of_frames(format!("HotSpot {}, whose frames are read in BPF", namer.vm.version))
            }
            Err(Fault::Lacks(what)) => self.from_perf_map.status_because(
                &format!("this build is not known, as it lacks {what}"),
                walked,
                caches,
            ),
            Err(Fault::Starting) => Status::of_frames("HotSpot, which has not started yet".to_owned()),
            Err(Fault::Unreadable) => Status::problem(
                "HotSpot, whose memory cannot be read; `profcol doctor` checks the capabilities".to_owned(),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::Noise;

    #[test]
    fn no_vm_makes_a_reader_panic_or_go_on_for_ever() {
        let vm = &fuzz::vm(25);
        let (mut with_lines, mut with_scopes, object) = (0, 0, ProcessAddress(0x2_0000));
        for seed in 0..3000 {
            let memory = &Noise::new(seed, &[0, 1, 300]);
            with_lines +=
                usize::from(method::read(vm, memory, object).is_some_and(|it| !it.lines.is_empty()));
            let id = crate::objects::read_value(memory, object).unwrap_or(0);
            with_scopes += usize::from(compiled::read(vm, memory, object, id).is_some());
        }
        assert!(with_lines > 20 && with_scopes > 20, "{with_lines} {with_scopes}");
    }
}
