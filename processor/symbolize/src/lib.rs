//! The `symbolize` processor: gives frames their functions, files and lines.

mod debuginfod;
mod share;
mod worker;

use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use profcol_model::Dictionary;
use profcol_pipeline::{
    Batch, Component, ConsumeError, Consumer, Context, Data, Factory, Invalid, Meter, Next, ProcessorFactory,
    Signal, StartError, async_trait, lock,
};
use serde::{Deserialize, Serialize};

use crate::debuginfod::Debuginfod;
use crate::share::NamedShare;
use crate::worker::{Job, Worker};

const MAX_WAITING_BATCHES: usize = 256;
const USUAL_MEMORY_BYTES: usize = 128 << 20;
const STACK_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    memory_limit_mib: Option<u32>,
    timeout: Duration,
    debug_directories: Vec<PathBuf>,
    debuginfod: debuginfod::Settings,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            memory_limit_mib: None,
            timeout: Duration::from_secs(20),
            debug_directories: vec!["/usr/lib/debug".into()],
            debuginfod: Default::default(),
        }
    }
}

impl Config {
    fn memory_bytes(&self) -> usize {
        let usual = || USUAL_MEMORY_BYTES.min(profcol_sys::memory::memory_limit() as usize / 4);
        self.memory_limit_mib.map_or_else(usual, |mib| (mib as usize) << 20)
    }
}

pub struct SymbolizeFactory;

impl Factory for SymbolizeFactory {
    type Config = Config;
    const NAME: &str = "symbolize";
    const SIGNALS: &[Signal] = &[Signal::Profiles];
}

impl ProcessorFactory for SymbolizeFactory {
    fn create(
        &self,
        config: &Config,
        context: &mut Context<'_>,
        next: Next,
    ) -> Result<Arc<dyn Consumer>, Invalid> {
        Invalid::unless(!config.timeout.is_zero(), "timeout", "must be above 0")?;
        Invalid::unless(config.memory_limit_mib != Some(0), "memory_limit_mib", "must be above 0")?;
        let debuginfod =
            Debuginfod::new(&config.debuginfod, context).map_err(|error| error.under("debuginfod"))?;
        context.declare_symbolizing();
        Ok(Symbolize::create(Worker::new(context, config, debuginfod, None), config, context, next))
    }
}

/// Names the frames of the given types from the programs themselves, with default settings.
pub fn for_frame_types(types: Vec<&'static str>, context: &Context<'_>, next: Next) -> Arc<dyn Consumer> {
    let config = Config::default();
    Symbolize::create(Worker::new(context, &config, None, Some(types)), &config, context, next)
}

struct Symbolize {
    unstarted: Mutex<Option<(Worker, Receiver<Job>)>>,
    jobs: SyncSender<Job>,
    timeout: Duration,
    skipped: Meter,
    share: Mutex<NamedShare>,
    next: Next,
}

impl Symbolize {
    fn create(worker: Worker, config: &Config, context: &Context<'_>, next: Next) -> Arc<dyn Consumer> {
        let (jobs, inbox) = sync_channel(MAX_WAITING_BATCHES);
        Arc::new(Self {
            unstarted: Mutex::new(Some((worker, inbox))),
            jobs,
            timeout: config.timeout,
            skipped: context.counter("profcol_symbolize_batches_skipped", &[]),
            share: Mutex::default(),
            next,
        })
    }

    /// Gives nothing if the worker is too slow, as it is on a mount that has stalled.
    async fn named(&self, dictionary: Arc<Dictionary>) -> Option<Dictionary> {
        let (reply, answer) = tokio::sync::oneshot::channel();
        self.jobs.try_send(Job { dictionary, reply }).ok()?;
        tokio::time::timeout(self.timeout, answer).await.ok()?.ok()
    }
}

#[async_trait]
impl Component for Symbolize {
    async fn start(&self) -> Result<(), StartError> {
        if let Some((worker, inbox)) = lock(&self.unstarted).take() {
            std::thread::Builder::new()
                .name("symbolize".into())
                .stack_size(STACK_BYTES)
                .spawn(move || worker.run(&inbox))?;
        }
        Ok(())
    }
}

#[async_trait]
impl Consumer for Symbolize {
    async fn consume(&self, mut batch: Batch) -> Result<(), ConsumeError> {
        if let Data::Profiles(profiles) = &mut batch.data
            && profiles
                .dictionary
                .mappings
                .iter()
                .any(|mapping| mapping.local_file.is_some() || !mapping.attributes.is_empty())
            && profiles.dictionary.locations().skip(1).any(|location| location.lines.is_empty())
        {
            match self.named(profiles.dictionary.clone()).await {
                Some(dictionary) => Arc::make_mut(profiles).dictionary = Arc::new(dictionary),
                None => {
                    self.skipped.add(1);
                    tracing::warn!(
                        "a profile goes on without names, because reading them took longer than `timeout`"
                    );
                }
            }
        }
        if let Data::Profiles(profiles) = &batch.data {
            lock(&self.share).log_if_changed(profiles);
        }
        self.next.send(batch).await
    }
}
