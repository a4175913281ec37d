//! One executable mapping, and the file behind it.

use std::cell::{Cell, OnceCell};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use foldhash::HashMap;
use profcol_executable::{Error, Executable, FileId, Origin, Store};
use profcol_model::MappingIndex;
use profcol_process::{CodeKind, CodeMapping, Memory, Task};
use profcol_sys::{ElfAddress, LoadBias, Timestamp, page_size};

use crate::world::World;

/// For how long a file that is on no disk is taken for the one that was opened under its inode. A file server
/// can reuse even the inode of an open file.
const INODE_TRUST: Duration = Duration::from_secs(5);
const HUGE_PAGE_BYTES: u64 = 2 << 20;
const COMPARED_BYTES: u64 = 16 << 10;

/// A mapping as it was made. A process shares it with those that it forks.
pub(crate) struct Code {
    pub mapping: CodeMapping,
    /// It is missing for a mapping that was found in `/proc`.
    pub event_time: Option<Timestamp>,
    /// Before this time, events were lost and other code may have been at its addresses.
    pub known_from: Timestamp,
    /// When it is known to have been in place.
    mapped_at: SystemTime,
    image: OnceCell<Image>,
    /// The number of the last report that used it, and its index there.
    pub in_report: Cell<(u64, MappingIndex)>,
}

pub(crate) struct Image {
    pub executable: Arc<Executable>,
    /// Of the mapping's first byte.
    pub start: ElfAddress,
}

impl Code {
    pub fn new(mapping: CodeMapping, event_time: Option<Timestamp>, mapped_at: SystemTime) -> Self {
        Self {
            mapping,
            event_time,
            known_from: Timestamp::default(),
            mapped_at,
            image: OnceCell::new(),
            in_report: Cell::default(),
        }
    }

    pub fn place(&self) -> Place {
        (self.mapping.device, self.mapping.inode, self.mapping.file_path().to_vec())
    }

    pub fn image(&self) -> Option<&Image> {
        self.image.get()
    }

    /// Without an image, offsets in the file stand in for its addresses.
    pub fn bias(&self) -> LoadBias {
        let start = self.image().map_or(ElfAddress(self.mapping.offset.0), |image| image.start);
        LoadBias::between(self.mapping.start, start)
    }
}

/// Why a mapping has no image.
pub(crate) enum NoImage {
    /// Code that a runtime generated, in plain memory or in a file.
    Generated,
    /// The file cannot be opened or read now.
    Unreadable,
    /// It was read, and is no executable.
    Invalid,
}

pub(crate) struct Opener {
    store: Arc<Store>,
    vdso: Option<Arc<Executable>>,
    /// The file that another process had under the same inode and path, and when it was opened.
    seen: HashMap<Place, (FileId, Timestamp)>,
}

/// Device, inode and path.
pub(crate) type Place = ((u32, u32), u64, Vec<u8>);

impl Opener {
    pub fn new(store: Arc<Store>) -> Self {
        let vdso = profcol_process::vdso_image().and_then(|image| store.add_image(image).ok());
        Self { store, vdso, seen: HashMap::default() }
    }

    pub fn image<'a>(
        &mut self,
        code: &'a Code,
        tasks: &[Task],
        world: &World<'_>,
    ) -> Result<&'a Image, NoImage> {
        if let Some(image) = code.image() {
            return Ok(image);
        }
        let executable = match code.mapping.kind() {
            CodeKind::Anonymous => return Err(NoImage::Generated),
            CodeKind::Vdso => self.vdso.clone().ok_or(NoImage::Invalid)?,
            CodeKind::File => self.open(code, tasks, world)?,
        };
        // A .NET program in a single file has its assemblies after the last segment.
        let without_segment =
            || executable.elf.exported("DotNetRuntimeInfo").map_or(NoImage::Invalid, |_| NoImage::Generated);
        let start = executable
            .elf
            .mapped_address(code.mapping.offset, page_size() as u64)
            .ok_or_else(without_segment)?;
        Ok(code.image.get_or_init(|| Image { executable, start }))
    }

    /// To have its code on huge pages, a program copies it to memory that it maps in the same place.
    pub fn original_of(&mut self, copy: &Code, tasks: &[Task], world: &World<'_>) -> Option<Code> {
        let CodeMapping { start, end, .. } = copy.mapping;
        let is_huge = [start, end].iter().all(|it| it.0.is_multiple_of(HUGE_PAGE_BYTES));
        (is_huge && copy.image().is_none()).then_some(())?;
        let (task, before) =
            tasks.iter().find_map(|task| Some((*task, world.procfs.file_before(*task, start)?)))?;
        let before = Code::new(before, None, world.clock.wall_time(world.clock.now()));
        let executable = self.image(&before, tasks, world).ok()?.executable.clone();
        let image = Image { start: before.bias().to_file(start), executable };
        let (offset, len) = image.executable.elf.locate(image.start)?;
        let in_file = image.executable.elf.contents.read_at_most(offset, len.min(COMPARED_BYTES)).ok()?;
        let mut in_memory = vec![0; in_file.len()];
        world.procfs.address_space(task)?.read(start, &mut in_memory)?;
        // The copying may still be under way.
        let is_copy =
            in_file.iter().zip(in_memory).all(|(original, copied)| [*original, 0].contains(&copied));
        let mapping = CodeMapping { start, end, offset, ..before.mapping };
        is_copy.then(|| Code { image: image.into(), ..Code::new(mapping, copy.event_time, copy.mapped_at) })
    }

    fn open(&mut self, code: &Code, tasks: &[Task], world: &World<'_>) -> Result<Arc<Executable>, NoImage> {
        let mapping = &code.mapping;
        let (key, now) = (code.place(), world.clock.now());
        let seen =
            self.seen.get(&key).and_then(|(id, opened)| Some((self.store.get(*id)?, now.since(*opened))));
        let is_on_disk = mapping.device.0 != 0;
        if let Some((executable, age)) = &seen
            && (is_on_disk || *age < INODE_TRUST)
            && mapping.is_of(executable, code.mapped_at)
        {
            return Ok(executable.clone());
        }
        let Some(file) =
            tasks.iter().find_map(|task| world.procfs.open_mapped(*task, mapping, code.mapped_at))
        else {
            let seen = seen.map(|(executable, _)| executable).filter(|executable| executable.is_unmodified());
            return seen.ok_or(NoImage::Unreadable);
        };
        // An emulator's guest is never walked by this machine's rules, nor taken for a runtime.
        let native = |file: Arc<Executable>| {
            if file.elf.is_native() { Ok(file) } else { Err(Error::ForeignMachine(file.elf.machine)) }
        };
        match self.store.add_file(file).and_then(native) {
            Ok(executable) => {
                if executable.origin.get().is_none()
                    && let Some((pid, root)) =
                        tasks.iter().find_map(|task| Some((task.0, world.procfs.root(*task)?)))
                {
                    let _ = executable.origin.set(Origin {
                        pid,
                        root: root.into(),
                        path: OsStr::from_bytes(mapping.file_path()).into(),
                    });
                }
                self.seen.insert(key, (executable.id, now));
                Ok(executable)
            }
            // A compiler's cache of code, or an archive that a loader maps a part of.
            Err(Error::ReadyToRun | Error::NotElf) => Err(NoImage::Generated),
            Err(error) => {
                tracing::warn!(path = ?String::from_utf8_lossy(&mapping.path), "stacks end at this file: {error}");
                Err(if matches!(error, Error::Io(_) | Error::TooManyFiles(_)) {
                    NoImage::Unreadable
                } else {
                    NoImage::Invalid
                })
            }
        }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn close_unused(&mut self) {
        self.store.close_unused(Instant::now());
        self.seen.retain(|_, (id, _)| self.store.contains(*id));
    }
}
