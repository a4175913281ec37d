use std::io::Read;

use object::elf::{self, CompressionHeader64, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{FileHeader, NoteIterator};
use object::{LittleEndian as Le, Pod, pod};

use crate::{Contents, ElfAddress, Error, FileOffset};

const MAX_HEADER_BYTES: u64 = 4 << 20;
const MAX_NOTE_BYTES: u64 = 64 << 10;
const MAX_SECTION_NAME: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub kind: u32,
    pub executable: bool,
    pub writable: bool,
    pub offset: FileOffset,
    pub address: ElfAddress,
    pub file_size: u64,
    pub memory_size: u64,
    pub align: u64,
}

#[derive(Clone, Debug)]
pub struct Section {
    pub name: String,
    pub kind: u32,
    pub offset: FileOffset,
    pub address: ElfAddress,
    /// Bytes in the file, before any decompression.
    pub size: u64,
    pub link: u32,
    pub compressed: bool,
    align: u64,
}

impl Section {
    pub(crate) fn loaded(name: &str, kind: u32, address: ElfAddress, offset: FileOffset, size: u64) -> Self {
        Self { name: name.to_owned(), kind, offset, address, size, link: 0, compressed: false, align: 8 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BuildIds {
    pub gnu: Option<String>,
    pub go: Option<String>,
}

impl BuildIds {
    /// Takes the ids from a run of ELF notes, as far as it can be parsed.
    pub(crate) fn read_notes(&mut self, bytes: &[u8], align: u64) {
        let Ok(mut notes) = NoteIterator::<FileHeader64<Le>>::new(Le, align, bytes) else { return };
        while let Ok(Some(note)) = notes.next() {
            match (note.name(), note.n_type(Le), note.desc()) {
                (_, _, id) if id.is_empty() || id.len() > 256 => {}
                (elf::ELF_NOTE_GNU, elf::NT_GNU_BUILD_ID, id) => self.gnu = Some(hex::encode(id)),
                (elf::ELF_NOTE_GO, elf::NT_GO_BUILD_ID, id) => {
                    self.go = Some(String::from_utf8_lossy(id).into())
                }
                _ => {}
            }
        }
    }
}

/// The start of a PE header, with the machine number of precompiled .NET code for Linux on x86-64 or arm64.
const READY_TO_RUN: [&[u8]; 2] = [b"PE\0\0\x1d\xfd", b"PE\0\0\x1d\xd1"];

/// An ELF file with its headers parsed.
#[derive(Debug)]
pub struct Elf {
    pub contents: Contents,
    /// `e_machine`.
    pub machine: u16,
    pub entry: ElfAddress,
    pub segments: Vec<Segment>,
    /// Only those that the loader knows, if the headers are missing or corrupt: a program runs without them.
    pub sections: Vec<Section>,
    /// It is loaded at the addresses that it states.
    pub(crate) is_fixed: bool,
}

impl Elf {
    pub fn parse(contents: Contents) -> Result<Self, Error> {
        let head = contents.read_at_most(FileOffset(0), size_of::<FileHeader64<Le>>() as u64)?;
        let header = FileHeader64::<Le>::parse(&head[..]).map_err(|_| {
            let is_managed =
                contents.read(FileOffset(0x80), 6, 6).is_ok_and(|it| READY_TO_RUN.contains(&&it[..]));
            if is_managed { Error::ReadyToRun } else { Error::NotElf }
        })?;
        if !header.is_little_endian() {
            return Err(Error::NotElf);
        }
        let segments =
            read_headers::<ProgramHeader64<Le>>(&contents, header.e_phoff(Le), header.e_phnum(Le))?
                .iter()
                .map(|segment| Segment {
                    kind: segment.p_type.get(Le),
                    executable: segment.p_flags.get(Le) & elf::PF_X != 0,
                    offset: FileOffset(segment.p_offset.get(Le)),
                    address: ElfAddress(segment.p_vaddr.get(Le)),
                    file_size: segment.p_filesz.get(Le),
                    memory_size: segment.p_memsz.get(Le),
                    writable: segment.p_flags.get(Le) & elf::PF_W != 0,
                    align: segment.p_align.get(Le),
                })
                .collect();
        let sections = read_sections(&contents, header).unwrap_or_default();
        let (entry, is_fixed) = (ElfAddress(header.e_entry(Le)), header.e_type(Le) == elf::ET_EXEC);
        let mut elf = Self { machine: header.e_machine(Le), entry, contents, segments, sections, is_fixed };
        if elf.sections.is_empty() {
            elf.sections = elf.sections_from_dynamic_segment().unwrap_or_default();
        }
        Ok(elf)
    }

    pub fn is_aarch64(&self) -> bool {
        self.machine == elf::EM_AARCH64
    }

    /// Whether this machine runs it without an emulator.
    pub fn is_native(&self) -> bool {
        self.machine == if cfg!(target_arch = "aarch64") { elf::EM_AARCH64 } else { elf::EM_X86_64 }
    }

    /// The section of that name, if it has bytes in this file.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|s| s.name == name && s.kind != elf::SHT_NOBITS && s.size > 0)
    }

    /// A section's bytes, decompressed, if they are at most `limit`.
    pub fn read_section(&self, section: &Section, limit: u64) -> Result<Vec<u8>, Error> {
        if !section.compressed {
            return self.contents.read(section.offset, section.size, limit);
        }
        let ((mut plain, size), mut bytes) = (self.stream_section(section)?, Vec::new());
        if size > limit {
            return Err(Error::TooLarge { size, limit });
        }
        plain.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Unpacks a compressed section as it is read. Its size comes with it.
    pub fn stream_section(&self, section: &Section) -> Result<(Box<dyn Read + '_>, u64), Error> {
        let mut packed = self.contents.stream(section.offset, section.size);
        if section.name.starts_with(".zdebug") {
            let mut header = [0; 12];
            packed.read_exact(&mut header)?;
            let [_, _, _, _, size @ ..] = header;
            let size = u64::from_be_bytes(size);
            return Ok((Box::new(flate2::read::ZlibDecoder::new(packed).take(size)), size));
        }
        let mut header = [0; size_of::<CompressionHeader64<Le>>()];
        let header = packed
            .read_exact(&mut header)
            .ok()
            .and_then(|()| pod::from_bytes::<CompressionHeader64<Le>>(&header).ok());
        let (header, _) = header.ok_or(Error::Corrupt("a compressed section has no header"))?;
        let size = header.ch_size.get(Le);
        match header.ch_type.get(Le) {
            elf::ELFCOMPRESS_ZLIB => Ok((Box::new(flate2::read::ZlibDecoder::new(packed).take(size)), size)),
            elf::ELFCOMPRESS_ZSTD => Ok((Box::new(zstd::Decoder::new(packed)?.take(size)), size)),
            _ => Err(Error::Corrupt("a section is compressed with neither zlib nor zstd")),
        }
    }

    fn loaded_segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.kind == elf::PT_LOAD)
    }

    /// Where `address` is in the file, and how many bytes of its segment follow.
    pub fn locate(&self, address: ElfAddress) -> Option<(FileOffset, u64)> {
        self.loaded_segments().find_map(|segment| {
            let into = address.0.checked_sub(segment.address.0).filter(|into| *into < segment.file_size)?;
            Some((FileOffset(segment.offset.0.checked_add(into)?), segment.file_size - into))
        })
    }

    /// The address of the first byte of an executable mapping that starts at `offset`.
    ///
    /// Linkers pack segments, so one page of the file can belong to two. The executable one is meant.
    pub fn mapped_address(&self, offset: FileOffset, page_bytes: u64) -> Option<ElfAddress> {
        let covers = |segment: &&Segment| {
            (segment.offset.0 / page_bytes * page_bytes..segment.offset.0.saturating_add(segment.file_size))
                .contains(&offset.0)
        };
        let segment = self.loaded_segments().filter(covers).max_by_key(|segment| segment.executable)?;
        segment.address.0.checked_add(offset.0)?.checked_sub(segment.offset.0).map(ElfAddress)
    }

    pub fn build_ids(&self) -> BuildIds {
        let in_segments = self.segments.iter().filter(|s| s.kind == elf::PT_NOTE);
        let in_sections = self.sections.iter().filter(|s| s.kind == elf::SHT_NOTE);
        let notes = in_segments
            .map(|s| (s.offset, s.file_size, s.align))
            .chain(in_sections.map(|s| (s.offset, s.size, s.align)));
        let mut ids = BuildIds::default();
        for (offset, size, align) in notes.take(32) {
            if let Ok(bytes) = self.contents.read(offset, size, MAX_NOTE_BYTES) {
                ids.read_notes(&bytes, align);
            }
        }
        ids
    }
}

fn read_headers<T: Pod>(contents: &Contents, offset: u64, count: u16) -> Result<Vec<T>, Error> {
    let bytes =
        contents.read(FileOffset(offset), u64::from(count) * size_of::<T>() as u64, MAX_HEADER_BYTES)?;
    pod::slice_from_all_bytes(&bytes).map(<[T]>::to_vec).map_err(|()| Error::Corrupt("bad header table"))
}

fn read_sections(contents: &Contents, header: &FileHeader64<Le>) -> Option<Vec<Section>> {
    let headers =
        read_headers::<SectionHeader64<Le>>(contents, header.e_shoff(Le), header.e_shnum(Le)).ok()?;
    let names = headers.get(usize::from(header.e_shstrndx(Le)))?;
    let names =
        contents.read(FileOffset(names.sh_offset.get(Le)), names.sh_size.get(Le), MAX_HEADER_BYTES).ok()?;
    let sections = headers.iter().map(|section| {
        let name = names.get(section.sh_name.get(Le) as usize..).unwrap_or_default();
        let len = name.iter().take(MAX_SECTION_NAME).take_while(|byte| **byte != 0).count();
        Section {
            name: String::from_utf8_lossy(&name[..len]).into_owned(),
            kind: section.sh_type.get(Le),
            offset: FileOffset(section.sh_offset.get(Le)),
            address: ElfAddress(section.sh_addr.get(Le)),
            size: section.sh_size.get(Le),
            link: section.sh_link.get(Le),
            compressed: section.sh_flags.get(Le) & u64::from(elf::SHF_COMPRESSED) != 0
                || name.starts_with(b".zdebug"),
            align: section.sh_addralign.get(Le),
        }
    });
    Some(sections.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(executable: bool, offset: u64, address: u64, file_size: u64) -> Segment {
        let (offset, address) = (FileOffset(offset), ElfAddress(address));
        Segment {
            kind: elf::PT_LOAD,
            executable,
            writable: false,
            offset,
            address,
            file_size,
            memory_size: file_size,
            align: 4096,
        }
    }

    #[test]
    fn a_page_shared_by_two_segments_maps_to_the_executable_one() {
        let segments =
            vec![load(false, 0, 0, 0x5e0), load(true, 0x5e0, 0x15e0, 0x200), load(false, 0x7e0, 0x27e0, 8)];
        let elf = Elf {
            machine: 0,
            contents: Contents::Memory(vec![]),
            entry: ElfAddress(0),
            segments,
            sections: vec![],
            is_fixed: false,
        };
        assert_eq!(elf.mapped_address(FileOffset(0), 4096), Some(ElfAddress(0x1000)));
        assert_eq!(elf.mapped_address(FileOffset(0x1000), 4096), None);
        assert_eq!(elf.locate(ElfAddress(0x15f0)), Some((FileOffset(0x5f0), 0x1f0)));

        let elf =
            Elf { segments: vec![load(false, 0, 0, 0x75e0), load(true, 0x75e0, 0x1_75e0, 0x200)], ..elf };
        for (page_bytes, offset) in [(4 << 10, 0x7000), (16 << 10, 0x4000), (64 << 10, 0)] {
            assert_eq!(
                elf.mapped_address(FileOffset(offset), page_bytes),
                Some(ElfAddress(0x1_0000 + offset))
            );
        }
    }

    #[test]
    fn other_files_are_refused() {
        for bytes in [&b""[..], b"#!/bin/sh\n", b"\x7fELF\x01\x01\x01"] {
            assert!(matches!(Elf::parse(Contents::Memory(bytes.to_vec())), Err(Error::NotElf)));
        }
    }
}
