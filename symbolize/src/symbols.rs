//! The functions in `.symtab` and `.dynsym`. Names stay in the file until one is asked for.

use object::elf;
use profcol_executable::{Elf, ElfAddress, FileOffset};

const MAX_NAME_BYTES: u64 = 16 << 10;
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
        let all = [elf::SHT_SYMTAB, elf::SHT_DYNSYM].into_iter().flat_map(|table| elf.symbols(table));
        // Assembly often states a size and no type.
        let code = all.filter(|it| {
            matches!((it.kind, it.size), (elf::STT_FUNC | elf::STT_GNU_IFUNC, _) | (elf::STT_NOTYPE, 1..))
        });
        // glibc exports `read` as a weak alias of `__read`, so weak ranks with global.
        let mut symbols: Vec<_> = code
            .map(|it| Symbol {
                start: it.value,
                name: it.name,
                size: it.size.try_into().unwrap_or(0),
                rank: it.is_local.into(),
            })
            .collect();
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

/// Drops a version, as in `memcpy@GLIBC_2.2.5`.
fn read_name(elf: &Elf, offset: FileOffset) -> Option<String> {
    [256, MAX_NAME_BYTES].into_iter().find_map(|len| {
        let bytes = elf.contents.read_at_most(offset, len).ok()?;
        let end = bytes.iter().position(|byte| matches!(byte, 0 | b'@')).filter(|end| *end > 0)?;
        Some(String::from_utf8_lossy(&bytes[..end]).into_owned())
    })
}
