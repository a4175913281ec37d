//! Baseline code has no positions of its own. It lists how many bytes each bytecode was compiled to.

use object::elf::{SHT_DYNSYM, SHT_SYMTAB, STT_OBJECT};
use profcol_executable::{Elf, ElfAddress, Symbol};

use super::heap::{Heap, Tagged};
use crate::objects::read_array;

const SIZES: &str = "_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE";
/// Operands have three widths. The first two bytecodes are prefixes that choose the wider ones.
const WIDTHS: usize = 3;
const MAX_BYTECODE_BYTES: u64 = 1 << 20;

/// The size of each bytecode, by the width of its operands.
#[derive(Clone, Copy)]
pub(super) struct BytecodeSizes([[u8; 256]; WIDTHS]);

impl BytecodeSizes {
    pub fn read(elf: &Elf) -> Option<Self> {
        // The names in `.symtab` are tens of megabytes, and few objects have a size that fits.
        let fits = |it: &Symbol| {
            it.kind == STT_OBJECT && it.size.is_multiple_of(3) && (3 * 180..=3 * 256).contains(&it.size)
        };
        let symbol = [SHT_DYNSYM, SHT_SYMTAB]
            .into_iter()
            .find_map(|table| elf.symbols(table).filter(fits).find(|it| elf.is_named(it, SIZES)))?;
        let bytes =
            elf.contents.read(elf.locate(ElfAddress(symbol.value))?.0, symbol.size, symbol.size).ok()?;
        let mut sizes = [[0; 256]; WIDTHS];
        sizes
            .iter_mut()
            .zip(bytes.chunks(bytes.len() / WIDTHS))
            .for_each(|(to, from)| to[..from.len()].copy_from_slice(from));
        Some(Self(sizes))
    }

    fn of_first(&self, bytecode: &[u8]) -> Option<usize> {
        let size = match *bytecode {
            [prefix @ (0 | 1), next, ..] => {
                1 + usize::from(self.0[usize::from(prefix) + 1][usize::from(next)])
            }
            _ => self.0[0][usize::from(*bytecode.first()?)].into(),
        };
        (size > 0).then_some(size)
    }
}

/// Offsets in the code, each with that of its bytecode. The prologue has none.
pub(super) fn read_offsets(heap: Heap<'_>, bytecode: Tagged, table: Tagged) -> Option<Vec<[u32; 2]>> {
    let sizes = heap
        .build
        .bytecode_sizes
        .as_ref()
        .filter(|_| heap.type_of(bytecode) == Some(heap.build.types.bytecode))?;
    let first = bytecode.address()? + heap.build.bytecode_data.into();
    let bytecode =
        read_array::<u8>(heap.memory, first, heap.length_of(bytecode)?.into(), MAX_BYTECODE_BYTES)?;
    let table = heap.bytes_of(table)?;
    let (mut lengths, mut offsets, mut in_code, mut in_bytecode) = (&table[..], Vec::new(), 0u32, 0);
    while in_bytecode < bytecode.len() {
        in_code = in_code.checked_add(prost::encoding::decode_varint(&mut lengths).ok()?.try_into().ok()?)?;
        offsets.push([in_code, in_bytecode as u32]);
        in_bytecode += sizes.of_first(&bytecode[in_bytecode..])?;
    }
    // With wrong sizes, the two would not end together.
    prost::encoding::decode_varint(&mut lengths).ok()?;
    (in_bytecode == bytecode.len() && lengths.is_empty()).then_some(offsets)
}
