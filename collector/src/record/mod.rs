//! `profcol record`: one profile, into a file.

mod child;
mod event;
mod kinds;
mod recorder;
mod sink;
mod spans;
mod subject;
mod summary;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use profcol_analysis::{TICKS, WAITS};
use profcol_pipeline::Registry;
use profcol_profiling_receiver::{
    CROSS_CHECKS_AGREED, CROSS_CHECKS_DIFFERED, EVENTS_LOST, EVENTS_THROTTLED, PROBES_DETACHED,
    ProfilingFactory, SAMPLES_LOST, SAMPLES_TAKEN, WAITS_LOST,
};

use self::child::{Child, Limits};
pub use self::event::parse_event;
use self::kinds::Kinds;
pub use self::recorder::Recorder;
pub use self::spans::DELAY as SPAN_DELAY;
use self::subject::Subject;
pub use self::subject::running_process;
use crate::cli::Record;
use crate::files::Output;
use crate::signals::StopSignals;
use crate::terminal::{as_text, say};
use crate::{Failure, preload};

const DEFAULT_DURATION: Duration = Duration::from_secs(10);

pub async fn run(options: Record, registry: Registry) -> Result<ExitCode, Failure> {
    let program = options.command.first().and_then(|program| program.to_str());
    if let Some(share) = program.filter(|text| options.off_cpu.is_some() && text.parse::<f64>().is_ok()) {
        return Err(format!("{share} is taken for a command; write --off-cpu={share}").into());
    }
    let (output, subject) =
        (Output::prepare(&options.output)?.showing(options.frames), Subject::new(&options)?);
    let kinds = Kinds(&options);
    let library = (options.memory && !options.command.is_empty()).then(preload::temporary).transpose()?;
    let (limits, mut signals) = (Limits::current(), StopSignals::catch()?);
    let factory = ProfilingFactory {
        follow: subject.follow(),
        cross_check: options.cross_check,
        malloc_sampler: library.as_ref().map(|file| file.path().to_owned()),
        ..ProfilingFactory::default()
    };
    let mut config = Recorder::config(options.frequency);
    kinds.configure(&mut config["receivers"]["profiling"]);
    config["receivers"]["profiling"]["targets"] = subject.targets();
    let mut recorder = Recorder::start(registry, factory, config).await?;
    let (sink, telemetry) = (recorder.sink.clone(), recorder.shared.telemetry.clone());

    let variables = library.as_ref().map(|file| preload::variables(file.path())).unwrap_or_default();
    let mut child = match options
        .command
        .split_first()
        .map(|(program, rest)| Child::spawn(program, rest, limits, variables))
    {
        Some(Err((message, status))) => {
            say(&format!("Error: {}", as_text(&message)));
            return Ok(status);
        }
        Some(Ok(child)) => Some(child),
        None => None,
    };
    let (started, duration) =
        (Instant::now(), options.duration.or(child.is_none().then_some(DEFAULT_DURATION)));
    let progress = announce(&kinds.title(&subject.name()), duration);
    let mut ticks = tokio::time::interval(Duration::from_millis(100));
    let is_interrupted = loop {
        tokio::select! {
            () = signals.next() => break true,
            () = tokio::time::sleep(duration.map_or(Duration::MAX, |d| d.saturating_sub(started.elapsed()))) => break false,
            () = child::ended(&mut child) => break false,
            _ = ticks.tick() => {}
        }
        if subject.has_ended() || sink.is_full() {
            break false;
        }
        if !options.no_spans {
            recorder.listen_for_spans().await;
        }
        let samples = telemetry.total(SAMPLES_TAKEN);
        progress.set_message(format!("{:.0} s, {samples} samples", started.elapsed().as_secs_f64()));
    };
    let elapsed = started.elapsed();
    progress.set_message("naming functions");
    let is_full = sink.is_full();
    let mut profiles = kinds.keep_asked(recorder.finish().await);
    progress.set_message("waiting for spans");
    let is_running = !subject.has_ended() && !child.as_ref().is_some_and(Child::has_ended);
    recorder.name_spans(&mut profiles, is_running && !is_interrupted, &mut signals).await;
    progress.finish_and_clear();

    if is_full {
        say(&format!("The recording ended early, at {} MiB of samples.", sink::MAX_BYTES >> 20));
    }
    let written = output.write(&profiles, &subject.name());
    for value_type in kinds.types(&profiles) {
        let lost = match &*value_type {
            TICKS => (telemetry.total(SAMPLES_LOST), "a lower --frequency"),
            WAITS => (telemetry.total(WAITS_LOST), "a lower share, as in --off-cpu=0.1"),
            _ => (telemetry.total(EVENTS_LOST), "a longer period"),
        };
        say(&summary::describe(&profiles, &value_type, elapsed, lost, options.frames));
    }
    if telemetry.total(PROBES_DETACHED) > 0 {
        say("A probe fired too often and was detached, so its totals lack what came after that.");
    } else if let count @ 1.. = telemetry.total(EVENTS_THROTTLED) {
        say(&format!(
            "Events came too often, so other samples stand for {count} of them, and the totals are estimates."
        ));
    }
    if options.memory && !is_running {
        say(
            "What is in use is that at the end, after any clean-up. --duration stops while the program runs.",
        );
    }
    let advice =
        subject.advice(profiles.sample_count() > 0).or_else(|| kinds.advice(&profiles).map(str::to_owned));
    let lost = Some(sink.lost_spans())
        .filter(|count| *count > 0)
        .map(|count| format!("The first {count} spans did not fit, and have no names."));
    [advice, recorder.advice(), lost].iter().flatten().for_each(|sentence| say(sentence));
    if options.cross_check {
        let [agreed, differed] =
            [CROSS_CHECKS_AGREED, CROSS_CHECKS_DIFFERED].map(|name| telemetry.total(name));
        say(&format!("The two walkers agreed on {agreed} stacks and differed on {differed}."));
    }
    if written.is_ok() {
        say(&format!("Wrote {}", as_text(&options.output.to_string_lossy())));
    }
    let status = match &mut child {
        Some(child) => child.finish(is_interrupted, &mut signals).await,
        None => ExitCode::SUCCESS,
    };
    // They would load whatever another user puts at its path.
    if let (Some(library), Some(child)) = (library, &mut child)
        && child.has_survivors().await
        && let Ok((_, path)) = library.keep()
    {
        say(&format!("{} stays, since processes that preload it are still running.", path.display()));
    }
    recorder.close().await;
    Ok(written.map(|()| status)?)
}

fn announce(what: &str, duration: Option<Duration>) -> ProgressBar {
    let limit = duration.map(|duration| format!(" for {}", profcol_config::format_duration(duration)));
    say(&format!("Recording {what}{}. Ctrl-C stops early.", limit.unwrap_or_default()));
    let progress = ProgressBar::new_spinner();
    if !progress.is_hidden() {
        progress.enable_steady_tick(Duration::from_millis(200));
    }
    progress
}
