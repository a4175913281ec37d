//! Address to function, file, line and inlined callers.

mod demangle;
mod dwarf;
mod file;
mod kernel;
mod paged;
mod symbols;

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use profcol_executable::{ElfAddress, Executable, FileId, GoTable, KERNEL_IMAGE_NAME, Store};

use crate::file::FileNames;
use crate::kernel::KernelSymbols;
use crate::paged::Budget;

const MAX_REMEMBERED_ADDRESSES: usize = 100_000;
const IDLE: Duration = Duration::from_secs(300);
const DWARF_RESET_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    pub name: Box<str>,
    /// As the linker knows it.
    pub system_name: Box<str>,
    pub file: Box<str>,
    /// Only Go states it, whose profile-guided optimization needs it.
    pub start_line: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub function: Rc<Function>,
    pub line: u32,
    pub column: u32,
}

/// The innermost inlined function comes first.
pub type Frames = Rc<[Frame]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    NoSymbol,
    FileGone,
    FileChanged,
}

impl Miss {
    pub const ALL: [Self; 3] = [Self::NoSymbol, Self::FileGone, Self::FileChanged];

    pub fn reason(self) -> &'static str {
        match self {
            Self::NoSymbol => "no symbol",
            Self::FileGone => "file gone",
            Self::FileChanged => "file changed",
        }
    }
}

pub struct Symbolizer {
    files: HashMap<FileId, (FileNames, Instant)>,
    kernel: KernelSymbols,
    budget: Rc<Budget>,
    dwarf_reset_at: Instant,
    refusals_at_reset: u64,
}

impl Symbolizer {
    /// Past `dwarf_bytes` of debug information in memory, names come from symbols alone.
    pub fn new(dwarf_bytes: usize) -> Self {
        Self {
            files: HashMap::default(),
            kernel: KernelSymbols::default(),
            budget: Rc::new(Budget::new(dwarf_bytes)),
            dwarf_reset_at: Instant::now(),
            refusals_at_reset: 0,
        }
    }

    /// For naming many addresses of one file.
    pub fn in_file(
        &mut self,
        executable: &Arc<Executable>,
    ) -> Result<impl FnMut(ElfAddress) -> Result<Frames, Miss>, Miss> {
        if !executable.is_unmodified() {
            return Err(Miss::FileChanged);
        }
        let new = || (FileNames::new(&self.budget), Instant::now());
        let (names, last_used) = self.files.entry(executable.id).or_insert_with(new);
        *last_used = Instant::now();
        let go = executable.go.as_ref().map(|program| GoTable::new(program, &executable.elf));
        Ok(move |address| names.resolve(executable, go.as_ref(), address))
    }

    /// Reads the kernel's names, unless it has them. That takes a tenth of a second.
    pub fn load_kernel(&mut self) {
        self.kernel.load(KERNEL_IMAGE_NAME);
    }

    /// `offset` counts from the start of the module, or of the kernel's text.
    pub fn kernel_name(&mut self, module: &str, offset: u64) -> Result<&str, Miss> {
        self.kernel.name(module, offset).ok_or(Miss::NoSymbol)
    }

    /// How often debug information went unread for lack of memory.
    pub fn budget_refusals(&self) -> u64 {
        self.budget.refusals()
    }

    /// Frees what is no longer of use. Call it between batches.
    pub fn tidy(&mut self, store: &Store) {
        self.files.retain(|id, (_, last_used)| store.contains(*id) && last_used.elapsed() < IDLE);
        if self.files.values().map(|(names, _)| names.remembered()).sum::<usize>() > MAX_REMEMBERED_ADDRESSES
        {
            self.files.values_mut().for_each(|(names, _)| names.forget_addresses());
        }
        // The names found so far are remembered, so starting over gives the memory to those still missing.
        if self.budget.refusals() > self.refusals_at_reset
            && self.dwarf_reset_at.elapsed() > DWARF_RESET_INTERVAL
        {
            self.files.values_mut().for_each(|(names, _)| names.forget_dwarf());
            (self.dwarf_reset_at, self.refusals_at_reset) = (Instant::now(), self.budget.refusals());
        }
    }
}
