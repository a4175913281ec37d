use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rustix::process::{Resource, getrlimit};

use crate::{BuildIds, Contents, Elf, Error, FileIdentity, GoProgram, Growth, Handle};

/// How long an unused file stays open, for batches still on their way to `symbolize`. An open file blocks
/// `umount`, so this is short.
const LINGER: Duration = Duration::from_secs(15);
const MAX_OPEN_FILES: usize = 8192;

/// A file's number in the [`Store`]. Numbers are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId(pub NonZeroU64);

impl FileId {
    /// Stands for the running kernel and its modules, which have no file.
    pub const KERNEL: Self = Self(NonZeroU64::MAX);
}

#[derive(Debug)]
pub struct Executable {
    pub id: FileId,
    pub elf: Elf,
    pub build_ids: BuildIds,
    pub htlhash: String,
    pub go: Option<GoProgram>,
    pub origin: OnceLock<Origin>,
    /// The state in which it was last known to hold the same.
    unmodified_as: Mutex<Option<Growth>>,
}

/// Where the first process that used a file had it, so that its debug files can be found.
#[derive(Debug)]
pub struct Origin {
    pub pid: u32,
    pub root: Arc<OwnedFd>,
    pub path: PathBuf,
}

impl Executable {
    /// It gets its own id only from a store.
    pub fn read(contents: Contents) -> Result<Self, Error> {
        let (state, htlhash) = (contents.growth(), contents.htlhash()?);
        let elf = Elf::parse(contents)?;
        let build_ids = elf.build_ids();
        let go = GoProgram::find(&elf, build_ids.go.is_some());
        Ok(Self {
            id: FileId(NonZeroU64::MIN),
            elf,
            build_ids,
            htlhash,
            go,
            origin: OnceLock::new(),
            unmodified_as: Mutex::new(state),
        })
    }

    /// False once someone has written over the file in place, so that it no longer holds what was mapped.
    pub fn is_unmodified(&self) -> bool {
        let known = || self.unmodified_as.lock().unwrap_or_else(PoisonError::into_inner);
        let (before, now) = (*known(), self.elf.contents.growth());
        let (Some(before), Some(now)) = (before, now) else { return before == now };
        if before == now {
            return true;
        }
        // `touch` and a copy of the same build change only the times.
        let is_same = before.size == now.size
            && (before.modified_unix_nano == now.modified_unix_nano || self.build_ids != BuildIds::default())
            && self.elf.build_ids() == self.build_ids
            && self.elf.contents.htlhash().is_ok_and(|hash| hash == self.htlhash);
        if is_same {
            *known() = Some(now);
        }
        is_same
    }
}

/// Each takes two descriptors, and a quarter of them is left for connections and everything else.
fn open_file_limit() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    MAX_OPEN_FILES.min((descriptors / 8 * 3) as usize)
}

struct Entry {
    executable: Arc<Executable>,
    identity: Option<FileIdentity>,
    last_used: Instant,
}

#[derive(Default)]
struct Files {
    by_id: HashMap<FileId, Entry>,
    by_identity: HashMap<FileIdentity, FileId>,
    opened: u64,
}

/// The executables that are open, each once however many processes map it.
#[derive(Default)]
pub struct Store(Mutex<Files>);

impl Store {
    fn files(&self) -> MutexGuard<'_, Files> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, id: FileId) -> Option<Arc<Executable>> {
        let mut files = self.files();
        let entry = files.by_id.get_mut(&id)?;
        entry.last_used = Instant::now();
        Some(entry.executable.clone())
    }

    /// Unlike [`Self::get`], it does not keep the file open for longer.
    pub fn peek(&self, id: FileId) -> Option<Arc<Executable>> {
        self.files().by_id.get(&id).map(|entry| entry.executable.clone())
    }

    pub fn contains(&self, id: FileId) -> bool {
        self.files().by_id.contains_key(&id)
    }

    pub fn find(&self, identity: &FileIdentity) -> Option<Arc<Executable>> {
        let id = *self.files().by_identity.get(identity)?;
        self.get(id)
    }

    pub fn add_file(&self, file: Handle) -> Result<Arc<Executable>, Error> {
        let identity = file.identity;
        match self.find(&identity) {
            Some(known) => Ok(known),
            None => self.add(file.into(), Some(identity)),
        }
    }

    /// Adds an image that has no file, such as the vDSO.
    pub fn add_image(&self, bytes: Vec<u8>) -> Result<Arc<Executable>, Error> {
        self.add(Contents::Memory(bytes), None)
    }

    fn add(&self, contents: Contents, identity: Option<FileIdentity>) -> Result<Arc<Executable>, Error> {
        // Reading can stall, so it happens outside the lock.
        let read = Executable::read(contents)?;
        let (mut files, limit) = (self.files(), open_file_limit());
        if files.by_id.len() >= limit {
            return Err(Error::TooManyFiles(limit));
        }
        let id = FileId(NonZeroU64::MIN.saturating_add(files.opened));
        files.opened += 1;
        let executable = Arc::new(Executable { id, ..read });
        files.by_identity.extend(identity.map(|identity| (identity, id)));
        files.by_id.insert(id, Entry { executable: executable.clone(), identity, last_used: Instant::now() });
        Ok(executable)
    }

    /// Closes the files that nothing has held for a while.
    pub fn close_unused(&self, now: Instant) {
        let mut files = self.files();
        let is_unused = |_: &FileId, entry: &mut Entry| {
            if Arc::strong_count(&entry.executable) > 1 {
                entry.last_used = now;
            }
            now.saturating_duration_since(entry.last_used) >= LINGER
        };
        let unused: Vec<_> = files.by_id.extract_if(is_unused).collect();
        unused
            .iter()
            .filter_map(|(_, entry)| entry.identity)
            .for_each(|identity| _ = files.by_identity.remove(&identity));
        // Closing can take time, so it happens outside the lock.
        drop(files);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_file_is_modified_by_its_content_and_not_by_its_times() {
        let (file, bytes) = (tempfile::tempfile().unwrap(), std::fs::read("/bin/sh").unwrap());
        file.write_all_at(&bytes, 0).unwrap();
        let executable = Executable::read(Handle::new(file.try_clone().unwrap()).unwrap().into()).unwrap();
        let Contents::File(handle) = &executable.elf.contents else { unreachable!() };
        assert!(handle.is_untouched());
        // The clock of file times ticks every few milliseconds.
        let tick = || std::thread::sleep(Duration::from_millis(20));
        tick();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        assert!(executable.is_unmodified() && !handle.is_untouched());
        tick();
        file.write_all_at(b"new", 2000).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        assert!(!executable.is_unmodified());
    }

    #[test]
    fn a_file_is_opened_once_and_closed_after_its_last_user() {
        let store = Store::default();
        let open =
            || store.add_file(std::fs::File::open("/proc/self/exe").and_then(Handle::new).unwrap()).unwrap();
        let held = open();
        let id = held.id;
        assert_eq!(open().id, id);

        let later = Instant::now() + LINGER * 2;
        store.close_unused(later);
        drop(held);
        store.close_unused(later + LINGER / 2);
        assert!(store.contains(id));
        store.close_unused(later + LINGER);
        assert!(!store.contains(id));
        assert_ne!(open().id, id);
    }
}
