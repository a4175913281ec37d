//! A selection over time, by service.

use foldhash::{HashMap, HashSet};
use profcol_model::Profiles;

use crate::{Breakdown, SERVICE, Selection};

const MAX_STEPS: u64 = 150;
const MAX_SERVICES: usize = 7;

pub struct Timeline {
    /// In nanoseconds, as the step.
    pub start: u64,
    pub step: u64,
    /// The heaviest services, and then all others as one that has no name.
    pub series: Vec<(Option<String>, Vec<i64>)>,
}

impl Timeline {
    /// Covers the times of the selection's range that have any samples. Gives nothing if all have one time.
    pub fn new(batches: &[Profiles], selection: &Selection) -> Option<Self> {
        let times = Some(selection.times_in(batches)).filter(|times| times.end - times.start > 1)?;
        // Round steps keep their places while the window moves.
        let steps = (7..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
        let step = { steps }.find(|step| (times.end - times.start) / step < MAX_STEPS)?;
        let start = times.start - times.start % step;
        let empty = vec![0f64; (times.end - start).div_ceil(step) as usize];

        let selection = Selection { range: times, ..selection.clone() };
        let services = Breakdown::new(batches, &selection, SERVICE).0.into_iter().map(|(name, _)| name);
        let names = services
            .take(MAX_SERVICES + 1)
            .enumerate()
            .map(|(rank, name)| (rank < MAX_SERVICES).then_some(name));
        let mut series: Vec<_> = names.map(|name| (name, empty.clone())).collect();
        // A step in which a level was read several times shows their mean.
        let mut readings = HashMap::<_, HashSet<u64>>::default();
        for batch in batches.iter().filter(|_| selection.is_of_level()) {
            selection.unfiltered().visit(batch, |row, _| {
                for event in row.events().filter(|event| selection.range.contains(&event.time)) {
                    readings
                        .entry(((event.time - start) / step, row.level_source()))
                        .or_default()
                        .insert(event.time);
                }
            });
        }
        for batch in batches {
            selection.visit(batch, |row, _| {
                let service = row.attribute(SERVICE).unwrap_or_default();
                let found =
                    series.iter_mut().find(|(name, _)| name.as_ref().is_none_or(|name| *name == service));
                let Some((_, values)) = found else { return };
                for event in row.events().filter_map(|event| event.within(&selection.range)) {
                    for position in (event.start - start) / step..=(event.time - start) / step {
                        let begin = start + position * step;
                        let value =
                            event.within(&(begin..begin.saturating_add(step))).map_or(0, |it| it.value);
                        let count = if readings.is_empty() {
                            1
                        } else {
                            readings[&(position, row.level_source())].len()
                        };
                        values
                            .get_mut(position as usize)
                            .into_iter()
                            .for_each(|it| *it += value as f64 / count as f64);
                    }
                }
            });
        }
        let rounded = |values: Vec<f64>| values.into_iter().map(|value| value.round() as i64).collect();
        Some(Self {
            start,
            step,
            series: series.into_iter().map(|(name, values)| (name, rounded(values))).collect(),
        })
    }
}
