//! An open file on a mount that may stall.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use profcol_sys::deadline::{self, Source};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags, StatxTimestamp};
use rustix::io::ReadWriteFlags;

use crate::{Contents, FileIdentity};

/// Each part has to arrive within the timeout of [`Source::in_time`].
const BYTES_PER_READ: usize = 2 << 20;

#[derive(Debug)]
pub struct Handle {
    /// It is there until the drop.
    file: Option<Arc<File>>,
    pub identity: FileIdentity,
    failed_reads: AtomicU64,
}

/// What shows that a file has been written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Growth {
    pub size: u64,
    pub modified_unix_nano: i128,
    /// No writer can put this time back, but a rename sets it too.
    pub changed_unix_nano: i128,
    pub is_deleted: bool,
}

impl Handle {
    /// This itself can stall, so it belongs inside [`Source::in_time`].
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self {
            identity: FileIdentity::from(&file.metadata()?),
            file: Some(Arc::new(file)),
            failed_reads: AtomicU64::new(0),
        })
    }

    /// Opens a plain file without leaving `root`, through links either. It can stall too.
    pub fn below(root: &OwnedFd, path: &Path) -> Option<Self> {
        // Opening a device or a pipe can have effects or block, so a file is first only looked at.
        let look = OFlags::PATH | OFlags::CLOEXEC;
        let seen =
            File::from(rustix::fs::openat2(root, path, look, Mode::empty(), ResolveFlags::IN_ROOT).ok()?);
        seen.metadata().ok().filter(|about| about.is_file() && about.len() > 0)?;
        File::open(format!("/proc/self/fd/{}", seen.as_raw_fd())).and_then(Self::new).ok()
    }

    /// As far as the kernel knows it without asking a server.
    pub fn growth(&self) -> Option<Growth> {
        let about = rustix::fs::statx(
            self.file.as_ref()?,
            "",
            AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
            StatxFlags::MTIME | StatxFlags::CTIME | StatxFlags::SIZE | StatxFlags::NLINK,
        )
        .ok()?;
        let nanos = |time: StatxTimestamp| i128::from(time.tv_sec) * 1_000_000_000 + i128::from(time.tv_nsec);
        Some(Growth {
            size: about.stx_size,
            modified_unix_nano: nanos(about.stx_mtime),
            changed_unix_nano: nanos(about.stx_ctime),
            is_deleted: about.stx_nlink == 0,
        })
    }

    /// Whether nothing at all has been done to it since it was opened.
    pub fn is_untouched(&self) -> bool {
        self.growth().is_some_and(|now| now.changed_unix_nano == self.identity.changed_unix_nano)
    }

    /// Leads to this very file for as long as the handle lives.
    pub(crate) fn path(&self) -> Option<String> {
        Some(format!("/proc/self/fd/{}", self.file.as_ref()?.as_raw_fd()))
    }

    pub(crate) fn failed_reads(&self) -> u64 {
        self.failed_reads.load(Relaxed)
    }

    pub fn read_exact_at(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        // What is in the page cache needs no helper.
        let cached = rustix::io::preadv2(file, &mut [IoSliceMut::new(into)], offset, ReadWriteFlags::NOWAIT)
            .unwrap_or(0);
        for (part, start) in
            into[cached..].chunks_mut(BYTES_PER_READ).zip((offset + cached as u64..).step_by(BYTES_PER_READ))
        {
            let (file, mut bytes) = (file.clone(), vec![0; part.len()]);
            let read = Source::Device(self.identity.device)
                .in_time(move || file.read_exact_at(&mut bytes, start).map(|()| bytes));
            self.failed_reads.fetch_add((!matches!(read, Some(Ok(_)))).into(), Relaxed);
            part.copy_from_slice(&read.ok_or_else(|| io::Error::other("its file system does not answer"))??);
        }
        Ok(())
    }
}

/// Closing waits for a FUSE server as well. Only devices of the major number 0 can have one.
impl Drop for Handle {
    fn drop(&mut self) {
        static UNCLOSED: std::sync::Mutex<Vec<(Source, Arc<File>)>> = std::sync::Mutex::new(Vec::new());
        let Some(file) = self.file.take().filter(|_| rustix::fs::major(self.identity.device) == 0) else {
            return;
        };
        let mut unclosed = UNCLOSED.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        unclosed.push((Source::Device(self.identity.device), file));
        for (source, file) in unclosed.extract_if(.., |(source, _)| !deadline::is_stuck(*source)) {
            source.in_time(move || drop(file));
        }
    }
}

impl From<Handle> for Contents {
    fn from(handle: Handle) -> Self {
        Self::File(handle)
    }
}
