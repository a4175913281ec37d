//! What `/proc` says about a process. Any process can end at any moment, so answers are optional.

mod address_space;
mod buffered;
mod cgroup;
mod maps;
mod open;
mod procfs;

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;

pub use address_space::{AddressSpace, Memory};
pub use buffered::Buffered;
pub use cgroup::Cgroup;
pub use maps::{CodeKind, CodeMapping};
pub use procfs::{Procfs, SystemProcfs};
use profcol_sys::Timestamp;
use rustix::process::Pid;

const MAX_ENVIRONMENT_BYTES: u64 = 2 << 20;

/// A process, by its number or by that of one of its threads. Once the main thread has ended, only the
/// others still show the address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task(pub u32);

impl Task {
    fn path(self, name: &str) -> String {
        format!("/proc/{}/{name}", self.0)
    }

    /// A process's memory can be backed by a mount that has stalled, or be locked while it waits for one.
    fn in_time<T: Send + 'static>(self, work: impl FnOnce() -> Option<T> + Send + 'static) -> Option<T> {
        profcol_sys::deadline::Source::Process(self.0).in_time(work)?
    }

    pub fn executable_path(self) -> Option<Vec<u8>> {
        let path = fs::read_link(self.path("exe")).ok()?.into_os_string().into_vec();
        Some(maps::without_deleted(&path).to_vec())
    }

    /// The last part of the path that it gave to exec. Programs rewrite their arguments, and leave that alone.
    pub fn started_as(self) -> Option<String> {
        const AT_EXECFN: u64 = 31;
        self.in_time(move || {
            let vector = fs::read(self.path("auxv")).ok()?;
            let words: Vec<_> = vector.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
            let [_, address] = words.as_chunks().0.iter().find(|[kind, _]| *kind == AT_EXECFN)?;
            let mut path = [0; 4096];
            File::open(self.path("mem")).ok()?.read_at(&mut path, *address).ok()?;
            let name = path.split(|byte| *byte == 0).next()?.rsplit(|byte| *byte == b'/').next()?;
            Some(String::from_utf8_lossy(name).into_owned())
        })
    }

    /// The fields of `stat` that follow the command's name, which can hold anything.
    fn stat(self) -> Option<Vec<String>> {
        let stat = fs::read(self.path("stat")).ok()?;
        let fields = stat.rsplit(|byte| *byte == b')').next()?;
        Some(String::from_utf8_lossy(fields).split_whitespace().map(str::to_owned).collect())
    }

    pub fn parent(self) -> Option<u32> {
        self.stat()?.get(1)?.parse().ok()
    }

    pub fn children(self) -> Vec<u32> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        all.filter(|pid| Task(*pid).parent() == Some(self.0)).collect()
    }

    /// The sizes of its program's code and data.
    pub fn program_sizes(self) -> Option<[u64; 2]> {
        const CODE: usize = 23;
        const DATA: usize = 42;
        let fields = self.stat()?;
        let number = |at: usize| fields.get(at)?.parse::<u64>().ok();
        let size = |start| number(start + 1)?.checked_sub(number(start)?);
        Some([size(CODE)?, size(DATA)?])
    }

    /// The size of all mappings, in pages. It is a cheap sign that they have changed.
    pub fn mapped_pages(self) -> Option<u64> {
        let sizes = fs::read_to_string(self.path("statm")).ok()?;
        sizes.split(' ').next()?.parse().ok().filter(|pages| *pages > 0)
    }

    /// Whether it is a copy of its parent that has not run a program of its own.
    pub fn is_plain_fork(self) -> bool {
        const FLAGS: usize = 6;
        const FORKED_WITHOUT_EXEC: u64 = 0x40;
        self.stat()
            .and_then(|fields| fields.get(FLAGS)?.parse::<u64>().ok())
            .is_none_or(|flags| flags & FORKED_WITHOUT_EXEC != 0)
    }

    pub fn start_time(self) -> Option<Timestamp> {
        const START_TICKS: usize = 19;
        self.stat()?
            .get(START_TICKS)?
            .parse::<u64>()
            .ok()?
            .checked_mul(1_000_000_000 / rustix::param::clock_ticks_per_second())
            .map(Timestamp)
    }

    /// A zombie does too. This is far cheaper than reading anything in `/proc`.
    pub fn exists(self) -> bool {
        let pid = self.0.try_into().ok().and_then(Pid::from_raw);
        pid.is_some_and(|pid| rustix::process::getpriority_process(Some(pid)) != Err(rustix::io::Errno::SRCH))
    }

    /// Whether any thread is left.
    pub fn is_running(self) -> bool {
        const THREAD_COUNT: usize = 17;
        self.exists()
            && self.stat().is_some_and(|fields| {
                fields.first().is_some_and(|state| state != "Z")
                    || fields.get(THREAD_COUNT).is_some_and(|count| count != "1")
            })
    }

    /// The numbers on one line of `status`.
    fn status(self, key: &str) -> Option<Vec<u32>> {
        let status = fs::read(self.path("status")).ok()?;
        let numbers =
            |line: &str| line.strip_prefix(key)?.split_whitespace().map(|it| it.parse().ok()).collect();
        String::from_utf8_lossy(&status).lines().find_map(numbers)
    }

    /// The process that this thread belongs to.
    pub fn process(self) -> Option<u32> {
        self.status("Tgid:")?.first().copied()
    }

    fn start_strings(self, name: &'static str) -> Vec<u8> {
        let read = move || {
            let mut bytes = Vec::new();
            File::open(self.path(name))
                .ok()?
                .take(MAX_ENVIRONMENT_BYTES)
                .read_to_end(&mut bytes)
                .ok()
                .map(|_| bytes)
        };
        self.in_time(read).unwrap_or_default()
    }

    pub fn arguments(self) -> Vec<String> {
        self.start_strings("cmdline")
            .split(|byte| *byte == 0)
            .map(|word| String::from_utf8_lossy(word).into_owned())
            .collect()
    }

    /// The variables among `names` that the process started with.
    pub fn environment(self, names: &[&str]) -> Vec<(String, String)> {
        let bytes = self.start_strings("environ");
        let value_of = |name: &&str| {
            let mut entries = bytes.split(|byte| *byte == 0);
            let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
            Some(((*name).to_owned(), String::from_utf8_lossy(value).into_owned()))
        };
        names.iter().filter_map(value_of).collect()
    }
}

/// The vDSO, which the kernel gives to every 64-bit process alike.
pub fn vdso_image() -> Option<Vec<u8>> {
    let mappings = Task(std::process::id()).code_mappings()?;
    let vdso = mappings.iter().find(|mapping| mapping.kind() == CodeKind::Vdso)?;
    let mut image = vec![0; (vdso.end.0 - vdso.start.0) as usize];
    File::open("/proc/self/mem").and_then(|memory| memory.read_exact_at(&mut image, vdso.start.0)).ok()?;
    Some(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_is_described_until_it_has_ended() {
        let mut command = std::process::Command::new("sh");
        command.args(["-c", "echo; read line"]).env("WANTED", "a=b").env("WANTED_NOT", "x");
        let mut child =
            command.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped()).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let task = Task(child.id());
        assert_eq!(task.parent(), Some(std::process::id()));
        assert_eq!(task.environment(&["WANTED", "UNSET"]), [("WANTED".into(), "a=b".into())]);
        assert!(
            task.is_running() && task.program_sizes().unwrap().iter().all(|size| (1..8 << 20).contains(size))
        );
        child.wait().unwrap();
        assert!(!task.is_running());
    }

    #[test]
    fn a_process_without_a_group_exists() {
        // Outside a container these are init and a kernel thread.
        assert!(Task(1).exists() && Task(2).exists() == fs::exists("/proc/2").unwrap());
    }

    #[test]
    fn the_vdso_is_an_elf_file() {
        assert!(vdso_image().unwrap().starts_with(b"\x7fELF"));
    }
}
