//! LuaJIT, whose interpreter and traces BPF steps.

mod abi;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod fuzz;
mod names;

use std::ops::Range;
use std::rc::Rc;

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use profcol_executable::aarch64::{self, FP, SP};
use profcol_executable::{Elf, ElfAddress, Executable};
use profcol_sys::ProcessAddress;

use self::abi::LuajitLayout;
use self::names::Lua;
use crate::interpreted::{Language, Namer, Unknown};
use crate::machine_code::aarch64::Listing;
use crate::machine_code::{function_at, instructions, instructions_in, tail_call, text_of};
use crate::{
    Caches, Definition, Findings, Frame, Function, Instance, Loaded, NotReady, Options, Resolved, Runtime,
    Status, Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

/// With the addresses in the file.
struct Library(LuajitLayout);

/// The interpreter reaches the global state through r14, at offsets that differ from build to build.
fn layout_of(elf: &Elf) -> Option<LuajitLayout> {
    let interpreter = function_at(elf, tail_call(&instructions(elf, &elf.exported("lua_resume")?)?)?)?;
    let (code, text) = (instructions_in(elf, interpreter.clone())?, text_of(elf)?);
    let adds = |it: &&Instruction| it.mnemonic() == Mnemonic::Add && it.op0_register() == Register::R14;
    let bias = code.iter().find(adds)?.try_immediate(1).ok()?;
    let field = |it: &Instruction| {
        (it.mnemonic() == Mnemonic::Mov
            && it.memory_base() == Register::R14
            && it.memory_index() == Register::None)
            .then(|| it.memory_displacement64().wrapping_add(bias))
    };
    // To enter a trace, it looks that up and soon stores the base.
    let enters = |run: &&[Instruction]| {
        field(&run[0]).is_some() && run[1].memory_index_scale() == 8 && run[4].op1_register() == Register::RDX
    };
    let entry = code.windows(5).filter(enters).find(|run| field(&run[4]).is_some())?;
    let stores_state =
        |it: &&Instruction| it.op1_kind() == OpKind::Immediate32 && it.immediate32() == u32::MAX;
    Some(LuajitLayout {
        text_start: text.start,
        text_end: text.end,
        interpreter_start: interpreter.start,
        interpreter_end: interpreter.end,
        trace_base: field(&entry[4])?.try_into().ok()?,
        trace_number: code.iter().filter(stores_state).find_map(field)?.try_into().ok()?,
        traces: field(&entry[0])?.try_into().ok()?,
    })
}

/// There x22 has the global state. To enter a trace, the interpreter stores the base from x19 in it.
fn layout_on_aarch64(elf: &Elf) -> Option<LuajitLayout> {
    let (interpreter, text) =
        (function_at(elf, Listing::of_exported(elf, "lua_resume")?.tail_call()?)?, text_of(elf)?);
    let code = Listing::read(elf, interpreter.clone())?;
    // Older builds have another C frame, with its record at the lower end.
    code.instructions().find(|it| *it == aarch64::Instruction::Add { to: FP, from: SP, amount: 192 })?;
    let store = code.transfers().find(|it| !it.is_load && it.base == 22 && it.registers[0] == 19)?;
    Some(LuajitLayout {
        text_start: text.start,
        text_end: text.end,
        interpreter_start: interpreter.start,
        interpreter_end: interpreter.end,
        trace_base: store.offset.try_into().ok()?,
        ..LuajitLayout::default()
    })
}

fn recognize(Executable { elf, .. }: &Executable, _: &Options) -> Option<Rc<dyn Runtime>> {
    elf.exported("luaJIT_setmode")?;
    Some(match if elf.is_aarch64() { layout_on_aarch64(elf) } else { layout_of(elf) } {
        Some(layout) => Rc::new(Library(layout)),
        None => {
            Unknown::because("LuaJIT", "profcol reads 2.1 with 64-bit references, and this is another build")
        }
    })
}

impl Runtime for Library {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let mut layout = self.0;
        for address in [
            &mut layout.text_start,
            &mut layout.text_end,
            &mut layout.interpreter_start,
            &mut layout.interpreter_end,
        ] {
            *address = loaded.bias.to_process(ElfAddress(*address)).0;
        }
        let [interpreter, trace] =
            ["(interpreter)", "(compiled code)"].map(|name| Function::new(Lua::KIND, name, "".into(), 0));
        Ok(Box::new(Process { layout, namer: Namer::new(Lua), interpreter, trace }))
    }

    fn reads_perf_maps(&self) -> bool {
        true
    }
}

struct Process {
    layout: LuajitLayout,
    namer: Namer<Lua>,
    interpreter: Rc<Function>,
    trace: Rc<Function>,
}

impl Instance for Process {
    fn layout(&self) -> Option<&[u8]> {
        Some(bytemuck::bytes_of(&self.layout))
    }

    fn claims(&self) -> Vec<Range<ProcessAddress>> {
        std::iter::once(
            ProcessAddress(self.layout.interpreter_start)..ProcessAddress(self.layout.interpreter_end),
        )
        .collect()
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
        self.namer.add_raw(walked, findings, &mut caches.code, into);
        into.frames.extend(walked.addresses.iter().enumerate().filter_map(|(native, address)| {
            let function =
                match (self.layout.interpreter_start..self.layout.interpreter_end).contains(&address.0) {
                    true => &self.interpreter,
                    false => walked.is_generated?(*address).then_some(&self.trace)?,
                };
            Some(Frame { native, replaces: true, function: function.clone(), line: 0 })
        }));
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::of_frames("LuaJIT 2.1, whose frames are read in BPF".to_owned())
    }
}
