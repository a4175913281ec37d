use std::rc::Rc;
use std::sync::Arc;

use addr2line::Context;
use gimli::SectionId;
use profcol_executable::{ElfAddress, Executable};

use crate::paged::{Budget, PagedReader};

const MAX_INLINED_FRAMES: usize = 256;

#[derive(Default)]
pub(crate) struct RawFrame {
    pub name: Option<String>,
    pub file: String,
    pub line: u32,
    pub column: u32,
    pub start_line: u32,
}

pub(crate) struct Dwarf {
    context: Context<PagedReader>,
    /// A linker moves the debug information of functions it dropped to address 0. That of a large one then
    /// lies over the code at the start of a position-independent file.
    pub has_dropped_functions_over_code: bool,
}

impl Dwarf {
    pub fn open(
        executable: &Arc<Executable>,
        supplement: Option<&Arc<Executable>>,
        budget: &Rc<Budget>,
    ) -> Option<Self> {
        use SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames, DebugTypes};
        let elf = &executable.elf;
        elf.section(".debug_info")?;
        let load = |file: &Arc<Executable>, id: SectionId| {
            let is_needed =
                !matches!(id, DebugLoc | DebugLocLists | DebugMacro | DebugMacinfo | DebugNames | DebugTypes);
            PagedReader::new(file, file.elf.section(id.name()).filter(|_| is_needed), budget)
        };
        let mut sections = gimli::Dwarf::load(|id| load(executable, id)).ok()?;
        if let Some(file) = supplement {
            sections.load_sup(|id| load(file, id)).ok()?;
        }
        let mut dwarf =
            Self { context: Context::from_dwarf(sections).ok()?, has_dropped_functions_over_code: false };
        let first_code = [".init", ".text"]
            .into_iter()
            .filter_map(|name| Some(elf.sections.iter().find(|it| it.name == name)?.address.0))
            .min();
        let before_code = first_code.and_then(|address| address.checked_sub(1));
        dwarf.has_dropped_functions_over_code =
            before_code.is_some_and(|address| !dwarf.frames(ElfAddress(address)).is_empty());
        Some(dwarf)
    }

    /// Innermost first. Empty if the address is unknown, or if a part of its information cannot be read.
    pub fn frames(&self, address: ElfAddress) -> Vec<RawFrame> {
        self.try_frames(address).unwrap_or_default()
    }

    fn try_frames(&self, address: ElfAddress) -> gimli::Result<Vec<RawFrame>> {
        let mut found = self.context.find_frames(address.0).skip_all_loads()?;
        let mut frames = Vec::new();
        while let Some(frame) = found.next()? {
            let name = frame.function.map(|name| name.raw_name().map(String::from)).transpose()?;
            let location = frame.location.as_ref();
            frames.truncate(MAX_INLINED_FRAMES - 1);
            frames.push(RawFrame {
                name: name.filter(|name| !name.is_empty()),
                file: location.and_then(|location| location.file).unwrap_or_default().to_owned(),
                line: location.and_then(|location| location.line).unwrap_or(0),
                column: location.and_then(|location| location.column).unwrap_or(0),
                start_line: 0,
            });
        }
        Ok(frames)
    }
}
