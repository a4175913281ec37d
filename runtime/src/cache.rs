//! What all runtimes remember of code, within one budget.

use std::any::Any;
use std::cell::Cell;
use std::rc::{Rc, Weak};

use foldhash::{HashMap, HashSet};

use crate::frames::Function;

const BYTES_PER_CODE: usize = 232;
const BYTES_PER_TABLE: usize = 160;
const BYTES_PER_FILE: usize = 48;

pub struct Caches {
    pub(crate) code: CodeCache,
    /// For the indices of perf maps and jitdumps, which would be too expensive to evict and read again.
    pub(crate) listing_bytes: Quota,
    pub(crate) listing_files: Quota,
    /// The maps that forks have inherited, by device, inode and size.
    pub(crate) inherited_listings: HashMap<(u64, u64, u64), Weak<dyn Any>>,
}

impl Caches {
    /// It takes at most three quarters of `bytes`, and keeps at most `open_files`.
    pub fn new(bytes: usize, open_files: usize) -> Self {
        Self {
            code: CodeCache { limit: bytes / 4, ..CodeCache::default() },
            listing_bytes: Quota { used: Rc::default(), limit: bytes / 2 },
            listing_files: Quota { used: Rc::default(), limit: open_files },
            inherited_listings: HashMap::default(),
        }
    }

    pub fn heap_bytes(&self) -> usize {
        self.code.bytes + self.listing_bytes.used.get()
    }

    /// It is called between samples, so that none loses what it has just read.
    #[inline]
    pub fn make_room(&mut self) {
        if self.code.bytes > self.code.limit {
            self.code.evict();
        }
    }

    /// Forgets the code of processes that have ended, and if `thorough` what has not been used since the
    /// last such call.
    pub fn tidy(&mut self, thorough: bool) {
        self.inherited_listings.retain(|_, listing| listing.strong_count() > 0);
        let code = &mut self.code;
        let oldest = if thorough { std::mem::replace(&mut code.uses_when_tidied, code.uses) } else { 0 };
        code.keep_used_after(oldest);
    }
}

/// Stands for the address space, or the file, in which objects are told apart.
#[derive(Default)]
pub(crate) struct Owner(Rc<()>);

impl Owner {
    fn key(&self, object: u64, check: u32) -> Key {
        (Rc::as_ptr(&self.0).addr(), object, check)
    }
}

type Key = (usize, u64, u32);

pub(crate) struct Code {
    pub function: Rc<Function>,
    /// In the runtime's own format.
    pub lines: Box<[u8]>,
    /// Positions with their lines. A function's frames are mostly at a few calls.
    recent: [Option<(u32, u32)>; 3],
    last_use: u64,
    /// It also keeps the owner's address from being used again.
    owner: Weak<()>,
}

impl Code {
    fn bytes(&self) -> usize {
        BYTES_PER_CODE + self.lines.len() + self.function.name.len()
    }

    #[inline]
    pub fn line_at(&mut self, position: u32, find: impl FnOnce(&Self) -> u32) -> u32 {
        if let Some((_, line)) = self.recent.iter().flatten().find(|(at, _)| *at == position) {
            return *line;
        }
        let line = find(self);
        self.recent.rotate_right(1);
        self.recent[0] = Some((position, line));
        line
    }
}

/// Anything else that a runtime has read, such as what is inlined in a piece of code.
struct Table {
    value: Rc<dyn Any>,
    bytes: usize,
    last_use: u64,
    owner: Weak<()>,
}

#[derive(Default)]
pub(crate) struct CodeCache {
    entries: HashMap<Key, Code>,
    tables: HashMap<Key, Table>,
    files: HashSet<Rc<str>>,
    bytes: usize,
    pub limit: usize,
    uses: u64,
    uses_when_tidied: u64,
}

impl CodeCache {
    /// `check` tells the object from others that had or will have its address.
    #[inline]
    pub fn get(&mut self, owner: &Owner, object: u64, check: u32) -> Option<&mut Code> {
        let code = self.entries.get_mut(&owner.key(object, check))?;
        self.uses += 1;
        code.last_use = self.uses;
        Some(code)
    }

    pub fn insert(
        &mut self,
        owner: &Owner,
        object: u64,
        check: u32,
        function: Rc<Function>,
        lines: Box<[u8]>,
    ) {
        self.uses += 1;
        let code =
            Code { function, lines, recent: [None; 3], last_use: self.uses, owner: Rc::downgrade(&owner.0) };
        self.bytes += code.bytes();
        self.bytes -= self.entries.insert(owner.key(object, check), code).map_or(0, |old| old.bytes());
    }

    #[inline]
    pub fn table<T: 'static>(&mut self, owner: &Owner, object: u64, check: u32) -> Option<Rc<T>> {
        let table = self.tables.get_mut(&owner.key(object, check))?;
        self.uses += 1;
        table.last_use = self.uses;
        table.value.clone().downcast().ok()
    }

    pub fn insert_table<T: 'static>(
        &mut self,
        owner: &Owner,
        object: u64,
        check: u32,
        value: T,
        heap_bytes: usize,
    ) {
        self.uses += 1;
        let bytes = BYTES_PER_TABLE + heap_bytes;
        let table =
            Table { value: Rc::new(value), bytes, last_use: self.uses, owner: Rc::downgrade(&owner.0) };
        self.bytes += bytes;
        self.bytes -= self.tables.insert(owner.key(object, check), table).map_or(0, |old| old.bytes);
    }

    /// Many functions share a file.
    pub fn file(&mut self, name: &str) -> Rc<str> {
        self.files.get(name).cloned().unwrap_or_else(|| {
            let file: Rc<str> = name.into();
            self.bytes += BYTES_PER_FILE + name.len();
            self.files.insert(file.clone());
            file
        })
    }

    fn evict(&mut self) {
        while self.bytes > self.limit / 4 * 3 && self.entries.len() + self.tables.len() > 0 {
            let of_tables = self.tables.values().map(|table| table.last_use);
            let mut uses: Vec<_> = self.entries.values().map(|code| code.last_use).chain(of_tables).collect();
            let quarter = uses.len() / 4;
            self.keep_used_after(*uses.select_nth_unstable(quarter).1);
        }
    }

    fn keep_used_after(&mut self, oldest: u64) {
        self.entries.retain(|_, code| code.last_use > oldest && code.owner.strong_count() > 0);
        self.entries.shrink_to(2 * self.entries.len());
        self.tables.retain(|_, table| table.last_use > oldest && table.owner.strong_count() > 0);
        self.tables.shrink_to(2 * self.tables.len());
        self.files.retain(|file| Rc::strong_count(file) > 1);
        let files = self.files.iter().map(|file| BYTES_PER_FILE + file.len());
        let tables = self.tables.values().map(|table| table.bytes);
        self.bytes = self.entries.values().map(Code::bytes).chain(tables).chain(files).sum();
    }
}

#[derive(Clone)]
pub(crate) struct Quota {
    used: Rc<Cell<usize>>,
    limit: usize,
}

/// A part of a quota, until it is dropped.
pub(crate) struct Share {
    quota: Quota,
    amount: usize,
}

impl Share {
    pub fn of(quota: &Quota) -> Self {
        Self { quota: quota.clone(), amount: 0 }
    }

    /// What the others leave, and a small part even if that is nothing.
    pub fn most(&self) -> usize {
        self.left().max(self.quota.limit / 64)
    }

    pub fn left(&self) -> usize {
        self.quota.limit.saturating_sub(self.quota.used.get() - self.amount)
    }

    pub fn set(&mut self, amount: usize) {
        self.quota.used.set(self.quota.used.get() - self.amount + amount);
        self.amount = amount;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_code_evicts_what_is_unused_and_an_ended_process_leaves_nothing() {
        let (mut caches, steady, flood) = (Caches::new(1 << 20, 1), Owner::default(), Owner::default());
        let function = || Function::new("", "name", "".into(), 0);
        caches.code.insert(&steady, 1, 1, function(), Box::default());
        for object in 0..10_000 {
            caches.code.insert(&flood, object, 1, function(), Box::default());
            caches.make_room();
            assert!(caches.code.get(&steady, 1, 1).is_some() && caches.heap_bytes() <= 1 << 18);
        }
        assert!(caches.code.get(&flood, 0, 1).is_none() && caches.code.get(&steady, 1, 2).is_none());
        drop(flood);
        caches.tidy(false);
        assert_eq!(caches.code.entries.len(), 1);
    }
}
