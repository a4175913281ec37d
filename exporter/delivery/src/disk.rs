//! The disk queue: a directory with a file for each request, so that damage to one costs no other.
//!
//! A file is named after its number, as `00000000000000000042.req`. It holds `PCQ`, the format's version (1),
//! the count of items (u64), a CRC-32 of the rest (u32), and an OTLP export request. Numbers are little-endian.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use profcol_pipeline::{Data, Signal, lock};
use profcol_transport::payload;

const MAGIC: &[u8; 3] = b"PCQ";
const VERSION: u8 = 1;
const HEADER_BYTES: usize = 16;

/// What the `file_storage` extension provides.
#[derive(Clone, Debug)]
pub struct Storage {
    pub directory: PathBuf,
    pub fsync: bool,
    /// How long to wait for another process to let go of a queue.
    pub lock_timeout: Duration,
}

impl Storage {
    pub(crate) fn path_for(&self, exporter: &str, signal: Signal) -> PathBuf {
        let escape = |byte: u8| match byte {
            b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
            _ => format!("~{byte:02x}"),
        };
        self.directory.join(format!("queue-{}-{signal}", exporter.bytes().map(escape).collect::<String>()))
    }
}

/// This process's hold on one queue's directory. It outlives a reload.
#[derive(Default)]
pub(crate) struct Tenancy {
    lock: Mutex<Option<File>>,
    next_number: AtomicU64,
}

pub(crate) struct Stored {
    pub path: PathBuf,
    pub items: u64,
    pub bytes: u64,
}

impl Tenancy {
    /// Gives what an earlier process left, oldest first, or nothing if the queue is already open.
    pub fn open(&self, directory: &Path, storage: &Storage) -> io::Result<Vec<Stored>> {
        let mut held = lock(&self.lock);
        if held.is_some() {
            return Ok(Vec::new());
        }
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let (handle, start) = (File::open(directory)?, Instant::now());
        while handle.try_lock().is_err() {
            if start.elapsed() >= storage.lock_timeout {
                return Err(io::Error::other("another process is using it"));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        let mut found = Vec::new();
        for entry in fs::read_dir(directory)? {
            let path = entry?.path();
            let number =
                path.file_name().and_then(|name| name.to_str()?.strip_suffix(".req")?.parse::<u64>().ok());
            let Some(number) = number else { continue };
            self.next_number.fetch_max(number.saturating_add(1), Relaxed);
            found.push(Stored::describe(path));
        }
        found.sort_by(|a, b| a.path.cmp(&b.path));
        *held = Some(handle);
        Ok(found)
    }

    pub fn store(
        &self,
        directory: &Path,
        storage: &Storage,
        request: &[u8],
        items: u64,
    ) -> io::Result<PathBuf> {
        let path = directory.join(format!("{:020}.req", self.next_number.fetch_add(1, Relaxed)));
        let header =
            [&MAGIC[..], &[VERSION], &items.to_le_bytes(), &crc32fast::hash(request).to_le_bytes()].concat();
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let mut written = file.write_all(&header).and_then(|()| file.write_all(request));
        if storage.fsync {
            written =
                written.and_then(|()| file.sync_data()).and_then(|()| File::open(directory)?.sync_all());
        }
        written.inspect_err(|_| drop(fs::remove_file(&path))).map(|()| path)
    }
}

pub(crate) enum Unreadable {
    /// It will never be of use.
    Damaged(String),
    /// It stays where it is, for a later start.
    Kept(String),
}

impl Stored {
    /// Damage shows when the file is loaded.
    fn describe(path: PathBuf) -> Self {
        let mut header = [0; HEADER_BYTES];
        let len = File::open(&path).and_then(|mut file| file.read_exact(&mut header).and(file.metadata()));
        let bytes = len.map_or(0, |file| file.len().saturating_sub(HEADER_BYTES as u64));
        let items = u64::from_le_bytes(std::array::from_fn(|at| header[4 + at]));
        Self { path, items: items.min(bytes), bytes }
    }
}

pub(crate) fn load(path: &Path, signal: Signal) -> Result<Data, Unreadable> {
    let name = path.display();
    let bytes = fs::read(path).map_err(|error| Unreadable::Kept(format!("cannot read {name}: {error}")))?;
    decode(&bytes, &name.to_string(), signal)
}

/// For fuzzing.
pub fn is_queue_file(bytes: &[u8], signal: Signal) -> bool {
    decode(bytes, "", signal).is_ok()
}

fn decode(bytes: &[u8], name: &str, signal: Signal) -> Result<Data, Unreadable> {
    let damaged = || Unreadable::Damaged(format!("{name} is torn or damaged"));
    let (header, request) = bytes.split_first_chunk::<HEADER_BYTES>().ok_or_else(damaged)?;
    if header.starts_with(MAGIC) && header[3] > VERSION {
        return Err(Unreadable::Kept(format!("{name} was written by a later release of profcol")));
    }
    if !header.starts_with(MAGIC)
        || header[12..] != crc32fast::hash(request).to_le_bytes()
        || request.is_empty()
    {
        return Err(damaged());
    }
    payload::decode_own(signal, request)
        .map_err(|error| Unreadable::Kept(format!("cannot decode {name}: {error}")))
}
