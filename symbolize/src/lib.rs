//! Address to function, file, line and inlined callers.

mod budget;
mod debug_files;
mod demangle;
mod dwarf;
mod file;
mod kernel;
mod older_mangling;
mod symbols;

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use profcol_executable::{ElfAddress, Executable, FileId, GoTable, KERNEL_IMAGE_NAME, Store};

use crate::budget::Budget;
pub use crate::debug_files::{DebugFiles, Downloads};
use crate::file::{Companions, FileNames};
use crate::kernel::KernelSymbols;

const MAX_BUILDS: usize = 1000;
const RETRY_INTERVAL: Duration = Duration::from_secs(600);
const IDLE: Duration = Duration::from_secs(300);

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
    NoDebugFile,
    NoMemory,
}

impl Miss {
    pub const ALL: [Self; 5] =
        [Self::NoSymbol, Self::FileGone, Self::FileChanged, Self::NoDebugFile, Self::NoMemory];

    pub fn reason(self) -> &'static str {
        match self {
            Self::NoSymbol => "no symbol",
            Self::FileGone => "file gone",
            Self::FileChanged => "file changed",
            Self::NoDebugFile => "no debug file",
            Self::NoMemory => "memory limit",
        }
    }
}

enum InHand {
    File(FileId),
    Build(String),
}

pub struct Symbolizer {
    files: HashMap<FileId, (FileNames, Instant)>,
    /// Debug files for the frames of other machines, by build id.
    builds: HashMap<String, (Option<Arc<Executable>>, FileNames, Instant)>,
    debug_files: DebugFiles,
    retried_at: Instant,
    kernel: KernelSymbols,
    budget: Rc<Budget>,
    in_hand: Option<InHand>,
    /// What the other files take, or more.
    most_bytes_aside: usize,
    evictions: u64,
}

impl Symbolizer {
    /// Where debug information does not fit in `memory_bytes`, names come from symbols alone.
    pub fn new(memory_bytes: usize, debug_files: DebugFiles) -> Self {
        Self {
            files: HashMap::default(),
            builds: HashMap::default(),
            debug_files,
            retried_at: Instant::now(),
            kernel: KernelSymbols::default(),
            budget: Rc::new(Budget::new(memory_bytes)),
            in_hand: None,
            most_bytes_aside: 0,
            evictions: 0,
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
        self.take_in_hand(InHand::File(executable.id));
        let new = || (FileNames::new(&self.budget), Instant::now());
        let (names, last_used) = self.files.entry(executable.id).or_insert_with(new);
        // What was missed while its reads failed must not stay missing.
        if names.failed_reads != executable.elf.contents.failed_reads() {
            *names = FileNames::new(&self.budget);
            names.failed_reads = executable.elf.contents.failed_reads();
        }
        *last_used = Instant::now();
        let go = executable.go.as_ref().map(|program| GoTable::new(program, &executable.elf));
        let files = &self.debug_files;
        Ok(move |address| names.resolve(executable, go.as_ref(), files, address))
    }

    /// For a program that is not on this machine. Addresses in a kernel's image count from the start of its text.
    pub fn in_build(
        &mut self,
        id: &str,
        is_kernel: bool,
    ) -> Result<impl FnMut(ElfAddress) -> Result<Frames, Miss>, Miss> {
        if !self.builds.contains_key(id) && (self.builds.len() >= MAX_BUILDS || id.len() > 128) {
            return Err(Miss::NoDebugFile);
        }
        self.take_in_hand(InHand::Build(id.to_owned()));
        let files = &self.debug_files;
        let new = || (files.by_id(id), FileNames::new(&self.budget), Instant::now());
        let (file, names, last_used) = self.builds.entry(id.to_owned()).or_insert_with(new);
        *last_used = Instant::now();
        let file = file.as_ref().ok_or(Miss::NoDebugFile)?;
        let go = file.go.as_ref().map(|program| GoTable::new(program, &file.elf));
        let text = file
            .elf
            .sections
            .iter()
            .find(|section| is_kernel && section.name == ".text")
            .map_or(0, |text| text.address.0);
        Ok(move |ElfAddress(address)| {
            names.resolve(file, go.as_ref(), files, ElfAddress(address.wrapping_add(text)))
        })
    }

    /// Looks again for the debug files that were missing.
    pub fn retry_missing(&mut self) {
        self.files.retain(|_, (names, _)| !names.could_improve());
        self.builds.retain(|_, (file, ..)| file.is_some());
        self.retried_at = Instant::now();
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
        self.budget.refusals.get()
    }

    /// How many files' names had to be forgotten for lack of memory.
    pub fn evictions(&self) -> u64 {
        self.evictions
    }

    fn take_in_hand(&mut self, next: InHand) {
        let last = match self.in_hand.replace(next) {
            Some(InHand::File(id)) => self.files.get_mut(&id).map(|(names, _)| names),
            Some(InHand::Build(id)) => self.builds.get_mut(&id).map(|(_, names, _)| names),
            None => None,
        };
        self.most_bytes_aside += last.map_or(0, FileNames::put_aside);
        if self.most_bytes_aside > self.budget.all_files_bytes() {
            self.make_room();
        }
    }

    /// Forgets the files that were used longest ago, until the rest fit.
    fn make_room(&mut self) {
        self.all_names().for_each(|names| _ = names.put_aside());
        let of_files = self.files.values().map(|(names, used)| (*used, names.cache_bytes()));
        let of_builds = self.builds.values().map(|(_, names, used)| (*used, names.cache_bytes()));
        let (mut by_age, limit): (Vec<_>, _) =
            (of_files.chain(of_builds).collect(), self.budget.all_files_bytes());
        self.most_bytes_aside = by_age.iter().map(|(_, bytes)| bytes).sum();
        if self.most_bytes_aside <= limit {
            return;
        }
        by_age.sort_unstable();
        let mut gone = 0;
        while self.most_bytes_aside > limit / 8 * 7 && gone + 1 < by_age.len() {
            self.most_bytes_aside -= by_age[gone].1;
            gone += 1;
        }
        self.files.retain(|_, (_, used)| *used >= by_age[gone].0);
        self.builds.retain(|_, (.., used)| *used >= by_age[gone].0);
        self.evictions += gone as u64;
    }

    fn all_names(&mut self) -> impl Iterator<Item = &mut FileNames> {
        self.files
            .values_mut()
            .map(|(names, _)| names)
            .chain(self.builds.values_mut().map(|(_, names, _)| names))
    }

    /// Frees what is no longer of use. Call it between batches.
    pub fn tidy(&mut self, store: &Store) {
        self.files.retain(|id, (_, last_used)| store.contains(*id) && last_used.elapsed() < IDLE);
        let is_full = self.builds.len() >= MAX_BUILDS;
        self.builds
            .retain(|_, (file, _, last_used)| last_used.elapsed() < IDLE && (file.is_some() || !is_full));
        if self.retried_at.elapsed() > RETRY_INTERVAL {
            self.retry_missing();
        }
        self.all_names().for_each(FileNames::forget_unused);
        self.make_room();
    }
}

/// Where a program's names come from, for people. It downloads nothing.
pub fn describe_names(program: &Arc<Executable>) -> String {
    let Companions { debug, mini, .. } =
        Companions::find(program, &DebugFiles { directories: Vec::new(), downloads: None }, 8 << 20);
    let has = |name| program.elf.section(name).is_some();
    let sources = [
        (program.go.is_some(), "Go's .gopclntab"),
        (has(".debug_info"), "DWARF"),
        (debug.is_some(), "a separate debug file"),
        (mini.is_some(), "MiniDebugInfo"),
        (has(".symtab"), ".symtab"),
    ];
    let found: Vec<_> = sources.into_iter().filter_map(|(is_there, name)| is_there.then_some(name)).collect();
    if found.is_empty() {
        "exported symbols alone; install its debug package, or set DEBUGINFOD_URLS".to_owned()
    } else {
        found.join(", ")
    }
}
