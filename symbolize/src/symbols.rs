//! The functions in `.symtab` and `.dynsym`. Names stay in the file until one is asked for.

use object::elf::{self, Sym64};
use object::{LittleEndian as Le, pod};
use profcol_executable::{Elf, ElfAddress, FileOffset, Section};

const MAX_SYMBOLS: u64 = 8 << 20;
const MAX_NAME_BYTES: u64 = 16 << 10;
const SYMBOLS_PER_READ: u64 = 4096;
/// How many symbols back a lookup goes to find one that encloses those after it, and how many aliases it weighs.
const MAX_CANDIDATES: usize = 16;

struct Symbol {
    start: u64,
    name: FileOffset,
    size: u32,
    /// Lower is better.
    rank: u8,
}

pub(crate) struct Symbols(Vec<Symbol>);

impl Symbols {
    pub fn read(elf: &Elf) -> Self {
        let mut symbols = Vec::new();
        for kind in [elf::SHT_SYMTAB, elf::SHT_DYNSYM] {
            if let Some(table) = elf.sections.iter().find(|section| section.kind == kind) {
                read_table(elf, table, &mut symbols);
            }
        }
        symbols.sort_unstable_by_key(|symbol| (symbol.start, symbol.name));
        symbols.shrink_to_fit();
        Self(symbols)
    }

    /// A symbol without a size names its own address only: what follows it may be a function that was stripped.
    pub fn name_at(&self, elf: &Elf, ElfAddress(address): ElfAddress) -> Option<String> {
        let before = self.0[..self.0.partition_point(|symbol| symbol.start <= address)].iter().rev();
        let covers = |symbol: &&Symbol| address - symbol.start < u64::from(symbol.size.max(1));
        let mut covering = before.take(MAX_CANDIDATES).filter(covers).peekable();
        let start = covering.peek()?.start;
        let aliases = covering.filter(|symbol| symbol.start == start);
        let named = aliases.filter_map(|symbol| Some((symbol, read_name(elf, symbol.name)?)));
        let preference = |(symbol, name): &(&Symbol, String)| {
            (symbol.size == 0, symbol.rank, name.len() - name.trim_start_matches('_').len(), name.len())
        };
        named.min_by_key(preference).map(|(_, name)| name)
    }
}

fn read_table(elf: &Elf, table: &Section, symbols: &mut Vec<Symbol>) -> Option<()> {
    const ENTRY: u64 = size_of::<Sym64<Le>>() as u64;
    let names = elf.sections.get(table.link as usize)?;
    let count = (table.size / ENTRY).min(MAX_SYMBOLS);
    for first in (0..count).step_by(SYMBOLS_PER_READ as usize) {
        let offset = FileOffset(table.offset.0.checked_add(first * ENTRY)?);
        let bytes = elf.contents.read_at_most(offset, (count - first).min(SYMBOLS_PER_READ) * ENTRY).ok()?;
        for entry in pod::slice_from_all_bytes::<Sym64<Le>>(&bytes).ok()? {
            let (name, size) = (u64::from(entry.st_name.get(Le)), entry.st_size.get(Le));
            let is_code = match entry.st_type() {
                elf::STT_FUNC | elf::STT_GNU_IFUNC => true,
                // Assembly often states a size and no type.
                kind => kind == elf::STT_NOTYPE && size > 0,
            };
            if is_code && entry.st_shndx.get(Le) != elf::SHN_UNDEF && (1..names.size).contains(&name) {
                symbols.push(Symbol {
                    start: entry.st_value.get(Le),
                    name: FileOffset(names.offset.0.checked_add(name)?),
                    size: size.try_into().unwrap_or(0),
                    // glibc exports `read` as a weak alias of `__read`, so weak ranks with global.
                    rank: u8::from(entry.st_bind() == elf::STB_LOCAL),
                });
            }
        }
    }
    Some(())
}

/// Drops a version, as in `memcpy@GLIBC_2.2.5`.
fn read_name(elf: &Elf, offset: FileOffset) -> Option<String> {
    [256, MAX_NAME_BYTES].into_iter().find_map(|len| {
        let bytes = elf.contents.read_at_most(offset, len).ok()?;
        let end = bytes.iter().position(|byte| matches!(byte, 0 | b'@')).filter(|end| *end > 0)?;
        Some(String::from_utf8_lossy(&bytes[..end]).into_owned())
    })
}
