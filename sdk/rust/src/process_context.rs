//! A mapping named `OTEL_CTX`, whose header points to the encoded resource.
#![allow(unsafe_code)]

use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;

const NAME: &std::ffi::CStr = c"OTEL_CTX";
const VERSION: u64 = 2;

#[derive(Message)]
struct Payload {
    #[prost(message, optional, tag = "1")]
    resource: Option<Resource>,
    #[prost(message, repeated, tag = "2")]
    attributes: Vec<KeyValue>,
}

#[repr(C)]
struct Header {
    signature: AtomicU64,
    version_and_size: AtomicU64,
    /// 0 during an update.
    published_at: AtomicU64,
    payload: AtomicU64,
}

/// The process that owns the header, since a fork does not inherit the mapping, and the payload in use.
static PUBLISHED: Mutex<Option<(u32, &'static Header, Vec<u8>)>> = Mutex::new(None);

/// Also tells whether the mapping has its name from a file.
fn map_header() -> io::Result<(&'static Header, bool)> {
    let size = size_of::<Header>();
    // SAFETY: the calls get valid arguments and a new mapping, which is zeroed, aligned and never unmapped.
    unsafe {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        let attempts = [flags | libc::MFD_NOEXEC_SEAL, flags]
            .into_iter()
            .map(|flags| libc::memfd_create(NAME.as_ptr(), flags));
        let file = { attempts }.find(|file| *file >= 0);
        let sized = file.filter(|file| libc::ftruncate(*file, size as libc::off_t) == 0);
        let kind = libc::MAP_PRIVATE | if sized.is_some() { 0 } else { libc::MAP_ANONYMOUS };
        let start = libc::mmap(
            std::ptr::null_mut(),
            size,
            libc::PROT_READ | libc::PROT_WRITE,
            kind,
            sized.unwrap_or(-1),
            0,
        );
        let error = io::Error::last_os_error();
        file.map(|file| libc::close(file));
        if start == libc::MAP_FAILED {
            return Err(error);
        }
        libc::madvise(start, size, libc::MADV_DONTFORK);
        Ok((&*start.cast(), sized.is_some()))
    }
}

fn boot_time_nanos() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes `now` alone.
    unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

pub(crate) fn publish(resource: &opentelemetry_sdk::Resource) -> io::Result<()> {
    let entry = |key: &str, value: opentelemetry::Value| KeyValue {
        key: key.to_owned(),
        value: Some(value.into()),
        key_strindex: 0,
    };
    let attributes = resource.iter().map(|(key, value)| entry(key.as_str(), value.clone())).collect();
    let schema = entry("threadlocal.schema_version", "tlsdesc_v1_dev".into());
    let payload =
        Payload { resource: Some(Resource { attributes, ..Resource::default() }), attributes: vec![schema] }
            .encode_to_vec();

    let mut published = PUBLISHED.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let (header, has_name) = match &*published {
        Some((owner, header, _)) if *owner == std::process::id() => (*header, true),
        _ => map_header()?,
    };
    let before = header.published_at.swap(0, SeqCst);
    header.signature.store(u64::from_le_bytes(*b"OTEL_CTX"), SeqCst);
    header.version_and_size.store(VERSION | (payload.len() as u64) << 32, SeqCst);
    header.payload.store(payload.as_ptr() as u64, SeqCst);
    header.published_at.store(boot_time_nanos().max(before + 1), SeqCst);
    *published = Some((std::process::id(), header, payload));
    // SAFETY: the range is the header's mapping. Readers may watch for this call, so it is always made.
    let named = unsafe {
        libc::prctl(
            libc::PR_SET_VMA,
            libc::PR_SET_VMA_ANON_NAME as libc::c_ulong,
            header,
            size_of::<Header>(),
            NAME.as_ptr(),
        )
    };
    if has_name || named == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
