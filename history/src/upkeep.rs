//! Deletes one agent's old files, and merges its small ones.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::layout::{Agent, Hour, is_merged, now_micros};
use crate::read::{Footer, Wanted};
use crate::store::{Entry, Store};
use crate::table::Table;
use crate::write;

/// After an hour's end, for its last reports to arrive.
const GRACE_MICROS: i64 = 120_000_000;
const LARGEST_MERGED_FILE: u64 = 4 << 20;
/// A merge takes up to four times this in memory.
const TABLE_BYTES: usize = 16 << 20;
/// No write takes so long.
const AGE_OF_THE_ABANDONED: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    pub age: Option<Duration>,
    pub bytes: Option<u64>,
}

/// What one round has done.
#[derive(Debug, Default)]
pub struct Tidied {
    pub deleted: usize,
    pub merged: usize,
    /// New files that are too old to be kept.
    pub expired: usize,
    /// Of the agent's files, afterwards.
    pub bytes: u64,
    pub problems: Vec<String>,
}

pub struct Upkeep {
    store: Store,
    agent: Agent,
    retention: Retention,
    /// The bytes of each hour's files, once they have been listed.
    sizes: Option<BTreeMap<Hour, u64>>,
    /// The hours that have got files since they were last merged.
    unmerged: BTreeSet<Hour>,
}

impl Upkeep {
    pub fn new(store: Store, agent: Agent, retention: Retention) -> Self {
        Self { store, agent, retention, sizes: None, unmerged: BTreeSet::new() }
    }

    /// `written` has the hour and the size of each new file. Merging waits for a round that is `thorough`.
    pub fn run(&mut self, written: &[(Hour, u64)], thorough: bool) -> Tidied {
        let (mut tidied, is_local) = (Tidied::default(), self.store.location.directory.is_some());
        if !is_local && self.retention.age.is_none() && self.retention.bytes.is_none() {
            return tidied;
        }
        tidied.expired = written.iter().filter(|(hour, _)| self.is_expired(*hour)).count();
        let known = self.sizes.take().map(|mut sizes| {
            written.iter().for_each(|(hour, bytes)| *sizes.entry(*hour).or_default() += bytes);
            Ok(sizes)
        });
        self.unmerged.extend(written.iter().map(|(hour, _)| hour).filter(|_| is_local));
        let mut sizes = match known.or_else(|| thorough.then(|| self.list())) {
            Some(Ok(sizes)) => sizes,
            Some(Err(problem)) => return Tidied { problems: vec![problem], ..tidied },
            None => return tidied,
        };
        // Room comes first, so that a full disk recovers.
        let deleted = self.delete_old(&mut sizes, &mut tidied.deleted);
        tidied.problems.extend(deleted.err());
        let is_past = |hour: &Hour| thorough && hour.micros().end + GRACE_MICROS <= now_micros();
        for hour in
            self.unmerged.extract_if(.., is_past).filter(|hour| sizes.contains_key(hour)).collect::<Vec<_>>()
        {
            match self.merge(hour, &mut tidied).and_then(|()| self.size_of(hour)) {
                Ok(bytes) => _ = sizes.insert(hour, bytes),
                Err(problem) => {
                    tidied.problems.push(problem);
                    self.unmerged.insert(hour);
                }
            }
        }
        (tidied.bytes, self.sizes) = (sizes.values().sum(), Some(sizes));
        tidied
    }

    fn is_expired(&self, hour: Hour) -> bool {
        self.retention
            .age
            .is_some_and(|age| hour.micros().end <= now_micros().saturating_sub(age.as_micros() as i64))
    }

    fn size_of(&self, hour: Hour) -> Result<u64, String> {
        Ok(self.store.files_of(&self.agent, hour)?.iter().map(|file| file.size).sum())
    }

    fn list(&mut self) -> Result<BTreeMap<Hour, u64>, String> {
        let mut sizes = BTreeMap::new();
        for day in self.store.days()? {
            for hour in self.store.hours_of(day)? {
                sizes.insert(hour, self.size_of(hour)?);
            }
        }
        self.unmerged.extend(sizes.keys().filter(|_| self.store.location.directory.is_some()));
        Ok(sizes)
    }

    fn delete_old(&self, sizes: &mut BTreeMap<Hour, u64>, deleted: &mut usize) -> Result<(), String> {
        let excess = |sizes: &BTreeMap<_, u64>| {
            sizes.values().sum::<u64>().saturating_sub(self.retention.bytes.unwrap_or(u64::MAX))
        };
        // What a wrong clock has dated ahead must not push the present out.
        let next = |sizes: &BTreeMap<Hour, u64>| {
            let future = sizes.keys().next_back().filter(|hour| hour.is_future() && excess(sizes) > 0);
            future.or(sizes.keys().next()).copied()
        };
        while let Some(hour) = next(sizes) {
            let is_expired = self.is_expired(hour);
            if !is_expired && excess(sizes) == 0 {
                break;
            }
            let files = self.store.files_of(&self.agent, hour)?;
            sizes.insert(hour, files.iter().map(|file| file.size).sum());
            let (excess, mut freed) = (if is_expired { u64::MAX } else { excess(sizes) }, 0);
            let count = files
                .iter()
                .take_while(|file| (freed < excess).then(|| freed += file.size).is_some())
                .count();
            self.store.delete(&files[..count])?;
            *deleted += count;
            if count < files.len() {
                sizes.entry(hour).and_modify(|bytes| *bytes -= freed);
                break;
            }
            sizes.remove(&hour);
            self.remove_leftovers(hour, Duration::ZERO);
        }
        Ok(())
    }

    /// A write that was killed leaves a file with `#` and a number after its name, which no listing shows.
    fn remove_leftovers(&self, hour: Hour, older_than: Duration) {
        let Some(directory) = &self.store.location.directory else { return };
        let folder = directory.join(hour.folder());
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let is_own = entry
                .file_name()
                .to_str()
                .and_then(|it| it.split_once('#'))
                .is_some_and(|(name, _)| self.agent.owns(name));
            let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
            if is_own && age.is_some_and(|age| age >= older_than) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
        // Each goes only if it is empty.
        let _ =
            std::fs::remove_dir(folder).and_then(|()| std::fs::remove_dir(directory.join(hour.day_folder())));
    }

    /// The new file names those that it replaces, so a crash before they are deleted counts nothing twice.
    fn merge(&self, hour: Hour, tidied: &mut Tidied) -> Result<(), String> {
        self.remove_leftovers(hour, AGE_OF_THE_ABANDONED);
        let mut files = self.store.files_of(&self.agent, hour)?;
        if files.len() < 2 {
            return Ok(());
        }
        let merged: Vec<_> = files.iter().filter(|file| is_merged(file.name())).cloned().collect();
        for file in self.store.open_each(&merged) {
            let Ok(footer) = Footer::read(file.entry.size, &|range| file.fetch(range)) else { continue };
            let replaced: BTreeSet<_> = footer.replaces().collect();
            self.store
                .delete(&files.extract_if(.., |it| replaced.contains(it.name())).collect::<Vec<_>>())?;
        }
        files.retain(|file| file.size <= LARGEST_MERGED_FILE);
        if files.iter().all(|file| is_merged(file.name())) {
            return Ok(());
        }
        files.sort_by_key(|file| is_merged(file.name()));
        let (mut table, mut sources) = (Table::default(), Vec::new());
        for file in self.store.open_each(&files) {
            let fetch = |range| file.fetch(range);
            match Footer::read(file.entry.size, &fetch)
                .and_then(|it| it.read_rows(&fetch, &Wanted::ALL, &mut table))
            {
                Ok(()) => sources.push(file.entry.clone()),
                Err(cause) => tidied.problems.push(format!("{} is left as it is: {cause}", file.entry.path)),
            }
            if table.heap_bytes() >= TABLE_BYTES {
                tidied.merged +=
                    self.replace(&std::mem::take(&mut sources), std::mem::take(&mut table), hour)?;
            }
        }
        tidied.merged += self.replace(&sources, table, hour)?;
        Ok(())
    }

    fn replace(&self, sources: &[Entry], mut table: Table, hour: Hour) -> Result<usize, String> {
        let (mut samples, names) =
            (std::mem::take(&mut table.samples), sources.iter().map(|it| it.name().to_owned()));
        if sources.len() < 2 || samples.is_empty() {
            return Ok(0);
        }
        let file =
            write::file_of(&table, &mut samples, &self.agent, fastrand::u64(..), &names.collect::<Vec<_>>())?;
        self.store.put(&write::File { hour, ..file })?;
        self.store.delete(sources).map(|()| sources.len())
    }
}
