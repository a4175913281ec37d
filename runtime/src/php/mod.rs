//! PHP, whose chain of frames BPF follows after the native walk.

mod abi;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod fuzz;
mod names;

use std::ops::Range;
use std::rc::Rc;

use iced_x86::{FlowControl, Instruction, Register};
use profcol_executable::{Elf, ElfAddress, Executable, Symbol, aarch64};
use profcol_sys::LoadBias;

use self::abi::{PhpLayout, PhpOffsets};
use self::names::Php;
use crate::interpreted::{Language, Namer, Unknown, frames_in, replace_generated};
use crate::machine_code::aarch64::Listing;
use crate::machine_code::{extent_of, instructions, text_after, whole_function};
use crate::{
    Caches, Definition, Findings, Function, Instance, Loaded, NotReady, Options, Resolved, Runtime, Status,
    Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

struct Program {
    version: String,
    offsets: PhpOffsets,
    globals: ElfAddress,
    evaluator: Vec<Range<u64>>,
    /// In it, the frames can already be those of the next fiber, or still those of the last.
    fiber_switch: Option<Range<u64>>,
    /// After a jump to the next instruction's handler. Only a VM that has such jumps lends its frame to the JIT.
    in_evaluator: Option<ElfAddress>,
}

fn offsets_of(version: &str) -> Option<PhpOffsets> {
    let (current_frame, filename, frame, delegate, placeholder) = match version {
        "7.4" => (488, 136, 64, 160, 200),
        "8.0" => (488, 144, 56, 152, 192),
        "8.1" | "8.3" => (488, 144, 56, 152, 184),
        "8.2" => (488, 152, 56, 152, 184),
        "8.4" => (488, 168, 56, 152, 184),
        "8.5" => (512, 168, 56, 152, 184),
        _ => return None,
    };
    Some(PhpOffsets { current_frame, filename, frame, delegate, placeholder })
}

/// For the test that compares them with a version's headers.
pub(crate) fn offsets(version: &str) -> Option<String> {
    use abi::*;
    Some(format!("{:?} {:?}", offsets_of(version)?, [PHP_BAILOUT, PHP_NAME, PHP_SCOPE, PHP_HASH]))
}

fn version_of(elf: &Elf) -> Option<String> {
    let text = text_after(elf, "X-Powered-By: PHP/")?;
    Some(text.split('.').take(2).collect::<Vec<_>>().join("."))
}

/// A handler jumps to the next through the register that has the instruction.
fn after_dispatch(elf: &Elf, evaluator: &Symbol) -> Option<ElfAddress> {
    if elf.is_aarch64() {
        use aarch64::Instruction::{IndirectJump, Transfer};
        let code: Vec<_> = Listing::read(elf, extent_of(evaluator))?.instructions().collect();
        let position = code
            .windows(2)
            .position(|pair| matches!(pair, [Transfer(load), IndirectJump(_)] if load.base == 28))?;
        return Some(ElfAddress(evaluator.value.wrapping_add(4 * (position as u64 + 2))));
    }
    let code = instructions(elf, evaluator)?;
    let dispatches = |pair: &&[Instruction]| {
        pair[1].flow_control() == FlowControl::IndirectBranch
            && pair.iter().any(|it| it.memory_base() == Register::R15)
    };
    code.windows(2).find(dispatches).map(|pair| ElfAddress(pair[1].next_ip()))
}

fn recognize(Executable { elf, .. }: &Executable, _: &Options) -> Option<Rc<dyn Runtime>> {
    let (evaluator, version) = (elf.exported("execute_ex")?, version_of(elf).unwrap_or("another".to_owned()));
    let Some(offsets) = offsets_of(&version) else {
        return Some(Unknown::because("PHP", &format!("profcol reads 7.4 to 8.5, and this is {version}")));
    };
    let Some(globals) = elf.exported("executor_globals") else {
        return Some(Unknown::because("PHP", "this is a thread-safe build"));
    };
    Some(Rc::new(Program {
        version,
        offsets,
        globals: ElfAddress(globals.value),
        fiber_switch: elf.exported("zend_fiber_switch_context").as_ref().map(extent_of),
        in_evaluator: after_dispatch(elf, &evaluator),
        evaluator: whole_function(elf, extent_of(&evaluator)),
    }))
}

impl Runtime for Program {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let layout = PhpLayout {
            globals: loaded.bias.to_process(self.globals).0,
            offsets: self.offsets,
            uses_musl: loaded.uses_musl.into(),
            ..PhpLayout::default()
        };
        let compiled = Function::new(Php::KIND, "(compiled code)", "".into(), 0);
        let mut process = Process {
            namer: Namer::new(Php(self.offsets)),
            program: self,
            bias: loaded.bias,
            layout,
            compiled,
        };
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
    layout: PhpLayout,
    namer: Namer<Php>,
    compiled: Rc<Function>,
}

impl Instance for Process {
    fn layout(&self) -> Option<&[u8]> {
        Some(bytemuck::bytes_of(&self.layout))
    }

    fn claims_generated_code(&self) -> bool {
        true
    }

    fn is_watching(&self) -> bool {
        self.layout.compiled_end == 0
    }

    /// The JIT's buffer lies in opcache's shared memory.
    fn refresh(&mut self, loaded: &Loaded<'_>) {
        if let Some((inside, buffer)) = self.program.in_evaluator.zip((loaded.shared_code)()) {
            let in_evaluator = loaded.bias.to_process(inside).0;
            self.layout = PhpLayout {
                compiled_start: buffer.start.0,
                compiled_end: buffer.end.0,
                in_evaluator,
                ..self.layout
            };
        }
    }

    fn resolve(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        caches: &mut Caches,
        into: &mut Resolved,
    ) {
        let evaluators = frames_in(walked, &self.program.evaluator, self.bias);
        if frames_in(walked, self.program.fiber_switch.as_slice(), self.bias).is_empty() {
            self.namer.add_chain(walked, findings, &evaluators, &mut caches.code, into);
        } else {
            into.is_cut = true;
        }
        replace_generated(walked, &self.compiled, into);
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::of_frames(format!("PHP {}, whose frames are read in BPF", self.program.version))
    }
}
