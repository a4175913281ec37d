use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use profcol_sys::{FileOffset, ProcessAddress};

use crate::Task;

/// An executable mapping.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CodeMapping {
    pub start: ProcessAddress,
    pub end: ProcessAddress,
    pub offset: FileOffset,
    pub device: (u32, u32),
    pub inode: u64,
    pub path: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeKind {
    File,
    Vdso,
    /// Code that a program wrote into its own memory.
    Anonymous,
}

impl CodeMapping {
    pub fn kind(&self) -> CodeKind {
        // .NET and Erlang map their code twice, to write through the other mapping.
        let is_shared_memory =
            [&b"/dev/zero"[..], b"/SYSV", b"/anon_hugepage", b"/memfd:doublemapper", b"/memfd:vmem"]
                .iter()
                .any(|p| self.path.starts_with(p));
        match &self.path[..] {
            b"[vdso]" => CodeKind::Vdso,
            _ if self.inode == 0 || is_shared_memory => CodeKind::Anonymous,
            _ => CodeKind::File,
        }
    }

    pub fn overlaps(&self, start: ProcessAddress, end: ProcessAddress) -> bool {
        self.start < end && start < self.end
    }

    /// Whether both have the same code at each address that they share.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let base = |it: &Self| it.start.0.wrapping_sub(it.offset.0);
        // On overlayfs, events and `/proc` can show one file under two devices.
        let is_same_file = match self.device == other.device {
            true => self.inode == other.inode,
            false => self.file_path() == other.file_path(),
        };
        self.kind() == other.kind()
            && (self.kind() != CodeKind::File || (is_same_file && base(self) == base(other)))
    }

    /// The kernel runs probed instructions and return probes there, so no runtime has generated it.
    pub fn is_for_uprobes(&self) -> bool {
        self.path == b"[uprobes]"
    }

    /// A runtime maps its jitdump as code, so that profilers find it.
    pub fn is_jitdump(&self) -> bool {
        let name = self.file_path().rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        name.starts_with(b"jit-") && name.ends_with(b".dump")
    }

    /// The path that the file has, or had.
    pub fn file_path(&self) -> &[u8] {
        without_deleted(&self.path)
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let has_code = line.split(|byte| *byte == b' ').nth(1)?.contains(&b'x');
        has_code.then(|| Self::parse_any(line))?
    }

    fn parse_any(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let (start, end) = field()?.split_once('-')?;
        let _permissions = field()?;
        let (offset, (major, minor), inode) = (field()?, field()?.split_once(':')?, field()?);
        let hex = |text| u64::from_str_radix(text, 16).ok();
        Some(Self {
            start: ProcessAddress(hex(start)?),
            end: ProcessAddress(hex(end)?),
            offset: FileOffset(hex(offset)?),
            device: (hex(major)? as u32, hex(minor)? as u32),
            inode: inode.parse().ok()?,
            path: fields.next().unwrap_or_default().trim_ascii_start().to_vec(),
        })
    }
}

pub(crate) fn without_deleted(path: &[u8]) -> &[u8] {
    path.strip_suffix(b" (deleted)").unwrap_or(path)
}

impl Task {
    /// In order of address. Nothing if the task has no address space any more.
    pub fn code_mappings(self) -> Option<Vec<CodeMapping>> {
        self.in_time(move || self.read_code_mappings())
    }

    pub(crate) fn read_code_mappings(self) -> Option<Vec<CodeMapping>> {
        let mappings: Vec<_> = self.lines_of_maps()?.filter_map(|line| CodeMapping::parse(&line)).collect();
        (!mappings.is_empty()).then_some(mappings)
    }

    /// The start of the first mapping whose name begins with one of `prefixes`.
    pub fn find_mapping(self, prefixes: &'static [&[u8]]) -> Option<ProcessAddress> {
        let start_if_wanted = |line: Vec<u8>| {
            let name = line.splitn(6, |byte| *byte == b' ').nth(5)?.trim_ascii_start();
            prefixes.iter().find(|prefix| name.starts_with(prefix))?;
            u64::from_str_radix(str::from_utf8(line.split(|byte| *byte == b'-').next()?).ok()?, 16).ok()
        };
        self.in_time(move || self.lines_of_maps()?.find_map(start_if_wanted).map(ProcessAddress))
    }

    /// The file that is mapped at an address, as code or as data.
    pub fn path_mapped_at(self, address: ProcessAddress) -> Option<PathBuf> {
        let mapping = self.in_time(move || {
            self.lines_of_maps()?.filter_map(|line| CodeMapping::parse_any(&line)).find(|it| address < it.end)
        });
        let mapping = mapping.filter(|it| it.start <= address && it.kind() == CodeKind::File)?;
        Some(OsStr::from_bytes(mapping.file_path()).into())
    }

    /// The last mapping of a file, as code or as data, that ends before an address or at it.
    pub fn file_before(self, address: ProcessAddress) -> Option<CodeMapping> {
        self.in_time(move || {
            let all = self.lines_of_maps()?.filter_map(|line| CodeMapping::parse_any(&line));
            all.take_while(|it| it.end <= address).filter(|it| it.kind() == CodeKind::File).last()
        })
    }

    fn lines_of_maps(self) -> Option<impl Iterator<Item = Vec<u8>>> {
        let file = BufReader::with_capacity(16 << 10, File::open(self.path("maps")).ok()?);
        Some(file.split(b'\n').map_while(Result::ok))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_keep_their_spaces_and_bytes() {
        let mapping =
            CodeMapping::parse(b"1000-3000 r-xp 00002000 fe:01 77     /a b/\xff.so (deleted)").unwrap();
        assert_eq!((mapping.start.0, mapping.end.0, mapping.offset.0), (0x1000, 0x3000, 0x2000));
        assert_eq!((mapping.device, mapping.inode, mapping.kind()), ((254, 1), 77, CodeKind::File));
        assert_eq!(mapping.file_path(), b"/a b/\xff.so");
        assert_eq!(
            CodeMapping::parse(b"1000-3000 rwxp 00000000 00:00 0").unwrap().kind(),
            CodeKind::Anonymous
        );
        assert_eq!(CodeMapping::parse(b"1000-3000 rw-p 00000000 00:00 0 [heap]"), None);
    }
}
