//! Erlang's BEAM, whose generated code BPF steps.

mod aarch64;
mod abi;
mod build;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod fuzz;
mod names;

use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use profcol_executable::{ElfAddress, Executable};
use profcol_process::Memory;
use profcol_sys::{LoadBias, ProcessAddress};

use self::abi::BeamLayout;
use self::build::Build;
use self::names::Erlang;
use crate::interpreted::{Language, Namer};
use crate::jit::{self, Compiler};
use crate::machine_code::text_after;
use crate::objects::{read_array, read_value};
use crate::{
    Caches, Definition, Findings, Frame, Function, Instance, Loaded, NotReady, Options, Resolved, Runtime,
    Status, Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };
const RELEASES: RangeInclusive<u8> = 25..=29;
/// `mov sp, [r13 + offset]`, by which generated code takes up a process's stack.
const LOAD_OF_STACK: [u8; 3] = [0x49, 0x8b, 0x65];

/// For the other releases.
const COMPILER: Compiler = Compiler {
    title: "Erlang, but not a build of 25 to 29 with the JIT and its symbols",
    kind: Erlang::KIND,
    exported_symbol: "enif_alloc_resource",
    frame_pointer_flags: &["-JPperf"],
    without_frame_pointers: "start erl with +JPperf true",
    without_names: "start erl with +JPperf true",
    parse: |symbol| (symbol.trim_start_matches('$').trim_end_matches("-CodeInfoPrologue"), "", 0),
    ..Compiler::OTHER
};

struct Program {
    release: u8,
    build: Build,
}

fn recognize(executable @ Executable { elf, .. }: &Executable, _: &Options) -> Option<Rc<dyn Runtime>> {
    let by_perf_map = jit::recognize(&COMPILER, executable)?;
    let release = text_after(elf, "please re-compile this module with an Erlang/OTP ");
    let release =
        release.and_then(|text| text.split(' ').next()?.parse().ok()).filter(|it| RELEASES.contains(it));
    // The build without a JIT has the same symbols.
    let release =
        release.filter(|_| text_after(elf, "-JPperf").or_else(|| text_after(elf, "/tmp/perf-")).is_some());
    Some(
        release
            .and_then(|release| Some(Rc::new(Program { release, build: Build::of(elf)? }) as _))
            .unwrap_or(by_perf_map),
    )
}

impl Runtime for Program {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let (build, bias) = (&self.build, loaded.bias);
        let layout = BeamLayout {
            ranges: bias.to_process(build.ranges).0,
            code_index: bias.to_process(build.code_index).0,
            uses_musl: loaded.uses_musl.into(),
            process_in_scheduler: build.process_in_scheduler,
            functions_in_module: build.functions_in_module,
            ..BeamLayout::default()
        };
        let namer = Namer::new(Erlang { release: self.release, atoms: bias.to_process(build.atoms), layout });
        let stub = Function::new(Erlang::KIND, "(runtime stub)", "".into(), 0);
        let mut process = Process { program: self, bias, namer, stub };
        process.refresh(loaded);
        Ok(Box::new(process))
    }

    fn reads_perf_maps(&self) -> bool {
        true
    }
}

struct Process {
    program: Rc<Program>,
    bias: LoadBias,
    namer: Namer<Erlang>,
    stub: Rc<Function>,
}

impl Process {
    /// What the VM sets as it starts. The keys are made before any code is generated.
    fn started(&self, memory: &dyn Memory) -> Option<BeamLayout> {
        let normal_exit = memory.pointer(self.bias.to_process(self.program.build.normal_exit))?;
        let code: Vec<u8> = read_array(memory, normal_exit, 512, u64::MAX)?;
        let offset = match cfg!(target_arch = "aarch64") {
            true => aarch64::stack_in_process(&code)?,
            false => (*code.get(memchr::memmem::find(&code, &LOAD_OF_STACK)? + LOAD_OF_STACK.len())?).into(),
        };
        let key = read_value(memory, self.bias.to_process(self.program.build.key))?;
        Some(BeamLayout {
            normal_exit: normal_exit.0,
            stack_in_process: offset,
            key,
            ..self.namer.language.layout
        })
    }
}

impl Instance for Process {
    fn layout(&self) -> Option<&[u8]> {
        self.is_settled().then(|| bytemuck::bytes_of(&self.namer.language.layout))
    }

    fn claims(&self) -> Vec<Range<ProcessAddress>> {
        let place = |address| self.bias.to_process(ElfAddress(address));
        let parts = self.program.build.dirty_loop.iter().filter(|_| self.is_settled());
        parts.map(|part| place(part.start)..place(part.end)).collect()
    }

    fn claims_generated_code(&self) -> bool {
        self.is_settled()
    }

    fn is_starting(&self) -> bool {
        !self.is_settled()
    }

    fn is_settled(&self) -> bool {
        self.namer.language.layout.normal_exit != 0
    }

    fn refresh(&mut self, loaded: &Loaded<'_>) {
        if let Some(layout) = (!self.is_settled()).then(|| self.started(loaded.process)).flatten() {
            self.namer.language.layout = layout;
        }
    }

    fn resolve(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        caches: &mut Caches,
        into: &mut Resolved,
    ) {
        if walked.is_generated.is_none() {
            return;
        }
        if !self.is_settled() {
            into.unreliable_from = walked.generated().next().map(|first| first + 1);
        }
        let first = into.frames.len();
        self.namer.add_raw(walked, findings, &mut caches.code, into);
        into.frames[first..].iter_mut().for_each(|frame| frame.replaces = true);
        let stubs = walked
            .generated()
            .filter(|at| findings.raw_frames.binary_search_by_key(at, |raw| raw.frame as usize).is_err());
        into.frames.extend(stubs.map(|native| Frame {
            native,
            replaces: true,
            function: self.stub.clone(),
            line: 0,
        }));
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::of_frames(format!("Erlang {}, whose frames are read in BPF", self.program.release))
    }
}
