//! The kernel's own account of forks, execs, exits and executable mappings, in order of time.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use perf_event_open_sys::bindings as perf;
use profcol_sys::{Clock, FileOffset, ProcessAddress, SystemClock, Timestamp, page_size};

use crate::Error;
use crate::sys::PerfBuffer;

/// A mapping with the longest path.
const LONGEST_RECORD: usize = 4096 + 96;
const SMALLEST_BUFFER: usize = 8 << 10;

pub(crate) fn buffer_bytes(cpus: u32) -> usize {
    if cpus <= 32 { 128 << 10 } else { 32 << 10 }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub time: Timestamp,
    pub pid: u32,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Forked {
        parent: u32,
    },
    Exec {
        /// The last part of the path, unless it is too long for a task's name.
        name: Option<String>,
    },
    Mapped(Mapped),
    /// The main thread ended. Others may go on.
    Exited,
    /// A BPF program has been loaded, or without a name unloaded. It belongs to no process.
    KernelSymbol {
        start: u64,
        end: u64,
        name: Option<String>,
    },
    /// Events of any process may be missing from now until then.
    Lost {
        until: Timestamp,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapped {
    pub start: ProcessAddress,
    pub end: ProcessAddress,
    pub offset: FileOffset,
    pub device: (u32, u32),
    pub inode: u64,
    pub path: Vec<u8>,
}

pub trait Events {
    /// Queues what has happened so far.
    fn read(&mut self);

    /// The next event that happened no later than `time`.
    fn next_until(&mut self, time: Timestamp) -> Option<Event>;

    /// The events that have been read and not yet handed out.
    fn upcoming(&self) -> &VecDeque<Event>;
}

#[derive(Default)]
pub struct Sideband {
    buffers: Vec<(u32, PerfBuffer)>,
    buffer_bytes: usize,
    queue: VecDeque<Event>,
    read_at: Timestamp,
    /// When it was last known that every CPU had its buffer.
    checked_at: Timestamp,
    scratch: Vec<u8>,
}

impl Sideband {
    /// Listens on exactly these CPUs from now on.
    pub fn listen_on(&mut self, cpus: &[u32]) -> Result<(), Error> {
        if self.buffer_bytes != 0 {
            return self.open(cpus, true);
        }
        self.buffer_bytes = buffer_bytes(cpus.len() as u32).max(page_size());
        // Other profilers of this user may have taken the locked memory. Smaller buffers only overflow sooner.
        loop {
            match self.open(cpus, false) {
                Err(Error::NoLockedMemory) if self.buffer_bytes > SMALLEST_BUFFER.max(page_size()) => {
                    self.buffers.clear();
                    self.buffer_bytes /= 2;
                }
                result => return result,
            }
        }
    }

    /// Closes the buffers of CPUs that have been offline, and gives those CPUs. All their perf events are dead.
    pub fn close_dead(&mut self) -> Vec<u32> {
        self.read();
        self.buffers.extract_if(.., |(_, buffer)| !buffer.is_alive()).map(|(cpu, _)| cpu).collect()
    }

    /// A software event that counts nothing, with a time on each record.
    fn attributes(&self) -> perf::perf_event_attr {
        let mut attributes = perf::perf_event_attr {
            type_: perf::PERF_TYPE_SOFTWARE,
            config: perf::PERF_COUNT_SW_DUMMY.into(),
            sample_type: perf::PERF_SAMPLE_TIME.into(),
            read_format: perf::PERF_FORMAT_TOTAL_TIME_ENABLED.into(),
            clockid: libc::CLOCK_MONOTONIC,
            ..Default::default()
        };
        attributes.__bindgen_anon_2.wakeup_watermark = self.buffer_bytes as u32 / 4;
        type Attributes = perf::perf_event_attr;
        for set in [
            Attributes::set_mmap,
            Attributes::set_mmap2,
            Attributes::set_comm,
            Attributes::set_comm_exec,
            Attributes::set_task,
            Attributes::set_ksymbol,
            Attributes::set_watermark,
            Attributes::set_sample_id_all,
            Attributes::set_use_clockid,
        ] {
            set(&mut attributes, 1);
        }
        attributes
    }

    fn open(&mut self, cpus: &[u32], is_late: bool) -> Result<(), Error> {
        self.read();
        self.buffers.retain(|(cpu, _)| cpus.contains(cpu));
        for &cpu in cpus {
            if self.buffers.iter().all(|(open, _)| *open != cpu) {
                self.buffers.push((cpu, PerfBuffer::open(self.attributes(), cpu, self.buffer_bytes)?));
                if is_late {
                    let change = Change::Lost { until: SystemClock.now() };
                    self.queue.push_front(Event { time: self.checked_at, pid: 0, change });
                }
            }
        }
        self.checked_at = self.read_at;
        Ok(())
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.buffers.iter().map(|(_, buffer)| buffer.as_fd())
    }
}

impl Events for Sideband {
    fn read(&mut self) {
        self.read_at = SystemClock.now();
        let queued = self.queue.len();
        for (_, buffer) in &mut self.buffers {
            buffer.take(&mut self.scratch);
            let taken_at =
                (self.scratch.len() + LONGEST_RECORD > self.buffer_bytes).then(|| SystemClock.now());
            let time = parse_records(&self.scratch, &mut self.queue);
            // The kernel reports a loss only with the next record that fits, which may be much later.
            self.queue.extend(taken_at.map(|until| Event { time, pid: 0, change: Change::Lost { until } }));
        }
        if self.queue.len() > queued {
            self.queue.make_contiguous().sort_by_key(|event| event.time);
        }
    }

    fn next_until(&mut self, time: Timestamp) -> Option<Event> {
        if time >= self.read_at {
            self.read();
        }
        self.queue.pop_front_if(|event| event.time <= time)
    }

    fn upcoming(&self) -> &VecDeque<Event> {
        &self.queue
    }
}

/// Gives the time of the last record.
fn parse_records(mut bytes: &[u8], events: &mut VecDeque<Event>) -> Timestamp {
    let mut time = Timestamp::default();
    while let Some(size) = field(bytes, 6).map(u16::from_le_bytes).filter(|size| *size >= 16)
        && let Some((record, rest)) = bytes.split_at_checked(size.into())
    {
        time = field(record, record.len() - 8).map(u64::from_le_bytes).map_or(time, Timestamp);
        // A process outside our PID namespace has the number 0.
        let event = parse_record(record)
            .filter(|(pid, change)| *pid != 0 || matches!(change, Change::KernelSymbol { .. }));
        events.extend(event.map(|(pid, change)| Event { time, pid, change }));
        bytes = rest;
    }
    time
}

fn field<const N: usize>(record: &[u8], offset: usize) -> Option<[u8; N]> {
    record.get(offset..)?.first_chunk().copied()
}

fn parse_record(record: &[u8]) -> Option<(u32, Change)> {
    let half = |offset| field(record, offset).map(u32::from_le_bytes);
    let word = |offset| field(record, offset).map(u64::from_le_bytes);
    let flags_at = |offset| field(record, offset).map(u16::from_le_bytes).map(u32::from);
    let pid = half(8)?;
    let change = match half(0)? {
        perf::PERF_RECORD_FORK if half(16)? == pid => Change::Forked { parent: half(12)? },
        perf::PERF_RECORD_EXIT if half(16)? == pid => Change::Exited,
        perf::PERF_RECORD_COMM if flags_at(4)? & perf::PERF_RECORD_MISC_COMM_EXEC != 0 => {
            let name = record.get(16..)?.split(|byte| *byte == 0).next().filter(|name| name.len() < 15);
            Change::Exec { name: name.map(|name| String::from_utf8_lossy(name).into_owned()) }
        }
        perf::PERF_RECORD_MMAP2 if pid != 0 => Change::Mapped(Mapped {
            start: ProcessAddress(word(16)?),
            end: ProcessAddress(word(16)?.checked_add(word(24)?)?),
            offset: FileOffset(word(32)?),
            device: (half(40)?, half(44)?),
            inode: word(48)?,
            path: record.get(72..)?.split(|byte| *byte == 0).next()?.to_vec(),
        }),
        perf::PERF_RECORD_KSYMBOL => {
            let (start, is_gone) =
                (word(8)?, flags_at(22)? & perf::PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER != 0);
            let name =
                String::from_utf8_lossy(record.get(24..)?.split(|byte| *byte == 0).next()?).into_owned();
            return Some((
                0,
                Change::KernelSymbol {
                    start,
                    end: start.checked_add(half(16)?.into())?,
                    name: (!is_gone).then_some(name),
                },
            ));
        }
        _ => return None,
    };
    Some((pid, change))
}
