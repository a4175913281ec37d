//! `profcol record`: one profile, into a file.

mod child;
mod recorder;
mod sink;
mod spans;
mod subject;
mod summary;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use profcol_analysis::{Selection, WAITS};
use profcol_pipeline::Registry;
use profcol_profiling_receiver::{
    CROSS_CHECKS_AGREED, CROSS_CHECKS_DIFFERED, ProfilingFactory, SAMPLES_LOST, SAMPLES_TAKEN, WAITS_LOST,
};

use self::child::{Child, Limits};
pub use self::recorder::Recorder;
pub use self::spans::DELAY as SPAN_DELAY;
use self::subject::Subject;
pub use self::subject::running_process;
use self::summary::Kind;
use crate::Failure;
use crate::cli::Record;
use crate::files::Output;
use crate::signals::StopSignals;
use crate::terminal::{as_text, say};

const DEFAULT_DURATION: Duration = Duration::from_secs(10);

pub async fn run(options: Record, registry: Registry) -> Result<ExitCode, Failure> {
    let program = options.command.first().and_then(|program| program.to_str());
    if let Some(share) = program.filter(|text| options.off_cpu.is_some() && text.parse::<f64>().is_ok()) {
        return Err(format!("{share} is taken for a command; write --off-cpu={share}").into());
    }
    let (output, subject) =
        (Output::prepare(&options.output)?.showing(options.frames), Subject::new(&options)?);
    let kinds: &[_] = match (options.off_cpu, options.cpu) {
        (None, _) => &[Kind::Running],
        (Some(_), false) => &[Kind::Waiting],
        (Some(_), true) => &[Kind::Running, Kind::Waiting],
    };
    let (limits, mut signals) = (Limits::current(), StopSignals::catch()?);
    let factory = ProfilingFactory {
        follow: subject.follow(),
        cross_check: options.cross_check,
        ..ProfilingFactory::default()
    };
    let mut config = Recorder::config(options.frequency);
    config["receivers"]["profiling"]["off_cpu_threshold"] = options.off_cpu.unwrap_or(0.0).into();
    config["receivers"]["profiling"]["targets"] = subject.targets();
    let mut recorder = Recorder::start(registry, factory, config).await?;
    let (sink, telemetry) = (recorder.sink.clone(), recorder.shared.telemetry.clone());

    let mut child =
        match options.command.split_first().map(|(program, rest)| Child::spawn(program, rest, limits)) {
            Some(Err((message, status))) => {
                say(&format!("Error: {}", as_text(&message)));
                return Ok(status);
            }
            Some(Ok(child)) => Some(child),
            None => None,
        };
    let (started, duration) =
        (Instant::now(), options.duration.or(child.is_none().then_some(DEFAULT_DURATION)));
    let progress = announce(&subject.name(), kinds, options.frequency, duration);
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
    let mut profiles = recorder.finish().await;
    if !kinds.contains(&Kind::Running) {
        // The ticks were taken only so that a process's runtimes are known by the time it waits.
        profiles = Selection::all(WAITS).extract(&[profiles]);
    }
    progress.set_message("waiting for spans");
    let is_running = !subject.has_ended() && !child.as_ref().is_some_and(Child::has_ended);
    recorder.name_spans(&mut profiles, is_running && !is_interrupted, &mut signals).await;
    progress.finish_and_clear();

    if is_full {
        say(&format!("The recording ended early, at {} MiB of samples.", sink::MAX_BYTES >> 20));
    }
    let written = output.write(&profiles, &subject.name());
    for kind in kinds {
        let lost = telemetry.total(if *kind == Kind::Waiting { WAITS_LOST } else { SAMPLES_LOST });
        say(&summary::describe(&profiles, elapsed, lost, *kind, options.frames));
    }
    let has_samples = profiles.sample_count() > 0;
    let advice = subject.advice(has_samples).or_else(|| (!has_samples).then(|| kinds[0].advice().to_owned()));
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
    let status = match child {
        Some(child) => child.finish(is_interrupted, &mut signals).await,
        None => ExitCode::SUCCESS,
    };
    recorder.close().await;
    Ok(written.map(|()| status)?)
}

fn announce(subject: &str, kinds: &[Kind], frequency: u32, duration: Option<Duration>) -> ProgressBar {
    let limit = duration.map(|duration| format!(" for {}", profcol_config::format_duration(duration)));
    let what = match kinds {
        [Kind::Waiting] => format!("the waits of {subject}"),
        [Kind::Running] => format!("{subject} at {frequency} Hz"),
        _ => format!("{subject} at {frequency} Hz, with waits"),
    };
    say(&format!("Recording {what}{}. Ctrl-C stops early.", limit.unwrap_or_default()));
    let progress = ProgressBar::new_spinner();
    if !progress.is_hidden() {
        progress.enable_steady_tick(Duration::from_millis(200));
    }
    progress
}
