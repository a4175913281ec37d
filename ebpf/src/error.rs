use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "profiling needs the capabilities CAP_BPF and CAP_PERFMON, and this process lacks {0}. \
         Run it as root (sudo), or grant them to the container"
    )]
    MissingCapabilities(String),
    #[error(
        "the kernel refused to {action} ({cause}) although the capabilities are there. Under seccomp, allow the \
         `bpf` and `perf_event_open` system calls, which CRI-O's older default profile does not. Under SELinux, run \
         with the type `spc_t`. On Linux 5.10, raise `ulimit -l`. A user namespace or kernel lockdown forbids profiling"
    )]
    Refused { action: &'static str, cause: io::Error },
    #[error(
        "there is no locked memory left for the buffers of perf events. All containers of a user share \
         kernel.perf_event_mlock_kb, and past that each has its `ulimit -l`. Add CAP_IPC_LOCK, or raise either limit"
    )]
    NoLockedMemory,
    #[error("CPU {0} came online after the start, and the memory budget had no room for it; restart profcol")]
    UnplannedCpu(u32),
    #[error(
        "kernel.perf_event_paranoid is {0}, at which only CAP_SYS_ADMIN may open perf events. Run \
         `sysctl kernel.perf_event_paranoid=2` on the host, or add CAP_SYS_ADMIN"
    )]
    Paranoid(u8),
    #[error(
        "the kernel has no BTF ({0}: /sys/kernel/btf/vmlinux). Use a kernel built with \
         CONFIG_DEBUG_INFO_BTF=y, and have /sys mounted"
    )]
    NoBtf(String),
    #[error(
        "Linux {0} is too old: profiling needs 5.10 or later. `no_kernel_version_check: true` tries anyway"
    )]
    OldKernel(String),
    #[error(
        "on Linux {0}, reading a process's memory from BPF can freeze the host. Upgrade to 6.1.36, 6.3.10 or \
         later, or set `no_kernel_version_check: true` if this kernel has the fix (commit d319f344561d)"
    )]
    FreezingKernel(String),
    #[error(
        "/proc belongs to another PID namespace, so its numbers would name other processes. Mount a new one, \
         as `unshare --mount-proc` does"
    )]
    ForeignProc,
    #[error(
        "{budget_mib} MiB of kernel memory is too little for {cpus} CPUs: raise `kernel_memory_mib` to {needed_mib}"
    )]
    BudgetTooSmall { budget_mib: u64, cpus: u32, needed_mib: u64 },
    #[error("`obi_process_ctx` needs the BPF file system that OBI uses, mounted at `bpf_fs_root`")]
    NoBpfFileSystem,
    #[error("memory, network and other events need Linux 5.15 or later")]
    NoCookies,
    #[error("this kernel was built without {0}s")]
    NoSuchProbes(&'static str),
    #[error(
        "this machine has no such counter. Most virtual machines have only software events, such as `major-faults`"
    )]
    NoCounter,
    #[error("the kernel has no function `{0}` that can be probed; /proc/kallsyms lists its functions")]
    NoKernelFunction(String),
    #[error("the kernel refused a uprobe, for which newer ones ask for CAP_SYS_ADMIN")]
    UprobeRefused,
    #[error("{0} places are probed, which is the limit")]
    TooManyProbes(usize),
    #[error("cannot {action}: {cause}")]
    Kernel { action: &'static str, cause: String },
}

impl Error {
    pub(crate) fn opening_events(error: impl std::error::Error + 'static) -> Self {
        let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid")
            .ok()
            .and_then(|text| text.trim().parse().ok());
        match (Self::during("open a perf event")(error), level) {
            (Self::Refused { .. }, Some(level @ 3..)) => Self::Paranoid(level),
            (other, _) => other,
        }
    }

    /// Wraps a failure, telling a refusal from a fault.
    pub(crate) fn during<E: std::error::Error + 'static>(action: &'static str) -> impl Fn(E) -> Self {
        move |error| {
            let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            let mut causes: Vec<String> = Vec::new();
            for cause in chain {
                let code = cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
                // The verifier rejects a program with EACCES.
                let rejected = causes.iter().any(|text| text.contains("processed "));
                if let (Some(code @ (libc::EPERM | libc::EACCES)), false) = (code, rejected) {
                    return Self::Refused { action, cause: io::Error::from_raw_os_error(code) };
                }
                causes.push(last_lines(&cause.to_string()));
            }
            Self::Kernel { action, cause: causes.join(": ") }
        }
    }
}

/// A verifier log can be megabytes long, and ends with the reason. Newer kernels add a line for each function.
fn last_lines(text: &str) -> String {
    let lines: Vec<_> = text.lines().filter(|line| !line.starts_with("subprog ")).collect();
    lines[lines.len().saturating_sub(6)..].join("; ")
}
