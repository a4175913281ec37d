//! Attaches the programs of events to counters, tracepoints and functions.

use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, io};

use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData};
use aya::programs::{KProbe, PerfEvent, RawTracePoint, TracePoint};
use perf_event_open_sys::bindings::{PERF_TYPE_TRACEPOINT, perf_event_attr};
use profcol_abi::{Action, Argument, EVENT_WORDS, ListLayout, MAX_SITES, Site};

use crate::sampler::{program, take_map};
use crate::sys::{self, Plain};
use crate::{Error, Measure, Source, TriggerId};

/// On each CPU. A uprobe's hit takes up to 2 µs, and any other's 0.1 µs, so either is 5% of the time.
const USER_HITS_PER_SECOND: u32 = 25_000;
const KERNEL_HITS_PER_SECOND: u32 = 500_000;

#[derive(Clone, Debug)]
pub enum Place {
    /// With `perf_event_attr`'s type and config. It fires once in each period.
    Counter {
        kind: u32,
        config: u64,
        period: u64,
    },
    Tracepoint {
        id: u64,
    },
    Kernel {
        symbol: String,
        is_return: bool,
    },
    User {
        path: String,
        offset: u64,
        semaphore: u64,
        is_return: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Probe {
    pub place: Place,
    pub action: Action,
    pub arguments: [Argument; EVENT_WORDS],
}

type FreeSites = Arc<Mutex<Vec<u16>>>;

/// The kernel takes the probes away with their descriptors, however this process ends.
pub struct Attachment {
    links: Vec<OwnedFd>,
    sites: Vec<u16>,
    free_sites: FreeSites,
}

impl Attachment {
    pub fn has_site(&self, site: u16) -> bool {
        self.sites.contains(&site)
    }
}

/// Closing a link waits for every CPU, for tens of milliseconds in which the ring would fill.
impl Drop for Attachment {
    fn drop(&mut self) {
        let (links, sites) = (std::mem::take(&mut self.links), std::mem::take(&mut self.sites));
        let free_sites = self.free_sites.clone();
        let _ = std::thread::Builder::new().name("detach".into()).spawn(move || {
            drop(links);
            free_sites.lock().unwrap_or_else(PoisonError::into_inner).extend(sites);
        });
    }
}

pub(crate) struct Probes {
    sites: Array<MapData, Plain<Site>>,
    on_duty: Array<MapData, u64>,
    lists: HashMap<MapData, u32, Plain<ListLayout>>,
    free_sites: FreeSites,
    only_pid: Option<u32>,
}

/// The number under which the kernel offers one kind of probe to `perf_event_open`.
fn source_of(kind: &'static str) -> Result<u32, Error> {
    let text = fs::read_to_string(format!("/sys/bus/event_source/devices/{kind}/type"));
    text.ok().and_then(|text| text.trim().parse().ok()).ok_or(Error::NoSuchProbes(kind))
}

/// Each is verified when it is first needed.
pub(crate) fn load_program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<BorrowedFd<'a>, Error> {
    if ebpf.program(name).is_some_and(|it| it.fd().is_err()) {
        let loaded = match name {
            "on_counter" => program::<PerfEvent>(ebpf, name).load(),
            "on_tracepoint" => program::<TracePoint>(ebpf, name).load(),
            _ => program::<KProbe>(ebpf, name).load(),
        };
        loaded.map_err(Error::during("load the BPF program for events"))?;
    }
    let loaded = ebpf.program(name).expect("the object that we built has this program").fd();
    Ok(loaded.map_err(Error::during("load the BPF program for events"))?.as_fd())
}

pub(crate) fn watch_endings(ebpf: &mut Ebpf) -> Result<(), Error> {
    for (name, tracepoint) in [("on_signal", "signal_deliver"), ("on_exit", "sched_process_exit")] {
        let program = program::<RawTracePoint>(ebpf, name);
        program.load().map_err(Error::during("load the BPF program for processes that end"))?;
        program
            .attach(tracepoint)
            .map_err(Error::during("attach to the tracepoints of processes that end"))?;
    }
    Ok(())
}

impl Place {
    fn program(&self) -> &'static str {
        match self {
            Self::Counter { .. } => "on_counter",
            Self::Tracepoint { .. } => "on_tracepoint",
            Self::Kernel { .. } | Self::User { .. } => "on_probe",
        }
    }

    /// A counter needs an event on each CPU. A probe's program runs on all, wherever its event is.
    fn open(&self, only_pid: Option<u32>, cpus: &[u32]) -> Result<Vec<OwnedFd>, Error> {
        let (mut attributes, mut name, mut pid) = (perf_event_attr::default(), "", None);
        match self {
            Self::Counter { kind, config, period } => {
                (attributes.type_, attributes.config) = (*kind, *config);
                attributes.__bindgen_anon_1.sample_period = *period;
            }
            Self::Tracepoint { id } => (attributes.type_, attributes.config) = (PERF_TYPE_TRACEPOINT, *id),
            Self::Kernel { symbol, is_return } => {
                (attributes.type_, attributes.config, name) =
                    (source_of("kprobe")?, (*is_return).into(), symbol);
            }
            Self::User { path, offset, semaphore, is_return } => {
                (attributes.type_, attributes.config) =
                    (source_of("uprobe")?, semaphore << 32 | u64::from(*is_return));
                (attributes.__bindgen_anon_4.config2, name, pid) = (*offset, path, only_pid);
            }
        }
        let name = CString::new(name).map_err(Error::during("name a probe"))?;
        if !name.is_empty() {
            attributes.__bindgen_anon_3.config1 = name.as_ptr() as u64;
        }
        let count = if matches!(self, Self::Counter { .. }) { cpus.len() } else { 1 };
        let open = |cpu: &u32| sys::open_event(attributes, pid, pid.is_none().then_some(*cpu));
        cpus.iter().take(count).map(open).collect::<io::Result<_>>().map_err(|error| self.explain(error))
    }

    fn explain(&self, error: io::Error) -> Error {
        use libc::{EACCES, EADDRNOTAVAIL, EINVAL, ENODEV, ENOENT, EOPNOTSUPP, EPERM};
        match (self, error.raw_os_error().unwrap_or(0)) {
            (Self::Counter { .. }, ENOENT | ENODEV | EOPNOTSUPP | EINVAL) => Error::NoCounter,
            (Self::Kernel { symbol, .. }, ENOENT | EINVAL | EADDRNOTAVAIL) => {
                Error::NoKernelFunction(symbol.clone())
            }
            (Self::User { .. }, EACCES | EPERM) => Error::UprobeRefused,
            _ => Error::opening_events(error),
        }
    }
}

impl Probes {
    pub fn new(ebpf: &mut Ebpf, only_pid: Option<u32>) -> Result<Self, Error> {
        Ok(Self {
            sites: take_map(ebpf, "sites")?,
            on_duty: take_map(ebpf, "on_duty")?,
            lists: take_map(ebpf, "lists")?,
            free_sites: Arc::new(Mutex::new((0..MAX_SITES as u16).rev().collect())),
            only_pid,
        })
    }

    pub fn set_on_duty(&mut self, is_on_duty: bool) -> Result<(), Error> {
        self.on_duty.set(0, u64::from(is_on_duty), 0).map_err(Error::during("start or stop the probes"))
    }

    /// A process for which there is no room goes without the last copy.
    pub fn copy_at_the_end(&mut self, pid: u32, list: Option<ListLayout>) {
        let _ = match list {
            Some(list) => self.lists.insert(pid, Plain(list), 0),
            None => self.lists.remove(&pid),
        };
    }

    pub fn attach(
        &mut self,
        ebpf: &mut Ebpf,
        (TriggerId(trigger), source): (TriggerId, Source),
        probes: &[Probe],
        cpus: &[u32],
    ) -> Result<Attachment, Error> {
        let Source::Events { period, samples_per_second, measure } = source else {
            unreachable!("only events have probes")
        };
        // A JVM that does nothing but allocate passes the usual limit, and a recording of it should not be empty.
        let hits_per_sample = if measure == Measure::Allocation { 10 } else { 1 };
        let mut attachment =
            Attachment { links: Vec::new(), sites: Vec::new(), free_sites: self.free_sites.clone() };
        for Probe { place, action, arguments } in probes {
            let is_in_user_space = matches!(place, Place::User { .. });
            let hits = if is_in_user_space { USER_HITS_PER_SECOND } else { KERNEL_HITS_PER_SECOND };
            let site = Site {
                arguments: *arguments,
                period,
                samples_per_second,
                hits_per_second: hits.max(samples_per_second.saturating_mul(hits_per_sample)),
                trigger: trigger.into(),
                action: *action as u16,
                is_in_user_space: is_in_user_space.into(),
            };
            let free = self.free_sites.lock().unwrap_or_else(PoisonError::into_inner).pop();
            let number = free.ok_or(Error::TooManyProbes(MAX_SITES))?;
            attachment.sites.push(number);
            self.sites.set(number.into(), Plain(site), 0).map_err(Error::during("describe a probe"))?;
            let program = load_program(ebpf, place.program())?;
            for event in place.open(self.only_pid, cpus)? {
                let link = sys::link_to_event(program, event.as_fd(), number.into());
                attachment.links.push(link.map_err(Error::during("attach a probe"))?);
            }
        }
        Ok(attachment)
    }
}
