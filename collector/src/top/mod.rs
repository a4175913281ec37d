//! `profcol top`: the hottest functions of each process, live.

mod screen;
mod table;

use std::collections::VecDeque;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use profcol_model::Profiles;
use profcol_pipeline::Registry;
use profcol_profiling_receiver::{Follow, ProfilingFactory};

use self::screen::Screen;
use self::table::Table;
use crate::Failure;
use crate::cli::Top;
use crate::record::{Recorder, running_process};
use crate::signals::StopSignals;
use crate::terminal::print;

const RING_BYTES: u64 = 4 << 20;
const PLAIN_ROWS: usize = 30;
const PLAIN_WIDTH: usize = 160;

pub async fn run(options: &Top, registry: Registry) -> Result<(), Failure> {
    let follow = options.pid.map(running_process).transpose()?.map_or(Follow::Everything, Follow::Process);
    let (factory, mut signals) = (
        ProfilingFactory { follow, ring_bytes: Some(RING_BYTES), ..ProfilingFactory::default() },
        StopSignals::catch()?,
    );
    let mut config = Recorder::config(options.frequency);
    config["receivers"]["profiling"]["reporter_jitter"] = 0.into();
    let (recorder, started) = (Recorder::start(registry, factory, config).await?, Instant::now());
    if io::stdout().is_terminal() && io::stdin().is_terminal() {
        let shown = watch(&recorder, options.duration, &mut signals).await;
        recorder.finish().await;
        return Ok(shown?);
    }
    tokio::select! {
        () = tokio::time::sleep(options.duration) => {}
        () = signals.next() => {}
    }
    let elapsed = started.elapsed();
    let table = Table::new(&[recorder.finish().await], elapsed);
    let rows = table.rows.iter().take(PLAIN_ROWS).map(|row| table.line(row, PLAIN_WIDTH));
    Ok(print(
        &std::iter::once(table.summary())
            .chain(table.problems.clone())
            .chain([table::HEADER.to_owned()])
            .chain(rows)
            .map(|line| line + "\n")
            .collect::<String>(),
    )?)
}

async fn watch(recorder: &Recorder, window: Duration, signals: &mut StopSignals) -> io::Result<()> {
    let (mut screen, mut keys) = (Screen::open()?, screen::events());
    let (mut recent, mut ticks) =
        (VecDeque::<Profiles>::new(), tokio::time::interval(Duration::from_millis(250)));
    loop {
        tokio::select! {
            () = signals.next() => return Ok(()),
            event = keys.recv() => if !event.is_some_and(|event| screen.handle(&event)) { return Ok(()) },
            _ = ticks.tick() => {
                let batch = recorder.take();
                let Some(newest) = covered(std::slice::from_ref(&batch)) else { continue };
                recent.push_back(batch);
                let oldest = newest.end.saturating_sub(window.as_nanos() as u64);
                recent.retain(|batch| covered(std::slice::from_ref(batch)).is_some_and(|times| times.end > oldest));
                let times = covered(recent.make_contiguous()).unwrap_or(newest);
                screen.show(Table::new(recent.make_contiguous(), Duration::from_nanos(times.end - times.start)));
            }
        }
        screen.draw()?;
    }
}

/// The time during which these were sampled.
fn covered(batches: &[Profiles]) -> Option<std::ops::Range<u64>> {
    let profiles = batches
        .iter()
        .flat_map(Profiles::iter)
        .map(|(_, _, it)| it.time_unix_nano..it.time_unix_nano + it.duration_nano);
    profiles.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}
