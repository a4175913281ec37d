//! Finds the separate files that hold a stripped program's names.

use std::ffi::{CStr, OsStr};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use profcol_executable::{Contents, Elf, Executable, FileOffset, Handle};
use profcol_sys::deadline::Source;

const SYSTEM_DIRECTORY: &str = "/usr/lib/debug";
const MAX_LINK_BYTES: u64 = 8 << 10;
/// A file that is tied to its program by a checksum alone has to be read whole.
const MAX_CHECKSUMMED_BYTES: u64 = 1 << 30;

/// Downloads that never make the caller wait.
pub trait Downloads {
    /// Where the file is if it has arrived. Otherwise it is asked for.
    fn path_of(&self, build_id: &str) -> Option<PathBuf>;
}

pub struct DebugFiles {
    /// On this machine, each with a `.build-id` folder.
    pub directories: Vec<PathBuf>,
    pub downloads: Option<Box<dyn Downloads>>,
}

/// The first of `paths` that is a program's file and `is_right`.
fn first_below(
    root: &Arc<OwnedFd>,
    source: Source,
    paths: Vec<PathBuf>,
    is_right: impl Fn(&Executable) -> bool,
) -> Option<Arc<Executable>> {
    let root = root.clone();
    let handles: Vec<_> =
        source.in_time(move || paths.iter().filter_map(|path| Handle::below(&root, path)).collect())?;
    handles.into_iter().filter_map(|handle| Executable::read(handle.into()).ok()).find(is_right).map(Arc::new)
}

fn first_here(paths: Vec<PathBuf>, is_right: impl Fn(&Executable) -> bool) -> Option<Arc<Executable>> {
    let paths = paths.iter().filter_map(|path| std::path::absolute(path).ok()).collect();
    first_below(
        &Arc::new(std::fs::File::open("/").ok()?.into()),
        Source::Process(std::process::id()),
        paths,
        is_right,
    )
}

/// A peer can send any text as a build id, and it becomes part of a path and of a URL.
fn path_by_id(directory: &Path, id: &str) -> Option<PathBuf> {
    let is_id =
        (8..=128).contains(&id.len()) && id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    is_id.then(|| directory.join(format!(".build-id/{}/{}.debug", &id[..2], &id[2..])))
}

/// A file name, and the bytes after it.
fn link(elf: &Elf, section: &str) -> Option<(PathBuf, Vec<u8>)> {
    let bytes = elf.read_section(elf.section(section)?, MAX_LINK_BYTES).ok()?;
    let (name, rest) = bytes.split_at(bytes.iter().position(|byte| *byte == 0)?);
    Some((OsStr::from_bytes(name).into(), rest[1..].to_vec()))
}

/// DWARF 5's form of a link to a supplement, and its checksum. The supplement has the same, without a name.
fn standard_link(elf: &Elf) -> Option<(PathBuf, Vec<u8>)> {
    let bytes = elf.read_section(elf.section(".debug_sup")?, MAX_LINK_BYTES).ok()?;
    let name = CStr::from_bytes_until_nul(bytes.get(3..)?).ok()?.to_bytes();
    let (len, checksum) = bytes.get(4 + name.len()..)?.split_first()?;
    Some((
        OsStr::from_bytes(name).into(),
        checksum.get(..usize::from(*len)).filter(|it| !it.is_empty())?.to_vec(),
    ))
}

fn checksum(contents: &Contents) -> Option<[u8; 4]> {
    const STEP: u64 = 1 << 20;
    let mut hasher = crc32fast::Hasher::new();
    for start in
        (0..Some(contents.size()).filter(|size| *size <= MAX_CHECKSUMMED_BYTES)?).step_by(STEP as usize)
    {
        hasher.update(&contents.read_at_most(FileOffset(start), STEP).ok()?);
    }
    Some(hasher.finalize().to_le_bytes())
}

fn has_id(id: &str) -> impl Fn(&Executable) -> bool {
    move |file| file.build_ids.gnu.as_deref() == Some(id)
}

impl DebugFiles {
    /// Looks beside `program` first, in the root of the process that ran it.
    fn in_root_of(
        program: &Executable,
        paths: impl FnOnce(&Path) -> Vec<PathBuf>,
        is_right: impl Fn(&Executable) -> bool,
    ) -> Option<Arc<Executable>> {
        let origin = program.origin.get()?;
        first_below(&origin.root, Source::Process(origin.pid), paths(origin.path.parent()?), is_right)
    }

    pub(crate) fn by_id(&self, id: &str) -> Option<Arc<Executable>> {
        path_by_id(Path::new(""), id)?;
        let installed = first_here(
            self.directories.iter().filter_map(|directory| path_by_id(directory, id)).collect(),
            has_id(id),
        );
        installed.or_else(|| first_here(vec![self.downloads.as_ref()?.path_of(id)?], has_id(id)))
    }

    pub(crate) fn for_program(&self, program: &Executable) -> Option<Arc<Executable>> {
        let (id, link) = (program.build_ids.gnu.as_deref(), link(&program.elf, ".gnu_debuglink"));
        let paths = |directory: &Path| {
            let in_system =
                Path::new(SYSTEM_DIRECTORY).join(directory.strip_prefix("/").unwrap_or(directory));
            let linked = link.iter().flat_map(|(name, _)| {
                [directory.join(name), directory.join(".debug").join(name), in_system.join(name)]
            });
            id.and_then(|id| path_by_id(Path::new(SYSTEM_DIRECTORY), id)).into_iter().chain(linked).collect()
        };
        let is_right = |file: &Executable| {
            let has_names = [".debug_info", ".symtab"].iter().any(|name| file.elf.section(name).is_some())
                && file.htlhash != program.htlhash;
            let has_checksum = || {
                link.as_ref()
                    .zip(checksum(&file.elf.contents))
                    .is_some_and(|((_, rest), sum)| rest.ends_with(&sum))
            };
            has_names && id.map_or_else(has_checksum, |id| has_id(id)(file))
        };
        Self::in_root_of(program, paths, is_right).or_else(|| self.by_id(id?))
    }

    /// The file into which `dwz` has moved what several debug files have in common.
    pub(crate) fn supplement(&self, debug: &Executable, program: &Executable) -> Option<Arc<Executable>> {
        let (name, id) = link(&debug.elf, ".gnu_debugaltlink").or_else(|| standard_link(&debug.elf))?;
        let is_right = |file: &Executable| {
            has_id(&hex::encode(&id))(file)
                || standard_link(&file.elf).is_some_and(|(_, checksum)| checksum == id)
        };
        let id = hex::encode(&id);
        let paths = |directory: &Path| {
            let in_system = name
                .to_str()
                .and_then(|name| Some(Path::new(SYSTEM_DIRECTORY).join(&name[name.find(".dwz/")?..])));
            [Some(directory.join(&name)), in_system, path_by_id(Path::new(SYSTEM_DIRECTORY), &id)]
                .into_iter()
                .flatten()
                .collect()
        };
        Self::in_root_of(program, paths, is_right).or_else(|| self.by_id(&id))
    }

    /// The files that may hold a unit which the compiler has written to `path`. Its id tells which does.
    pub(crate) fn split(program: &Executable, path: PathBuf) -> impl Iterator<Item = Arc<Executable>> {
        let candidates = program.origin.get().into_iter().flat_map(move |origin| {
            let beside = origin.path.with_file_name(path.file_name().unwrap_or_default());
            let package = origin.path.with_added_extension("dwp");
            let in_system = Path::new(SYSTEM_DIRECTORY).join(package.strip_prefix("/").unwrap_or(&package));
            [package, in_system, path.clone(), beside]
        });
        candidates.filter_map(|path| Self::in_root_of(program, |_| vec![path], |_| true))
    }
}

/// The small file of symbols that Fedora and others keep compressed inside a stripped program.
pub(crate) fn mini_debug_info(elf: &Elf, most_bytes: u64) -> Option<Elf> {
    let (packed, mut bytes) =
        (elf.read_section(elf.section(".gnu_debugdata")?, most_bytes).ok()?, Vec::new());
    lzma_rust2::XzReader::new(&packed[..], false).take(most_bytes).read_to_end(&mut bytes).ok()?;
    Elf::parse(Contents::Memory(bytes)).ok()
}
