//! The unwind tables in kernel memory: loaded when a sample needs one, evicted when cold.

use std::cell::Cell;
use std::collections::hash_map::Entry;
use std::rc::{Rc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use profcol_ebpf::Slabs;
use profcol_executable::{Error, Executable, FileId, Store};
use profcol_unwind::page::{PageId, Target};
use profcol_unwind::{Source, Table};

const COLD: u64 = Duration::from_secs(300).as_nanos() as u64;
/// A table used more recently is never evicted for another, so that two cannot push each other out forever.
const HOT: u64 = Duration::from_secs(10).as_nanos() as u64;

pub(crate) struct LoadedTable {
    root: Target,
    pages: Vec<PageId>,
    last_used: Cell<u64>,
}

/// How the frames of a region are walked.
#[derive(Clone)]
pub(crate) enum Rules {
    Pending,
    Table(Rc<LoadedTable>),
    FramePointers,
    Unreadable,
    NoMemory,
}

impl Rules {
    pub fn target(&self) -> Target {
        match self {
            Self::Pending => Target::Pending,
            Self::Table(table) => table.root,
            Self::FramePointers => Target::FramePointers,
            Self::Unreadable => Target::Unreadable,
            Self::NoMemory => Target::NoMemory,
        }
    }

    #[inline]
    pub fn note_use(&self, now: u64) {
        if let Self::Table(table) = self {
            table.last_used.set(now);
        }
    }
}

#[derive(Default)]
pub(crate) struct TableCache {
    by_content: HashMap<[u8; 32], Rc<LoadedTable>>,
    by_file: HashMap<FileId, Weak<LoadedTable>>,
    /// The pages that each table needs which found no room.
    waiting: HashMap<FileId, usize>,
    max_source_bytes: u64,
}

/// The rest is kept for the processes' mapping lists.
fn pages_for_tables(pages: &Slabs) -> usize {
    pages.capacity() / 8 * 7
}

fn room(pages: &Slabs) -> usize {
    pages_for_tables(pages).saturating_sub(pages.in_use())
}

impl TableCache {
    pub fn new(max_source_bytes: u64) -> Self {
        Self { max_source_bytes, ..Self::default() }
    }

    fn refuse(&mut self, file: FileId, pages: usize) -> Rules {
        tracing::warn!("an unwind table does not fit; raise `memory_limit_mib` if stacks stay incomplete");
        self.waiting.insert(file, pages);
        Rules::NoMemory
    }

    pub fn rules(&mut self, executable: &Executable, pages: &mut Slabs, now: u64) -> Rules {
        if let Some(table) = self.by_file.get(&executable.id).and_then(Weak::upgrade) {
            return Rules::Table(table);
        }
        if self.waiting.get(&executable.id).is_some_and(|needed| *needed > room(pages)) {
            return Rules::NoMemory;
        }
        let source = match Source::read(executable, self.max_source_bytes) {
            Ok(source) => source,
            Err(Error::TooLarge { .. }) => return self.refuse(executable.id, usize::MAX),
            Err(_) => return Rules::Unreadable,
        };
        let table = match self.by_content.entry(source.digest()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(free) => match load(&source, pages, now) {
                Ok(table) => free.insert(Rc::new(table)).clone(),
                Err(needed) => return self.refuse(executable.id, needed),
            },
        };
        self.waiting.remove(&executable.id);
        self.by_file.insert(executable.id, Rc::downgrade(&table));
        Rules::Table(table)
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Takes out the cold tables, and more if others wait for room. No process may use them afterwards.
    pub fn evict(&mut self, pages: &Slabs, store: &Store, now: u64) -> Vec<Rc<LoadedTable>> {
        self.by_file.retain(|file, table| table.strong_count() > 0 && store.contains(*file));
        self.waiting.retain(|file, _| store.contains(*file));
        let fitting = self.waiting.values().copied().filter(|needed| *needed <= pages_for_tables(pages));
        let wanted = fitting.max().unwrap_or(0).max(pages.capacity() / 16);
        let mut missing = wanted.saturating_sub(room(pages));

        let mut by_age: Vec<_> =
            self.by_content.iter().map(|(digest, table)| (table.last_used.get(), *digest)).collect();
        by_age.sort_unstable();
        let mut evicted = Vec::new();
        for (last_used, digest) in by_age {
            if now.saturating_sub(last_used) < if missing > 0 { HOT } else { COLD } {
                break;
            }
            evicted.extend(
                self.by_content
                    .remove(&digest)
                    .inspect(|table| missing = missing.saturating_sub(table.pages.len())),
            );
        }
        // A wait can keep a table alive, and its pages are about to be reused.
        self.by_file.retain(|_, table| evicted.iter().all(|gone| table.as_ptr() != Rc::as_ptr(gone)));
        evicted
    }
}

impl LoadedTable {
    pub fn retire(&self, pages: &mut Slabs) {
        pages.retire(self.pages.iter().copied());
    }
}

/// Fails with the number of pages that the table needs.
fn load(source: &Source<'_>, pages: &mut Slabs, now: u64) -> Result<LoadedTable, usize> {
    let table = Table::compile(source, pages_for_tables(pages)).ok_or(usize::MAX)?;
    let (needed, mut taken) = (table.page_count(), Vec::new());
    match (needed <= room(pages)).then(|| table.store(pages, &mut taken)).flatten() {
        Some(root) => Ok(LoadedTable { root, pages: taken, last_used: Cell::new(now) }),
        None => {
            pages.retire(taken);
            Err(needed)
        }
    }
}
