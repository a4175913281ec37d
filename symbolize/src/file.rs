//! The names in one file: Go's own table or DWARF where it has them, and symbols otherwise.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use profcol_executable::{ElfAddress, Executable, GoFrame, GoTable};

use crate::demangle::{demangle, is_mangled};
use crate::dwarf::{Dwarf, RawFrame};
use crate::paged::Budget;
use crate::symbols::Symbols;
use crate::{Frame, Frames, Function, Miss};

pub(crate) struct FileNames {
    symbols: OnceCell<Symbols>,
    dwarf: OnceCell<Option<Dwarf>>,
    budget: Rc<Budget>,
    /// Once memory has run out, parts of the DWARF stay unread until it is opened anew.
    is_short_of_memory: bool,
    provisional: Vec<ElfAddress>,
    by_address: HashMap<ElfAddress, Result<Frames, Miss>>,
    functions: HashMap<(String, String), Rc<Function>>,
}

impl FileNames {
    pub fn new(budget: &Rc<Budget>) -> Self {
        Self {
            symbols: OnceCell::new(),
            dwarf: OnceCell::new(),
            budget: budget.clone(),
            is_short_of_memory: false,
            provisional: Vec::new(),
            by_address: HashMap::default(),
            functions: HashMap::default(),
        }
    }

    pub fn remembered(&self) -> usize {
        self.by_address.len()
    }

    pub fn forget_addresses(&mut self) {
        (self.by_address, self.functions, self.provisional) = Default::default();
    }

    pub fn forget_dwarf(&mut self) {
        (self.dwarf, self.is_short_of_memory) = Default::default();
        for address in self.provisional.drain(..) {
            self.by_address.remove(&address);
        }
    }

    pub fn resolve(
        &mut self,
        executable: &Arc<Executable>,
        go: Option<&GoTable<'_>>,
        address: ElfAddress,
    ) -> Result<Frames, Miss> {
        if let Some(known) = self.by_address.get(&address) {
            return known.clone();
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
            None => self.native_frames(executable, address),
        };
        let frames: Frames = raw.into_iter().filter_map(|frame| self.frame(frame)).collect();
        let result = if frames.is_empty() { Err(Miss::NoSymbol) } else { Ok(frames) };
        self.by_address.insert(address, result.clone());
        result
    }

    fn native_frames(&mut self, executable: &Arc<Executable>, address: ElfAddress) -> Vec<RawFrame> {
        let refusals = self.budget.refusals();
        let dwarf = self.dwarf.get_or_init(|| Dwarf::open(executable, &self.budget)).as_ref();
        let from_dwarf = dwarf.map(|dwarf| dwarf.frames(address)).unwrap_or_default();
        let is_doubtful = dwarf.is_some_and(|dwarf| dwarf.has_dropped_functions_over_code);
        self.is_short_of_memory |= self.budget.refusals() > refusals;
        if self.is_short_of_memory && from_dwarf.is_empty() {
            self.provisional.push(address);
        }

        let elf = &executable.elf;
        combine(from_dwarf, is_doubtful, || {
            self.symbols.get_or_init(|| Symbols::read(elf)).name_at(elf, address)
        })
    }

    fn frame(&mut self, RawFrame { name, file, line, column, start_line }: RawFrame) -> Option<Frame> {
        let function = self.functions.entry((name?, file)).or_insert_with_key(|(name, file)| {
            let readable = demangle(name).unwrap_or_else(|| name.clone());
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
fn combine(
    mut frames: Vec<RawFrame>,
    is_doubtful: bool,
    symbol: impl FnOnce() -> Option<String>,
) -> Vec<RawFrame> {
    let in_dwarf = frames.last().and_then(|frame| frame.name.as_deref());
    if !is_doubtful && in_dwarf.is_some_and(is_mangled) {
        return frames;
    }
    let symbol = symbol();
    let agrees = in_dwarf
        .zip(symbol.as_deref())
        .is_some_and(|(name, symbol)| symbol.contains(name.split('<').next().unwrap_or(name)));
    if frames.is_empty() || (is_doubtful && !agrees) {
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
