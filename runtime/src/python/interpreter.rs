//! What an executable's CPython is like.

use std::cell::Cell;
use std::ops::Range;

use object::elf::SHT_SYMTAB;
use profcol_executable::{Elf, ElfAddress, Executable, Symbol};

use super::layout::{Layout, PUBLISHED_BYTES};
use crate::machine_code;
use crate::tls::Variable;

pub(crate) enum ThreadState {
    /// Where the pthread key is.
    Key(ElfAddress),
    Variable(Variable),
}

pub(crate) struct Interpreter {
    pub layout: Layout,
    pub thread_state: ThreadState,
    /// Of the newest interpreter, and then of the main one.
    pub list: ElfAddress,
    evaluator_symbol: Option<Symbol>,
    /// The code that runs Python frames: up to 3.10, one in each of its native frames.
    pub evaluator: Vec<Range<u64>>,
    /// That of the last process. It stands in while a new one has made none, as they nearly always agree.
    pub usual_key: Cell<u32>,
}

/// The error says why its frames cannot be read.
pub(crate) fn examine(executable: &Executable) -> Option<Result<Interpreter, String>> {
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
    let unknown = |why: &str| Some(Err(why.to_owned()));
    let (Some(minor), Some(runtime)) = (minor, runtime) else {
        return unknown("it is older than 3.9, or embedded without any symbols");
    };
    let Some(layout) = Layout::built_in(minor).or_else(|| Layout::published(&published)) else {
        return unknown(&format!(
            "profcol reads 3.9 to 3.15, and this is 3.{minor} or an unusual build of it"
        ));
    };
    let variable = || machine_code::variable_of(elf, &symbol("PyGILState_GetThisThreadState")?);
    // Up to 3.11 the two mutexes of the GIL come before the key, and glibc's are larger on arm64.
    let has_large_mutexes = elf.is_aarch64() && minor <= 11 && machine_code::needs_glibc(elf);
    let layout =
        Layout { key: layout.key.map(|key| if has_large_mutexes { key + 16 } else { key }), ..layout };
    let key = layout.key.map(|key| ThreadState::Key(ElfAddress(runtime.0.wrapping_add(key))));
    let Some(thread_state) = key.or_else(|| variable().map(ThreadState::Variable)) else {
        return unknown("its thread state is not found without the symbol PyGILState_GetThisThreadState");
    };
    let (evaluator_symbol, evaluator) = (evaluator, Vec::new());
    let list = ElfAddress(runtime.0.wrapping_add(layout.interpreters.into()));
    Some(Ok(Interpreter { layout, thread_state, list, evaluator_symbol, evaluator, usual_key: Cell::new(0) }))
}

impl Interpreter {
    /// Finding all of it takes decoding its instructions.
    pub(super) fn with_evaluator(self, elf: &Elf) -> Self {
        let evaluator = self
            .evaluator_symbol
            .map(|function| machine_code::whole_function(elf, machine_code::extent_of(&function)));
        Self { evaluator: evaluator.unwrap_or_default(), ..self }
    }
}
