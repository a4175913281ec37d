//! The viewer's filters, on a command line.

use std::ops::Range;
use std::str::FromStr;

use clap::Args;
use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};
use profcol_analysis::{Condition, Selection, attribute_keys};
use profcol_model::Profiles;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Filters")]
pub struct Filters {
    /// Keep samples with this attribute, or with != those without it. It can be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    r#where: Vec<Condition>,
    /// Keep stacks with a function whose name has this text
    #[arg(long, value_name = "TEXT")]
    function: Option<String>,
    /// Keep the samples of one trace
    #[arg(long, value_name = "ID", value_parser = Condition::of_trace)]
    trace: Option<Condition>,
    /// Such as 10s after the start, -30s before the end, 14:05:00, 2026-03-01T14:05:00Z or Unix milliseconds
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    from: Option<Time>,
    /// The same, for the end of the range
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    to: Option<Time>,
    /// They are for a history, in which every sample has a time.
    #[arg(skip)]
    is_fixed: bool,
}

/// In what the baseline of a comparison differs.
#[derive(Args)]
#[command(next_help_heading = "Filters of BEFORE alone")]
pub struct Baseline {
    /// In place of --where with the same key, as in service.version=1.4. It can be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    before_where: Vec<Condition>,
    /// In place of --from
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    before_from: Option<Time>,
    /// In place of --to
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    before_to: Option<Time>,
}

/// In nanoseconds.
#[derive(Clone, Copy)]
enum Time {
    SinceEpoch(u64),
    AfterStart(u64),
    BeforeEnd(u64),
    OfDay(civil::Time),
}

fn since_epoch(time: Timestamp) -> u64 {
    time.as_nanosecond().clamp(0, u64::MAX.into()) as u64
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let length = |text| Some(profcol_config::parse_duration(text).ok()?.as_nanos() as u64);
        let local =
            || Some(text.parse::<civil::DateTime>().ok()?.to_zoned(TimeZone::system()).ok()?.timestamp());
        let time = match text.strip_prefix('-') {
            Some(rest) => length(rest).map(Self::BeforeEnd),
            None if text.bytes().all(|it| it.is_ascii_digit()) && text != "0" => {
                let milliseconds = text.parse::<u64>().ok().filter(|_| text.len() == 13);
                milliseconds.map(|it| Self::SinceEpoch(it * 1_000_000))
            }
            None => (length(text).map(Self::AfterStart))
                .or_else(|| text.parse().ok().or_else(local).map(since_epoch).map(Self::SinceEpoch))
                .or_else(|| text.parse().ok().map(Self::OfDay)),
        };
        time.ok_or(
            "write it as 10s, -30s, 14:05:00, 2026-03-01T14:05:00Z or 13 digits of Unix milliseconds"
                .to_owned(),
        )
    }
}

impl Time {
    /// A time of day is local, and the one that lies nearest to the profiles.
    fn in_span(self, times: &Range<u64>) -> u64 {
        match self {
            Self::SinceEpoch(time) => time,
            Self::AfterStart(length) => times.start.saturating_add(length),
            Self::BeforeEnd(length) => times.end.saturating_sub(length),
            Self::OfDay(time) => {
                let on_day_of = |near: u64| {
                    let day = Timestamp::from_nanosecond(near.into()).ok()?.to_zoned(TimeZone::system());
                    Some(since_epoch(day.with().time(time).build().ok()?.timestamp()))
                };
                let candidates = [times.end, times.start].into_iter().filter_map(on_day_of);
                candidates
                    .min_by_key(|it| times.start.saturating_sub(*it).max(it.saturating_sub(times.end)))
                    .unwrap_or(0)
            }
        }
    }
}

impl Filters {
    pub fn has_range(&self) -> bool {
        self.from.is_some() || self.to.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.r#where.is_empty() && self.function.is_none() && self.trace.is_none() && !self.has_range()
    }

    /// `times` are those of the profiles.
    pub fn selection(&self, value_type: &str, times: &Range<u64>) -> Selection {
        Selection {
            value_type: value_type.to_owned(),
            range: self.from.map_or(0, |it| it.in_span(times))
                ..self.to.map_or(u64::MAX, |it| it.in_span(times)),
            function: self.function.clone().unwrap_or_default(),
            conditions: self.r#where.iter().chain(&self.trace).cloned().collect(),
        }
    }

    pub fn changed_by(&self, Baseline { before_where, before_from, before_to }: &Baseline) -> Self {
        let kept = self.r#where.iter().filter(|old| before_where.iter().all(|new| new.key != old.key));
        let (r#where, from, to) =
            (kept.chain(before_where).cloned().collect(), before_from.or(self.from), before_to.or(self.to));
        Self { r#where, from, to, ..self.clone() }
    }

    /// Whether a time cannot be told without those of the profiles.
    pub fn is_relative(&self) -> bool {
        [self.from, self.to].iter().flatten().any(|time| !matches!(time, Time::SinceEpoch(_)))
    }

    /// For a history, of which only a part is read. `times` are those of the whole.
    pub fn fixed_in(&self, times: &Range<u64>) -> Self {
        let [from, to] = [self.from, self.to].map(|time| time.map(|it| Time::SinceEpoch(it.in_span(times))));
        Self { from, to, is_fixed: true, ..self.clone() }
    }

    /// Refuses a range that the samples cannot be sorted into.
    pub fn of_files(&self, value_type: &str, batches: &[Profiles], name: &str) -> Result<Selection, String> {
        let times = profcol_analysis::extent(batches).unwrap_or_default();
        if self.has_range() && !self.is_fixed && times.end - times.start <= 1 {
            return Err(format!(
                "the samples of {name} have no times of their own, so --from and --to cannot select among them"
            ));
        }
        Ok(self.selection(value_type, &times))
    }

    pub fn why_none(&self, batches: &[Profiles], name: &str) -> String {
        let keys = attribute_keys(batches);
        let mut wanted = self.r#where.iter().chain(&self.trace).map(|condition| &*condition.key);
        let hint = wanted.find(|key| !keys.contains(key)).map(|key| {
            format!(": none has `{key}`; {}", profcol_config::suggestion(key, keys.iter().copied()))
        });
        format!("no sample of {name} matches the filters{}", hint.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_write_a_time() {
        let (second, start) = (1_000_000_000, 1_772_373_900);
        let local = Timestamp::from_second(start as i64 + 7).unwrap().to_zoned(TimeZone::system()).datetime();
        for text in [
            "7s",
            "-53s",
            "1772373907000",
            "2026-03-01T15:05:07+01:00",
            &local.to_string(),
            &local.time().to_string(),
        ] {
            let time = text.parse::<Time>().unwrap().in_span(&(start * second..(start + 60) * second));
            assert_eq!(time, (start + 7) * second, "{text}");
        }
        assert!(["1772373907", "30", "noon"].iter().all(|text| text.parse::<Time>().is_err()));
    }
}
