use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use profcol_config::{Ignored, Optional, Unsupported};
use profcol_model::keys;
use profcol_pipeline::{Context, Invalid};
use profcol_profiler::{Budget, Follow, MIN_HEAP_MIB, Settings, cpu_trigger, off_cpu_trigger};
use serde::{Deserialize, Serialize};

use crate::events::{Asked, MAX_PROBES, Memory, Network, Probe};
use crate::targets::TargetKeys;

/// The kernel's clock events tick no faster than this in practice, and the host would feel it.
pub const MAX_SAMPLES_PER_SECOND: u32 = 10_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    samples_per_second: u32,
    reporter_interval: Duration,
    reporter_jitter: f64,
    probabilistic_threshold: u32,
    probabilistic_interval: Duration,
    off_cpu_threshold: f64,
    send_error_frames: bool,
    send_idle_frames: bool,
    filter_min_process_age: Duration,
    include_env_vars: Vec<String>,
    no_kernel_version_check: bool,
    pub(crate) error_mode: ErrorMode,
    memory_limit_mib: Option<u32>,
    kernel_memory_mib: Option<u32>,
    obi_process_ctx: bool,
    bpf_fs_root: PathBuf,
    include_labels: Vec<String>,
    pub(crate) targets: TargetKeys,
    thread_context: bool,
    sdk_spans: bool,
    pin_cpu_ids: String,
    pid_namespace_translation: bool,
    pid_namespace_translation_mode: Translation,
    interpreters: BTreeMap<Runtime, Interpreter>,
    /// The older way to choose interpreters.
    tracers: Option<Vec<String>>,
    probes: Vec<Probe>,
    memory: Optional<Memory>,
    network: Optional<Network>,

    monitor_interval: Ignored,
    clock_sync_interval: Ignored,
    map_scale_factor: Ignored,
    frame_cache_size: Ignored,
    verbose_mode: Ignored,
    bpf_verifier_log_level: Ignored,
    max_grpc_retries: Ignored,
    max_rpc_msg_size: Ignored,

    load_probe: Unsupported,
    probe_links: Unsupported,
    uprobe_links: Unsupported,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Translation {
    None,
    Auto,
    Exact,
    Recursive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ErrorMode {
    Propagate,
    Ignore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Runtime {
    Python,
    Perl,
    Php,
    Hotspot,
    Ruby,
    V8,
    Dotnet,
    Go,
    Beam,
    Luajit,
    Pypy,
    #[serde(rename = "thread_context")]
    ThreadContext,
}

impl Runtime {
    const LANGUAGES: [Self; 11] = [
        Self::Python,
        Self::Perl,
        Self::Php,
        Self::Hotspot,
        Self::Ruby,
        Self::V8,
        Self::Dotnet,
        Self::Go,
        Self::Beam,
        Self::Luajit,
        Self::Pypy,
    ];

    fn name(self) -> String {
        match self {
            Self::ThreadContext => "thread_context".to_owned(),
            _ => format!("{self:?}").to_lowercase(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Interpreter {
    disabled: Option<bool>,
    labels: Option<Switch>,
    symbolization: Option<Switch>,
    skip_native_resume: Unsupported,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Switch {
    disabled: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            samples_per_second: 19,
            reporter_interval: Duration::from_secs(5),
            reporter_jitter: 0.2,
            probabilistic_threshold: 100,
            probabilistic_interval: Duration::from_secs(60),
            send_error_frames: true,
            send_idle_frames: false,
            filter_min_process_age: Duration::ZERO,
            include_env_vars: Vec::new(),
            no_kernel_version_check: false,
            error_mode: ErrorMode::Propagate,
            memory_limit_mib: None,
            kernel_memory_mib: None,
            pin_cpu_ids: String::new(),
            pid_namespace_translation: true,
            interpreters: BTreeMap::new(),
            monitor_interval: Ignored,
            clock_sync_interval: Ignored,
            map_scale_factor: Ignored,
            frame_cache_size: Ignored,
            verbose_mode: Ignored,
            bpf_verifier_log_level: Ignored,
            bpf_fs_root: "/sys/fs/bpf/".into(),
            max_grpc_retries: Ignored,
            max_rpc_msg_size: Ignored,
            off_cpu_threshold: 0.0,
            obi_process_ctx: false,
            include_labels: Vec::new(),
            thread_context: true,
            sdk_spans: true,
            targets: TargetKeys::default(),
            pid_namespace_translation_mode: Translation::Auto,
            tracers: None,
            probes: Vec::new(),
            memory: Optional::default(),
            network: Optional::default(),
            load_probe: Unsupported,
            probe_links: Unsupported,
            uprobe_links: Unsupported,
        }
    }
}

impl Config {
    /// Checks the settings, and puts what upstream's other spellings say into the usual keys.
    pub(crate) fn resolved(&self, context: &mut Context<'_>) -> Result<(Self, Settings), Invalid> {
        let (mut config, mut events) = (self.clone(), Vec::new());
        let asked = Invalid::all(self.probes.iter().map(|probe| Asked::by(probe, context)));
        let checks = Invalid::all([self.check(context), config.apply_tracers()]);
        for asked in Invalid::both(checks, asked.map_err(|error| error.under("probes")))?.1 {
            match asked {
                Asked::Waits { threshold } => config.off_cpu_threshold = threshold,
                Asked::Event(event) => events.push(event),
            }
        }
        Invalid::unless(events.len() <= MAX_PROBES, "probes", format!("may list at most {MAX_PROBES}"))?;
        let mut settings = config.settings();
        self.memory
            .0
            .iter()
            .try_for_each(|it| it.add_to(&mut settings))
            .map_err(|error| error.under("memory"))?;
        self.network
            .0
            .iter()
            .try_for_each(|it| it.add_to(&mut settings))
            .map_err(|error| error.under("network"))?;
        events.into_iter().for_each(|event| settings.add_event(event));
        Ok((config, settings))
    }

    /// What `tracers` does not list is off. There `go` stands for Go's names, and `labels` for its labels.
    fn apply_tracers(&mut self) -> Result<(), Invalid> {
        let Some(listed) = &self.tracers else { return Ok(()) };
        let listed: Vec<_> = listed.iter().map(|name| name.to_lowercase()).collect();
        let languages = Runtime::LANGUAGES.map(Runtime::name);
        let known = || languages.iter().map(String::as_str).chain(["all", "native", "labels"]);
        for name in &listed {
            let advice = format!("unknown tracer `{name}`; {}", profcol_config::suggestion(name, known()));
            Invalid::unless(known().any(|it| it == name), "tracers", advice)?;
        }
        let is_off = |name: &str| !listed.iter().any(|it| it == name || it == "all");
        for runtime in Runtime::LANGUAGES {
            let (settings, off) = (self.interpreters.entry(runtime).or_default(), Switch { disabled: true });
            if runtime == Runtime::Go {
                settings.symbolization = is_off("go").then_some(off).or(settings.symbolization);
                settings.labels = is_off("labels").then_some(off).or(settings.labels);
            } else if is_off(&runtime.name()) {
                settings.disabled = Some(true);
            }
        }
        Ok(())
    }

    /// Those that upstream names by itself.
    pub(crate) fn frame_types_to_name(&self) -> Vec<&'static str> {
        let is_off =
            |go: &Interpreter| go.disabled == Some(true) || go.symbolization.is_some_and(|it| it.disabled);
        let names_go = !self.interpreters.get(&Runtime::Go).is_some_and(is_off);
        [keys::FRAME_KERNEL].into_iter().chain(names_go.then_some(keys::FRAME_GO)).collect()
    }

    fn check(&self, context: &mut Context<'_>) -> Result<(), Invalid> {
        let seconds = |interval: Duration, range: std::ops::RangeInclusive<f64>| {
            range.contains(&interval.as_secs_f64())
        };
        let ranges = [
            (
                "samples_per_second",
                (1..=MAX_SAMPLES_PER_SECOND).contains(&self.samples_per_second),
                "1 and 10000",
            ),
            ("reporter_interval", seconds(self.reporter_interval, 0.01..=86_400.0), "10ms and 24h"),
            ("reporter_jitter", (0.0..=1.0).contains(&self.reporter_jitter), "0 and 1"),
            (
                "off_cpu_threshold",
                self.off_cpu_threshold == 0.0 || (1e-6..=1.0).contains(&self.off_cpu_threshold),
                "0.000001 and 1, or be 0",
            ),
            ("probabilistic_threshold", (1..=100).contains(&self.probabilistic_threshold), "1 and 100"),
            ("probabilistic_interval", seconds(self.probabilistic_interval, 60.0..=300.0), "1m and 5m"),
            (
                "kernel_memory_mib",
                self.kernel_memory_mib.is_none_or(|mib| (1..=4096).contains(&mib)),
                "1 and 4096",
            ),
            (
                "memory_limit_mib",
                self.memory_limit_mib.is_none_or(|mib| (12..=16_384).contains(&mib)),
                "12 and 16384",
            ),
        ];
        Invalid::all(
            ranges
                .map(|(key, holds, range)| Invalid::unless(holds, key, format!("must lie between {range}"))),
        )?;
        Invalid::unless(
            self.memory_limit_mib
                .zip(self.kernel_memory_mib)
                .is_none_or(|(all, kernel)| kernel + MIN_HEAP_MIB <= all),
            "kernel_memory_mib",
            format!("must be at least {MIN_HEAP_MIB} below memory_limit_mib, of which it is a part"),
        )?;
        self.pinned_cpus().map_err(|message| Invalid::new("pin_cpu_ids", message))?;
        for (runtime, settings) in self.interpreters.iter().filter(|(runtime, _)| **runtime != Runtime::Go) {
            let key = |name| format!("interpreters.{}.{name}", runtime.name());
            Invalid::unless(settings.labels.is_none(), &key("labels"), "only Go has labels")?;
            Invalid::unless(settings.symbolization.is_none(), &key("symbolization"), "only Go has this key")?;
        }
        let is_distinct =
            |(position, name): (usize, &String)| !self.include_labels[..position].contains(name);
        let are_fit = self.include_labels.iter().all(|name| (1..64).contains(&name.len()))
            && self.include_labels.iter().enumerate().all(is_distinct);
        Invalid::unless(are_fit, "include_labels", "each name must have 1 to 63 bytes, and be listed once")?;
        let message = "has no effect: profcol always profiles its own PID namespace and those below, and numbers processes as its own does";
        if !self.pid_namespace_translation {
            context.warn("pid_namespace_translation", message);
        }
        if matches!(self.pid_namespace_translation_mode, Translation::None | Translation::Exact) {
            context.warn("pid_namespace_translation_mode", message);
        }
        Ok(())
    }

    fn settings(&self) -> Settings {
        let off_cpu = (self.off_cpu_threshold > 0.0).then(|| off_cpu_trigger(self.off_cpu_threshold));
        Settings {
            budget: Budget::new(
                self.memory_limit_mib,
                self.kernel_memory_mib,
                profcol_sys::memory::memory_limit(),
            ),
            triggers: [cpu_trigger(self.samples_per_second)].into_iter().chain(off_cpu).collect(),
            events: Vec::new(),
            memory: None,
            follow: Follow::Everything,
            cpus: self.pinned_cpus().unwrap_or_default(),
            min_process_age: self.filter_min_process_age,
            samples_idle: self.send_idle_frames,
            checks_kernel_version: !self.no_kernel_version_check,
            cross_check: false,
            recording_ring_bytes: None,
            report_interval: self.reporter_interval,
            report_jitter: self.reporter_jitter,
            duty_percent: self.probabilistic_threshold,
            duty_interval: self.probabilistic_interval,
            marks_incomplete: self.send_error_frames,
            exported_variables: self.include_env_vars.clone(),
            runtimes: profcol_runtime::Options {
                disabled: self.disabled_runtimes(),
                profiles_memory: false,
                ignores_sdks: !self.sdk_spans,
                labels: self.include_labels.clone(),
                obi_root: self.obi_process_ctx.then(|| self.bpf_fs_root.clone()),
            },
        }
    }

    fn disabled_runtimes(&self) -> Vec<String> {
        let is_off = |it: &Interpreter| {
            it.disabled == Some(true) || it.labels.as_ref().is_some_and(|labels| labels.disabled)
        };
        let disabled = self
            .interpreters
            .iter()
            .filter(|(_, settings)| is_off(settings))
            .map(|(runtime, _)| runtime.name());
        disabled.chain((!self.thread_context).then(|| Runtime::ThreadContext.name())).collect()
    }

    /// Nothing if every CPU is to be sampled.
    fn pinned_cpus(&self) -> Result<Option<Vec<u32>>, String> {
        Some(self.pin_cpu_ids.trim())
            .filter(|ids| !ids.is_empty())
            .map(profcol_ebpf::parse_cpu_list)
            .transpose()
    }
}
