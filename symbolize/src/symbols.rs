//! The functions in `.symtab` and `.dynsym`. Names stay in the file until one is asked for.

use std::collections::VecDeque;
use std::ops::Range;

use object::{LittleEndian, elf};
use profcol_executable::{Elf, ElfAddress, FileOffset};

const MAX_NAME_BYTES: u64 = 16 << 10;
/// How many symbols back a lookup goes to find one that encloses those after it, and how many aliases it weighs.
const MAX_CANDIDATES: usize = 16;
const CHEAP_TO_READ_AGAIN: usize = 8192;
const MAX_RECENT: usize = 16;

const SIZE_BITS: u32 = 25;
const MAX_FUNCTION_BYTES: u64 = 1 << SIZE_BITS;
const MAX_NAME_OFFSET: u64 = 1 << (u64::BITS - 1 - SIZE_BITS);

/// These tables are much of an agent's memory, so an entry is packed into 12 bytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C, packed(4))]
struct Symbol {
    /// From the table's `base`.
    start: u32,
    /// The offset of its name, its size, and whether it is local.
    rest: u64,
}

impl Symbol {
    fn new(start: u32, FileOffset(name): FileOffset, size: u64, is_local: bool) -> Option<Self> {
        let size = if size < MAX_FUNCTION_BYTES { size } else { 0 };
        (name < MAX_NAME_OFFSET)
            .then(|| Self { start, rest: (name << SIZE_BITS | size) << 1 | u64::from(is_local) })
    }

    fn name(self) -> FileOffset {
        FileOffset(self.rest >> (1 + SIZE_BITS))
    }

    fn size(self) -> u64 {
        (self.rest >> 1) % MAX_FUNCTION_BYTES
    }

    fn is_local(self) -> bool {
        self.rest & 1 != 0
    }
}

/// All of a file's if they fit, or else as many as fit from some address on.
#[derive(Default)]
pub(crate) struct Symbols {
    known_for: Range<u64>,
    base: u64,
    sorted: Vec<Symbol>,
    is_used: bool,
    /// Most new addresses are in a function that has been seen, which saves reading the table again.
    recent: VecDeque<(Range<u64>, Box<str>)>,
}

impl Symbols {
    /// Gives the start up to which the symbols are all there.
    fn keep_lowest(symbols: &mut Vec<Symbol>, count: usize) -> u32 {
        let end = symbols.select_nth_unstable_by_key(count, |symbol| symbol.start).1.start;
        symbols.truncate(count);
        end
    }

    fn read(&mut self, elf: &Elf, address: u64, most_bytes: usize) {
        self.sorted = Vec::new();
        let most = (most_bytes / size_of::<Symbol>()).max(4 * MAX_CANDIDATES);
        let tables = elf.sections.iter().filter(|it| matches!(it.kind, elf::SHT_SYMTAB | elf::SHT_DYNSYM));
        let count = tables
            .map(|table| table.size as usize / size_of::<elf::Sym64<LittleEndian>>())
            .fold(0, usize::saturating_add);
        let base = address.saturating_sub(1 << 31);
        let first = if base == 0 { 0 } else { base + MAX_FUNCTION_BYTES };
        let reach = base.saturating_add(1 << 32);
        let mut known_for = if count < most { first } else { address }..reach;
        let all = [elf::SHT_SYMTAB, elf::SHT_DYNSYM].into_iter().flat_map(|table| elf.symbols(table));
        // Assembly often states a size and no type.
        let code = all.filter(|it| {
            matches!((it.kind, it.size), (elf::STT_FUNC | elf::STT_GNU_IFUNC, _) | (elf::STT_NOTYPE, 1..))
        });
        // glibc exports `read` as a weak alias of `__read`, so weak ranks with global.
        let mut sorted = Vec::with_capacity(count.min(most));
        code.for_each(|it| {
            if it.value < known_for.end && it.value.saturating_add(it.size.max(1)) > known_for.start {
                let start = it.value.checked_sub(base).map(|start| start as u32);
                sorted.extend(start.and_then(|start| Symbol::new(start, it.name, it.size, it.is_local)));
            }
            if sorted.len() == most {
                known_for.end = base + u64::from(Self::keep_lowest(&mut sorted, most / 4 * 3));
            }
        });
        sorted.sort_unstable();
        sorted.shrink_to_fit();
        // Symbols that all overlap would have each address read the table again.
        known_for.end = if known_for.end <= address { reach } else { known_for.end };
        (self.known_for, self.base, self.sorted) = (known_for, base, sorted);
    }

    /// Only a file that keeps showing new functions keeps a small table.
    pub fn forget_if_unused(&mut self) {
        if !std::mem::take(&mut self.is_used) && self.sorted.len() < CHEAP_TO_READ_AGAIN {
            (self.known_for, self.sorted) = Default::default();
        }
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.sorted) + self.recent.iter().map(|it| size_of_val(it) + it.1.len()).sum::<usize>()
    }

    /// A symbol without a size names its own address only: what follows it may be a function that was stripped.
    pub fn name_at(
        &mut self,
        elf: &Elf,
        ElfAddress(address): ElfAddress,
        most_bytes: usize,
    ) -> Option<String> {
        if let Some((_, name)) = self.recent.iter().find(|(range, _)| range.contains(&address)) {
            return Some((**name).into());
        }
        if !self.known_for.contains(&address) {
            self.read(elf, address, most_bytes);
        }
        self.is_used = true;
        let start_of = |symbol: &Symbol| self.base + u64::from(symbol.start);
        let end_of = |symbol: &Symbol| start_of(symbol).saturating_add(symbol.size().max(1));
        let (before, after) = self.sorted.split_at(self.sorted.partition_point(|it| start_of(it) <= address));
        let candidates = before.iter().rev().take(MAX_CANDIDATES);
        // Between the nearest starts and ends of symbols, every address has the same name.
        let mut same = start_of(before.last()?).max(self.known_for.start)
            ..after.first().map_or(self.known_for.end, start_of);
        for end in candidates.clone().map(end_of) {
            same = if end <= address { same.start.max(end)..same.end } else { same.start..same.end.min(end) };
        }
        let mut covering = candidates.filter(|symbol| address < end_of(symbol)).peekable();
        let start = covering.peek()?.start;
        let aliases = covering.filter(|symbol| symbol.start == start);
        let named = aliases.filter_map(|symbol| Some((symbol, read_name(elf, symbol.name())?)));
        let preference = |(symbol, name): &(&Symbol, String)| {
            (
                symbol.size() == 0,
                symbol.is_local(),
                name.len() - name.trim_start_matches('_').len(),
                name.len(),
            )
        };
        let (_, name) = named.min_by_key(preference)?;
        self.recent.truncate(MAX_RECENT - 1);
        self.recent.push_front((same, (*name).into()));
        Some(name)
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

#[cfg(test)]
mod tests {
    use profcol_executable::Handle;

    use super::*;

    #[test]
    fn a_recent_name_is_given_only_where_the_table_would_give_it() {
        let file = std::fs::File::open("/lib/x86_64-linux-gnu/libc.so.6").and_then(Handle::new).unwrap();
        let elf = Elf::parse(file.into()).unwrap();
        let (start, mut random) = (elf.exported("read").unwrap().value, fastrand::Rng::with_seed(1));
        let (mut remembering, mut forgetting) = (Symbols::default(), Symbols::default());
        for address in (0..5000).map(|_| ElfAddress(start + random.u64(..2000))) {
            forgetting.recent.clear();
            assert_eq!(
                remembering.name_at(&elf, address, usize::MAX),
                forgetting.name_at(&elf, address, usize::MAX)
            );
        }
        assert!(!remembering.recent.is_empty());
    }

    #[test]
    fn a_table_that_does_not_fit_gives_the_same_names() {
        let file = std::fs::File::open("/proc/self/exe").and_then(Handle::new).unwrap();
        let elf = Elf::parse(file.into()).unwrap();
        let text = elf.section(".text").unwrap();
        let (mut whole, mut in_parts) = (Symbols::default(), Symbols::default());
        for address in (text.address.0..text.address.0 + text.size).step_by(4099).map(ElfAddress) {
            assert_eq!(in_parts.name_at(&elf, address, 10_000), whole.name_at(&elf, address, usize::MAX));
        }
        assert!(size_of_val(&*in_parts.sorted) <= 10_000 && whole.heap_bytes() > 30_000);
    }
}
