//! Split DWARF: a unit keeps its lines in the program, and has its functions in a `.dwo` file or in a `.dwp` package.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use gimli::{DwarfPackage, Reader, Result, SectionId};
use profcol_executable::Executable;

use super::names::Names;
use super::paged::Allowance;
use super::scopes::Scopes;
use super::sections::{Sections, Unit, View, unit_at};

/// Opens the files that may have a unit which was built into the given path, as they are asked for.
pub(crate) type SplitFiles<'a> = &'a dyn Fn(&Path) -> Box<dyn Iterator<Item = Arc<Executable>> + 'a>;

/// Types can have units in front of the one with the code.
const MAX_UNITS_IN_FILE: usize = 1 << 16;

pub(super) struct Skeleton<'a, 'v> {
    pub view: &'v View<'a>,
    pub unit: &'v Unit<'a>,
    pub first_code: u64,
    pub scratch: &'v Allowance,
}

impl Skeleton<'_, '_> {
    fn path(&self) -> Option<PathBuf> {
        let name = self.view.attr_string(self.unit, self.unit.dwo_name().ok()??).ok()?;
        let parts = self.unit.comp_dir.iter().chain([&name]);
        parts.map(|part| Some(part.to_string_lossy().ok()?.into_owned())).collect()
    }

    /// With the names that they refer to by position, since the file does not stay open.
    pub fn scopes(&self, find: SplitFiles<'_>) -> Option<(Scopes, Vec<Box<str>>)> {
        self.unit.dwo_id?;
        find(&self.path()?).find_map(|file| self.scopes_in(&file).ok()?)
    }

    fn scopes_in(&self, file: &Arc<Executable>) -> Result<Option<(Scopes, Vec<Box<str>>)>> {
        let pages = Rc::new(Allowance::new(self.scratch.left() / 2));
        let sections = Sections::new(file, true, self.scratch, &pages)?;
        let (mut view, Some(id)) = (sections.view()?, self.unit.dwo_id) else { return Ok(None) };
        if file.elf.section(".debug_cu_index").is_some() {
            let empty = sections.reader(SectionId::EhFrame);
            let package = DwarfPackage::load(|id| Ok::<_, gimli::Error>(sections.reader(id)), empty)?;
            let Some(found) = package.find_cu(id, self.view)? else { return Ok(None) };
            view = found;
        } else {
            view.make_dwo(self.view);
        }
        let mut headers = view.units();
        for _ in 0..MAX_UNITS_IN_FILE {
            let Some(header) = headers.next()? else { break };
            if matches!(header.type_(), gimli::UnitType::SplitType { .. } | gimli::UnitType::Type { .. }) {
                continue;
            }
            let mut unit = unit_at(&view, header.offset().0)?;
            // The file is of another build.
            if unit.dwo_id != Some(id) {
                break;
            }
            unit.copy_relocated_attributes(self.unit);
            let unit = Rc::new(unit);
            let mut scopes = Scopes::read(
                &view,
                &unit,
                &mut Names::new(&[], &view, &unit),
                self.first_code,
                self.scratch,
            )?;
            let texts = scopes.take_names(|name| {
                let text = sections.text(name.section, name.offset as usize)?;
                self.scratch.spend(text.len()).map(|()| text)
            })?;
            return Ok(Some((scopes, texts)));
        }
        Ok(None)
    }
}
