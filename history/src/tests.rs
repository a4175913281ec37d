use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use profcol_analysis::{Condition, EVERY_TYPE, SERVICE, Selection, types};
use profcol_model::testing::random_profiles;
use profcol_model::{
    DictionaryBuilder, Function, Line, Profile, Profiles, Resource, ResourceProfiles, Sample, Samples,
    ScopeProfiles, keys,
};

use super::*;

const HOUR: u64 = 3_600_000_000_000;
/// 2026-03-01T00:00:00Z.
const START: u64 = 1_772_323_200_000_000_000;
const CPU: &str = "cpu/nanoseconds";

/// One stack, with a tick of 1 ms at each of the times.
fn ticks(service: &str, timestamps: &[u64]) -> Profiles {
    let mut dictionary = DictionaryBuilder::default();
    let function = Function { name: dictionary.string("work"), ..Function::default() };
    let lines = &[Line { function: dictionary.function(function), line: 7, column: 0 }];
    let location = dictionary.location(profcol_model::Location { lines, ..Default::default() });
    let profile = Profile {
        samples: Arc::new(Samples::from_iter([Sample {
            stack: dictionary.stack(&[location]),
            timestamps,
            ..Sample::default()
        }])),
        sample_type: dictionary.value_type("samples", "count"),
        period_type: dictionary.value_type("cpu", "nanoseconds"),
        period: 1_000_000,
        ..Profile::default()
    };
    let mut resource = Resource::default();
    resource.attributes.set(keys::SERVICE_NAME, service);
    let scopes = vec![ScopeProfiles { profiles: vec![profile], ..ScopeProfiles::default() }];
    Profiles {
        dictionary: Arc::new(dictionary.finish()),
        resources: vec![ResourceProfiles { resource, scopes }],
    }
}

fn agent(name: &str) -> Agent {
    Agent::new(name).unwrap()
}

struct Disk(tempfile::TempDir, Store);

impl Disk {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(&Location::of(directory.path()), 0).unwrap();
        Self(directory, store)
    }

    fn write(&self, owner: &str, profiles: &Profiles) -> Vec<PathBuf> {
        let files = files_of(profiles, &agent(owner), fastrand::u64(..)).unwrap();
        files.iter().for_each(|file| self.1.put(file).unwrap());
        files.iter().map(|file| self.0.path().join(file.hour.folder()).join(&file.name)).collect()
    }

    fn history(&self) -> History {
        History::open(&Location::of(self.0.path())).unwrap()
    }

    /// The milliseconds of CPU time, and what was left out.
    fn read(&self, selection: &Selection) -> (i64, Vec<Skipped>) {
        let (batches, skipped) = self.history().read(selection, u64::MAX, usize::MAX).unwrap();
        (Selection::all(CPU).amount(&batches).value / 1_000_000, skipped)
    }

    fn tidy(&self, retention: Retention) -> Tidied {
        Upkeep::new(self.1.clone(), agent("a"), retention).run(&[], true)
    }
}

/// By type, service and stack.
fn totals(batches: &[Profiles]) -> BTreeMap<String, i64> {
    let mut all = BTreeMap::<_, i64>::new();
    for (batch, columns) in batches.iter().map(|batch| (batch, batch.measurements().concat())) {
        for column in columns.into_iter().filter(|column| column.factor == 1) {
            for sample in column.profile.samples.iter() {
                let (frames, link): (Vec<_>, _) =
                    (batch.dictionary.frames(sample.stack).collect(), batch.dictionary.link(sample.link));
                let total = all.entry(format!("{:?} {frames:?} {link:?}", column.value_type)).or_default();
                *total = sample.values.iter().fold(*total, |sum, value| sum.wrapping_add(*value));
                *total = total.wrapping_add(if sample.values.is_empty() { sample.total() } else { 0 });
            }
        }
    }
    all
}

#[test]
fn any_batch_comes_back_with_its_totals_frames_and_links() {
    for seed in 0..200 {
        let mut profiles = random_profiles(seed);
        // Sums that overflow are cut, and the generator's times are of any hour.
        for profile in
            profiles.resources.iter_mut().flat_map(|it| &mut it.scopes).flat_map(|it| &mut it.profiles)
        {
            let smaller = |sample: Sample<'_>| {
                let values: Vec<_> = sample.values.iter().map(|it| it % 1000).collect();
                let timestamps: Vec<_> = sample.timestamps.iter().map(|it| START + it % (3 * HOUR)).collect();
                Samples::from_iter([Sample { values: &values, timestamps: &timestamps, ..sample }])
            };
            let rows: Vec<_> = profile.samples.iter().map(smaller).collect();
            profile.samples = Arc::new(rows.iter().map(|row| row.get(0)).collect());
        }
        let files = files_of(&profiles, &agent("a"), 1).unwrap();
        let read: Vec<_> = files.into_iter().map(|file| decode(file.bytes).unwrap()).collect();
        assert_eq!(totals(&read), totals(&[profiles]), "seed {seed}");
    }
}

#[test]
fn a_file_of_version_1_opens_whole() {
    let batch = [decode(include_bytes!("version-1.parquet")[..].into()).unwrap()];
    assert_eq!(types(&batch), ["samples/count", CPU]);
    assert_eq!(totals(&batch), totals(&[ticks("shop", &[START, START + 1000])]));
    assert_eq!(
        Selection { conditions: vec![Condition::equal(SERVICE, "shop")], ..Selection::all(CPU) }
            .amount(&batch)
            .value,
        2_000_000
    );
}

#[test]
fn a_question_reads_no_other_hour_and_a_bad_file_costs_no_other() {
    let disk = Disk::new();
    let files =
        disk.write("a", &ticks("shop", &[START, START + HOUR, START + HOUR + 1000, START + 30 * HOUR]));
    disk.write("b", &ticks("bank", &[START + HOUR]));
    assert_eq!(disk.history().extent().unwrap(), Some(START..START + 30 * HOUR + 1000));
    let whole = std::fs::read(&files[0]).unwrap();
    let position = whole.windows(18).position(|it| it == b"profcol.version\x18\x011").unwrap() + 17;
    let newer = [&whole[..position], b"2", &whole[position + 1..]].concat();
    for (name, bytes) in
        [("newer", &newer[..]), ("notes", b"some text of a user"), ("torn", &whole[..whole.len() / 2])]
    {
        std::fs::write(files[0].with_file_name(name), bytes).unwrap();
    }
    let second_hour = Selection { range: START + HOUR..START + 2 * HOUR, ..Selection::all(EVERY_TYPE) };
    assert_eq!(disk.read(&second_hour), (3, vec![]));
    assert_eq!(
        disk.read(&Selection { conditions: vec![Condition::equal(SERVICE, "shop")], ..second_hour }),
        (2, vec![])
    );
    let (total, skipped) = disk.read(&Selection::all(EVERY_TYPE));
    let causes = [("newer", "version 2"), ("notes", "does not end as Parquet"), ("torn", "torn")];
    assert!(total == 5 && skipped.len() == 3, "{skipped:?}");
    assert!(
        skipped
            .iter()
            .zip(causes)
            .all(|(Skipped(file, why), (name, cause))| file.ends_with(name) && why.contains(cause)),
        "{skipped:?}"
    );
    assert_eq!(Selection::all(CPU).amount(&[disk.history().overview().unwrap()]).value, 5_000_000);
}

#[test]
fn no_damage_makes_the_reader_fail_otherwise_than_with_an_error() {
    let whole = files_of(&ticks("shop", &[START, START + 1000]), &agent("a"), 1).unwrap().remove(0).bytes;
    let refused = (0..whole.len()).filter(|position| {
        let mut bytes = whole.to_vec();
        bytes[*position] ^= 0x81;
        decode(bytes.into()).is_err()
    });
    assert!(refused.count() > whole.len() / 4);
}

#[test]
fn a_merge_counts_nothing_twice_wherever_it_is_killed() {
    let disk = Disk::new();
    let files: Vec<_> = (0..5)
        .flat_map(|second| disk.write("a", &ticks("shop", &[START + second * 1_000_000_000])))
        .collect();
    let others = disk.write("a-2", &ticks("shop", &[START]));
    let copies: Vec<_> = files.iter().map(|file| std::fs::read(file).unwrap()).collect();
    let (all, in_folder) =
        (Selection::all(EVERY_TYPE), || files[0].parent().unwrap().read_dir().unwrap().count());
    assert_eq!((disk.tidy(Retention::default()).merged, in_folder(), disk.read(&all).0), (5, 2, 6));

    files.iter().zip(copies).skip(2).for_each(|(file, bytes)| std::fs::write(file, bytes).unwrap());
    assert_eq!(disk.read(&all), (6, vec![]));
    disk.write("a", &ticks("shop", &[START]));
    disk.tidy(Retention::default());
    assert!((in_folder(), disk.read(&all).0) == (2, 7) && others[0].exists());
}

#[test]
fn retention_deletes_the_oldest_of_its_own_files_and_no_others() {
    let (disk, now) = (Disk::new(), layout::now_micros() as u64 * 1000);
    let profiles = ticks("shop", &[5, 3, 2, 0].map(|hours| now - hours * HOUR));
    let (own, others) = (disk.write("a", &profiles), disk.write("ab", &profiles));
    let copy = own[0].with_extension("parquet.bak");
    std::fs::copy(&own[0], &copy).unwrap();
    let left = || own.iter().map(|file| Path::exists(file)).collect::<Vec<_>>();

    let tidied = disk.tidy(Retention { age: Some(Duration::from_secs(3 * 3600 + 60)), bytes: None });
    assert_eq!(left(), [false, true, true, true]);
    disk.tidy(Retention { age: None, bytes: Some(tidied.bytes - 1) });
    assert_eq!(left(), [false, false, true, true]);
    assert!(copy.exists() && others.iter().all(|file| file.exists()));
}

#[test]
fn a_wait_counts_when_it_went_on_also_across_hours() {
    const SECOND: u64 = 1_000_000_000;
    let (disk, end) = (Disk::new(), START + HOUR + 2 * SECOND);
    let mut waits = ticks("shop", &[end]);
    waits.edit_profiles(|_, _, profile, builder| {
        // It stands for several, and so is longer than its profile.
        let sample = Sample { values: &[10 * SECOND as i64], ..profile.samples.get(0) };
        (profile.samples, profile.time_unix_nano) =
            (Arc::new(Samples::from_iter([sample])), end - 5 * SECOND);
        profile.sample_type = builder.value_type(keys::OFF_CPU, "nanoseconds");
    });
    disk.write("a", &waits);
    let seconds = [7, 6, 5, 4, 3, 2, 1].map(|ago| {
        let range = end - ago * SECOND..end - (ago - 1) * SECOND;
        let selection = Selection { range, ..Selection::all(profcol_analysis::WAITS) };
        let found = selection.amount(&disk.history().read(&selection, u64::MAX, usize::MAX).unwrap().0).value;
        (found as f64 / SECOND as f64).round()
    });
    assert_eq!(seconds, [0.0, 0.0, 2.0, 2.0, 2.0, 2.0, 2.0]);
}

#[test]
fn a_wrong_clock_neither_moves_the_end_nor_pushes_the_present_out() {
    let (disk, now) = (Disk::new(), layout::now_micros() as u64 * 1000);
    let files = disk.write("a", &ticks("shop", &[now, now + 10_000 * HOUR]));
    assert_eq!(disk.history().extent().unwrap(), Some(now..now + 1000));
    disk.tidy(Retention { age: None, bytes: Some(disk.tidy(Retention::default()).bytes - 1) });
    assert!(files[0].exists() && !files[1].exists());
}
