use std::fs::File;
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use foldhash::HashMap;

use crate::{BuildIds, Contents, Elf, Error, FileIdentity, GoProgram};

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
    modified: Option<SystemTime>,
}

impl Executable {
    /// It gets its own id only from a store.
    pub fn read(contents: Contents) -> Result<Self, Error> {
        let (modified, htlhash) = (contents.modified(), contents.htlhash()?);
        let elf = Elf::parse(contents)?;
        let build_ids = elf.build_ids();
        let go = GoProgram::find(&elf, build_ids.go.is_some());
        Ok(Self { id: FileId(NonZeroU64::MIN), elf, build_ids, htlhash, go, modified })
    }

    /// False once someone has written over the file in place, so that it no longer holds what was mapped.
    pub fn is_unmodified(&self) -> bool {
        self.elf.contents.modified() == self.modified
    }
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
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn get(&self, id: FileId) -> Option<Arc<Executable>> {
        let mut files = self.files();
        let entry = files.by_id.get_mut(&id)?;
        entry.last_used = Instant::now();
        Some(entry.executable.clone())
    }

    pub fn contains(&self, id: FileId) -> bool {
        self.files().by_id.contains_key(&id)
    }

    pub fn find(&self, identity: &FileIdentity) -> Option<Arc<Executable>> {
        let id = *self.files().by_identity.get(identity)?;
        self.get(id)
    }

    pub fn add_file(&self, file: File) -> Result<Arc<Executable>, Error> {
        let identity = FileIdentity::from(&file.metadata()?);
        match self.find(&identity) {
            Some(known) => Ok(known),
            None => self.add(Contents::File { file, size: identity.size }, Some(identity)),
        }
    }

    /// Adds an image that has no file, such as the vDSO.
    pub fn add_image(&self, bytes: Vec<u8>) -> Result<Arc<Executable>, Error> {
        self.add(Contents::Memory(bytes), None)
    }

    fn add(&self, contents: Contents, identity: Option<FileIdentity>) -> Result<Arc<Executable>, Error> {
        // Reading can stall, so it happens outside the lock.
        let read = Executable::read(contents)?;
        let mut files = self.files();
        if files.by_id.len() >= MAX_OPEN_FILES {
            return Err(Error::TooManyFiles(MAX_OPEN_FILES));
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
        let Files { by_id, by_identity, .. } = &mut *self.files();
        by_id.retain(|_, entry| {
            if Arc::strong_count(&entry.executable) > 1 {
                entry.last_used = now;
            }
            let keep = now.saturating_duration_since(entry.last_used) < LINGER;
            if let (false, Some(identity)) = (keep, &entry.identity) {
                by_identity.remove(identity);
            }
            keep
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_opened_once_and_closed_after_its_last_user() {
        let store = Store::default();
        let open = || store.add_file(File::open("/proc/self/exe").unwrap()).unwrap();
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
