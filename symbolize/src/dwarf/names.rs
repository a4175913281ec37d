//! Finds where a function's name is written, which is often in another entry, unit or file.

use std::rc::Rc;

use foldhash::HashMap;
use gimli::{Attribute, AttributeValue, Result, SectionId, UnitOffset};

use super::paged::PagedReader;
use super::sections::{Sections, Unit, View, unit_at};

const MAX_HOPS: usize = 16;
const MAX_OPEN_UNITS: usize = 32;

/// The position of the file, of which the second is the supplement, and a place in it.
#[derive(Clone, Copy)]
pub(super) struct Name {
    pub file: u8,
    pub section: SectionId,
    pub offset: u32,
}

pub(super) struct Names<'a, 'v> {
    files: &'a [Sections],
    view: &'v View<'a>,
    /// Both by file and offset.
    units: HashMap<(u8, usize), Rc<Unit<'a>>>,
    known: HashMap<(u8, usize), Option<Name>>,
}

impl<'a, 'v> Names<'a, 'v> {
    pub fn new(files: &'a [Sections], view: &'v View<'a>, unit: &Rc<Unit<'a>>) -> Self {
        let units = [((0, unit.header.offset().0), unit.clone())].into_iter().collect();
        Self { files, view, units, known: HashMap::default() }
    }

    pub fn of(&mut self, unit: &Unit<'a>, attributes: &[Attribute<PagedReader<'a>>]) -> Result<Option<Name>> {
        self.of_entry(0, unit, attributes, MAX_HOPS)
    }

    fn view_of(&self, file: u8) -> &'v View<'a> {
        self.view.sup().filter(|_| file == 1).unwrap_or(self.view)
    }

    fn of_entry(
        &mut self,
        file: u8,
        unit: &Unit<'a>,
        attributes: &[Attribute<PagedReader<'a>>],
        hops: usize,
    ) -> Result<Option<Name>> {
        let first = |names: &[gimli::DwAt]| {
            names
                .iter()
                .find_map(|name| attributes.iter().find(|it| it.name() == *name))
                .map(Attribute::value)
        };
        let name = |file, section, offset: usize| {
            Ok(u32::try_from(offset).ok().map(|offset| Name { file, section, offset }))
        };
        let origin = match first(&[
            gimli::DW_AT_linkage_name,
            gimli::DW_AT_MIPS_linkage_name,
            gimli::DW_AT_name,
            gimli::DW_AT_abstract_origin,
            gimli::DW_AT_specification,
        ]) {
            Some(AttributeValue::String(text)) => return name(file, SectionId::DebugInfo, text.position()),
            Some(AttributeValue::DebugStrRef(at)) => return name(file, SectionId::DebugStr, at.0),
            Some(AttributeValue::DebugStrRefSup(at)) => return name(1, SectionId::DebugStr, at.0),
            Some(AttributeValue::DebugLineStrRef(at)) => return name(file, SectionId::DebugLineStr, at.0),
            Some(AttributeValue::DebugStrOffsetsIndex(index)) => {
                return name(file, SectionId::DebugStr, self.view_of(file).string_offset(unit, index)?.0);
            }
            Some(AttributeValue::UnitRef(at)) => (file, unit.header.offset().0.saturating_add(at.0)),
            Some(AttributeValue::DebugInfoRef(at)) => (file, at.0),
            Some(AttributeValue::DebugInfoRefSup(at)) => (1, at.0),
            _ => return Ok(None),
        };
        if let Some(known) = self.known.get(&origin) {
            return Ok(*known);
        }
        let found = hops.checked_sub(1).map_or(Ok(None), |hops| self.at(origin, hops))?;
        self.known.insert(origin, found);
        Ok(found)
    }

    fn at(&mut self, (file, offset): (u8, usize), hops: usize) -> Result<Option<Name>> {
        // A split unit has no others beside it.
        let only = || {
            self.units.keys().map(|(_, start)| *start).find(|start| self.files.is_empty() && *start <= offset)
        };
        let found = self.files.get(usize::from(file)).and_then(|sections| sections.unit_of(offset));
        let Some(start) = found.or_else(only) else { return Ok(None) };
        if !self.units.contains_key(&(file, start)) {
            if self.units.len() >= MAX_OPEN_UNITS {
                self.units.clear();
            }
            self.units.insert(
                (file, start),
                Rc::new(Unit { line_program: None, ..unit_at(self.view_of(file), start)? }),
            );
        }
        let unit = self.units[&(file, start)].clone();
        let entry = unit.entry(UnitOffset(offset - start))?;
        self.of_entry(file, &unit, entry.attrs(), hops)
    }
}
