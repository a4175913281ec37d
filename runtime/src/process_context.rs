//! OpenTelemetry's process context: the resource that a process gives its other signals.

use std::sync::atomic::{Ordering, fence};

use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use profcol_process::Memory;
use profcol_sys::ProcessAddress;
use prost::Message;

/// How the mapping's name starts.
pub const MAPPING_NAMES: [&[u8]; 3] = [b"/memfd:OTEL_CTX", b"[anon_shmem:OTEL_CTX]", b"[anon:OTEL_CTX]"];
const MAX_PAYLOAD_BYTES: u32 = 64 << 10;
const ATTEMPTS: usize = 3;

#[derive(Clone, PartialEq, Message)]
pub struct ProcessContext {
    #[prost(message, optional, tag = "1")]
    pub resource: Option<Resource>,
    #[prost(message, repeated, tag = "2")]
    announcements: Vec<KeyValue>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It is being written.
    NotReady,
    Unreadable,
    UnknownVersion,
    TooLarge,
    Invalid,
}

impl Fault {
    pub const ALL: [Self; 5] =
        [Self::NotReady, Self::Unreadable, Self::UnknownVersion, Self::TooLarge, Self::Invalid];

    pub fn reason(self) -> &'static str {
        match self {
            Self::NotReady => "being written",
            Self::Unreadable => "unreadable",
            Self::UnknownVersion => "unknown version",
            Self::TooLarge => "too large",
            Self::Invalid => "invalid",
        }
    }
}

/// Grows with each update, and is 0 during one.
pub fn published_at(memory: &dyn Memory, header: ProcessAddress) -> Option<u64> {
    memory.word(header + 16)
}

impl ProcessContext {
    pub fn read(memory: &dyn Memory, header: ProcessAddress) -> Result<Self, Fault> {
        for _ in 0..ATTEMPTS {
            let before = published_at(memory, header).ok_or(Fault::Unreadable)?;
            // The copy has to lie between the two looks at the time, and arm64 reorders loads.
            fence(Ordering::Acquire);
            let copied = Self::copy(memory, header);
            fence(Ordering::Acquire);
            // A fault means nothing if an update came between.
            if before != 0 && published_at(memory, header) == Some(before) {
                return Self::decode(&*copied?).map_err(|_| Fault::Invalid);
            }
        }
        Err(Fault::NotReady)
    }

    fn copy(memory: &dyn Memory, header: ProcessAddress) -> Result<Vec<u8>, Fault> {
        let word = |offset: u64| memory.word(header + offset).ok_or(Fault::Unreadable);
        if word(0)?.to_le_bytes() != *b"OTEL_CTX" {
            return Err(Fault::Invalid);
        }
        let mut payload = match word(8).map(|both| (both as u32, (both >> 32) as u32))? {
            (2, size @ 1..=MAX_PAYLOAD_BYTES) => vec![0; size as usize],
            (2, 0) => return Err(Fault::Invalid),
            (2, _) => return Err(Fault::TooLarge),
            _ => return Err(Fault::UnknownVersion),
        };
        memory.read(ProcessAddress(word(24)?), &mut payload).map(|()| payload).ok_or(Fault::Unreadable)
    }

    /// False if it announces a layout of thread records other than the one that BPF reads.
    pub fn has_known_records(&self) -> bool {
        let schema = self.announcements.iter().find(|entry| entry.key == "threadlocal.schema_version");
        match schema.and_then(|entry| entry.value.as_ref()?.value.as_ref()) {
            Some(any_value::Value::StringValue(name)) => matches!(name.as_str(), "tlsdesc_v1_dev" | "tls_v1"),
            other => other.is_none(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fault_has_its_reason() {
        let read = |version: u32, size: u32, time: u64, pointer: u64, schema: &[u8; 6]| {
            let payload =
                [&b"\x12\x26\x0a\x1athreadlocal.schema_version\x12\x08\x0a\x06"[..], schema].concat();
            let memory = [
                &b"OTEL_CTX"[..],
                &version.to_le_bytes(),
                &size.to_le_bytes(),
                &time.to_le_bytes(),
                &pointer.to_le_bytes(),
                &payload,
            ]
            .concat();
            ProcessContext::read(&memory, ProcessAddress(0)).map(|context| context.has_known_records())
        };
        assert_eq!(read(2, 40, 1, 32, b"tls_v1"), Ok(true));
        assert_eq!(read(2, 40, 1, 32, b"tls_v2"), Ok(false));
        assert_eq!(read(3, 40, 1, 32, b"tls_v1"), Err(Fault::UnknownVersion));
        assert_eq!(read(2, 65_537, 1, 32, b"tls_v1"), Err(Fault::TooLarge));
        assert_eq!(read(2, 39, 1, 32, b"tls_v1"), Err(Fault::Invalid));
        assert_eq!(read(2, 40, 0, 32, b"tls_v1"), Err(Fault::NotReady));
        assert_eq!(read(2, 40, 1, u64::MAX, b"tls_v1"), Err(Fault::Unreadable));
    }
}
