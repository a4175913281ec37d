//! A method's file and lines, from the portable PDB beside its assembly.

use std::path::{Path, PathBuf};

use profcol_executable::{Contents, FileOffset, Handle};
use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::metadata::{DOCUMENT, METHOD_LINES, Metadata, take_number};
use crate::Inspected;
use crate::machine_code::find_in_file;
use crate::objects::MAX_NAME_BYTES;

struct File(Contents);

impl Memory for File {
    /// Text is read in blocks, which can reach past the end.
    fn read(&self, address: ProcessAddress, into: &mut [u8]) -> Option<()> {
        let bytes = self
            .0
            .read_at_most(FileOffset(address.0), into.len() as u64)
            .ok()
            .filter(|it| !it.is_empty() || into.is_empty())?;
        into.fill(0);
        into[..bytes.len()].copy_from_slice(&bytes);
        Some(())
    }
}

pub(super) struct Pdb {
    path: PathBuf,
    id: [u8; 16],
}

fn open(process: &Inspected<'_>, path: &Path) -> Option<Contents> {
    Handle::below(&process.procfs.root(process.task())?, path).map(Contents::File)
}

fn take_signed(bytes: &mut &[u8]) -> Option<i32> {
    let (number, bits) = take_number(bytes)?;
    Some((number >> 1) as i32 - (((number & 1) as i32) << (bits - 1)))
}

/// Offsets in the method's IL, each with the line that starts there. Those of other files are left out.
fn sequence_points(mut bytes: &[u8], mut document: u32) -> Option<(u32, Vec<[u32; 2]>)> {
    let (bytes, mut points) = (&mut bytes, Vec::<[u32; 2]>::new());
    let unsigned = |bytes: &mut &[u8]| Some(take_number(bytes)?.0);
    let (_signature, mut offset, mut line) = (unsigned(bytes)?, None::<u32>, None::<u32>);
    if document == 0 {
        document = unsigned(bytes)?;
    }
    let mut current = document;
    while let Some(step) = unsigned(bytes) {
        if step == 0 && offset.is_some() {
            current = unsigned(bytes)?;
            continue;
        }
        let at = *offset.insert(offset.unwrap_or(0).checked_add(step)?);
        // A point without extent is hidden.
        if [unsigned(bytes)?, unsigned(bytes)?] == [0, 0] {
            continue;
        }
        let start = match line {
            None => unsigned(bytes)?,
            Some(last) => last.checked_add_signed(take_signed(bytes)?)?,
        };
        let _column = unsigned(bytes)?;
        line = Some(start);
        points.extend((current == document).then_some([at, start]));
    }
    Some((document, points))
}

impl Pdb {
    /// Of the assembly that is mapped at an address. One from another build is not taken.
    pub fn find(process: &Inspected<'_>, address: ProcessAddress) -> Option<Self> {
        let assembly = process.procfs.path_mapped_at(process.task(), address)?;
        let path = assembly.with_extension("pdb");
        let id = Metadata::at(&File(open(process, &path)?), ProcessAddress(0))?.id?;
        find_in_file(&open(process, &assembly)?, 0..u64::MAX, &[b"RSDS", &id[..]].concat())?;
        Some(Self { path, id })
    }

    pub fn lines(&self, process: &Inspected<'_>, method: u32) -> Option<(String, Vec<[u32; 2]>)> {
        lines_in(open(process, &self.path)?, |id| id == self.id, method)
    }
}

/// A method's file and lines, unless the PDB has another id by now.
pub(super) fn lines_in(
    contents: Contents,
    is_expected: impl Fn([u8; 16]) -> bool,
    method: u32,
) -> Option<(String, Vec<[u32; 2]>)> {
    let file = &File(contents);
    let tables = Metadata::at(file, ProcessAddress(0)).filter(|it| it.id.is_some_and(&is_expected))?;
    let cell = |table, row, column| tables.cell(file, table, row, column);
    let (document, points) =
        sequence_points(&tables.blob(file, cell(METHOD_LINES, method, 1)?)?, cell(METHOD_LINES, method, 0)?)?;
    let name = tables.blob(file, cell(DOCUMENT, document, 0)?)?;
    let ((separator, mut parts), mut path) = (name.split_first()?, Vec::new());
    while let Some((part, _)) = take_number(&mut parts).filter(|_| path.len() < MAX_NAME_BYTES as usize) {
        path.extend(tables.blob(file, part)?.into_iter().take(MAX_NAME_BYTES as usize));
        path.extend((!parts.is_empty() && *separator != 0).then_some(*separator));
    }
    Some((String::from_utf8_lossy(&path).into_owned(), points))
}
