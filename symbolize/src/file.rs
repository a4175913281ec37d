//! The names in one file: Go's own table or DWARF where it has them, and symbols otherwise.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use profcol_executable::{Elf, ElfAddress, Executable, GoFrame, GoTable};

use crate::budget::Budget;
use crate::debug_files::{DebugFiles, mini_debug_info};
use crate::demangle::{demangle, is_mangled};
use crate::dwarf::{Dwarf, RawFrame};
use crate::symbols::Symbols;
use crate::{Frame, Frames, Function, Miss};

const BYTES_PER_ADDRESS: usize = 80;
const BYTES_PER_FUNCTION: usize = 240;

/// What holds a program's names beside the program itself.
pub(crate) struct Companions {
    pub debug: Option<Arc<Executable>>,
    supplement: Option<Arc<Executable>>,
    pub mini: Option<Elf>,
}

impl Companions {
    pub fn find(program: &Arc<Executable>, files: &DebugFiles, most_bytes: usize) -> Self {
        let has_dwarf = program.elf.section(".debug_info").is_some();
        let debug = if has_dwarf { None } else { files.for_program(program) };
        let supplement = files.supplement(debug.as_ref().unwrap_or(program), program);
        Self {
            mini: debug.is_none().then(|| mini_debug_info(&program.elf, most_bytes as u64)).flatten(),
            debug,
            supplement,
        }
    }
}

pub(crate) struct FileNames {
    companions: OnceCell<Companions>,
    /// Of the debug file, the small one inside, and the program.
    symbols: [Symbols; 3],
    remembered_bytes: usize,
    counted_bytes: usize,
    pub failed_reads: u64,
    dwarf: Option<Option<Dwarf>>,
    budget: Rc<Budget>,
    by_address: HashMap<ElfAddress, Result<Frames, Miss>>,
    functions: HashMap<(String, String), Rc<Function>>,
}

impl FileNames {
    pub fn new(budget: &Rc<Budget>) -> Self {
        Self {
            companions: OnceCell::new(),
            symbols: Default::default(),
            remembered_bytes: 0,
            counted_bytes: 0,
            failed_reads: 0,
            dwarf: None,
            budget: budget.clone(),
            by_address: HashMap::default(),
            functions: HashMap::default(),
        }
    }

    /// Whether a debug file that is missing so far would give more.
    pub fn could_improve(&self) -> bool {
        self.companions.get().is_some_and(|it| it.debug.is_none() && !matches!(self.dwarf, Some(Some(_))))
    }

    pub fn cache_bytes(&self) -> usize {
        let mini = self.companions.get().and_then(|it| it.mini.as_ref()).map_or(0, |elf| elf.contents.size());
        let dwarf = self.dwarf.as_ref().and_then(Option::as_ref).map_or(0, Dwarf::heap_bytes);
        self.remembered_bytes
            + dwarf
            + mini as usize
            + self.symbols.iter().map(Symbols::heap_bytes).sum::<usize>()
    }

    /// Lets go of its loaded pages, and gives by how much it has grown since the last call.
    pub fn put_aside(&mut self) -> usize {
        self.dwarf.iter_mut().flatten().for_each(|dwarf| dwarf.unload_beyond(0));
        let bytes = self.cache_bytes();
        bytes.saturating_sub(std::mem::replace(&mut self.counted_bytes, bytes))
    }

    pub fn forget_unused(&mut self) {
        self.symbols.iter_mut().for_each(Symbols::forget_if_unused);
    }

    pub fn resolve(
        &mut self,
        executable: &Arc<Executable>,
        go: Option<&GoTable<'_>>,
        files: &DebugFiles,
        address: ElfAddress,
    ) -> Result<Frames, Miss> {
        if let Some(known) = self.by_address.get(&address) {
            return known.clone();
        }
        if self.remembered_bytes > self.budget.index_bytes() {
            (self.by_address, self.functions, self.remembered_bytes) = Default::default();
        }
        let of_go = |GoFrame { name, file, line, start_line }| RawFrame {
            name: Some(name),
            file,
            line,
            column: 0,
            start_line,
        };
        let raw = match go.and_then(|table| table.frames(address)) {
            Some(frames) => frames.into_iter().map(of_go).collect(),
            None => self.native_frames(executable, files, address),
        };
        let frames: Frames = raw.into_iter().filter_map(|frame| self.frame(frame)).collect();
        self.remembered_bytes += BYTES_PER_ADDRESS + size_of_val(&*frames);
        let result = if frames.is_empty() { Err(Miss::NoSymbol) } else { Ok(frames) };
        self.by_address.insert(address, result.clone());
        result
    }

    fn native_frames(
        &mut self,
        executable: &Arc<Executable>,
        files: &DebugFiles,
        address: ElfAddress,
    ) -> Vec<RawFrame> {
        let most_bytes = self.budget.index_bytes();
        let Companions { debug, supplement, mini } =
            self.companions.get_or_init(|| Companions::find(executable, files, most_bytes));
        let open = || Dwarf::open(debug.as_ref().unwrap_or(executable), supplement.as_ref(), &self.budget);
        let from_dwarf = self
            .dwarf
            .get_or_insert_with(open)
            .as_mut()
            .map(|dwarf| {
                dwarf.frames(address, &|path| Box::new(DebugFiles::split(executable, path.to_owned())))
            })
            .unwrap_or_default();

        let mut tables = [debug.as_ref().map(|file| &file.elf), mini.as_ref(), Some(&executable.elf)]
            .into_iter()
            .zip(&mut self.symbols);
        let in_table =
            |(elf, symbols): (Option<&Elf>, &mut Symbols)| symbols.name_at(elf?, address, most_bytes);
        combine(from_dwarf, || tables.find_map(in_table))
    }

    fn frame(&mut self, RawFrame { name, file, line, column, start_line }: RawFrame) -> Option<Frame> {
        let function = self.functions.entry((name?, file)).or_insert_with_key(|(name, file)| {
            let readable = demangle(name).unwrap_or_else(|| name.clone());
            self.remembered_bytes += BYTES_PER_FUNCTION + readable.len() + 2 * (name.len() + file.len());
            Rc::new(Function {
                name: readable.into(),
                system_name: (**name).into(),
                file: (**file).into(),
                start_line,
            })
        });
        Some(Frame { function: function.clone(), line, column })
    }
}

/// Settles the outermost frame's name between DWARF and the symbol.
fn combine(mut frames: Vec<RawFrame>, symbol: impl FnOnce() -> Option<String>) -> Vec<RawFrame> {
    let in_dwarf = frames.last().and_then(|frame| frame.name.as_deref());
    if in_dwarf.is_some_and(is_mangled) {
        return frames;
    }
    let symbol = symbol();
    if frames.is_empty() {
        return vec![RawFrame { name: symbol, ..RawFrame::default() }];
    }
    // DWARF gives a C++ function with internal linkage no namespace, and assembly often no name.
    if let Some(outermost) = frames.last_mut()
        && (outermost.name.is_none() || symbol.as_deref().is_some_and(is_mangled))
    {
        outermost.name = symbol;
    }
    frames
}
