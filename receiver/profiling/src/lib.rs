//! The `profiling` receiver: samples stacks with eBPF, and sends them on as profiles.

mod config;
mod events;
mod handover;
mod meters;
mod off_cpu;
mod targets;

use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

pub use config::MAX_SAMPLES_PER_SECOND;
pub use meters::{
    CROSS_CHECKS_AGREED, CROSS_CHECKS_DIFFERED, EVENTS_LOST, EVENTS_THROTTLED, PROBES_DETACHED,
    SAMPLES_IN_SPANS, SAMPLES_LOST, SAMPLES_TAKEN, WAITS_LOST,
};
pub use off_cpu::OffCpuFactory;
pub use profcol_ebpf::{Verdict, examine_host};
use profcol_executable::Store;
use profcol_model::Profiles;
use profcol_pipeline::{
    Component, Consumer, Context, Factory, Failure, Health, Inlet, Invalid, Meter, Next, Outputs,
    ReceiverFactory, Signal, StartError, Stop, async_trait, lock,
};
use profcol_profiler::{Counter, Gauge, Profiler, Selector, Settings, Sink};
pub use profcol_profiler::{Facts, Follow, MappingFacts};
use rustix::event::EventfdFlags;

use crate::config::{Config, ErrorMode};
use crate::handover::Handover;
use crate::meters::Meters;
use crate::targets::Targets;

/// Makes a stage that names the frames of some types.
pub type Namer = fn(Vec<&'static str>, &Context<'_>, Next) -> Arc<dyn Consumer>;

/// Its fields are what the collector sets beyond the YAML.
#[derive(Clone, Default)]
pub struct ProfilingFactory {
    /// For pipelines without `symbolize`, where upstream still names Go and kernel frames.
    pub namer: Option<Namer>,
    pub follow: Follow,
    /// A short recording sees many processes start, and each needs room for copies of its first stacks.
    pub ring_bytes: Option<u64>,
    /// The library that a recorded command preloads. It is probed from the start.
    pub malloc_sampler: Option<std::path::PathBuf>,
    /// Walks every stack a second time in user space, and counts where the two walks differ.
    pub cross_check: bool,
    /// The caller has said already what missing privileges cost.
    pub losses_are_known: bool,
    /// Is filled in at the start for the process that is followed, which is then sampled whatever `targets` says.
    pub facts: Option<Arc<OnceLock<Facts>>>,
}

impl Factory for ProfilingFactory {
    type Config = Config;
    const NAME: &str = "profiling";
    const SIGNALS: &[Signal] = &[Signal::Profiles];
}

impl ReceiverFactory for ProfilingFactory {
    fn create(
        &self,
        config: &Config,
        context: &mut Context<'_>,
        outputs: Outputs,
    ) -> Result<Arc<dyn Component>, Invalid> {
        let (config, settings) = config.resolved(context)?;
        let next =
            outputs.get(Signal::Profiles).ok_or_else(|| Invalid::new("", "it is in no profiles pipeline"))?;
        let Self { follow, ring_bytes: recording_ring_bytes, cross_check, malloc_sampler, .. } = self.clone();
        let mut settings = Settings { follow, recording_ring_bytes, cross_check, ..settings };
        if let Some(memory) = &mut settings.memory {
            (memory.reports_only_the_last, memory.sampler) = (recording_ring_bytes.is_some(), malloc_sampler);
        }
        let setup = Setup {
            config: config.clone(),
            options: self.clone(),
            targets: Targets::new(&config.targets, context)?,
            store: context.shared(""),
            health: context.shared(""),
            meters: Meters::new(&settings.triggers, context),
            handover: Handover::new(settings.budget.under_way, context),
            settings,
        };
        let namer = self.namer.filter(|_| !outputs.is_symbolized());
        let naming = namer.map(|create| create(config.frame_types_to_name(), context, next.clone()));
        let next = naming.clone().map_or_else(|| next.clone(), |naming| Next::new([naming]));
        let inlet = Inlet::new(&next, Signal::Profiles, &[], context);
        Ok(Arc::new(Receiver { setup, inlet, naming, running: context.shared(context.id().as_str()) }))
    }
}

#[derive(Clone)]
struct Setup {
    settings: Settings,
    config: Config,
    options: ProfilingFactory,
    targets: Targets,
    store: Arc<Store>,
    health: Arc<Health>,
    meters: Meters,
    handover: Handover,
}

struct Output(Meters, Handover);

impl Sink for Output {
    fn send(&self, report: Profiles) {
        self.1.send(report);
    }

    fn count(&self, counter: Counter, amount: usize) {
        self.0.count(counter, amount);
    }

    fn set(&self, gauge: Gauge, value: usize) {
        self.0.set(gauge, value);
    }
}

impl Setup {
    fn start_profiler(&self) -> Result<Profiler, StartError> {
        let Self { settings, options, targets, .. } = self;
        let selects = !targets.is_empty() && options.facts.is_none();
        let selector = selects.then(|| Rc::new(targets.clone()) as Rc<dyn Selector>);
        let output = Box::new(Output(self.meters.clone(), self.handover.clone()));
        let mut profiler = Profiler::start(settings.clone(), selector, self.store.clone(), output)?;
        if let (Some(pid), Some(facts)) = (options.follow.only_pid(), &options.facts) {
            let _ = facts.set(profiler.explain(pid, targets));
        }
        if !options.losses_are_known {
            profiler.limitations().into_iter().for_each(|sentence| tracing::warn!("{sentence}"));
        }
        Ok(profiler)
    }
}

/// Runs the profiler. After a panic the process is unhealthy, until a reload starts another.
fn supervise(running: &Meter, health: Arc<Health>, run: impl FnOnce()) -> Option<Failure> {
    running.set(1);
    let outcome = catch_unwind(AssertUnwindSafe(run));
    running.set(0);
    outcome.is_err().then(|| {
        tracing::error!(
            "the profiler has stopped on an internal error; a reload or a restart starts it again"
        );
        health.fail()
    })
}

struct Receiver {
    setup: Setup,
    inlet: Inlet,
    naming: Option<Arc<dyn Consumer>>,
    /// It outlives a reload, and samples on if its settings stay the same.
    running: Arc<Mutex<Option<Running>>>,
}

struct Running {
    config: Config,
    targets: Targets,
    stop: OwnedFd,
    thread: JoinHandle<Option<Failure>>,
}

impl Receiver {
    /// The profiler has a thread of its own, because it reads files and compiles tables.
    async fn spawn(&self) -> Result<(), StartError> {
        self.setup.targets.start().await;
        let stop = rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?;
        let (setup, stop_in_thread, runtime) =
            (self.setup.clone(), stop.try_clone()?, tokio::runtime::Handle::current());
        let (report_start, started) = tokio::sync::oneshot::channel();
        let thread = std::thread::Builder::new().name("profiler".into()).spawn(move || {
            let _runtime = runtime.enter();
            match setup.start_profiler() {
                Ok(profiler) => supervise(&setup.meters.running, setup.health, || {
                    if report_start.send(Ok(())).is_ok() {
                        profiler.run(stop_in_thread.as_fd());
                    }
                }),
                Err(error) => {
                    let _ = report_start.send(Err(error));
                    None
                }
            }
        })?;
        started.await??;
        let Setup { config, targets, .. } = self.setup.clone();
        *lock(&self.running) = Some(Running { config, targets, stop, thread });
        Ok(())
    }

    /// The profiler sends its last report as it ends.
    async fn end_profiler(&self) {
        let Some(Running { stop, thread, .. }) = lock(&self.running).take() else { return };
        if rustix::io::write(stop, &1u64.to_ne_bytes()).is_ok() {
            let _ = tokio::task::spawn_blocking(move || thread.join()).await;
        }
    }
}

#[async_trait]
impl Component for Receiver {
    async fn start(&self) -> Result<(), StartError> {
        if let Some(naming) = &self.naming {
            naming.start().await?;
            tracing::info!(
                "Frames of C, C++ and Rust stay addresses. To name them too, add `symbolize` to the processors."
            );
        }
        self.setup.handover.connect(self.inlet.clone());
        let Setup { config, targets, .. } = &self.setup;
        let is_same = |old: &Running| {
            old.config == *config && old.targets.has_pods_of(targets) && !old.thread.is_finished()
        };
        if lock(&self.running).as_ref().is_some_and(is_same) {
            return Ok(());
        }
        self.end_profiler().await;
        match (self.spawn().await, self.setup.config.error_mode) {
            (Err(error), ErrorMode::Ignore) => {
                tracing::error!("going on without the profiler, as error_mode asks: {error}");
                Ok(())
            }
            (Err(error), ErrorMode::Propagate) => {
                // A receiver that did not start is not stopped, and the predecessor's last report is under way.
                self.setup.handover.finish().await;
                Err(error)
            }
            (Ok(()), _) => Ok(()),
        }
    }

    async fn stop(&self, why: Stop) {
        if why != Stop::Reload {
            self.end_profiler().await;
            self.setup.handover.finish().await;
        }
        self.setup.handover.disconnect().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_shows_in_the_gauge_and_the_health_until_the_thread_is_joined() {
        let (running, health) = (Meter::default(), Arc::new(Health::default()));
        assert!(supervise(&running, health.clone(), || assert_eq!(running.get(), 1)).is_none());
        let failure = supervise(&running, health.clone(), || panic!("on purpose"));
        assert_eq!((running.get(), health.is_good()), (0, false));
        drop(failure);
        assert!(health.is_good());
    }
}
