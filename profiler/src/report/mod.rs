//! The last stage: makes rows of samples, and sends a report each interval.

mod batch;
mod kernel_symbols;
mod pairs;
mod sample;

use std::rc::Rc;

use foldhash::HashMap;
use profcol_abi::End;
use profcol_ebpf::{EventWords, Measure, Source, TriggerId};
use profcol_process::Task;
use profcol_sys::Timestamp;

use self::batch::Batch;
pub(crate) use self::kernel_symbols::KernelSymbols;
use self::pairs::OpenPairs;
pub(crate) use self::sample::{Amounts, ResolvedSample, Thread};
use crate::world::World;
use crate::{Counter, Loss, Settings};

/// A larger report leaves before its time, to keep requests small.
const MAX_REPORT_BYTES: usize = 8 << 20;

pub(crate) struct ReportBuilder {
    settings: Rc<Settings>,
    pub kernel: KernelSymbols,
    batch: Batch,
    batches_begun: u64,
    pairs: OpenPairs,
}

impl ReportBuilder {
    pub fn new(settings: Rc<Settings>, kernel: KernelSymbols, now: Timestamp) -> Self {
        Self { settings, kernel, batch: Batch::new(1, now), batches_begun: 1, pairs: OpenPairs::default() }
    }

    /// Gives the sample of an allocation back, since that stays in use.
    pub fn add(
        &mut self,
        mut sample: ResolvedSample,
        event: Option<EventWords>,
        time: Timestamp,
        world: &World<'_>,
    ) -> Option<ResolvedSample> {
        world.sink.count(Counter::Taken(sample.trigger), 1);
        if sample.end != End::Outermost {
            world.sink.count(Counter::Incomplete(sample.end), 1);
        }
        if !self.settings.marks_incomplete {
            sample.end = End::Outermost;
        }
        match (self.settings.triggers[usize::from(sample.trigger.0)].source, event) {
            (Source::Clock { .. }, _) => self.add_row(&sample, time, 0, world),
            (Source::ContextSwitch { chance }, _) => {
                sample.kernel_frames = self.kernel.below_tracepoint(&sample.kernel_frames).to_vec();
                self.pairs.begin(time, chance, sample);
            }
            (Source::Events { .. }, None) => {
                world.sink.count(Counter::Lost(sample.trigger, Loss::NoFrames), 1)
            }
            (Source::Events { measure, .. }, Some(EventWords { weight, size, .. })) => match measure {
                Measure::Weight => self.add_row(&sample, time, weight as i64, world),
                Measure::Duration => self.pairs.begin(time, 1.0 / weight as f64, sample),
                Measure::Allocation => {
                    let allocated = Amounts::bytes_and_objects(weight, size);
                    self.add_amounts(
                        &sample,
                        [Amounts { span: sample.span, allocated, in_use: [0.0; 2] }],
                        time,
                    );
                    self.send_if_full(time, world);
                    return Some(sample);
                }
            },
        }
        None
    }

    /// It sends nothing, so that a reading of a heap stays in one report.
    pub fn add_amounts(
        &mut self,
        sample: &ResolvedSample,
        all: impl IntoIterator<Item = Amounts>,
        time: Timestamp,
    ) {
        // A stack that nothing refers to must not enter the dictionary.
        let mut row = None;
        for Amounts { span, allocated, in_use } in all {
            for (column, amount) in (0..).zip(allocated.into_iter().chain(in_use)) {
                // Rounding at random leaves the sums unbiased.
                let value = (amount + fastrand::f64()) as i64;
                if value > 0
                    && let Some(row) = *row.get_or_insert_with(|| self.batch.row_of(sample, &mut self.kernel))
                {
                    self.batch.add(row, span, column, time, value);
                }
            }
        }
    }

    pub fn end_pair(&mut self, key: (TriggerId, u32), since: Timestamp, time: Timestamp, world: &World<'_>) {
        if let Some((sample, value)) = self.pairs.end(key, since, time) {
            self.add_row(&sample, time, value, world);
        }
    }

    /// After the ring had no room for the end of a wait, keeps only those that BPF still has.
    pub fn keep_waits(&mut self, trigger: TriggerId, since_by_thread: &HashMap<u32, Timestamp>) {
        self.pairs.keep_only(trigger, |tid, since| since_by_thread.get(&tid) == Some(&since));
    }

    fn add_row(&mut self, sample: &ResolvedSample, time: Timestamp, value: i64, world: &World<'_>) {
        match self.batch.row_of(sample, &mut self.kernel) {
            Some(row) => self.batch.add(row, sample.span, 0, time, value),
            None => world.sink.count(Counter::Lost(sample.trigger, Loss::NoFrames), 1),
        }
        self.send_if_full(time, world);
    }

    fn send_if_full(&mut self, time: Timestamp, world: &World<'_>) {
        if self.batch.heap_bytes() >= self.settings.budget.report.min(MAX_REPORT_BYTES) {
            self.send(time, world);
        }
    }

    /// Counts the waits that go on, too. A call counts only once it returns, which it may never do.
    pub fn end_interval(&mut self, now: Timestamp, world: &World<'_>) {
        for (id, trigger) in (0..).map(TriggerId).zip(&self.settings.triggers) {
            if trigger.is_of_waits() {
                for (sample, value) in self.pairs.so_far(id, now) {
                    let row = self.batch.row_of(sample, &mut self.kernel);
                    row.into_iter().for_each(|row| self.batch.add(row, sample.span, 0, now, value));
                }
            } else if trigger.measure() == Some(Measure::Duration) {
                // The end of a recent one may still be in the ring.
                let recent = now - self.settings.report_interval;
                self.pairs.keep_only(id, |tid, since| since > recent || world.procfs.exists(Task(tid)));
            }
        }
        self.send(now, world);
    }

    fn send(&mut self, now: Timestamp, world: &World<'_>) {
        self.batches_begun += 1;
        let batch = std::mem::replace(&mut self.batch, Batch::new(self.batches_begun, now));
        if let Some(report) = batch.finish(now, &self.settings.triggers, world.clock) {
            world.sink.send(report);
        }
    }
}
