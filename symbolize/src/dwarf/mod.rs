//! Lines and inlined calls from DWARF. A unit is summarised in two small tables when an address first
//! falls in it, and the bytes that it came from are let go.

mod inflated;
mod lines;
mod names;
mod paged;
mod scopes;
mod sections;
mod split;
mod steps;

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use gimli::Result;
use profcol_executable::{ElfAddress, Executable};

use self::lines::{Lines, Place};
use self::names::Names;
use self::paged::Allowance;
use self::scopes::Scopes;
use self::sections::{Sections, View, unit_at};
use self::split::{Skeleton, SplitFiles};
use crate::Budget;

const MAX_INLINED_FRAMES: usize = 256;
/// How many ranges back a lookup goes to find the units that cover an address.
const MAX_CANDIDATES: usize = 16;
/// The pages that stay loaded from one unit to the next, since units share their strings.
const WARM_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(crate) struct RawFrame {
    pub name: Option<String>,
    pub file: String,
    pub line: u32,
    pub column: u32,
    pub start_line: u32,
}

#[derive(Default)]
struct Tables {
    scopes: Scopes,
    lines: Lines,
    /// Those of a split unit's scopes.
    names: Option<Vec<Box<str>>>,
}

impl Tables {
    fn bytes(&self) -> usize {
        let names: usize = self.names.iter().flatten().map(|name| size_of_val(name) + name.len()).sum();
        size_of::<Self>() + names + self.scopes.heap_bytes() + self.lines.heap_bytes()
    }
}

pub(crate) struct Dwarf {
    /// The file's own, and those of its supplement.
    files: Vec<Sections>,
    /// A linker moves the debug information of functions that it dropped to about address 0.
    first_code: u64,
    /// Sorted, each with the start of its unit.
    ranges: Vec<(Range<u64>, usize)>,
    /// A unit that cannot be read has empty ones.
    tables: HashMap<usize, Tables>,
    table_bytes: usize,
    kept: Allowance,
    scratch: Rc<Allowance>,
    budget: Rc<Budget>,
}

fn view_of(files: &[Sections]) -> Result<View<'_>> {
    let mut view = files[0].view()?;
    files.get(1).map(Sections::view).transpose()?.into_iter().for_each(|supplement| view.set_sup(supplement));
    Ok(view)
}

impl Dwarf {
    pub fn open(
        executable: &Arc<Executable>,
        supplement: Option<&Arc<Executable>>,
        budget: &Rc<Budget>,
    ) -> Option<Self> {
        executable.elf.section(".debug_info")?;
        let code = executable
            .elf
            .segments
            .iter()
            .filter(|segment| segment.executable && segment.kind == object::elf::PT_LOAD);
        let mut dwarf = Self {
            files: Vec::new(),
            first_code: code.map(|segment| segment.address.0).min().unwrap_or(0).max(1),
            ranges: Vec::new(),
            tables: HashMap::default(),
            table_bytes: 0,
            kept: Allowance::new(budget.dwarf_bytes()),
            scratch: Rc::new(Allowance::new(budget.dwarf_bytes())),
            budget: budget.clone(),
        };
        let files = [executable]
            .into_iter()
            .chain(supplement)
            .map(|file| Sections::open(file, &dwarf.kept, &dwarf.scratch));
        let opened = files.collect::<Result<_>>().and_then(|files| {
            dwarf.files = files;
            dwarf.find_ranges()
        });
        dwarf.count_refusals();
        opened.ok().map(|()| dwarf)
    }

    fn count_refusals(&self) {
        self.budget
            .refusals
            .update(|count| count + u64::from(self.kept.was_short() | self.scratch.was_short()));
    }

    fn add_ranges(
        ranges: &mut Vec<(Range<u64>, usize)>,
        unit: usize,
        kept: &Allowance,
        mut next: impl FnMut() -> Result<Option<gimli::Range>>,
    ) -> Result<()> {
        while let Some(range) = next()? {
            // Functions that follow each other have only padding between them.
            match ranges.last_mut().filter(|(last, of)| {
                *of == unit && (last.end..last.end.saturating_add(16)).contains(&range.begin)
            }) {
                Some((last, _)) => last.end = range.end,
                None if range.begin == 0 || range.begin >= range.end => {}
                None => kept
                    .spend(size_of::<(Range<u64>, usize)>())
                    .map(|()| ranges.push((range.begin..range.end, unit)))?,
            }
        }
        Ok(())
    }

    /// `.debug_aranges` saves opening each unit, but not every compiler writes it.
    fn find_ranges(&mut self) -> Result<()> {
        let (mut headers, mut listed) = (self.files[0].view()?.debug_aranges.headers(), HashSet::default());
        while let Ok(Some(header)) = headers.next() {
            let (unit, mut entries) = (header.debug_info_offset().0, header.entries());
            if Self::add_ranges(&mut self.ranges, unit, &self.kept, || {
                Ok(entries.next()?.map(|entry| entry.range()))
            })
            .is_ok()
            {
                listed.insert(unit);
            }
        }
        for start in self.files[0].unit_starts.clone().into_iter().filter(|start| !listed.contains(start)) {
            self.kept.check_time()?;
            self.unload_beyond(WARM_BYTES / 8);
            let view = view_of(&self.files)?;
            let found = unit_at(&view, start).and_then(|unit| view.unit_ranges(&unit));
            let _ = found
                .and_then(|mut found| Self::add_ranges(&mut self.ranges, start, &self.kept, || found.next()));
        }
        self.ranges.sort_unstable_by_key(|(range, unit)| (range.start, std::cmp::Reverse(*unit)));
        self.ranges.shrink_to_fit();
        Ok(())
    }

    /// Lets go of the loaded pages if they take more than `bytes`.
    pub fn unload_beyond(&mut self, bytes: usize) {
        let limit = self.budget.dwarf_bytes();
        if limit - self.scratch.left() > bytes.min(limit / 4) {
            self.files.iter_mut().for_each(Sections::unload);
        }
    }

    pub fn heap_bytes(&self) -> usize {
        let texts: usize = self.files.iter().map(Sections::text_bytes).sum();
        self.budget.dwarf_bytes() - self.kept.left() + self.table_bytes + texts
    }

    fn read_tables(&self, start: usize, find: SplitFiles<'_>) -> Result<Tables> {
        let (view, scratch) = (view_of(&self.files)?, Allowance::new(self.kept.left().saturating_mul(2)));
        let unit = Rc::new(unit_at(&view, start)?);
        let scopes =
            match (Skeleton { view: &view, unit: &unit, first_code: self.first_code, scratch: &scratch })
                .scopes(find)
            {
                Some((scopes, names)) => Ok((scopes, Some(names))),
                None => Scopes::read(
                    &view,
                    &unit,
                    &mut Names::new(&self.files, &view, &unit),
                    self.first_code,
                    &scratch,
                )
                .map(|scopes| (scopes, None)),
            };
        let read = scopes.and_then(|(scopes, names)| {
            Ok(Tables {
                lines: Lines::read(&view, &unit, self.first_code, scopes.calls(), &scratch)?,
                scopes,
                names,
            })
        });
        self.budget.refusals.update(|count| count + u64::from(scratch.was_short()));
        read
    }

    fn load(&mut self, unit: usize, find: SplitFiles<'_>) {
        let tables = self.read_tables(unit, find).unwrap_or_default();
        self.count_refusals();
        self.table_bytes += tables.bytes();
        // Addresses come in rounds, in which the oldest table is the next one needed. Any other will do.
        if self.table_bytes > self.kept.left() {
            self.tables.retain(|_, other| {
                let stays = self.table_bytes <= self.kept.left() / 16 * 15;
                self.table_bytes -= if stays { 0 } else { other.bytes() };
                stays
            });
        }
        self.tables.insert(unit, tables);
    }

    /// Innermost first. Empty if the address is unknown, or if its unit cannot be read.
    pub fn frames(&mut self, ElfAddress(address): ElfAddress, find: SplitFiles<'_>) -> Vec<RawFrame> {
        let passed = self.ranges.partition_point(|(range, _)| range.start <= address);
        for position in (0..passed).rev().take(MAX_CANDIDATES) {
            let (range, unit) = self.ranges[position].clone();
            if range.start >= self.first_code && address < range.end {
                self.unload_beyond(WARM_BYTES);
                if !self.tables.contains_key(&unit) {
                    self.load(unit, find);
                }
                let frames = self.frames_in(&self.tables[&unit], address);
                if !frames.is_empty() {
                    return frames;
                }
            }
        }
        Vec::new()
    }

    fn frames_in(&self, Tables { scopes, lines, names }: &Tables, address: u64) -> Vec<RawFrame> {
        let frame = |name, place: Place| RawFrame {
            name,
            file: lines.file(place).to_owned(),
            line: place.line,
            column: place.column.into(),
            start_line: 0,
        };
        let (mut place, mut frames) = (lines.place(address), Vec::new());
        let mut chain = scopes.at(address).peekable();
        while let Some(scope) = chain.next() {
            if frames.len() == MAX_INLINED_FRAMES - 1 && chain.peek().is_some() {
                place = Some(scope.call);
                continue;
            }
            let name = scope.name.and_then(|name| match names {
                Some(names) => Some(names.get(name.offset as usize)?.to_string()),
                None => self.files.get(usize::from(name.file))?.text(name.section, name.offset as usize).ok(),
            });
            frames.push(frame(
                name.filter(|name| !name.is_empty()),
                place.replace(scope.call).unwrap_or(Place::UNKNOWN),
            ));
        }
        if frames.is_empty() { place.map(|place| frame(None, place)).into_iter().collect() } else { frames }
    }
}
