//! profcol as a library, for a binary with components of your own:
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     let registry = profcol::components();
//!     // registry.processor(MyFactory);
//!     profcol::run(registry)
//! }
//! ```

mod cli;
mod demo;
mod doctor;
mod explain;
mod factories;
mod files;
mod filters;
mod inspect;
mod loaded;
mod preload;
mod record;
mod serve;
mod signals;
mod telemetry;
mod terminal;
mod top;

use std::process::ExitCode;

use clap::Parser;
pub use factories::components;
pub use profcol_config::{ComponentId, Secret};
/// Profiles in memory.
pub use profcol_model as model;
pub use profcol_pipeline::{
    Batch, Client, Component, ConsumeError, Consumer, Context, Data, ExporterFactory, ExtensionFactory,
    Factory, Invalid, Logs, Meter, Metrics, Next, Outputs, Phase, ProcessorFactory, ReceiverFactory,
    Registry, Signal, StartError, Stop, Traces, async_trait,
};

use crate::cli::{Cli, Command};

/// More would cost memory on a large host, and a gateway scales by replicas.
const MAX_DEFAULT_WORKERS: usize = 8;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Runs the command line of this process with the components in `registry`.
pub fn run(registry: Registry) -> ExitCode {
    let Cli { sources, command } = Cli::parse();
    profcol_sys::heap::limit_free_memory();
    telemetry::logs::install();
    let succeeded = |result: Result<(), Failure>| result.map(|()| ExitCode::SUCCESS);
    let result = match command {
        None => succeeded(block_on(serve::run(&sources, &registry, || {}))),
        Some(Command::Validate(sources)) => {
            succeeded(block_on(async { inspect::validate(&sources, &registry) }))
        }
        Some(Command::PrintConfig(options)) => {
            succeeded(block_on(async { inspect::print_config(&options, &registry) }))
        }
        Some(Command::Components) => succeeded(inspect::list_components(&registry)),
        Some(Command::Featuregate { id }) => succeeded(inspect::list_feature_gates(id.as_deref())),
        Some(Command::Doctor(sources)) => block_on(doctor::run(&sources, registry)),
        Some(Command::Explain(options)) => succeeded(block_on(explain::run(&options, registry))),
        Some(Command::Demo(options)) => succeeded(block_on(demo::run(options, &registry))),
        Some(Command::Top(options)) => succeeded(block_on(top::run(&options, registry))),
        Some(Command::Convert(options)) => succeeded(files::convert(&options)),
        Some(Command::Diff(options)) => files::diff(&options),
        Some(Command::View(options)) => succeeded(block_on(files::view(&options))),
        Some(Command::Completions { shell }) => {
            succeeded(terminal::print(&cli::completions(shell)).map_err(Failure::from))
        }
        Some(Command::Preload { file }) => succeeded(preload::write(&file).map_err(Failure::from)),
        Some(Command::Record(options)) => block_on(record::run(options, registry)),
    };
    result.unwrap_or_else(|error| {
        for line in error_lines(&error) {
            terminal::say(&format!("Error: {}", terminal::as_text(&line)));
        }
        ExitCode::FAILURE
    })
}

/// A configuration can have many errors. Any other is one line, whatever text it quotes.
fn error_lines(error: &Failure) -> Vec<String> {
    match error.downcast_ref::<profcol_config::Error>() {
        Some(errors) => errors.clone().separated().iter().map(ToString::to_string).collect(),
        None => vec![error.to_string()],
    }
}

fn block_on<T>(task: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if std::env::var_os("TOKIO_WORKER_THREADS").is_none() {
        builder.worker_threads(
            std::thread::available_parallelism().map_or(1, usize::from).min(MAX_DEFAULT_WORKERS),
        );
    }
    let runtime = builder.thread_name("worker").enable_all().build()?;
    let result = runtime.block_on(task);
    // A read from a stalled mount must not keep the process from ending.
    runtime.shutdown_background();
    result
}
