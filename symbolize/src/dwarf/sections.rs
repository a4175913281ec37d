//! The DWARF of one file, and where its units begin.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use gimli::{AttributeValue, DebugInfoOffset, DwarfSections, Error, Reader, Result, Section, SectionId};
use profcol_executable::Executable;

use super::paged::{Allowance, PagedReader, Pages};

pub(super) type View<'a> = gimli::Dwarf<PagedReader<'a>>;
pub(super) type Unit<'a> = gimli::Unit<PagedReader<'a>>;

/// Of a unit's abbreviations, and of its list of files. gimli keeps a hundred times as much for either.
const MAX_HEADER_BYTES: usize = 256 << 10;
const MAX_TEXTS: usize = 200;
const MAX_KEPT_TEXT_BYTES: usize = 128;
const NEEDED: [SectionId; 10] = [
    SectionId::DebugInfo,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// A package's index has to find each part that it lists.
const IN_PACKAGES: [SectionId; 5] = [
    SectionId::DebugCuIndex,
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
];

pub(super) struct Sections {
    /// In the order of `NEEDED` and `IN_PACKAGES`, and then an empty one.
    all: Vec<Pages>,
    pub unit_starts: Vec<usize>,
    /// A name in a compressed section costs a whole page, and most new addresses have a known one.
    texts: RefCell<HashMap<(SectionId, usize), Box<str>>>,
}

impl Sections {
    pub fn new(
        file: &Arc<Executable>,
        is_split: bool,
        kept: &Allowance,
        scratch: &Rc<Allowance>,
    ) -> Result<Self> {
        let name =
            |id: SectionId| if is_split { id.dwo_name() } else { NEEDED.contains(&id).then(|| id.name()) };
        let found = NEEDED.into_iter().chain(IN_PACKAGES).map(|id| file.elf.section(name(id)?)).chain([None]);
        let all = found.map(|section| Pages::new(file, section, kept, scratch)).collect::<Result<_>>()?;
        Ok(Self { all, unit_starts: Vec::new(), texts: RefCell::default() })
    }

    pub fn open(file: &Arc<Executable>, kept: &Allowance, scratch: &Rc<Allowance>) -> Result<Self> {
        let (mut sections, mut start) = (Self::new(file, false, kept, scratch)?, 0);
        loop {
            let info = gimli::DebugInfo::from(sections.reader(SectionId::DebugInfo));
            let Ok(len) =
                info.header_from_offset(DebugInfoOffset(start)).map(|it| it.length_including_self())
            else {
                break;
            };
            kept.spend(2 * size_of::<usize>())?;
            sections.unit_starts.push(start);
            start += len;
            if scratch.left() < 1 << 20 || sections.unit_starts.len().is_multiple_of(64) {
                sections.unload();
            }
        }
        Ok(sections)
    }

    pub fn reader(&self, id: SectionId) -> PagedReader<'_> {
        self.all
            [NEEDED.iter().chain(&IN_PACKAGES).position(|known| *known == id).unwrap_or(self.all.len() - 1)]
        .reader()
    }

    pub fn view(&self) -> Result<View<'_>> {
        DwarfSections::load(|id| Ok(self.reader(id))).map(|sections| sections.borrow(|reader| *reader))
    }

    pub fn text(&self, section: SectionId, offset: usize) -> Result<String> {
        let (mut reader, mut texts) = (self.reader(section), self.texts.borrow_mut());
        if let Some(known) = texts.get(&(section, offset)) {
            return Ok((**known).into());
        }
        reader.skip(offset)?;
        let text = String::from(reader.read_null_terminated_slice()?.to_string_lossy()?);
        if reader.is_packed() && text.len() <= MAX_KEPT_TEXT_BYTES {
            if texts.len() == MAX_TEXTS {
                texts.clear();
            }
            texts.insert((section, offset), (*text).into());
        }
        Ok(text)
    }

    pub fn text_bytes(&self) -> usize {
        self.texts.borrow().capacity() * MAX_KEPT_TEXT_BYTES
    }

    /// The start of the unit that holds an entry.
    pub fn unit_of(&self, offset: usize) -> Option<usize> {
        self.unit_starts[..self.unit_starts.partition_point(|start| *start <= offset)].last().copied()
    }

    pub fn unload(&mut self) {
        self.all.iter_mut().for_each(Pages::unload);
    }
}

pub(super) fn unit_at<'a>(view: &View<'a>, start: usize) -> Result<Unit<'a>> {
    let header = view.unit_header(DebugInfoOffset(start))?;
    let (mut table, offset) = (*view.debug_abbrev.reader(), header.debug_abbrev_offset());
    table.truncate(table.len().min(offset.0.saturating_add(MAX_HEADER_BYTES)))?;
    let abbreviations = gimli::DebugAbbrev::from(table).abbreviations(offset)?;
    let root = header.entry(&abbreviations, header.root_offset())?;
    for attribute in root.attrs() {
        if let AttributeValue::DebugLineRef(lines) = attribute.value() {
            check_line_header(*view.debug_line.reader(), lines.0)?;
        }
    }
    Unit::new_with_abbreviations(view, header, Arc::new(abbreviations))
}

fn check_line_header(mut lines: PagedReader<'_>, offset: usize) -> Result<()> {
    lines.skip(offset)?;
    let (_, format) = lines.read_initial_length()?;
    let version = lines.read_u16()?;
    lines.skip(if version >= 5 { 2 } else { 0 })?;
    if lines.read_length(format)? <= MAX_HEADER_BYTES { Ok(()) } else { Err(Error::UnsupportedOffset) }
}
