//! The names of folders and files: `date=2026-03-01/hour=14/AGENT_20260301T140500Z_ID.parquet`.

use std::fmt;
use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;

const MICROS_PER_HOUR: i64 = 3_600_000_000;
const MAX_AGENT_BYTES: usize = 128;
const MERGED: &str = "_merged.parquet";

/// Since the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Hour(pub(crate) i64);

fn timestamp(micros: i64) -> Timestamp {
    Timestamp::from_microsecond(micros).unwrap_or(Timestamp::MAX)
}

pub(crate) fn now_micros() -> i64 {
    Timestamp::now().as_microsecond()
}

impl Hour {
    pub(crate) fn of(micros: i64) -> Self {
        Self(micros.div_euclid(MICROS_PER_HOUR))
    }

    /// The first of a day, by the name of its folder.
    pub(crate) fn of_day(name: &str) -> Option<Self> {
        let date: Date = name.strip_prefix("date=").filter(|it| it.len() == 10)?.parse().ok()?;
        Some(Self::of(Offset::UTC.to_timestamp(date.into()).ok()?.as_microsecond()))
    }

    /// A later one of its day, by the name of that's folder.
    pub(crate) fn within_day(self, name: &str) -> Option<Self> {
        let hours = name
            .strip_prefix("hour=")
            .filter(|it| it.len() == 2)?
            .parse::<u8>()
            .ok()
            .filter(|it| *it < 24)?;
        Some(Self(self.0 + i64::from(hours)))
    }

    pub(crate) fn micros(self) -> Range<i64> {
        self.0 * MICROS_PER_HOUR..(self.0 + 1) * MICROS_PER_HOUR
    }

    /// Beyond what clocks differ by.
    pub(crate) fn is_future(self) -> bool {
        self.0 > Self::of(now_micros()).0 + 1
    }

    pub(crate) fn day_folder(self) -> String {
        timestamp(self.micros().start).strftime("date=%F").to_string()
    }

    pub(crate) fn folder(self) -> String {
        format!("{}/hour={:02}", self.day_folder(), self.0.rem_euclid(24))
    }
}

/// Whose files they are. It has no `_`, so that no agent's name starts another's files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Agent(String);

impl Agent {
    pub fn new(name: &str) -> Result<Self, String> {
        let is_fit = (1..=MAX_AGENT_BYTES).contains(&name.len())
            && !name.starts_with('.')
            && name.bytes().all(|it| it.is_ascii_alphanumeric() || b".-".contains(&it));
        is_fit
            .then(|| Self(name.to_owned()))
            .ok_or(format!("must be 1 to {MAX_AGENT_BYTES} letters, digits, `.` or `-`"))
    }

    pub(crate) fn prefix(&self) -> String {
        format!("{}_", self.0)
    }

    /// `first` is the time of its first sample.
    pub(crate) fn file_name(&self, first: i64, id: u64, is_merged: bool) -> String {
        let (time, end) =
            (timestamp(first).strftime("%Y%m%dT%H%M%SZ"), if is_merged { MERGED } else { ".parquet" });
        format!("{}{time}_{id:016x}{end}", self.prefix())
    }

    /// A copy that somebody has made under a longer name is not its own.
    pub(crate) fn owns(&self, name: &str) -> bool {
        let rest = name
            .strip_prefix(&self.prefix())
            .and_then(|it| it.strip_suffix(MERGED).or(it.strip_suffix(".parquet")));
        rest.and_then(|it| it.split_once("Z_")).is_some_and(|(time, id)| {
            time.len() == 15 && id.len() == 16 && u64::from_str_radix(id, 16).is_ok()
        })
    }
}

impl fmt::Display for Agent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

pub(crate) fn is_merged(name: &str) -> bool {
    name.ends_with(MERGED)
}
