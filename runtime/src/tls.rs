//! Where a thread-local variable is, under each of x86-64's access models.

use bytemuck::{Pod, Zeroable};
use object::elf::{PT_TLS, R_X86_64_DTPMOD64, R_X86_64_TLSDESC, R_X86_64_TPOFF64};
use profcol_executable::{Elf, ElfAddress, Relocation, Symbol};

use crate::Loaded;

const STATIC: u16 = 1;
const IN_GLIBC_VECTOR: u16 = 2;
const IN_MUSL_VECTOR: u16 = 3;

/// `struct tls_place` of the BPF programs. It holds for every thread of a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Place {
    /// From the thread pointer, or from the module's block.
    offset: i32,
    module: u16,
    kind: u16,
    /// A thread's vector that is older than this does not know the module.
    generation: u32,
}

impl Place {
    pub fn is_set(&self) -> bool {
        self.kind != 0
    }

    /// Static variables lie below the thread pointer, so 0 means that the loader has not been there yet.
    fn fixed(offset: i64) -> Option<Self> {
        Some(Self {
            offset: offset.try_into().ok().filter(|offset| *offset < 0)?,
            kind: STATIC,
            ..Self::default()
        })
    }

    fn in_vector(module: u64, offset: i64, generation: u64, loaded: &Loaded<'_>) -> Option<Self> {
        Some(Self {
            offset: offset.try_into().ok().filter(|offset| *offset >= 0)?,
            module: module.try_into().ok().filter(|module| *module > 0)?,
            kind: if loaded.uses_musl { IN_MUSL_VECTOR } else { IN_GLIBC_VECTOR },
            generation: if loaded.uses_musl { 0 } else { generation.try_into().ok()? },
        })
    }
}

/// How a file's own code finds the variable. `beyond` leads from what a relocation names to the variable.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Variable {
    LocalExec {
        offset: i64,
    },
    InitialExec {
        slot: ElfAddress,
        beyond: i64,
    },
    Descriptor {
        slot: ElfAddress,
        beyond: i64,
    },
    /// The slot after the module's has an offset in its block, or 0.
    Dynamic {
        slot: ElfAddress,
        beyond: i64,
    },
    Module {
        slot: ElfAddress,
        offset: i64,
    },
}

impl Variable {
    pub(crate) fn of(symbol: &Symbol, elf: &Elf) -> Option<Self> {
        let value = i64::try_from(symbol.value).ok()?;
        if elf.is_program() {
            let block = elf.segments.iter().find(|segment| segment.kind == PT_TLS)?;
            let padding = block.address.0.wrapping_add(block.memory_size).wrapping_neg()
                & block.align.saturating_sub(1);
            return Some(Self::LocalExec {
                offset: value.checked_sub(block.memory_size.checked_add(padding)?.try_into().ok()?)?,
            });
        }
        // A relocation without a symbol names a place in the file's own block.
        let usable = elf.relocations().filter(|it| it.symbol == 0 || Some(it.symbol) == symbol.dynamic_index);
        let found = usable.filter_map(|relocation| {
            let (slot, is_named) = (relocation.place, relocation.symbol != 0);
            let beyond = if is_named { 0 } else { value }.checked_sub(relocation.addend)?;
            let variable = match relocation.kind {
                R_X86_64_DTPMOD64 if !is_named => Self::Module { slot, offset: value },
                _ => Self::through(relocation, beyond)?,
            };
            Some((is_named, variable))
        });
        found.max_by_key(|(is_named, _)| *is_named).map(|(_, variable)| variable)
    }

    pub(crate) fn through(Relocation { place: slot, kind, .. }: Relocation, beyond: i64) -> Option<Self> {
        match kind {
            R_X86_64_TLSDESC => Some(Self::Descriptor { slot, beyond }),
            R_X86_64_TPOFF64 => Some(Self::InitialExec { slot, beyond }),
            R_X86_64_DTPMOD64 => Some(Self::Dynamic { slot, beyond }),
            _ => None,
        }
    }

    pub(crate) fn place(self, loaded: &Loaded<'_>) -> Option<Place> {
        let read = |slot: ElfAddress, word: u64| {
            loaded.memory.word(slot.0.wrapping_add(loaded.bias).wrapping_add(8 * word))
        };
        match self {
            Self::LocalExec { offset } => Place::fixed(offset),
            Self::InitialExec { slot, beyond } => {
                Place::fixed((read(slot, 0).filter(|it| *it != 0)? as i64).checked_add(beyond)?)
            }
            Self::Dynamic { slot, beyond } => {
                Place::in_vector(read(slot, 0)?, (read(slot, 1)? as i64).checked_add(beyond)?, 0, loaded)
            }
            Self::Module { slot, offset } => Place::in_vector(read(slot, 0)?, offset, 0, loaded),
            Self::Descriptor { slot, beyond } => match read(slot, 1)? as i64 {
                offset @ ..0 => Place::fixed(offset.checked_add(beyond)?),
                pointer => {
                    let field = |word: u64| loaded.memory.word(pointer as u64 + 8 * word);
                    Place::in_vector(
                        field(0)?,
                        (field(1)? as i64).checked_add(beyond)?,
                        field(2).unwrap_or(0),
                        loaded,
                    )
                }
            },
        }
    }
}
