//! Reads what a question needs, and no other hours, files or row groups.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use profcol_analysis::{EVERY_TYPE, SERVICE, Selection};
use profcol_model::{Profiles, is_level};

use crate::layout::{Hour, is_merged};
use crate::read::{Footer, Wanted};
use crate::store::{Entry, Location, Opened, Store};
use crate::summary::{self, Series};
use crate::table::Table;
use crate::to_model;

/// A wait is reported in parts, and a part is not longer than its report's interval. In nanoseconds.
pub const LONGEST_WAIT: u64 = 60_000_000_000;
const RETRIES: usize = 2;
/// An hour's files can be merged while they are read.
const ATTEMPTS_PER_HOUR: usize = 3;
/// Small files share a table, and so their names, up to this size.
const TABLE_BYTES: usize = 16 << 20;
const MAX_SUMMARIZED_FILES: usize = 20_000;
const POINTS_PER_TIMELINE: u64 = 1500;

/// A file that was left out, and why.
#[derive(Debug, PartialEq, Eq)]
pub struct Skipped(pub String, pub String);

pub struct History {
    store: Store,
    /// Those of each hour, by the name of the file.
    summaries: HashMap<Hour, HashMap<String, Vec<Series>>>,
}

fn nanoseconds(Range { start, end }: Range<i64>) -> Range<u64> {
    (start.max(0) as u64).saturating_mul(1000)..(end.max(0) as u64).saturating_mul(1000)
}

impl History {
    pub fn open(location: &Location) -> Result<Self, String> {
        Ok(Self { store: Store::open(location, RETRIES)?, summaries: HashMap::default() })
    }

    fn skipped(&self, entry: &Entry, cause: String) -> Skipped {
        Skipped(format!("{}/{}", self.store.location.to_string().trim_end_matches('/'), entry.path), cause)
    }

    /// Visits each of the files that counts. One that a merged file stands for does not, although it is still there.
    fn visit(
        &self,
        files: &[Entry],
        mut visit: impl FnMut(&Opened<'_>, &Footer) -> Result<(), String>,
    ) -> Vec<Skipped> {
        let (merged, others): (Vec<_>, Vec<_>) =
            files.iter().cloned().partition(|file| is_merged(file.name()));
        let footer_of = |file: &Opened<'_>| Footer::read(file.entry.size, &|range| file.fetch(range));
        let (mut replaced, mut skipped) = (HashSet::default(), Vec::new());
        let merged: Vec<_> = self.store.open_each(&merged).map(|file| (footer_of(&file), file)).collect();
        merged
            .iter()
            .flat_map(|(footer, _)| footer)
            .for_each(|it| replaced.extend(it.replaces().map(str::to_owned)));
        let others: Vec<_> = others.into_iter().filter(|file| !replaced.contains(file.name())).collect();
        let all =
            merged.into_iter().chain(self.store.open_each(&others).map(|file| (footer_of(&file), file)));
        for (footer, file) in all.filter(|(_, file)| !replaced.contains(file.entry.name())) {
            skipped.extend(
                footer
                    .and_then(|footer| visit(&file, &footer))
                    .err()
                    .map(|cause| self.skipped(file.entry, cause)),
            );
        }
        skipped
    }

    fn hours_in(&self, times: &Range<u64>) -> Result<Vec<Hour>, String> {
        let (first, last) =
            (Hour::of((times.start / 1000) as i64), Hour::of((times.end.saturating_sub(1) / 1000) as i64));
        let mut hours = Vec::new();
        for day in self.store.days()?.into_iter().filter(|day| day.0 + 24 > first.0 && *day <= last) {
            hours.extend(self.store.hours_of(day)?.into_iter().filter(|hour| (first..=last).contains(hour)));
        }
        Ok(hours)
    }

    /// From its first sample to its last, in nanoseconds since the epoch. One sender's wrong clock does not move it.
    pub fn extent(&self) -> Result<Option<Range<u64>>, String> {
        let days = self.store.days()?;
        let at_one_end = |is_last: bool| {
            let ordered = |mut hours: Vec<Hour>| {
                hours.retain(|hour| !hour.is_future());
                hours.sort_by_key(|hour| if is_last { -hour.0 } else { hour.0 });
                hours
            };
            for day in ordered(days.clone()) {
                for hour in ordered(self.store.hours_of(day)?) {
                    let mut all = Vec::new();
                    self.visit(&self.store.list(&hour.folder())?.1, |_, footer| {
                        all.extend(footer.micros());
                        Ok(())
                    });
                    if let Some(times) = all.into_iter().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
                    {
                        return Ok(Some(nanoseconds(times)));
                    }
                }
            }
            Ok::<_, String>(None)
        };
        Ok(at_one_end(false)?.zip(at_one_end(true)?).map(|(first, last)| first.start..last.end))
    }

    /// The samples of every type that have the selection's times and attributes, and none that has ended after
    /// `until`. It fails past `limit` bytes.
    pub fn read(
        &self,
        selection: &Selection,
        until: u64,
        limit: usize,
    ) -> Result<(Vec<Profiles>, Vec<Skipped>), String> {
        let strays = self.store.list("")?.1.into_iter();
        let mut skipped: Vec<_> = strays
            .map(|file| self.skipped(&file, "it is in no folder of a day and an hour".to_owned()))
            .collect();
        let (mut batches, mut bytes) = (Vec::new(), 0);
        let waits_end = selection.range.end.saturating_add(LONGEST_WAIT).min(until);
        for hour in self.hours_in(&(selection.range.start..waits_end))? {
            let mut files = self.store.list(&hour.folder())?.1;
            for attempt in 1.. {
                let (found, failed) =
                    self.read_files(&files, selection, waits_end, limit - bytes).ok_or_else(|| {
                        format!(
                            "that much history takes over {} MiB; give a shorter range, or a service",
                            limit >> 20
                        )
                    })?;
                if !failed.is_empty() && attempt < ATTEMPTS_PER_HOUR {
                    let before = std::mem::replace(&mut files, self.store.list(&hour.folder())?.1);
                    if before.iter().any(|old| files.binary_search_by(|new| new.path.cmp(&old.path)).is_err())
                    {
                        continue;
                    }
                }
                bytes += found.iter().map(Profiles::heap_bytes).sum::<usize>();
                batches.extend(found);
                skipped.extend(failed);
                break;
            }
        }
        Ok((batches, skipped))
    }

    /// Gives nothing past `limit`.
    fn read_files(
        &self,
        files: &[Entry],
        selection: &Selection,
        waits_end: u64,
        limit: usize,
    ) -> Option<(Vec<Profiles>, Vec<Skipped>)> {
        let [start, end, waits_end] =
            [selection.range.start, selection.range.end, waits_end].map(|time| time.div_ceil(1000) as i64);
        let wanted = Wanted { micros: start..end, waits_end, service: selection.wanted(SERVICE) };
        let narrowing = Selection { conditions: selection.conditions.clone(), ..Selection::all(EVERY_TYPE) };
        let (mut table, mut batches, mut bytes) = (Table::default(), Vec::new(), 0);
        let mut convert = |table: Table| {
            let mut batch = to_model::profiles_of(&table)?;
            // A level's mean is over all of its readings, also those in which nothing matches.
            let has_levels =
                batch.iter().any(|(.., it)| is_level(batch.dictionary.string(it.sample_type.kind)));
            if !narrowing.only_wants(&[SERVICE]) && !has_levels {
                batch = narrowing.extract(&[batch]);
            }
            bytes += batch.heap_bytes();
            batches.extend((batch.sample_count() > 0).then_some(batch));
            Ok::<_, String>(bytes <= limit)
        };
        let mut fits = Ok(true);
        let skipped = self.visit(files, |file, footer| {
            if fits == Ok(true) {
                footer.read_rows(&|range| file.fetch(range), &wanted, &mut table)?;
                if table.heap_bytes() >= TABLE_BYTES {
                    fits = convert(std::mem::take(&mut table));
                }
            }
            Ok(())
        });
        match fits.and_then(|fits| Ok(fits && convert(table)?)) {
            Ok(fits) => fits.then_some((batches, skipped)),
            Err(cause) => {
                Some((Vec::new(), files.iter().map(|file| self.skipped(file, cause.clone())).collect()))
            }
        }
    }

    /// Totals over time by service, version and type, as samples without stacks. Only new files' footers are read.
    pub fn overview(&mut self) -> Result<Profiles, String> {
        let (hours, mut known, mut count) =
            (self.hours_in(&(0..u64::MAX))?, std::mem::take(&mut self.summaries), 0);
        for hour in hours.iter().rev().filter(|hour| !hour.is_future()) {
            let (files, mut summaries) =
                (self.store.list(&hour.folder())?.1, known.remove(hour).unwrap_or_default());
            let names: HashSet<_> = files.iter().map(Entry::name).collect();
            let is_new = |file: &&Entry| !summaries.contains_key(file.name());
            if files.iter().filter(is_new).any(|file| is_merged(file.name())) {
                summaries.clear();
            }
            summaries.retain(|name, _| names.contains(&**name));
            let new: Vec<_> = files
                .iter()
                .filter(|it| !summaries.contains_key(it.name()))
                .take(MAX_SUMMARIZED_FILES - count)
                .cloned()
                .collect();
            summaries.extend(new.iter().map(|file| (file.name().to_owned(), Vec::new())));
            self.visit(&new, |file, footer| {
                summaries.insert(file.entry.name().to_owned(), footer.summary());
                Ok(())
            });
            count += summaries.len();
            self.summaries.insert(*hour, summaries);
            if count >= MAX_SUMMARIZED_FILES {
                break;
            }
        }
        let files = self.summaries.iter().flat_map(|(hour, files)| {
            files
                .iter()
                .map(|(name, series)| (*hour, name.split('_').next().unwrap_or_default(), &series[..]))
        });
        let length = nanoseconds(Hour(0).micros()).end * self.summaries.len() as u64;
        Ok(summary::profiles_of(files, length / POINTS_PER_TIMELINE))
    }
}
