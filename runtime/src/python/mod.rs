//! CPython: recognises an interpreter, and tells BPF where its threads keep their frames.

mod code;
mod layout;
mod lines;
mod machine_code;
mod reader;

use std::ops::Range;
use std::rc::Rc;

use bytemuck::{Pod, Zeroable};
use object::elf::SHT_SYMTAB;
use profcol_executable::{ElfAddress, Executable};

use self::layout::{Layout, Offsets, PUBLISHED_BYTES};
use crate::tls::{Place, Variable};
use crate::{Frames, Hooks, Loaded, Reader, Runtime, Walked};

/// `struct python_layout` of the BPF programs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Hook {
    key_address: u64,
    variable: Place,
    offsets: Offsets,
    may_use_musl: u8,
    unused: [u8; 2],
}

enum ThreadState {
    Key(ElfAddress),
    Variable(Variable),
}

struct Interpreter {
    layout: Layout,
    thread_state: ThreadState,
    /// The code that runs Python frames: up to 3.10, one in each of its native frames.
    evaluator: Vec<Range<u64>>,
}

/// An interpreter whose frames cannot be read, and why.
#[derive(Clone)]
struct Unknown(String);

pub(crate) fn recognize(executable: &Executable) -> Option<Rc<dyn Runtime>> {
    Some(match examine(executable)? {
        Ok(interpreter) => Rc::new(interpreter),
        Err(unknown) => Rc::new(unknown),
    })
}

/// The offsets at which an interpreter is read, for the test that compares them with its headers.
pub fn python_offsets(executable: &Executable) -> Option<String> {
    Some(format!("{:?}", examine(executable)?.ok()?.layout))
}

fn examine(executable: &Executable) -> Option<Result<Interpreter, Unknown>> {
    let elf = &executable.elf;
    // A program that embeds Python need not export it.
    let section = elf.section(".PyRuntime");
    let symbol =
        |name| elf.exported(name).or_else(|| section.and_then(|_| elf.find_symbol(SHT_SYMTAB, name)));
    let evaluator = symbol("_PyEval_EvalFrameDefault");
    if evaluator.is_none() && section.is_none() {
        return None;
    }
    let in_file = |address, len| elf.contents.read_at_most(elf.locate(address)?.0, len).ok();
    let runtime = symbol("_PyRuntime").map(|it| ElfAddress(it.value)).or(section.map(|it| it.address));
    let published = runtime.and_then(|runtime| in_file(runtime, PUBLISHED_BYTES)).unwrap_or_default();
    let minor = Layout::published_minor(&published)
        .or_else(|| in_file(ElfAddress(symbol("Py_Version")?.value), 4)?.get(2).copied())
        // Each of these functions is new in its version.
        .or_else(|| {
            [("PyGC_Enable", 10), ("PyFrame_GetCode", 9)]
                .into_iter()
                .find_map(|(name, minor)| symbol(name).map(|_| minor))
        });
    let unknown = |why: &str| Some(Err(Unknown(why.to_owned())));
    let (Some(minor), Some(runtime)) = (minor, runtime) else {
        return unknown("it is older than 3.9, or embedded without any symbols");
    };
    let Some(layout) = Layout::built_in(minor).or_else(|| Layout::published(&published)) else {
        return unknown(&format!(
            "profcol reads 3.9 to 3.15, and this is 3.{minor} or an unusual build of it"
        ));
    };
    let variable = || machine_code::variable_of(elf, &symbol("PyGILState_GetThisThreadState")?);
    let key = layout.key.map(|key| ThreadState::Key(ElfAddress(runtime.0.wrapping_add(key))));
    let Some(thread_state) = key.or_else(|| variable().map(ThreadState::Variable)) else {
        return unknown("its thread state is not found without the symbol PyGILState_GetThisThreadState");
    };
    let evaluator =
        evaluator.map(|function| machine_code::whole_function(elf, &function)).unwrap_or_default();
    Some(Ok(Interpreter { layout, thread_state, evaluator }))
}

impl Runtime for Interpreter {
    fn attach(&self, loaded: &Loaded<'_>, hooks: &mut Hooks) -> Option<()> {
        let hook =
            Hook { offsets: self.layout.offsets, may_use_musl: loaded.uses_musl.into(), ..Hook::default() };
        hooks.python = match self.thread_state {
            ThreadState::Key(key) => Hook { key_address: key.0.wrapping_add(loaded.bias), ..hook },
            ThreadState::Variable(variable) => Hook { variable: variable.place(loaded)?, ..hook },
        };
        Some(())
    }

    fn reader(self: Rc<Self>, loaded: &Loaded<'_>) -> Option<Box<dyn Reader>> {
        Some(Box::new(reader::Python::new(self, loaded.bias)))
    }
}

impl Runtime for Unknown {
    fn reader(self: Rc<Self>, _: &Loaded<'_>) -> Option<Box<dyn Reader>> {
        Some(Box::new((*self).clone()))
    }
}

impl Reader for Unknown {
    fn read(&mut self, _: &Walked<'_>, _: &mut Frames) {}

    fn describe(&mut self, _: &Walked<'_>) -> String {
        format!("CPython, with native frames only: {}", self.0)
    }

    fn tidy(&mut self) {}

    fn heap_bytes(&self) -> usize {
        0
    }
}
