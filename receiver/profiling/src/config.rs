use std::collections::BTreeMap;
use std::time::Duration;

use profcol_config::{Ignored, Unsupported};
use profcol_pipeline::{Context, Invalid};
use serde::{Deserialize, Serialize};

/// The kernel's clock events tick no faster than this in practice, and the host would feel it.
const MAX_SAMPLES_PER_SECOND: u32 = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub(crate) samples_per_second: u32,
    pub(crate) reporter_interval: Duration,
    pub(crate) reporter_jitter: f64,
    pub(crate) probabilistic_threshold: u32,
    pub(crate) probabilistic_interval: Duration,
    pub(crate) send_error_frames: bool,
    pub(crate) send_idle_frames: bool,
    pub(crate) filter_min_process_age: Duration,
    pub(crate) include_env_vars: Vec<String>,
    pub(crate) no_kernel_version_check: bool,
    pub(crate) error_mode: ErrorMode,
    pub(crate) kernel_memory_mib: u32,
    pin_cpu_ids: String,
    pid_namespace_translation: bool,
    interpreters: BTreeMap<Runtime, Interpreter>,

    monitor_interval: Ignored,
    clock_sync_interval: Ignored,
    map_scale_factor: Ignored,
    frame_cache_size: Ignored,
    verbose_mode: Ignored,
    bpf_verifier_log_level: Ignored,
    bpf_fs_root: Ignored,
    max_grpc_retries: Ignored,
    max_rpc_msg_size: Ignored,

    off_cpu_threshold: Unsupported,
    obi_process_ctx: Unsupported,
    probes: Unsupported,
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
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Interpreter {
    disabled: Absent,
    labels: Option<Switch>,
    symbolization: Option<Switch>,
    skip_native_resume: Unsupported,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Switch {
    disabled: Absent,
}

/// The `disabled` key of something that profcol lacks, which can only be true.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(try_from = "bool", into = "bool")]
struct Absent;

impl TryFrom<bool> for Absent {
    type Error = &'static str;

    fn try_from(disabled: bool) -> Result<Self, Self::Error> {
        disabled.then_some(Self).ok_or("profcol shows only the native frames of this runtime; remove the key")
    }
}

impl From<Absent> for bool {
    fn from(_: Absent) -> Self {
        true
    }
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
            kernel_memory_mib: 48,
            pin_cpu_ids: String::new(),
            pid_namespace_translation: true,
            interpreters: BTreeMap::new(),
            monitor_interval: Ignored,
            clock_sync_interval: Ignored,
            map_scale_factor: Ignored,
            frame_cache_size: Ignored,
            verbose_mode: Ignored,
            bpf_verifier_log_level: Ignored,
            bpf_fs_root: Ignored,
            max_grpc_retries: Ignored,
            max_rpc_msg_size: Ignored,
            off_cpu_threshold: Unsupported,
            obi_process_ctx: Unsupported,
            probes: Unsupported,
        }
    }
}

impl Config {
    pub(crate) fn check(&self, context: &mut Context<'_>) -> Result<(), Invalid> {
        let seconds = |interval: Duration, range: std::ops::RangeInclusive<f64>| {
            range.contains(&interval.as_secs_f64())
        };
        for (key, holds, range) in [
            (
                "samples_per_second",
                (1..=MAX_SAMPLES_PER_SECOND).contains(&self.samples_per_second),
                "1 and 10000",
            ),
            ("reporter_interval", seconds(self.reporter_interval, 0.01..=86_400.0), "10ms and 24h"),
            ("reporter_jitter", (0.0..=1.0).contains(&self.reporter_jitter), "0 and 1"),
            ("probabilistic_threshold", (1..=100).contains(&self.probabilistic_threshold), "1 and 100"),
            ("probabilistic_interval", seconds(self.probabilistic_interval, 60.0..=300.0), "1m and 5m"),
            ("kernel_memory_mib", (1..=4096).contains(&self.kernel_memory_mib), "1 and 4096"),
        ] {
            Invalid::unless(holds, key, format!("must lie between {range}"))?;
        }
        self.pinned_cpus().map_err(|message| Invalid::new("pin_cpu_ids", message))?;
        if !self.pid_namespace_translation {
            let message = "is always on: profcol profiles the PID namespace it runs in, and numbers processes as that does";
            context.warn("pid_namespace_translation", message);
        }
        Ok(())
    }

    /// Nothing if every CPU is to be sampled.
    pub(crate) fn pinned_cpus(&self) -> Result<Option<Vec<u32>>, String> {
        Some(self.pin_cpu_ids.trim())
            .filter(|ids| !ids.is_empty())
            .map(profcol_ebpf::parse_cpu_list)
            .transpose()
    }
}
