//! Where a thread-local variable is, under each access model.

use std::ops::Range;

use object::elf::{
    PT_TLS, R_AARCH64_TLS_DTPMOD, R_AARCH64_TLS_TPREL, R_AARCH64_TLSDESC, R_X86_64_DTPMOD64,
    R_X86_64_TLSDESC, R_X86_64_TPOFF64,
};
use profcol_abi::{TlsKind, TlsPlace};
use profcol_executable::{Elf, ElfAddress, Relocation, Symbol};
use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use crate::seam::Loaded;

/// On arm64 static variables follow the thread pointer. On x86-64 they end at it.
const STATIC_OFFSETS: Range<i64> =
    if cfg!(target_arch = "aarch64") { 0..LOWEST_ADDRESS } else { i64::MIN..0 };
/// Of a program at a fixed address, and so of any heap.
const LOWEST_ADDRESS: i64 = 4 << 20;

fn fixed(offset: i64) -> Option<TlsPlace> {
    let offset = offset.try_into().ok().filter(|_| STATIC_OFFSETS.contains(&offset))?;
    Some(TlsPlace { offset, kind: TlsKind::Static as u16, ..TlsPlace::default() })
}

/// A slot is 0 until the loader has been there. But on arm64 musl gives the first library that very offset,
/// and then the addresses in the slots around it tell.
fn relocated_offset(slot: ElfAddress, loaded: &Loaded<'_>) -> Option<i64> {
    let slot = loaded.bias.to_process(slot);
    let offset = loaded.process.word(slot)? as i64;
    let has_address = |words: i64| {
        loaded.process.word(ProcessAddress(slot.0.wrapping_add_signed(8 * words))) > Some(u32::MAX.into())
    };
    (offset != 0 || (cfg!(target_arch = "aarch64") && loaded.uses_musl && (-8..=8).any(has_address)))
        .then_some(offset)
}

fn in_vector(module: u64, offset: i64, generation: u64, loaded: &Loaded<'_>) -> Option<TlsPlace> {
    Some(TlsPlace {
        offset: offset.try_into().ok().filter(|offset| *offset >= 0)?,
        module: module.try_into().ok().filter(|module| *module > 0)?,
        kind: if loaded.uses_musl { TlsKind::MuslVector } else { TlsKind::GlibcVector } as u16,
        generation: if loaded.uses_musl { 0 } else { generation.try_into().ok()? },
    })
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
            if elf.is_aarch64() {
                return Some(Self::LocalExec {
                    offset: value.checked_add(block.align.max(16).try_into().ok()?)?,
                });
            }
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
                R_X86_64_DTPMOD64 | R_AARCH64_TLS_DTPMOD if !is_named => Self::Module { slot, offset: value },
                _ => Self::through(relocation, beyond)?,
            };
            Some((is_named, variable))
        });
        found.max_by_key(|(is_named, _)| *is_named).map(|(_, variable)| variable)
    }

    pub(crate) fn through(Relocation { place: slot, kind, .. }: Relocation, beyond: i64) -> Option<Self> {
        match kind {
            R_X86_64_TLSDESC | R_AARCH64_TLSDESC => Some(Self::Descriptor { slot, beyond }),
            R_X86_64_TPOFF64 | R_AARCH64_TLS_TPREL => Some(Self::InitialExec { slot, beyond }),
            R_X86_64_DTPMOD64 | R_AARCH64_TLS_DTPMOD => Some(Self::Dynamic { slot, beyond }),
            _ => None,
        }
    }

    pub(crate) fn place(self, loaded: &Loaded<'_>) -> Option<TlsPlace> {
        let read = |slot: ElfAddress, word: u64| loaded.process.word(loaded.bias.to_process(slot) + 8 * word);
        match self {
            Self::LocalExec { offset } => fixed(offset),
            Self::InitialExec { slot, beyond } => fixed(relocated_offset(slot, loaded)?.checked_add(beyond)?),
            Self::Dynamic { slot, beyond } => {
                in_vector(read(slot, 0)?, (read(slot, 1)? as i64).checked_add(beyond)?, 0, loaded)
            }
            Self::Module { slot, offset } => in_vector(read(slot, 0)?, offset, 0, loaded),
            Self::Descriptor { slot, beyond } => match read(slot, 1)? as i64 {
                // The loader has not filled in the descriptor's function yet.
                _ if read(slot, 0)? == 0 => None,
                offset if offset < STATIC_OFFSETS.end => fixed(offset.checked_add(beyond)?),
                pointer => {
                    let field = |word: u64| loaded.process.word(ProcessAddress(pointer as u64) + 8 * word);
                    in_vector(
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
