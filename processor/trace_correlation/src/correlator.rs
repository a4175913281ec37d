//! Names for the samples of a recording, whose owner decides how long to wait for spans.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use profcol_model::{Link, Profiles};
use profcol_pipeline::{Traces, lock};

use crate::annotate::{Learned, annotate, spans_in};
use crate::{LinkTarget, Table};

#[derive(Default)]
pub struct Correlator(Table);

impl Correlator {
    /// Gives the number of spans that had to go before their time.
    pub fn add(&self, traces: &Traces, retention: Duration, max_bytes: usize) -> usize {
        lock(&self.0.spans).add(traces, Instant::now() + retention, max_bytes)
    }

    /// With whether all is known.
    fn learn(&self, batch: &Profiles) -> (HashMap<Link, Learned>, bool) {
        let (wanted, mut learned, mut is_whole) = (spans_in(batch), HashMap::<_, Learned>::default(), true);
        let spans = lock(&self.0.spans);
        wanted.into_iter().for_each(|span| is_whole &= learned.entry(span).or_default().update(span, &spans));
        (learned, is_whole)
    }

    pub fn knows_all_of(&self, batch: &Profiles) -> bool {
        self.learn(batch).1
    }

    pub fn annotate(&self, batch: &mut Profiles) {
        annotate(batch, &self.learn(batch).0, LinkTarget::Span, &self.0.services);
    }
}
