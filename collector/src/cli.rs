use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, CommandFactory, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use profcol_analysis::Frames;
use profcol_pipeline::Signal;
use profcol_profiling_receiver::MAX_SAMPLES_PER_SECOND;
use profcol_viewer::DEFAULT_ENDPOINT;

use crate::filters::{Baseline, Filters};

const OUTPUT_HELP: &str =
    "The extension picks the format: .html, .pb.gz or .pprof, .folded, .speedscope.json, .otlp or .json";
const INPUT_HELP: &str = "pprof, OTLP, Parquet, folded stacks, perf script, .cpuprofile or speedscope: a file, a directory, s3://BUCKET/PREFIX, or - for standard input";
const FRAMES_HELP: &str =
    "`language` folds an interpreter's or VM's own frames into those that they serve, and `all` does not";
const NO_SPANS_HELP: &str = "Do not take OTLP on localhost:4317 and 4318 for the names of spans";

/// Profiles programs with eBPF, and runs OpenTelemetry Collector pipelines.
#[derive(Parser)]
#[command(name = "profcol", version, args_conflicts_with_subcommands = true)]
#[command(after_help = "Examples:
  sudo profcol demo                        See a live flame graph of this machine
  sudo profcol record -o a.html -- make    Profile one command
  profcol --config profcol.yaml            Run the pipelines of a configuration")]
pub struct Cli {
    #[command(flatten)]
    pub sources: Sources,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Profile this machine and show it in the browser, with no configuration
    #[command(after_help = "Examples:
  sudo profcol demo
  sudo profcol demo --set receivers.profiling.off_cpu_threshold=1")]
    Demo(Demo),
    /// Show the hottest functions of each service, live or from files
    #[command(
        after_help = "Examples:\n  sudo profcol top\n  sudo profcol top --pid 4321 --duration 10s > hot.txt\n  profcol top build.pb.gz --function malloc"
    )]
    Top(Top),
    /// Take one symbolized profile, with no configuration
    #[command(after_help = "Examples:
  profcol record -o build.pb.gz -- make -j8
  profcol record --pid 4321 --duration 30s -o server.folded
  profcol record --pid 4321 --off-cpu -o waits.pb.gz
  profcol record --pid 4321 --children --cpu --off-cpu -o workers.html
  profcol record --service checkout -o checkout.html
  profcol record --memory -o heap.html -- python3 app.py
  profcol record --event major-faults --event uprobe:./app:query,weight=duration -o events.html -- ./app")]
    Record(Record),
    /// Write the library that samples malloc, for LD_PRELOAD
    #[command(after_help = "Example:\n  profcol preload /usr/local/lib/libprofcol-malloc.so")]
    Preload {
        /// Where the library is written
        file: PathBuf,
    },
    /// Show files of profiles in the browser
    #[command(
        after_help = "Examples:\n  profcol view build.pb.gz --source src\n  profcol view profiles/* --endpoint localhost:8080"
    )]
    View(View),
    /// Merge profiles, and write them in another format
    #[command(after_help = "Examples:
  profcol convert cpu.pprof -o cpu.html
  profcol convert monday.otlp tuesday.json -o both.pb.gz
  profcol convert heap.pprof --type alloc_space -o heap.folded
  profcol convert profiles --where service=shop --from -5m --frames language -o shop.speedscope.json")]
    Convert(Convert),
    /// Print the functions that changed most between two profiles
    #[command(
        after_help = "Examples:\n  profcol diff old.pb.gz new.pb.gz\n  profcol diff old.pb.gz new.pb.gz -o change.html\n  profcol diff old.otlp new.otlp --from 10s --fail-above 5\n  profcol diff history history --where service=shop --from -1h --before-from -169h --before-to -168h"
    )]
    Diff(Diff),
    /// Check that this machine can be profiled, and with --config that the backends take profiles
    #[command(after_help = "Examples:\n  profcol doctor\n  profcol doctor --config profcol.yaml")]
    Doctor(Sources),
    /// Say how one process is unwound and named, and why its stacks are cut
    #[command(after_help = "Examples:\n  profcol explain 4321\n  profcol explain 4321 --config profcol.yaml")]
    Explain(Explain),
    /// Check a configuration, and start nothing
    #[command(
        after_help = "Examples:\n  profcol validate --config profcol.yaml\n  profcol validate --config collector.yaml --signals profiles"
    )]
    Validate(Sources),
    /// Print a configuration, merged, expanded and with its defaults
    #[command(alias = "print-initial-config")]
    #[command(after_help = "Example:\n  profcol print-config --config base.yaml --config site.yaml")]
    PrintConfig(PrintConfig),
    /// List the components of this binary
    #[command(after_help = "Example:\n  profcol components")]
    Components,
    /// List the feature gates that are accepted
    #[command(after_help = "Example:\n  profcol featuregate service.profilesSupport")]
    Featuregate {
        /// The gate to describe, or else all
        id: Option<String>,
    },
    /// Print a shell's completions
    #[command(
        after_help = "Example:\n  profcol completions bash > ~/.local/share/bash-completion/completions/profcol"
    )]
    Completions { shell: Shell },
}

pub fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "profcol", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

#[derive(Args)]
pub struct Demo {
    /// Where the page is served
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ENDPOINT)]
    pub endpoint: String,
    /// Overrides one key of the built-in configuration
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

#[derive(Args)]
pub struct Top {
    #[arg(value_name = "FILE", help = INPUT_HELP, conflicts_with_all = ["pid", "duration", "frequency"])]
    pub files: Vec<PathBuf>,
    /// What is shown of the files, such as cpu or alloc_space
    #[arg(long, requires = "files")]
    pub r#type: Option<String>,
    /// Show this process alone
    #[arg(long, short, value_name = "N")]
    pub pid: Option<u32>,
    /// The time that the table covers. Without a terminal, it is printed once after that long
    #[arg(long, short, default_value = "5s", value_parser = positive_duration)]
    pub duration: Duration,
    /// Samples per second on each CPU
    #[arg(long, short = 'F', value_name = "HZ", default_value = "99")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_SAMPLES_PER_SECOND.into()))]
    pub frequency: u32,
    #[arg(long, default_value = "language", help = FRAMES_HELP)]
    pub frames: Frames,
    #[arg(long, help = NO_SPANS_HELP)]
    pub no_spans: bool,
    #[command(flatten)]
    pub filters: Filters,
}

#[derive(Args)]
pub struct View {
    #[arg(required = true, value_name = "FILE", help = INPUT_HELP)]
    pub files: Vec<PathBuf>,
    /// A source file or a directory of them, which is shown beside a function's lines. It can be repeated
    #[arg(long, value_name = "PATH")]
    pub source: Vec<PathBuf>,
    /// Where the page is served
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ENDPOINT)]
    pub endpoint: String,
    #[command(flatten)]
    pub filters: Filters,
}

#[derive(Args)]
pub struct Convert {
    #[arg(required = true, value_name = "INPUT", help = INPUT_HELP)]
    pub inputs: Vec<PathBuf>,
    #[arg(long, short, value_name = "FILE", help = OUTPUT_HELP)]
    pub output: PathBuf,
    /// Keep one type alone, such as cpu or alloc_space
    #[arg(long)]
    pub r#type: Option<String>,
    #[arg(long, help = format!("{FRAMES_HELP} [default: write all]"))]
    pub frames: Option<Frames>,
    #[command(flatten)]
    pub filters: Filters,
}

#[derive(Args)]
pub struct Diff {
    #[arg(help = INPUT_HELP)]
    pub before: PathBuf,
    /// The profile after the change
    pub after: PathBuf,
    /// Also write a differential flame graph, as .html
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// What is compared, such as cpu or alloc_space
    #[arg(long)]
    pub r#type: Option<String>,
    /// Scale BEFORE to the total of AFTER, for recordings of different lengths
    #[arg(long)]
    pub normalize: bool,
    /// The number of functions printed
    #[arg(long, short = 'n', default_value = "20")]
    pub limit: usize,
    #[arg(long, default_value = "cause")]
    pub sort: Sort,
    /// Exit with 1 if the total or a function has grown by more than this share of BEFORE's total, beyond noise
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    pub fail_above: Option<f64>,
    #[arg(long, default_value = "language", help = FRAMES_HELP)]
    pub frames: Frames,
    #[command(flatten)]
    pub filters: Filters,
    #[command(flatten)]
    pub baseline: Baseline,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Sort {
    /// As self, but a function that is new or gone counts with all that it calls
    Cause,
    /// By the time in the function itself
    #[value(name = "self")]
    Own,
    /// By that and the time in what it calls
    Total,
}

#[derive(Args, Default)]
pub struct Sources {
    /// A path, or file:PATH, env:VARIABLE or yaml:TEXT. Several are merged from left to right
    #[arg(long, value_name = "URI")]
    pub config: Vec<String>,
    /// Overrides one key, as in exporters.debug.verbosity=detailed
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// As the Go collector's. profcol needs none
    #[arg(long, value_name = "GATES", value_delimiter = ',', allow_hyphen_values = true)]
    pub feature_gates: Vec<String>,
    /// Use only the pipelines of these signals, and skip the extensions that profcol lacks
    #[arg(long, value_name = "SIGNALS", value_delimiter = ',', value_parser = signal)]
    pub signals: Option<Vec<Signal>>,
}

#[derive(Args)]
pub struct Explain {
    /// The process
    pub pid: u32,
    /// How long it is sampled
    #[arg(long, short, default_value = "2s", value_parser = positive_duration)]
    pub duration: Duration,
    #[command(flatten)]
    pub sources: Sources,
}

#[derive(Args)]
pub struct PrintConfig {
    #[command(flatten)]
    pub sources: Sources,
    /// Whether secrets are masked
    #[arg(long, default_value = "redacted")]
    pub mode: Mode,
    #[arg(long, default_value = "yaml")]
    pub format: Syntax,
    /// Also check that the components fit together
    #[arg(long, default_value = "true", default_missing_value = "true", num_args = 0..=1, action = ArgAction::Set)]
    pub validate: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    Redacted,
    Unredacted,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Syntax {
    Yaml,
    Json,
}

#[derive(Args)]
pub struct Record {
    /// Profile this process alone. It can be repeated [default: every process of this PID namespace]
    #[arg(long, short, value_name = "N", value_delimiter = ',', conflicts_with = "command")]
    pub pid: Vec<u32>,
    /// Also profile what those processes have started or will, such as a server's workers
    #[arg(long, requires = "pid")]
    pub children: bool,
    /// Profile the processes of this service alone. It can be repeated
    #[arg(long, value_name = "NAME", conflicts_with = "pid")]
    pub service: Vec<String>,
    /// Stop after this long, and end the command [default: 10s, or until the command ends]
    #[arg(long, short, value_parser = positive_duration)]
    pub duration: Option<Duration>,
    /// Samples per second on each CPU
    #[arg(long, short = 'F', value_name = "HZ", default_value = "997")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_SAMPLES_PER_SECOND.into()))]
    pub frequency: u32,
    /// Record where threads wait, instead of where they run. SHARE of the waits are sampled [default: 1]
    #[arg(long, value_name = "SHARE", num_args = 0..=1, require_equals = true, default_missing_value = "1", value_parser = share)]
    pub off_cpu: Option<f64>,
    /// Record what is allocated, what stays in use, and page faults
    #[arg(long)]
    pub memory: bool,
    /// Record the bytes that are sent and received
    #[arg(long)]
    pub network: bool,
    /// Record an event: a name of perf's, CATEGORY:TRACEPOINT, kprobe:SYMBOL, uprobe:PATH:SYMBOL or
    /// usdt:PATH:PROVIDER:NAME. Options such as `,period=N` or `,weight=arg0` may follow. It can be repeated
    #[arg(long, short, value_parser = crate::record::parse_event)]
    pub event: Vec<serde_json::Value>,
    /// Beside --off-cpu, --memory, --network or --event, record where threads run too
    #[arg(long)]
    pub cpu: bool,
    #[arg(long, default_value = "language", help = format!("For the summary and a page. {FRAMES_HELP}"))]
    pub frames: Frames,
    #[arg(long, help = NO_SPANS_HELP)]
    pub no_spans: bool,
    #[arg(long, short, value_name = "FILE", help = OUTPUT_HELP)]
    pub output: PathBuf,
    /// Walk every stack in user space too, and report where that differs from the kernel's walk
    #[arg(long, hide = true)]
    pub cross_check: bool,
    /// Run this, and profile it and its children alone
    #[arg(trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

fn signal(text: &str) -> Result<Signal, String> {
    let names = Signal::ALL.iter().map(|signal| signal.name());
    let found = Signal::ALL.iter().find(|signal| signal.name() == text.trim());
    found.copied().ok_or_else(|| profcol_config::suggestion(text, names))
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (1e-6..=1.0).contains(share)).ok_or("it must lie between 0.000001 and 1")
}

fn percent(text: &str) -> Result<f64, &'static str> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|it: &f64| *it >= 0.0 && it.is_finite())
        .ok_or("it must be a number from 0 up")
}

fn positive_duration(text: &str) -> Result<Duration, String> {
    let duration = profcol_config::parse_duration(text)?;
    if duration.is_zero() { Err("it must be above 0".to_owned()) } else { Ok(duration) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_help_has_examples_that_parse() {
        let root = Cli::command();
        for command in root.get_subcommands().chain([&root]) {
            let help = command
                .get_after_help()
                .unwrap_or_else(|| panic!("{} has no example", command.get_name()))
                .to_string();
            for example in help.lines().skip(1).map(|line| line.trim().trim_start_matches("sudo ")) {
                let words = example.split("  ").next().unwrap().split(' ').take_while(|word| *word != ">");
                assert!(Cli::try_parse_from(words).is_ok(), "{example}");
            }
        }
    }
}
