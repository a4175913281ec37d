//! Logs the share of frames that leave with a name: for the first batch, and when it has changed.

use std::time::{Duration, Instant};

use profcol_model::{Profiles, is_unnamed};

const INTERVAL: Duration = Duration::from_secs(300);
const LEAST_CHANGE_PERCENT: f64 = 5.0;

#[derive(Default)]
pub(crate) struct NamedShare {
    checked: Option<Instant>,
    logged_percent: Option<f64>,
}

fn named_percent(profiles: &Profiles) -> Option<f64> {
    let (dictionary, mut named, mut all) = (&profiles.dictionary, 0, 0);
    for sample in profiles.iter().flat_map(|(_, _, profile)| profile.samples.iter()) {
        for frame in dictionary.frames(sample.stack) {
            let count = sample.timestamps.len().max(1);
            (named, all) = (named + count * usize::from(!is_unnamed(&frame.name)), all + count);
        }
    }
    (1000 * named).checked_div(all).map(|tenths| tenths as f64 / 10.0)
}

impl NamedShare {
    pub fn log_if_changed(&mut self, profiles: &Profiles) {
        if self.checked.is_some_and(|checked| checked.elapsed() < INTERVAL) {
            return;
        }
        self.checked = Some(Instant::now());
        let is_news = |percent: &f64| {
            self.logged_percent.is_none_or(|logged| (percent - logged).abs() >= LEAST_CHANGE_PERCENT)
        };
        if let Some(percent) = named_percent(profiles).filter(is_news) {
            self.logged_percent = Some(percent);
            tracing::info!("{percent:.1}% of the frames in the latest batch have names");
        }
    }
}
