//! The system calls that no library of ours wraps.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;
use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, perf_event_attr, perf_event_mmap_page};
use profcol_sys::page_size;
use rustix::mm::{MapFlags, ProtFlags};

use crate::Error;

/// Lets aya copy any plain value to and from a map.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Plain<T>(pub T);

// SAFETY: bytemuck's `Pod` promises all that aya's does.
unsafe impl<T: Pod> aya::Pod for Plain<T> {}

fn owned_fd(result: libc::c_long) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the kernel just opened this descriptor, and nothing else holds it.
    Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
}

/// Without a `pid` it is for every process, and without a `cpu` for every CPU.
pub(crate) fn open_event(
    mut attributes: perf_event_attr,
    pid: Option<u32>,
    cpu: Option<u32>,
) -> io::Result<OwnedFd> {
    attributes.size = size_of::<perf_event_attr>() as u32;
    let [pid, cpu] = [pid, cpu].map(|number| number.map_or(-1, |number| number as i32));
    // SAFETY: the kernel reads `attributes.size` bytes, checks any pointer among them, and keeps none.
    let result = unsafe {
        perf_event_open_sys::perf_event_open(&mut attributes, pid, cpu, -1, PERF_FLAG_FD_CLOEXEC.into())
    };
    owned_fd(result.into())
}

/// The link keeps the event open. aya gives cookies to uprobes alone, and knows no semaphores.
pub(crate) fn link_to_event(
    program: BorrowedFd<'_>,
    event: BorrowedFd<'_>,
    cookie: u32,
) -> io::Result<OwnedFd> {
    const LINK_CREATE: libc::c_int = 28;
    const PERF_EVENT: u32 = 41;
    let request = [program.as_raw_fd() as u32, event.as_raw_fd() as u32, PERF_EVENT, 0, cookie, 0];
    // SAFETY: the kernel reads the request, whose size it is given.
    owned_fd(unsafe { libc::syscall(libc::SYS_bpf, LINK_CREATE, request.as_ptr(), size_of_val(&request)) })
}

/// The length of each function of the loaded BPF programs, by its address. Listing them needs `CAP_SYS_ADMIN`.
pub fn bpf_function_lengths() -> foldhash::HashMap<u64, u32> {
    const GET_INFO: libc::c_int = 15;
    const MAX_FUNCTIONS: usize = 256;
    let mut all = foldhash::HashMap::default();
    for program in aya::programs::loaded_programs().map_while(Result::ok).filter_map(|it| it.fd().ok()) {
        let (mut starts, mut lengths) = ([0u64; MAX_FUNCTIONS], [0u32; MAX_FUNCTIONS]);
        // `bpf_prog_info`, up to the counts and the addresses of these two lists.
        let mut info = [0u64; 16];
        info[13] = (MAX_FUNCTIONS as u64) << 32 | MAX_FUNCTIONS as u64;
        (info[14], info[15]) = (starts.as_mut_ptr() as u64, lengths.as_mut_ptr() as u64);
        let mut request = [
            (size_of_val(&info) as u64) << 32 | program.as_fd().as_raw_fd() as u64,
            info.as_mut_ptr() as u64,
        ];
        // SAFETY: the kernel writes only within the three arrays, whose sizes it is given.
        if unsafe { libc::syscall(libc::SYS_bpf, GET_INFO, request.as_mut_ptr(), size_of_val(&request)) } == 0
        {
            all.extend(starts.into_iter().zip(lengths).filter(|(start, _)| *start != 0));
        }
    }
    all
}

struct SharedMemory {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to this value alone, and to no thread.
unsafe impl Send for SharedMemory {}

impl SharedMemory {
    fn map(fd: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing existing is replaced.
        let start = unsafe { rustix::mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, fd, 0)? };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and every reference into it borrowed `self`.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// A perf event on one CPU, with the buffer that the kernel writes its records to.
pub(crate) struct PerfBuffer {
    memory: SharedMemory,
    fd: OwnedFd,
}

impl PerfBuffer {
    const HEAD: usize = std::mem::offset_of!(perf_event_mmap_page, data_head);
    const TAIL: usize = std::mem::offset_of!(perf_event_mmap_page, data_tail);

    /// `bytes` is a power of two, and at least a page.
    pub fn open(attributes: perf_event_attr, cpu: u32, bytes: usize) -> Result<Self, Error> {
        let fd = open_event(attributes, None, Some(cpu)).map_err(Error::opening_events)?;
        let memory =
            SharedMemory::map(fd.as_fd(), page_size() + bytes).map_err(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => Error::NoLockedMemory,
                _ => Error::during("map the buffer of a perf event")(error),
            })?;
        Ok(Self { memory, fd })
    }

    /// Whether its time runs. The kernel stops it for good when its CPU goes offline, also for a moment.
    pub fn is_alive(&self) -> bool {
        let count_and_time = || {
            let mut words = [0; 16];
            rustix::io::read(&self.fd, &mut words).map(|_| words)
        };
        // A clock that is coarse can show one time twice.
        let first = count_and_time();
        (0..100).any(|_| count_and_time() != first)
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: both offsets are aligned words of the first page, which the kernel accesses atomically.
        unsafe { self.memory.start.add(offset).cast().as_ref() }
    }

    /// Replaces the content of `records` with what the kernel has written since the last call.
    pub fn take(&mut self, records: &mut Vec<u8>) {
        let capacity = self.memory.len - page_size();
        let head = self.position(Self::HEAD).load(Ordering::Acquire);
        let tail = self.position(Self::TAIL).load(Ordering::Relaxed);
        let (start, len) = (tail as usize % capacity, (head.wrapping_sub(tail) as usize).min(capacity));
        let before_wrap = len.min(capacity - start);
        records.clear();
        for (offset, len) in [(start, before_wrap), (0, len - before_wrap)] {
            // SAFETY: the range is inside the mapping, and the kernel leaves it alone until the tail moves.
            records.extend_from_slice(unsafe {
                std::slice::from_raw_parts(self.memory.start.add(page_size() + offset).as_ptr(), len)
            });
        }
        if len > 0 {
            self.position(Self::TAIL).store(head, Ordering::Release);
        }
    }
}

impl AsFd for PerfBuffer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
