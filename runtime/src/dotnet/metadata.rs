//! The tables of ECMA-335, in an assembly or a portable PDB. Rows are read when they are needed.

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use self::Column::{Blob, Bytes, Guid, Index, Text};
use crate::objects::{MAX_NAME_BYTES, partition_point, read_array, read_until_zero, read_value};

pub(super) const DOCUMENT: usize = 0x30;
pub(super) const METHOD_LINES: usize = 0x31;
const TYPE: usize = 2;
const METHOD: usize = 6;
const NESTING: usize = 0x29;
const SIGNATURE: &[u8; 4] = b"BSJB";
const PAGE_BYTES: u64 = 4096;
const MAX_METADATA_BYTES: u64 = 64 << 20;
const MAX_BLOB_BYTES: u64 = 4 << 20;
const MAX_NESTING: usize = 16;

#[derive(Clone, Copy)]
enum Column {
    Bytes(u8),
    Text,
    Guid,
    Blob,
    /// A row of one of these tables, after so many bits that say which.
    Index(u32, &'static [u8]),
}

fn columns(table: usize) -> &'static [Column] {
    const A_TYPE: Column = Index(2, &[2, 1, 0x1b]);
    const A_METHOD: Column = Index(1, &[6, 0xa]);
    const A_FILE: Column = Index(2, &[0x26, 0x23, 0x27]);
    const ANY_ROW: Column = Index(
        5,
        &[
            6, 4, 1, 2, 8, 9, 0xa, 0, 0xe, 0x17, 0x14, 0x11, 0x1a, 0x1b, 0x20, 0x23, 0x26, 0x27, 0x28, 0x2a,
            0x2c, 0x2b,
        ],
    );
    const OWN_TYPE: Column = Index(0, &[2]);
    const FIELD: Column = Index(0, &[4]);
    const OWN_METHOD: Column = Index(0, &[6]);
    match table {
        0 => &[Bytes(2), Text, Guid, Guid, Guid],
        1 => &[Index(2, &[0, 0x1a, 0x23, 1]), Text, Text],
        TYPE => &[Bytes(4), Text, Text, A_TYPE, FIELD, OWN_METHOD],
        4 | 0x17 => &[Bytes(2), Text, Blob],
        METHOD => &[Bytes(8), Text, Blob, Index(0, &[8])],
        8 => &[Bytes(4), Text],
        9 => &[OWN_TYPE, A_TYPE],
        0xa => &[Index(3, &[2, 1, 0x1a, 6, 0x1b]), Text, Blob],
        0xb => &[Bytes(2), Index(2, &[4, 8, 0x17]), Blob],
        0xc => &[ANY_ROW, Index(3, &[6, 0xa]), Blob],
        0xd => &[Index(1, &[4, 8]), Blob],
        0xe => &[Bytes(2), Index(2, &[2, 6, 0x20]), Blob],
        0xf => &[Bytes(6), OWN_TYPE],
        0x10 | 0x1d => &[Bytes(4), FIELD],
        0x11 | 0x1b => &[Blob],
        0x12 => &[OWN_TYPE, Index(0, &[0x14])],
        0x14 => &[Bytes(2), Text, A_TYPE],
        0x15 => &[OWN_TYPE, Index(0, &[0x17])],
        0x18 => &[Bytes(2), OWN_METHOD, Index(1, &[0x14, 0x17])],
        0x19 => &[OWN_TYPE, A_METHOD, A_METHOD],
        0x1a => &[Text],
        0x1c => &[Bytes(2), Index(1, &[4, 6]), Text, Index(0, &[0x1a])],
        0x20 => &[Bytes(16), Blob, Text, Text],
        0x23 => &[Bytes(12), Blob, Text, Text, Blob],
        0x26 => &[Bytes(4), Text, Blob],
        0x27 => &[Bytes(8), Text, Text, A_FILE],
        0x28 => &[Bytes(8), Text, A_FILE],
        NESTING => &[OWN_TYPE, OWN_TYPE],
        DOCUMENT => &[Blob, Guid, Blob, Guid],
        METHOD_LINES => &[Index(0, &[0x30]), Blob],
        // Later than all that are read, or only in a module that is being edited.
        _ => &[],
    }
}

/// An unsigned number of 1, 2 or 4 bytes, with how many bits it has room for.
pub(super) fn take_number(bytes: &mut &[u8]) -> Option<(u32, u32)> {
    let (length, bits) = [(1, 7), (2, 14), (4, 29)].get(bytes.first()?.leading_ones() as usize).copied()?;
    let number = bytes.split_off(..length)?.iter().fold(0, |sum, byte| sum << 8 | u32::from(*byte));
    Some((number & ((1 << bits) - 1), bits))
}

#[derive(Clone)]
pub(super) struct Metadata {
    /// Where the rows, the strings and the blobs start.
    tables: ProcessAddress,
    strings: ProcessAddress,
    blobs: ProcessAddress,
    /// Of a PDB.
    pub id: Option<[u8; 16]>,
    wide_heaps: u8,
    rows: [u32; 64],
}

impl Metadata {
    pub fn at(memory: &dyn Memory, root: ProcessAddress) -> Option<Self> {
        let [signature, _, _, version_bytes]: [u32; 4] = read_value(memory, root)?;
        (signature.to_le_bytes() == *SIGNATURE).then_some(())?;
        let list = root + 16 + version_bytes.into();
        let (mut next, mut streams) = (list + 4, Vec::new());
        for _ in 0..read_value::<u16>(memory, list + 2)?.min(16) {
            let (offset, name) = (read_value::<u32>(memory, next)?, read_until_zero(memory, next + 8, 32)?);
            next = next + 8 + (name.len() as u64 + 1).next_multiple_of(4);
            streams.push((name, root + offset.into()));
        }
        let stream = |name: &str| Some(streams.iter().find(|it| it.0 == name.as_bytes())?.1);
        let [sizes, present, _]: [u64; 3] = read_value(memory, stream("#~")?)?;
        let counts: Vec<u32> = read_array(memory, stream("#~")? + 24, present.count_ones().into(), 64)?;
        let (tables, mut counts) = (stream("#~")? + 24 + 4 * counts.len() as u64, counts.into_iter());
        Some(Self {
            tables,
            strings: stream("#Strings")?,
            blobs: stream("#Blob")?,
            id: stream("#Pdb").and_then(|it| read_value(memory, it)),
            wide_heaps: (sizes >> 48) as u8,
            rows: std::array::from_fn(|table| {
                (present >> table & 1 == 1).then(|| counts.next()).flatten().unwrap_or(0)
            }),
        })
    }

    /// From one of its strings. That works alike for files, bundles and assemblies that are only in memory.
    pub fn around(memory: &dyn Memory, string: ProcessAddress) -> Option<Self> {
        let pages =
            (0..MAX_METADATA_BYTES / PAGE_BYTES).map_while(|back| (string.0 / PAGE_BYTES).checked_sub(back));
        for page in pages.map(|number| ProcessAddress(number * PAGE_BYTES)) {
            let words: [[u8; 4]; PAGE_BYTES as usize / 4] = read_value(memory, page)?;
            let roots =
                (0..words.len()).rev().filter(|at| words[*at] == *SIGNATURE).map(|at| page + 4 * at as u64);
            if let Some(found) =
                roots.filter_map(|root| Self::at(memory, root)).find(|it| it.strings <= string)
            {
                return Some(found);
            }
        }
        None
    }

    fn width(&self, column: &Column) -> u64 {
        let is_wide = match column {
            Bytes(count) => return (*count).into(),
            Text => self.wide_heaps & 1 != 0,
            Guid => self.wide_heaps & 2 != 0,
            Blob => self.wide_heaps & 4 != 0,
            Index(bits, tables) => {
                tables.iter().any(|table| self.rows[usize::from(*table)] >= 1 << (16 - bits))
            }
        };
        if is_wide { 4 } else { 2 }
    }

    /// Rows count from 1.
    pub fn cell(&self, memory: &dyn Memory, table: usize, row: u32, column: usize) -> Option<u32> {
        let bytes = |columns: &[Column]| columns.iter().map(|it| self.width(it)).sum::<u64>();
        let earlier: u64 = (0..table).map(|it| bytes(columns(it)) * u64::from(self.rows[it])).sum();
        let (own, skipped) = (columns(table), row.checked_sub(1).filter(|it| *it < self.rows[table])?);
        let address = self.tables + earlier + bytes(own) * u64::from(skipped) + bytes(&own[..column]);
        if self.width(&own[column]) == 2 {
            read_value::<u16>(memory, address).map(u32::from)
        } else {
            read_value(memory, address)
        }
    }

    fn text(&self, memory: &dyn Memory, table: usize, row: u32, column: usize) -> Option<String> {
        let address = self.strings + self.cell(memory, table, row, column)?.into();
        Some(
            String::from_utf8_lossy(&read_until_zero(memory, address, MAX_NAME_BYTES as usize)?).into_owned(),
        )
    }

    pub fn blob(&self, memory: &dyn Memory, offset: u32) -> Option<Vec<u8>> {
        let start = self.blobs + offset.into();
        let length_bytes = 1 << read_value::<u8>(memory, start)?.leading_ones();
        let length = take_number(&mut &*read_array(memory, start, length_bytes, 4)?)?.0;
        read_array(memory, start + length_bytes, length.into(), MAX_BLOB_BYTES)
    }

    /// The last row whose value in a sorted column is at most `value`.
    fn last_up_to(&self, memory: &dyn Memory, table: usize, column: usize, value: u32) -> Option<u32> {
        let is_reached = |at: u64| Some(self.cell(memory, table, at as u32 + 1, column)? <= value);
        partition_point(self.rows[table].into(), is_reached).map(|count| count as u32)
    }

    /// As `Namespace.Outer+Inner.Method`. It gives nothing if the method is not one of that type.
    pub fn method_name(&self, memory: &dyn Memory, method: u32, mut owner: u32) -> Option<String> {
        let first_of = |owner| self.cell(memory, TYPE, owner, 5);
        (first_of(owner)?..first_of(owner.checked_add(1)?).unwrap_or(u32::MAX))
            .contains(&method)
            .then_some(())?;
        let mut name =
            format!("{}.{}", self.text(memory, TYPE, owner, 1)?, self.text(memory, METHOD, method, 1)?);
        for _ in 0..MAX_NESTING {
            let row = self.last_up_to(memory, NESTING, 0, owner)?;
            if self.cell(memory, NESTING, row, 0) != Some(owner) {
                break;
            }
            owner = self.cell(memory, NESTING, row, 1)?;
            name = format!("{}+{name}", self.text(memory, TYPE, owner, 1)?);
        }
        let namespace = self.text(memory, TYPE, owner, 2)?;
        Some(if namespace.is_empty() { name } else { format!("{namespace}.{name}") })
    }
}
