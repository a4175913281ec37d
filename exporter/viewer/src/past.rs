//! What a history adds to the window: a longer timeline, and the samples of the times that are asked for.

use std::ops::Range;
use std::time::{Duration, Instant};

use profcol_analysis::{EVERY_TYPE, SERVICE, Selection, extent};
use profcol_history::{History, LONGEST_WAIT, Location, Skipped, VERSION_KEY};
use profcol_model::Profiles;

use crate::question::Question;

const OVERVIEW_LIFETIME: Duration = Duration::from_secs(60);
const SECOND: u64 = 1_000_000_000;
const HOUR: u64 = 3600 * SECOND;
const BASELINE_OF_A_VERSION: u64 = HOUR / 4;
/// The overview may place a sample this far from its time.
const OVERVIEW_ERROR: u64 = HOUR / 12;
/// The keys by which the overview can be filtered.
const SUMMARIZED_KEYS: [&str; 3] = [SERVICE, profcol_model::keys::SERVICE_NAME, VERSION_KEY];

pub struct Past {
    location: Location,
    /// It is opened at the first question, since the exporter may not have made its directory yet.
    history: Option<History>,
    limit: usize,
    overview: Option<(Instant, Profiles)>,
    /// What the last question needed. A live page asks it again and again.
    loaded: Vec<(Selection, Instant, Vec<Profiles>)>,
}

/// The selection, as far as the overview can tell.
pub(crate) fn summarized(selection: &Selection) -> Selection {
    let conditions =
        selection.conditions.iter().filter(|it| SUMMARIZED_KEYS.contains(&&*it.key)).cloned().collect();
    Selection { conditions, function: String::new(), ..selection.clone() }
}

/// A baseline of a version that did not run at the selection's time is taken from that version's last minutes.
fn last_minutes_of_version(
    base: &Selection,
    window: &[Profiles],
    overview: &[Profiles],
) -> Option<Range<u64>> {
    base.wanted(VERSION_KEY)?;
    let is_picked = base.range != (0..u64::MAX);
    if base.amount(window).value != 0 || (is_picked && summarized(base).amount(overview).value != 0) {
        return None;
    }
    let end = extent(&[Selection { range: 0..u64::MAX, ..summarized(base) }.extract(overview)])?.end;
    Some(end.saturating_sub(BASELINE_OF_A_VERSION)..end + OVERVIEW_ERROR)
}

impl Past {
    /// `limit` is for the bytes that one question may load.
    pub fn new(location: &Location, limit: usize) -> Self {
        Self { location: location.clone(), history: None, limit, overview: None, loaded: Vec::new() }
    }

    /// With the history's last hour, to stand in for a window.
    pub fn with_newest(location: &Location, limit: usize) -> Result<(Self, Vec<Profiles>), String> {
        let mut past = Self::new(location, limit);
        let end = past.history()?.extent()?.ok_or("it holds no profile")?.end;
        let newest = past.read(
            &Selection { range: end.saturating_sub(HOUR)..end, ..Selection::all(EVERY_TYPE) },
            u64::MAX,
            limit,
        )?;
        Ok((past, newest))
    }

    fn history(&mut self) -> Result<&mut History, String> {
        let open =
            || History::open(&self.location).map_err(|cause| format!("cannot open the history: {cause}"));
        let history = self.history.take().map_or_else(open, Ok)?;
        Ok(self.history.insert(history))
    }

    fn read(&mut self, selection: &Selection, until: u64, limit: usize) -> Result<Vec<Profiles>, String> {
        let (batches, skipped) = self.history()?.read(selection, until, limit)?;
        skipped.iter().for_each(|Skipped(file, cause)| {
            tracing::warn!(file, "a file of the history is left out: {cause}")
        });
        Ok(batches)
    }

    /// A history that cannot be reached must not take the window with it.
    pub(crate) fn overview(&mut self) -> Profiles {
        if self.overview.as_ref().is_none_or(|(made, _)| made.elapsed() > OVERVIEW_LIFETIME) {
            let found = self.history().and_then(History::overview);
            let warn = |cause: &String| tracing::warn!("cannot read {}: {cause}", self.location);
            self.overview = Some((Instant::now(), found.inspect_err(warn).unwrap_or_default()));
        }
        self.overview.as_ref().map(|(_, overview)| overview.clone()).unwrap_or_default()
    }

    /// Adds to `batches`, which are the window's, what the question needs from before them.
    pub(crate) fn extend(
        &mut self,
        batches: &mut Vec<Profiles>,
        question: &mut Question,
    ) -> Result<(), String> {
        // Files have times in microseconds.
        let window_start = extent(batches).map_or(u64::MAX, |times| times.start / 1000 * 1000);
        // The overview's are in seconds.
        let earlier = [Selection { range: 0..window_start / SECOND * SECOND, ..Selection::all(EVERY_TYPE) }
            .extract(&[self.overview()])];
        let Question { subject, base, .. } = question;
        let of_same_time = base.as_ref().filter(|it| it.range == subject.range);
        let moved = of_same_time.and_then(|it| last_minutes_of_version(it, batches, &earlier));
        if let (Some(base), Some(range)) = (base.as_mut(), &moved) {
            base.range = range.clone();
        }
        let sides = || {
            std::iter::once(&*subject)
                .chain(&*base)
                .filter(|it| it.range != (0..u64::MAX) && it.range.start < window_start)
        };
        let of_side = |it: &Selection| Selection {
            range: it.range.start..it.range.end.min(window_start),
            conditions: it.conditions.clone(),
            ..Selection::all(EVERY_TYPE)
        };
        let mut wanted: Vec<_> = sides().map(of_side).collect();
        // A sample that is loaded for both sides would count twice in each.
        if let [one, other] = &mut wanted[..]
            && one.range.start < other.range.end.saturating_add(LONGEST_WAIT)
            && other.range.start < one.range.end.saturating_add(LONGEST_WAIT)
        {
            one.range = one.range.start.min(other.range.start)..one.range.end.max(other.range.end);
            one.conditions.retain(|it| other.conditions.contains(it));
            wanted.pop();
        }
        if !wanted.is_empty() {
            let sides = std::iter::once(subject).chain(base.as_mut());
            sides.filter(|it| it.range == (0..u64::MAX)).for_each(|it| it.range.start = window_start);
        }
        self.load(&wanted, window_start)?;
        batches.extend(self.loaded.iter().flat_map(|(.., found)| found).cloned());
        // Rates are compared, so the range must not reach past the version's samples.
        if let Some(base) = base.as_mut().filter(|_| moved.is_some()) {
            base.range = extent(&[base.extract(batches)]).unwrap_or(base.range.clone());
        }
        question.overview = Some((earlier[0].clone(), window_start));
        Ok(())
    }

    fn load(&mut self, wanted: &[Selection], until: u64) -> Result<(), String> {
        let is_same = |a: &Selection, b: &Selection| (&a.range, &a.conditions) == (&b.range, &b.conditions);
        self.loaded.retain(|(known, made, _)| {
            made.elapsed() < OVERVIEW_LIFETIME && wanted.iter().any(|it| is_same(it, known))
        });
        for selection in wanted {
            if !self.loaded.iter().any(|(known, ..)| is_same(known, selection)) {
                let used: usize =
                    self.loaded.iter().flat_map(|(.., batches)| batches).map(Profiles::heap_bytes).sum();
                let batches = self.read(selection, until, self.limit.saturating_sub(used))?;
                self.loaded.push((selection.clone(), Instant::now(), batches));
            }
        }
        Ok(())
    }
}
