//! V8, whose frames BPF steps. Its objects are read by the offsets that it exports for debuggers.

mod abi;
mod baseline;
mod build;
mod code;
mod function;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod fuzz;
mod heap;
mod learn;
mod names;
mod perf_map;
mod positions;
mod script;
mod wasm;

use std::ops::Range;
use std::rc::Rc;

use profcol_executable::{ElfAddress, Executable};
use profcol_sys::ProcessAddress;

use self::build::Build;
pub(crate) use self::build::{exported_number, known_version};
use self::names::Namer;
use self::perf_map::COMPILER;
use crate::jit::{self, Names};
use crate::{
    Caches, Definition, Findings, Instance, Loaded, NotReady, Options, Resolved, Runtime, Status, Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

struct Library {
    /// Or why its objects cannot be read.
    build: Result<Build, String>,
    dump_stream: Option<ElfAddress>,
}

fn recognize(executable: &Executable, _: &Options) -> Option<Rc<dyn Runtime>> {
    executable.elf.exported("_ZN2v87Isolate10GetCurrentEv")?;
    Some(Rc::new(Library {
        build: Build::read(&executable.elf),
        dump_stream: jit::dump_stream(&COMPILER, executable),
    }))
}

impl Runtime for Library {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let builtins =
            self.build.as_ref().ok().map(|build| build.builtins.map(|end| loaded.bias.to_process(end)));
        Ok(Box::new(V8 {
            namer: self.build.clone().map(Namer::new),
            builtins: builtins.map(|[start, end]| start..end),
            from_perf_map: Names::new(&COMPILER, loaded).with_dump_stream(self.dump_stream, loaded),
        }))
    }

    fn reads_perf_maps(&self) -> bool {
        true
    }
}

/// V8 maps its builtins a second time, near its generated code. That mapping gets an instance too, which only
/// claims them.
struct V8 {
    namer: Result<Namer, String>,
    builtins: Option<Range<ProcessAddress>>,
    from_perf_map: Names,
}

impl Instance for V8 {
    fn layout(&self) -> Option<&[u8]> {
        Some(bytemuck::bytes_of(&self.namer.as_ref().ok()?.build.layout))
    }

    fn claims(&self) -> Vec<Range<ProcessAddress>> {
        self.builtins.iter().cloned().collect()
    }

    fn claims_generated_code(&self) -> bool {
        true
    }

    fn resolve(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        caches: &mut Caches,
        into: &mut Resolved,
    ) {
        let Ok(namer) = &mut self.namer else {
            return self.from_perf_map.resolve(walked, findings, caches, into);
        };
        let unnamed = namer.name(walked, findings, &mut caches.code, &mut into.frames);
        for frame in unnamed {
            let listed = self.from_perf_map.name(walked, frame.native, caches).filter(|_| frame.replaces);
            into.unnamed += usize::from(listed.is_none());
            into.frames.push(listed.unwrap_or(frame));
        }
    }

    fn status(&mut self, walked: &Walked<'_>, caches: &mut Caches) -> Status {
        match &self.namer {
            Ok(Namer { build: Build { version: (major, minor), .. }, .. }) => {
                Status::of_frames(format!("V8 {major}.{minor}, whose frames are read in BPF"))
            }
            Err(reason) => self.from_perf_map.status_because(reason, walked, caches),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::heap::{Heap, Tagged};
    use super::*;
    use crate::objects::Noise;

    #[test]
    fn no_heap_makes_a_reader_panic_or_go_on_for_ever() {
        let build = &fuzz::build((13, 0));
        let mut found = 0;
        for seed in 0..2000 {
            let likely = &[0, 1, 1, 2, 3, 5, 8, 9, 130, 130, 130, 132, 134, 136, 137, 138, 139];
            let (memory, object) = (&Noise::new(seed, likely), Tagged(0x2_0001));
            let heap = Heap { build, memory };
            found += usize::from(function::read(heap, object).is_some() || heap.name(object).is_some());
            script::Script::read(heap, object, 0);
            if seed % 20 == 0 {
                code::read_wasm(heap, object, 0x3_0000);
                code::read(heap, 0x3_0000);
            }
        }
        assert!(found > 20, "{found}");
    }
}
