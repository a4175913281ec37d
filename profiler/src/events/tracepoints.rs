//! The kernel's tracepoints, as tracefs describes them.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use profcol_abi::{Action, Argument, EVENT_WORDS};
use profcol_ebpf::{Place, Probe};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};

/// BPF is not shown the fields that all tracepoints have.
const COMMON_BYTES: u32 = 8;

pub(super) struct Tracepoint {
    id: u64,
    /// Those that are numbers.
    fields: Vec<(String, Argument)>,
}

/// A container seldom has tracefs. The mount that is made then is attached nowhere, and goes with its descriptor.
fn directory_of_events() -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    rustix::fs::open("/sys/kernel/tracing/events", flags, Mode::empty()).or_else(|_| {
        let context = rustix::mount::fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        rustix::mount::fsconfig_create(&context)?;
        let root = rustix::mount::fsmount(
            &context,
            FsMountFlags::FSMOUNT_CLOEXEC,
            MountAttrFlags::MOUNT_ATTR_RDONLY,
        )?;
        rustix::fs::openat(root, "events", flags, Mode::empty())
    })
}

fn format_of(name: &str) -> Result<Option<String>, String> {
    let events = directory_of_events().map_err(|error| {
        format!("tracefs cannot be had ({error}); mount it at /sys/kernel/tracing, or add CAP_SYS_ADMIN")
    })?;
    let (path, flags) = (format!("{}/format", name.replacen(':', "/", 1)), OFlags::RDONLY | OFlags::CLOEXEC);
    let file = rustix::fs::openat2(events, path, flags, Mode::empty(), ResolveFlags::BENEATH)
        .map_err(io::Error::from);
    match file.and_then(|file| io::read_to_string(File::from(file))) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(|error| format!("its format cannot be read: {error}")),
    }
}

pub(super) fn exists(name: &str) -> Result<bool, String> {
    format_of(name).map(|format| format.is_some())
}

/// From a line such as `field:int ret; offset:20; size:4; signed:1;`.
fn parse_field(line: &str) -> Option<(String, Argument)> {
    let mut parts = line.split(';').filter_map(|part| Some(part.split_once(':')?.1));
    let declaration = parts.next().filter(|it| !it.contains('['))?;
    let mut number = || parts.next()?.parse::<u32>().ok();
    let (offset, bytes, is_signed) = (number()?, number()?, number()? != 0);
    let name = declaration.rsplit([' ', '*']).next()?.to_owned();
    (offset >= COMMON_BYTES && [1, 2, 4, 8].contains(&bytes))
        .then(|| (name, Argument::in_context(offset).sized(bytes as u8, is_signed)))
}

impl Tracepoint {
    pub fn find(name: &str) -> Result<Self, String> {
        let format = format_of(name)?.unwrap_or_default();
        let id = format.lines().find_map(|line| line.strip_prefix("ID: ")?.parse().ok());
        let id =
            id.ok_or(format!("the kernel has no tracepoint `{name}`; `perf list tracepoint` shows them"))?;
        Ok(Self { id, fields: format.lines().filter_map(parse_field).collect() })
    }

    pub fn field(&self, name: &str) -> Result<Argument, String> {
        let names = || self.fields.iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(", ");
        let found = self.fields.iter().find_map(|(known, argument)| (known == name).then_some(*argument));
        found.ok_or_else(|| format!("`{name}` is not one of its numbers: {}", names()))
    }

    pub fn probe(&self, action: Action, arguments: [Argument; EVENT_WORDS]) -> Probe {
        Probe { place: Place::Tracepoint { id: self.id }, action, arguments }
    }
}
