//! The tables in which the VM describes its own types.

use foldhash::HashMap;
use profcol_executable::{Elf, ElfAddress};
use profcol_process::Memory;
use profcol_sys::{LoadBias, ProcessAddress};

use crate::objects::{Object, read_c_string};

/// The VM has under a thousand of each kind.
const MAX_ENTRIES: u64 = 8192;
const MAX_ENTRY_BYTES: u16 = 256;
const OF_FIELDS: [&str; 7] = [
    "gHotSpotVMStructs",
    "gHotSpotVMStructEntryArrayStride",
    "gHotSpotVMStructEntryTypeNameOffset",
    "gHotSpotVMStructEntryFieldNameOffset",
    "gHotSpotVMStructEntryIsStaticOffset",
    "gHotSpotVMStructEntryOffsetOffset",
    "gHotSpotVMStructEntryAddressOffset",
];
const OF_TYPES: [&str; 4] = [
    "gHotSpotVMTypes",
    "gHotSpotVMTypeEntryArrayStride",
    "gHotSpotVMTypeEntryTypeNameOffset",
    "gHotSpotVMTypeEntrySizeOffset",
];
/// The beginnings of the names of the types that matter for frames.
pub(super) const TYPES: &[&str] = &[
    "Abstract",
    "Arguments",
    "Code",
    "CompiledMethod",
    "Const",
    "GenericGrowableArray",
    "GrowableArray",
    "HeapBlock",
    "InstanceKlass",
    "Java",
    "Klass",
    "Method",
    "nmethod",
    "Stub",
    "Symbol",
    "Thread",
    "VirtualSpace",
];

/// Where the variables are that lead to the tables.
#[derive(Clone)]
pub(crate) struct Exports {
    pub(super) of_fields: Vec<ElfAddress>,
    pub(super) of_types: Vec<ElfAddress>,
}

/// A field is listed as `Type::_field`.
#[derive(Default)]
pub(crate) struct Tables {
    /// The offsets of fields, and the sizes of types.
    pub numbers: HashMap<String, u16>,
    pub statics: HashMap<String, ElfAddress>,
}

/// Calls `visit` with the name of its type, the entry and the offsets of its other parts.
fn for_each_entry(
    memory: &dyn Memory,
    variables: &[ElfAddress],
    bias: LoadBias,
    wanted: &[&str],
    mut visit: impl FnMut(&str, &Object, &[u16]) -> Option<()>,
) -> Option<()> {
    let values: Vec<_> =
        variables.iter().map(|it| memory.word(bias.to_process(*it))).collect::<Option<_>>()?;
    let offsets: Vec<u16> =
        values[1..].iter().map(|value| (*value).try_into().ok()).collect::<Option<_>>()?;
    let stride = Some(offsets[0]).filter(|stride| (1..=MAX_ENTRY_BYTES).contains(stride))?;
    let mut last_type = (ProcessAddress(0), String::new());
    for index in 0..MAX_ENTRIES {
        let entry = Object::read(memory, ProcessAddress(values[0]) + index * u64::from(stride), stride)?;
        match entry.pointer(offsets[1])? {
            ProcessAddress(0) => return (index > 0).then_some(()),
            name if name != last_type.0 => last_type = (name, read_c_string(memory, name)?),
            _ => {}
        }
        if wanted.iter().any(|start| last_type.1.starts_with(start)) {
            visit(&last_type.1, &entry, &offsets[2..])?;
        }
    }
    None
}

impl Exports {
    pub fn of(elf: &Elf) -> Option<Self> {
        let all = |names: &[&str]| -> Option<Vec<_>> {
            names.iter().map(|name| Some(ElfAddress(elf.exported(name)?.value))).collect()
        };
        Some(Self { of_fields: all(&OF_FIELDS)?, of_types: all(&OF_TYPES)? })
    }

    /// Gives nothing until the library's initialisers have filled the tables.
    pub fn read(&self, memory: &dyn Memory, bias: LoadBias, wanted: &[&str]) -> Option<Tables> {
        let mut tables = Tables::default();
        for_each_entry(memory, &self.of_fields, bias, wanted, |of_type, entry, parts| {
            let name = format!("{of_type}::{}", read_c_string(memory, entry.pointer(parts[0])?)?);
            if entry.field::<u32>(parts[1])? != 0 {
                tables.statics.insert(name, bias.to_file(entry.pointer(parts[3])?));
            } else {
                tables.numbers.insert(name, entry.field(parts[2])?);
            }
            Some(())
        })?;
        for_each_entry(memory, &self.of_types, bias, wanted, |name, entry, parts| {
            tables.numbers.insert(name.to_owned(), entry.field(parts[0])?);
            Some(())
        })?;
        Some(tables)
    }
}
