//! .NET, whose code BPF steps. User space names it from the runtime's maps.

mod bounds;
mod code;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod fuzz;
mod metadata;
mod methods;
mod pdb;
mod ready_to_run;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use profcol_executable::{ElfAddress, Executable};
use profcol_process::Memory;
use profcol_sys::{LoadBias, ProcessAddress, Timestamp};

use self::code::CodeMap;
use self::methods::{MAX_MODULES, Method, Methods, STUB};
use self::pdb::Pdb;
use crate::cache::{CodeCache, Owner};
use crate::interpreted::{line_in, line_table};
use crate::jit::{self, Compiler};
use crate::machine_code::text_after;
use crate::objects::{Reader, read_value};
use crate::{
    Caches, Definition, Findings, Frame, Function, Instance, Loaded, NotReady, Options, Resolved, Runtime,
    Status, Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };
const VERSIONS: RangeInclusive<u8> = 6..=10;
const MAX_EXTENTS: usize = 16384;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const FOREVER: Timestamp = Timestamp(u64::MAX);

/// For the other versions.
const COMPILER: Compiler = Compiler {
    title: ".NET, but not one of 6 to 10 on x86-64",
    kind: "dotnet",
    exported_symbol: "coreclr_initialize",
    without_names: "set DOTNET_PerfMapEnabled=3",
    ..Compiler::OTHER
};

#[derive(Clone, Copy)]
struct Library {
    major: u8,
    /// The addresses of variables, for debuggers. The first is the map of code.
    table: ElfAddress,
}

fn recognize(executable @ Executable { elf, .. }: &Executable, _: &Options) -> Option<Rc<dyn Runtime>> {
    let known = elf.exported("g_dacTable").filter(|_| !elf.is_aarch64()).and_then(|table| {
        let major = text_after(elf, "@(#)Version ")?.split('.').next()?.parse().ok()?;
        VERSIONS.contains(&major).then(|| Rc::new(Library { major, table: ElfAddress(table.value) }) as _)
    });
    known.or_else(|| jit::recognize(&COMPILER, executable))
}

impl Runtime for Library {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let named = |name| Function::new(COMPILER.kind, name, "".into(), 0);
        Ok(Box::new(Process {
            library: *self,
            bias: loaded.bias,
            methods: None,
            extents: BTreeMap::new(),
            pdbs: HashMap::default(),
            owner: Owner::default(),
            reader: Reader::new(true),
            stub: named(STUB),
            unknown: named("[unknown .NET code]"),
        }))
    }

    fn reads_perf_maps(&self) -> bool {
        true
    }
}

#[derive(Clone, Copy)]
struct Extent {
    end: u64,
    /// What can be freed, or could not be read, is looked at again for later samples.
    known_until: Timestamp,
    /// Its `MethodDesc`, which stands for it in the cache too. It is missing if the code could not be read.
    method: Option<u32>,
    has_patchpoints: bool,
    has_frame_pointer: bool,
}

struct Process {
    library: Library,
    bias: LoadBias,
    methods: Option<Methods>,
    /// By their start.
    extents: BTreeMap<u64, Extent>,
    pdbs: HashMap<ProcessAddress, Option<Pdb>>,
    owner: Owner,
    reader: Reader,
    stub: Rc<Function>,
    unknown: Rc<Function>,
}

impl Process {
    fn find_methods(&self, memory: &dyn Memory) -> Option<Methods> {
        let (Library { major, table }, bias) = (self.library, self.bias);
        let root = match major {
            6 => bias.to_process(ElfAddress(
                read_value(memory, bias.to_process(table)).filter(|it: &u32| *it != 0)?.into(),
            )),
            _ => memory.pointer(bias.to_process(table)).filter(|it| it.0 != 0)?,
        };
        Some(Methods::new(CodeMap { major, root }))
    }

    fn keep(&mut self, walked: &Walked<'_>, method: Method, cache: &mut CodeCache) {
        let Method { code, name, definition, bounds, has_patchpoints, has_frame_pointer } = method;
        let source = definition.and_then(|(inside, row)| {
            let pdb = self.pdbs.entry(inside).or_insert_with(|| Pdb::find(walked.process, inside));
            pdb.as_ref()?.lines(walked.process, row)
        });
        if code.is_collectible || self.pdbs.len() > MAX_MODULES {
            self.pdbs.remove(&definition.unwrap_or_default().0);
        }
        let (file, points) = source.unwrap_or_default();
        let line_of =
            |il: u32| Some(points[points.partition_point(|[start, _]| *start <= il).checked_sub(1)?][1]);
        let lines = line_table(bounds.into_iter().filter_map(|[native, il]| Some([native, line_of(il)?])));
        let first_line = points.first().map_or(0, |[_, line]| *line);
        let function = match &*name {
            STUB => self.stub.clone(),
            _ => Function::new(COMPILER.kind, &name, cache.file(&file), first_line),
        };
        let (start, id) = (code.extent.start, code.method.unwrap_or_default().0 as u32);
        cache.insert(&self.owner, start, id, function, lines);
        let known_until = if code.is_collectible { walked.process.clock.now() } else { FOREVER };
        self.extents.extract_if(code.extent.clone(), |_, _| true).for_each(drop);
        self.extents.insert(
            start,
            Extent {
                end: code.extent.end,
                known_until,
                method: Some(id),
                has_patchpoints,
                has_frame_pointer,
            },
        );
    }

    fn learn(&mut self, walked: &Walked<'_>, addresses: Vec<u64>, cache: &mut CodeCache) {
        self.methods = self.methods.take().or_else(|| self.find_methods(walked.process));
        let Some(methods) = self.methods.clone() else { return };
        if self.extents.len() > MAX_EXTENTS {
            self.extents.clear();
        }
        for (address, method) in
            self.reader.read_each(walked, addresses, move |memory, it| methods.at(memory, *it))
        {
            let known_until = walked.time + RETRY_INTERVAL;
            match method {
                Some(method) => self.keep(walked, method, cache),
                None => {
                    _ = self.extents.insert(
                        address,
                        Extent {
                            end: address + 1,
                            known_until,
                            method: None,
                            has_patchpoints: false,
                            has_frame_pointer: true,
                        },
                    )
                }
            }
        }
    }

    fn frame(&self, walked: &Walked<'_>, native: usize, cache: &mut CodeCache) -> Option<(Frame, Extent)> {
        let address = walked.addresses[native].0;
        let (start, extent) = self.extents.range(..=address).next_back()?;
        (address < extent.end && walked.time <= extent.known_until).then_some(())?;
        let (function, line) = match extent.method {
            Some(id) => {
                let (code, position) = (cache.get(&self.owner, *start, id)?, (address - start) as u32);
                (code.function.clone(), code.line_at(position, |code| line_in(code, position)))
            }
            None => (self.unknown.clone(), 0),
        };
        Some((Frame { native, replaces: true, function, line }, *extent))
    }
}

impl Instance for Process {
    fn layout(&self) -> Option<&[u8]> {
        Some(&[])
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
        let cache = &mut caches.code;
        let mut found: Vec<_> =
            walked.generated().map(|native| (native, self.frame(walked, native, cache))).collect();
        let mut missing: Vec<_> =
            found.iter().filter(|it| it.1.is_none()).map(|it| walked.addresses[it.0].0).collect();
        if !missing.is_empty() {
            missing.sort_unstable();
            missing.dedup();
            self.learn(walked, missing, cache);
            found.iter_mut().for_each(|(native, frame)| {
                *frame = frame.take().or_else(|| self.frame(walked, *native, cache))
            });
        }
        let mut callee = None::<Extent>;
        for (native, frame) in found {
            let (frame, extent) = frame.unzip();
            let mut frame = frame.unwrap_or_else(|| Frame {
                native,
                replaces: true,
                function: self.unknown.clone(),
                line: 0,
            });
            // Whether its size has been guessed, if it has been stepped without a pointer.
            let frameless = findings.raw_frames.iter().find(|raw| raw.frame as usize == native);
            let frameless = frameless.map(|raw| raw.position != 0);
            // Stubs before version 8, and the collector's barriers, are in no map.
            if native == 0 && extent.is_some_and(|it| it.method.is_none()) && frameless.is_some() {
                frame.function = self.stub.clone();
            }
            let has_pointer = extent.is_none_or(|it| it.has_frame_pointer);
            if frameless.map_or(!has_pointer, |is_guess| is_guess && has_pointer) {
                into.unreliable_from.get_or_insert(native + 1);
            }
            // A method that has gone on in optimized code leaves its first frame on the stack.
            let pair = std::mem::replace(&mut callee, extent).zip(extent);
            if pair.is_some_and(|(inner, outer)| {
                inner.method == outer.method && outer.has_patchpoints && !inner.has_patchpoints
            }) {
                into.hidden.push(native);
            }
            into.unnamed += usize::from(Rc::ptr_eq(&frame.function, &self.unknown));
            into.frames.push(frame);
        }
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::of_frames(format!(
            ".NET {}, whose code is named from the runtime's own maps",
            self.library.major
        ))
    }
}
