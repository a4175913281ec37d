//! `profcol record`: the usual pipeline, ending in memory instead of a backend.

mod child;
mod sink;
mod summary;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use profcol_config::Config;
use profcol_pipeline::{Graph, Plan, Registry, Shared};
use profcol_process::Task;
use profcol_profiling_receiver::{
    CROSS_CHECKS_AGREED, CROSS_CHECKS_DIFFERED, Follow, ProfilingFactory, SAMPLES_LOST, SAMPLES_TAKEN,
};

use self::child::{Child, Limits};
use self::sink::Sink;
use crate::Failure;
use crate::cli::Record;
use crate::output::Output;
use crate::signals::StopSignals;
use crate::terminal::{as_text, say};

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
const RING_BYTES: u64 = 16 << 20;

fn pipeline(options: &Record) -> String {
    let frequency = options.frequency;
    format!(
        "yaml:
receivers: {{profiling: {{samples_per_second: {frequency}, reporter_interval: 1s, kernel_memory_mib: 256}}}}
processors: {{symbolize: {{dwarf_memory_mib: 1024, timeout: 2m}}}}
exporters: {{record: }}
service: {{pipelines: {{profiles: {{receivers: [profiling], processors: [symbolize], exporters: [record]}}}}}}"
    )
}

pub async fn run(options: Record, mut registry: Registry) -> Result<ExitCode, Failure> {
    let output = Output::prepare(&options.output)?;
    let follow = match options.pid {
        Some(pid) => {
            let process = Task(pid).process().filter(|process| Task(*process).is_running());
            Follow::Process(process.ok_or(format!("there is no process {pid} in this PID namespace"))?)
        }
        None if options.command.is_empty() => Follow::Everything,
        None => Follow::Descendants,
    };
    let (sink, shared, limits) = (Sink::default(), Shared::default(), Limits::current());
    registry.receiver(ProfilingFactory {
        follow,
        ring_bytes: Some(RING_BYTES),
        cross_check: options.cross_check,
    });
    registry.exporter(sink.clone());
    let mut graph = Graph::build(&Plan::new(Config::load(&[pipeline(&options)], &[])?, &registry)?, &shared)?;
    let mut signals = StopSignals::catch()?;
    graph.start().await?;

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
    let progress = announce(&options, follow, duration);
    let mut ticks = tokio::time::interval(Duration::from_millis(100));
    let is_interrupted = loop {
        tokio::select! {
            () = signals.next() => break true,
            () = tokio::time::sleep(duration.map_or(Duration::MAX, |d| d.saturating_sub(started.elapsed()))) => break false,
            () = child::ended(&mut child) => break false,
            _ = ticks.tick() => {}
        }
        if matches!(follow, Follow::Process(pid) if !Task(pid).is_running()) || sink.is_full() {
            break false;
        }
        let samples = shared.telemetry.total(SAMPLES_TAKEN);
        progress.set_message(format!("{:.0} s, {samples} samples", started.elapsed().as_secs_f64()));
    };
    let elapsed = started.elapsed();
    progress.set_message("naming functions");
    graph.stop(None).await;
    progress.finish_and_clear();

    if sink.is_full() {
        say(&format!("The recording ended early, at {} MiB of samples.", sink::MAX_BYTES >> 20));
    }
    let profiles = sink.finish();
    let written = output.write(&profiles);
    say(&summary::describe(&profiles, elapsed, shared.telemetry.total(SAMPLES_LOST)));
    if options.cross_check {
        let [agreed, differed] =
            [CROSS_CHECKS_AGREED, CROSS_CHECKS_DIFFERED].map(|name| shared.telemetry.total(name));
        say(&format!("The two walkers agreed on {agreed} stacks and differed on {differed}."));
    }
    if written.is_ok() {
        say(&format!("Wrote {}", as_text(&options.output.to_string_lossy())));
    }
    let status = match child {
        Some(child) => child.finish(is_interrupted, &mut signals).await,
        None => ExitCode::SUCCESS,
    };
    Ok(written.map(|()| status)?)
}

fn announce(options: &Record, follow: Follow, duration: Option<Duration>) -> ProgressBar {
    let subject = match follow {
        Follow::Everything => "every process".to_owned(),
        Follow::Process(pid) => format!("process {pid}"),
        Follow::Descendants => as_text(&options.command[0].to_string_lossy()),
    };
    let limit = duration.map(|duration| format!(" for {}", profcol_config::format_duration(duration)));
    say(&format!(
        "Recording {subject} at {} Hz{}. Ctrl-C stops early.",
        options.frequency,
        limit.unwrap_or_default()
    ));
    let progress = ProgressBar::new_spinner();
    if !progress.is_hidden() {
        progress.enable_steady_tick(Duration::from_millis(200));
    }
    progress
}
