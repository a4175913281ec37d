//! What the loader reads: symbols, relocations and the dynamic segment.

use object::elf::{self, Dyn64, Rela64, Sym64};
use object::{LittleEndian as Le, Pod, pod};

use crate::{Elf, ElfAddress, FileOffset, Section};

const MAX_DYNAMIC_BYTES: u64 = 1 << 20;
const MAX_ENTRIES: u64 = 8 << 20;
const MAX_NAMES_BYTES: u64 = 32 << 20;
const MAX_NAME_BYTES: usize = 128;
/// Linkers size the hash table for a few symbols in a bucket.
const MAX_CHAIN: u64 = 64;
const ENTRIES_PER_READ: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    /// Its position in `.dynsym`, by which relocations name it. Other symbols have none.
    pub dynamic_index: Option<u32>,
    pub name: FileOffset,
    pub kind: u8,
    pub is_local: bool,
    pub value: u64,
    pub size: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    pub place: ElfAddress,
    pub kind: u32,
    pub symbol: u32,
    pub addend: i64,
}

impl Elf {
    /// Ends early where the file does.
    fn entries<T: Pod>(&self, table: &Section, from: u64, most: u64) -> impl Iterator<Item = T> + use<'_, T> {
        let (start, size) = (table.offset.0, size_of::<T>() as u64);
        let count = (table.size / size).min(from + most);
        let read = move |first: u64| {
            let len = (count - first).min(ENTRIES_PER_READ) * size;
            let bytes = self.contents.read(FileOffset(start.checked_add(first * size)?), len, len).ok()?;
            pod::slice_from_all_bytes(&bytes).ok().map(<[T]>::to_vec)
        };
        (from..count).step_by(ENTRIES_PER_READ as usize).map_while(read).flatten()
    }

    /// The symbols that the first table of `kind` defines.
    pub fn symbols(&self, kind: u32) -> impl Iterator<Item = Symbol> {
        self.symbols_from(kind, 0, MAX_ENTRIES)
    }

    fn symbols_from(&self, kind: u32, from: u64, most: u64) -> impl Iterator<Item = Symbol> {
        let table = self.sections.iter().find(|section| section.kind == kind);
        let with_names = table.and_then(|table| Some((table, self.sections.get(table.link as usize)?)));
        with_names.into_iter().flat_map(move |(table, names)| {
            (from..).zip(self.entries::<Sym64<Le>>(table, from, most)).filter_map(move |(index, entry)| {
                let name = u64::from(entry.st_name.get(Le));
                (entry.st_shndx.get(Le) != elf::SHN_UNDEF && (1..names.size).contains(&name)).then_some(
                    Symbol {
                        dynamic_index: (kind == elf::SHT_DYNSYM).then_some(index as u32),
                        name: FileOffset(names.offset.0.checked_add(name)?),
                        kind: entry.st_type(),
                        is_local: entry.st_bind() == elf::STB_LOCAL,
                        value: entry.st_value.get(Le),
                        size: entry.st_size.get(Le),
                    },
                )
            })
        })
    }

    pub fn is_named(&self, symbol: &Symbol, name: &str) -> bool {
        let found = self.contents.read_at_most(symbol.name, name.len() as u64 + 1);
        found.is_ok_and(|found| found.strip_suffix(&[0]) == Some(name.as_bytes()))
    }

    /// Each with the rest of its name. It reads all names in the table of `kind`.
    pub fn symbols_starting_with(&self, kind: u32, start: &str) -> impl Iterator<Item = (String, Symbol)> {
        let table = self.sections.iter().find(|section| section.kind == kind);
        let names = table.and_then(|table| self.sections.get(table.link as usize));
        let text = names.and_then(|it| {
            Some((it.offset.0, self.contents.read(it.offset, it.size, MAX_NAMES_BYTES).ok()?))
        });
        text.into_iter().flat_map(move |(offset, text)| {
            self.symbols(kind).filter_map(move |symbol| {
                let rest = text[(symbol.name.0 - offset) as usize..].strip_prefix(start.as_bytes())?;
                let rest = rest[..rest.len().min(MAX_NAME_BYTES)].split(|byte| *byte == 0).next()?;
                Some((String::from_utf8_lossy(rest).into_owned(), symbol))
            })
        })
    }

    pub fn find_symbol(&self, kind: u32, name: &str) -> Option<Symbol> {
        self.symbols_starting_with(kind, name).find_map(|(rest, symbol)| rest.is_empty().then_some(symbol))
    }

    /// Looks a name up as the loader does, at the cost of a few small reads.
    pub fn exported(&self, name: &str) -> Option<Symbol> {
        let Some(table) = self.sections.iter().find(|section| section.kind == elf::SHT_GNU_HASH) else {
            return self.find_symbol(elf::SHT_DYNSYM, name);
        };
        let read = |offset: u64, len| {
            self.contents.read(FileOffset(table.offset.0.checked_add(offset)?), len, len).ok()
        };
        let numbers = |offset, count: u64| -> Option<Vec<u64>> {
            Some(
                read(offset, 4 * count)?
                    .as_chunks()
                    .0
                    .iter()
                    .map(|it| u32::from_le_bytes(*it).into())
                    .collect(),
            )
        };
        let (hash, header) = (u64::from(elf::gnu_hash(name.as_bytes())), numbers(0, 3)?);
        let (buckets, first_symbol, buckets_at) = (header[0], header[1], 16 + 8 * header[2]);
        let first = numbers(buckets_at + 4 * hash.checked_rem(buckets)?, 1)?[0];
        let chain = numbers(buckets_at + 4 * buckets + 4 * first.checked_sub(first_symbol)?, MAX_CHAIN)?;
        let length = chain.iter().position(|link| link & 1 == 1).map_or(chain.len(), |last| last + 1);
        let candidates = (first..).zip(&chain[..length]).filter(|(_, link)| *link | 1 == hash | 1);
        candidates
            .filter_map(|(index, _)| self.symbols_from(elf::SHT_DYNSYM, index, 1).next())
            .find(|it| self.is_named(it, name))
    }

    pub fn relocations(&self) -> impl Iterator<Item = Relocation> {
        let tables =
            self.sections.iter().filter(|section| section.kind == elf::SHT_RELA && section.address.0 != 0);
        tables.take(4).flat_map(|table| self.entries::<Rela64<Le>>(table, 0, MAX_ENTRIES)).map(|entry| {
            Relocation {
                place: ElfAddress(entry.r_offset.get(Le)),
                kind: entry.r_type(Le, false),
                symbol: entry.r_sym(Le, false),
                addend: entry.r_addend.get(Le),
            }
        })
    }

    fn dynamic_entries(&self) -> Vec<(u64, u64)> {
        let segment = self.segments.iter().find(|segment| segment.kind == elf::PT_DYNAMIC);
        let bytes = segment
            .and_then(|it| self.contents.read(it.offset, it.file_size, MAX_DYNAMIC_BYTES).ok())
            .unwrap_or_default();
        let entries = bytes.chunks_exact(size_of::<Dyn64<Le>>()).map(|entry| entry.split_at(8));
        let word = |bytes: &[u8]| u64::from_le_bytes(bytes.try_into().unwrap_or_default());
        entries.map(|(tag, value)| (word(tag), word(value))).take_while(|(tag, _)| *tag != 0).collect()
    }

    /// Whether it is a program, and not a library.
    pub fn is_program(&self) -> bool {
        let is_pie = |(tag, flags): &(u64, u64)| {
            *tag == elf::DT_FLAGS_1 as u64 && flags & u64::from(elf::DF_1_PIE) != 0
        };
        self.is_fixed || self.dynamic_entries().iter().any(is_pie)
    }

    /// Stands in for the section headers of a file that has lost them.
    pub(crate) fn sections_from_dynamic_segment(&self) -> Option<Vec<Section>> {
        let entries = self.dynamic_entries();
        let value =
            |wanted: i64| entries.iter().find(|(tag, _)| *tag == wanted as u64).map(|(_, value)| *value);
        let section = |name: &str, kind, address: u64, size| {
            Some(Section::loaded(name, kind, ElfAddress(address), self.locate(ElfAddress(address))?.0, size))
        };
        // Nothing states the number of symbols, but some other table always follows them.
        let symbols = value(elf::DT_SYMTAB)?;
        let others =
            [elf::DT_STRTAB, elf::DT_VERSYM, elf::DT_HASH, elf::DT_GNU_HASH, elf::DT_VERNEED, elf::DT_RELA];
        let end = others.into_iter().filter_map(value).filter(|address| *address > symbols).min()?;
        let mut sections = vec![
            section(".dynstr", elf::SHT_STRTAB, value(elf::DT_STRTAB)?, value(elf::DT_STRSZ)?)?,
            section(".dynsym", elf::SHT_DYNSYM, symbols, end - symbols)?,
        ];
        for (name, address, size) in
            [(".rela.dyn", elf::DT_RELA, elf::DT_RELASZ), (".rela.plt", elf::DT_JMPREL, elf::DT_PLTRELSZ)]
        {
            sections.extend(
                value(address)
                    .zip(value(size))
                    .and_then(|(address, size)| section(name, elf::SHT_RELA, address, size)),
            );
        }
        Some(sections)
    }
}
