//! What the host must offer, checked before anything is loaded.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::thread::CapabilitySet;

use crate::Error;

/// No kernel is built for more.
const MAX_CPUS: u32 = 8192;

pub(crate) fn check_capabilities() -> Result<(), Error> {
    let held = rustix::thread::capabilities(None).map_err(Error::during("read the capabilities"))?.effective;
    let needed = [(CapabilitySet::BPF, "CAP_BPF"), (CapabilitySet::PERFMON, "CAP_PERFMON")];
    let missing: Vec<_> =
        needed.iter().filter(|(set, _)| !held.contains(*set)).map(|(_, name)| *name).collect();
    if missing.is_empty() || held.contains(CapabilitySet::SYS_ADMIN) {
        return Ok(());
    }
    Err(Error::MissingCapabilities(missing.join(" and ")))
}

/// What goes missing for lack of each capability that profiling can do without.
pub fn missing_optional_capabilities() -> Vec<&'static str> {
    let held = rustix::thread::capabilities(None).map_or(CapabilitySet::all(), |sets| sets.effective);
    let optional = [
        (
            CapabilitySet::SYS_PTRACE,
            "without CAP_SYS_PTRACE, stacks of other users' processes are cut and unnamed",
        ),
        (
            CapabilitySet::DAC_READ_SEARCH | CapabilitySet::DAC_OVERRIDE,
            "without CAP_DAC_READ_SEARCH, other users' private files, service names and spans are not read",
        ),
        (
            CapabilitySet::CHECKPOINT_RESTORE | CapabilitySet::SYS_ADMIN,
            "without CAP_CHECKPOINT_RESTORE, stacks end at libraries that were deleted or replaced",
        ),
        (CapabilitySet::SYSLOG, "without CAP_SYSLOG, kernel frames may have no names"),
    ];
    optional.into_iter().filter(|(any, _)| !held.intersects(*any)).map(|(_, loss)| loss).collect()
}

/// What to do if this PID namespace has nothing but profcol, as in a sidecar that shares none.
pub fn lack_of_neighbours() -> Option<&'static str> {
    const INITS: [&str; 4] = ["tini\n", "dumb-init\n", "docker-init\n", "catatonit\n"];
    let name_of = |process: &std::path::Path| fs::read_to_string(process.join("comm")).ok();
    let own = name_of("/proc/self".as_ref())?;
    let entries = fs::read_dir("/proc").ok()?.flatten();
    let processes =
        entries.filter(|entry| entry.file_name().to_str().is_some_and(|it| it.parse::<u32>().is_ok()));
    let mut names = processes.filter_map(|entry| name_of(&entry.path()));
    names.all(|name| name == own || INITS.contains(&&*name)).then_some(
        "profcol is alone in its PID namespace, so it sees no application. Set `shareProcessNamespace: true` on \
         a sidecar's pod, `hostPID: true` on a DaemonSet, or `--pid=host` on a container",
    )
}

pub(crate) fn check_running_kernel() -> Result<(), Error> {
    let names = rustix::system::uname();
    let signature = fs::read_to_string("/proc/version_signature").unwrap_or_default();
    check_kernel(&names.release().to_string_lossy(), &names.version().to_string_lossy(), &signature)
}

/// Before Linux 6.1, a clock's program may use only hash maps that have all their entries from the start.
pub(crate) fn allows_growing_maps() -> bool {
    numbers(&rustix::system::uname().release().to_string_lossy()) >= Some((6, 1, 0))
}

/// Distributions backport them, so the version does not tell.
pub(crate) fn has_cookies() -> bool {
    use aya::sys::{BpfHelper, is_helper_supported};
    is_helper_supported(aya::programs::ProgramType::TracePoint, BpfHelper::BPF_FUNC_get_attach_cookie)
        .unwrap_or(true)
}

fn numbers(version: &str) -> Option<(u32, u32, u32)> {
    let mut parts = version.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse::<u32>().ok());
    Some((parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0)))
}

/// Debian and Ubuntu report patch level 0, and name the real one elsewhere.
fn check_kernel(release: &str, build: &str, ubuntu_signature: &str) -> Result<(), Error> {
    let debian = build.split_once("Debian ").and_then(|(_, version)| numbers(version));
    let ubuntu = ubuntu_signature.split_whitespace().nth(2).and_then(numbers);
    let Some(version) = debian.or(ubuntu).or_else(|| numbers(release)) else { return Ok(()) };
    let name = format!("{}.{}.{}", version.0, version.1, version.2);
    match version {
        _ if version < (5, 10, 0) => Err(Error::OldKernel(name)),
        (5, 19, _) | (6, 0 | 2, _) | (6, 1, ..36) | (6, 3, ..10) => Err(Error::FreezingKernel(name)),
        _ => Ok(()),
    }
}

/// The device, as the kernel numbers it inside, and the inode of our PID namespace.
pub(crate) fn pid_namespace() -> Result<(u64, u64), Error> {
    let status = fs::read_to_string("/proc/self/status").map_err(|_| Error::ForeignProc)?;
    let ids = status.lines().find_map(|line| line.strip_prefix("NStgid:"));
    if ids.is_some_and(|ids| ids.split_whitespace().count() != 1) {
        return Err(Error::ForeignProc);
    }
    let namespace = fs::metadata("/proc/self/ns/pid").map_err(Error::during("read /proc/self/ns/pid"))?;
    let (major, minor) = (rustix::fs::major(namespace.dev()), rustix::fs::minor(namespace.dev()));
    Ok((u64::from(major) << 20 | u64::from(minor), namespace.ino()))
}

pub fn online_cpus() -> Result<Vec<u32>, Error> {
    cpu_file("/sys/devices/system/cpu/online")
}

/// One more than the highest number that a CPU can have.
pub(crate) fn cpu_slots() -> Result<u32, Error> {
    Ok(cpu_file("/sys/devices/system/cpu/possible")?.last().map_or(1, |last| last + 1))
}

fn cpu_file(path: &str) -> Result<Vec<u32>, Error> {
    let failed = |cause| Error::Kernel { action: "list the CPUs", cause: format!("{path}: {cause}") };
    parse_cpu_list(&fs::read_to_string(path).map_err(|error| failed(error.to_string()))?).map_err(failed)
}

/// Reads a list such as `0-15,20`.
pub fn parse_cpu_list(text: &str) -> Result<Vec<u32>, String> {
    let mut cpus = std::collections::BTreeSet::new();
    for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (first.trim().parse::<u32>(), last.trim().parse::<u32>()) {
            (Ok(first), Ok(last)) if first <= last && last < MAX_CPUS => cpus.extend(first..=last),
            _ => return Err(format!("`{part}` is not a CPU below {MAX_CPUS} or a range such as 0-15")),
        }
    }
    Ok(cpus.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_judged_by_their_real_patch_level() {
        let verdict = |release, build, signature| match check_kernel(release, build, signature) {
            Ok(()) => "ok",
            Err(Error::OldKernel(_)) => "old",
            Err(_) => "freezes",
        };
        assert_eq!(verdict("5.4.0-150-generic", "", ""), "old");
        assert_eq!(verdict("5.10.0-32-amd64", "#1 SMP Debian 5.10.223-1 (2024-08-10)", ""), "ok");
        assert_eq!(verdict("6.1.0-9-amd64", "#1 SMP Debian 6.1.27-1 (2023-05-08)", ""), "freezes");
        assert_eq!(verdict("6.1.0-10-amd64", "#1 SMP Debian 6.1.38-1 (2023-07-14)", ""), "ok");
        assert_eq!(verdict("6.1.0-1020-oem", "", "Ubuntu 6.1.0-1020.20-oem 6.1.38"), "ok");
        assert_eq!(verdict("6.2.16", "", ""), "freezes");
        assert_eq!(verdict("6.3.10-arch1", "", ""), "ok");
    }

    #[test]
    fn cpu_lists() {
        assert_eq!(parse_cpu_list("4, 0-2\n"), Ok(vec![0, 1, 2, 4]));
        assert!(parse_cpu_list("3-1").is_err() && parse_cpu_list("0-4000000000").is_err());
    }
}
