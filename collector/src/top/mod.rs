//! `profcol top`: the hottest functions of each service, live or from files.

mod live;
mod screen;
mod table;

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant, SystemTime};

use profcol_analysis::{CPU, Frames, Selection, default_type, find_type, types};
use profcol_pipeline::Registry;
use profcol_profiling_receiver::{Follow, ProfilingFactory};

use self::live::Live;
use self::screen::Screen;
use self::table::{Data, Table};
use crate::Failure;
use crate::cli::Top;
use crate::files::Input;
use crate::record::{Recorder, running_process};
use crate::signals::StopSignals;
use crate::terminal::print;

const RING_BYTES: u64 = 4 << 20;
const PLAIN_ROWS: usize = 30;
const PLAIN_SPANS: usize = 10;
const PLAIN_WIDTH: usize = 160;
const TICK: Duration = Duration::from_millis(100);

pub async fn run(options: &Top, registry: Registry) -> Result<(), Failure> {
    let is_interactive = io::stdout().is_terminal() && io::stdin().is_terminal();
    if !options.files.is_empty() {
        let data = of_files(options)?;
        return Ok(match is_interactive {
            true => watch(data, options, None, &mut StopSignals::catch()?).await,
            false => print_once(&data, options.frames),
        }?);
    }
    let pid = options.pid.map(running_process).transpose()?;
    let follow = pid.map_or(Follow::Everything, |pid| Follow::Processes(vec![pid]));
    let (factory, mut signals) = (
        ProfilingFactory { follow, ring_bytes: Some(RING_BYTES), ..ProfilingFactory::default() },
        StopSignals::catch()?,
    );
    let mut config = Recorder::config(options.frequency);
    config["receivers"]["profiling"]["reporter_jitter"] = 0.into();
    let mut recorder = Recorder::start(registry, factory, config).await?;
    let shown = if is_interactive {
        let empty =
            Data { batches: Vec::new(), selection: Selection::all(CPU), elapsed: None, notes: Vec::new() };
        let shown = watch(empty, options, Some(&mut recorder), &mut signals).await;
        recorder.finish().await;
        shown
    } else {
        print_once(&record_once(options, &mut recorder, &mut signals).await, options.frames)
    };
    recorder.close().await;
    Ok(shown?)
}

fn of_files(options: &Top) -> Result<Data, Failure> {
    let (Input { batches, filters, .. }, name) =
        (crate::files::read(&options.files, false, &options.filters)?, "the input");
    if batches.is_empty() {
        return Err(filters.why_none(&batches, name).into());
    }
    let wanted = options.r#type.as_ref().map(|wanted| find_type(wanted, &types(&batches))).transpose()?;
    let selection = filters.of_files(&wanted.unwrap_or_else(|| default_type(&batches)), &batches, name)?;
    if !filters.is_empty() && selection.amount(&batches).value == 0 {
        return Err(filters.why_none(&batches, name).into());
    }
    let without = batches.iter().map(|batch| types(std::slice::from_ref(batch)));
    let others: BTreeSet<_> = without.filter(|all| !all.contains(&selection.value_type)).flatten().collect();
    let note = (!others.is_empty()).then(|| {
        format!("Some of the input has only {}; --type picks one.", Vec::from_iter(others).join(", "))
    });
    Ok(Data { batches, selection, elapsed: None, notes: note.into_iter().collect() })
}

async fn record_once(options: &Top, recorder: &mut Recorder, signals: &mut StopSignals) -> Data {
    let (started, start) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let mut is_interrupted = false;
    while let Some(left) = options.duration.checked_sub(started.elapsed()).filter(|_| !is_interrupted) {
        is_interrupted = tokio::time::timeout(left.min(TICK), signals.next()).await.is_ok();
        if !options.no_spans {
            recorder.listen_for_spans().await;
        }
    }
    let times = start.as_nanos() as u64..(start + started.elapsed()).as_nanos() as u64;
    let mut profiles = recorder.finish().await;
    recorder.name_spans(&mut profiles, !is_interrupted, signals).await;
    live::data_of(vec![profiles], options, &times, times.clone(), recorder.advice().into_iter().collect())
}

fn print_once(data: &Data, frames: Frames) -> io::Result<()> {
    let table = Table::new(data, &[], frames);
    let mut lines = [vec![table.summary()], table.notes.clone(), vec![table.header(PLAIN_WIDTH)]].concat();
    lines.extend(table.rows.iter().take(PLAIN_ROWS).map(|row| table.line(row, PLAIN_WIDTH)));
    let spans = table.spans(PLAIN_WIDTH);
    lines.extend((!spans.is_empty()).then(String::new).into_iter().chain(spans).take(2 + PLAIN_SPANS));
    print(&(lines.join("\n") + "\n"))
}

async fn watch(
    first: Data,
    options: &Top,
    recorder: Option<&mut Recorder>,
    signals: &mut StopSignals,
) -> io::Result<()> {
    let (mut screen, mut keys, mut ticks) =
        (Screen::open(first, options.frames)?, screen::events(), tokio::time::interval(TICK));
    let mut source = recorder.map(|recorder| (Live::new(options, recorder), recorder));
    screen.draw()?;
    loop {
        tokio::select! {
            () = signals.next() => return Ok(()),
            event = keys.recv() => if !event.is_some_and(|event| screen.handle(&event)) { return Ok(()) },
            _ = ticks.tick() => {
                let Some((live, recorder)) = &mut source else { continue };
                if !options.no_spans {
                    recorder.listen_for_spans().await;
                }
                let Some(data) = live.next(recorder) else { continue };
                screen.show(data);
            }
        }
        screen.draw()?;
    }
}
