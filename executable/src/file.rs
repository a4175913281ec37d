use std::fs::Metadata;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::MetadataExt;

use sha2::{Digest, Sha256};

use crate::{Error, FileOffset, Growth, Handle};

/// What tells one file from another, and from its own earlier content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileIdentity {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    pub changed_unix_nano: i128,
}

impl From<&Metadata> for FileIdentity {
    fn from(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            changed_unix_nano: i128::from(metadata.ctime()) * 1_000_000_000
                + i128::from(metadata.ctime_nsec()),
        }
    }
}

/// The bytes of an executable. A file is never mapped: truncating it would then kill the reader.
#[derive(Debug)]
pub enum Contents {
    File(Handle),
    Memory(Vec<u8>),
}

struct Stream<'a>(&'a Contents, FileOffset);

impl Read for Stream<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let bytes = self.0.read_at_most(self.1, into.len() as u64).map_err(io::Error::other)?;
        into[..bytes.len()].copy_from_slice(&bytes);
        self.1.0 += bytes.len() as u64;
        Ok(bytes.len())
    }
}

impl Contents {
    pub fn size(&self) -> u64 {
        match self {
            Self::File(handle) => handle.identity.size,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }

    /// It shows whether what a lenient parser has read is all that there was.
    pub fn failed_reads(&self) -> u64 {
        match self {
            Self::File(handle) => handle.failed_reads(),
            Self::Memory(_) => 0,
        }
    }

    /// A path by which the kernel finds the file while it is open, whatever has become of its name.
    pub fn path(&self) -> Option<String> {
        match self {
            Self::File(handle) => handle.path(),
            Self::Memory(_) => None,
        }
    }

    pub(crate) fn growth(&self) -> Option<Growth> {
        match self {
            Self::File(handle) => handle.growth(),
            Self::Memory(_) => None,
        }
    }

    /// Reads exactly `len` bytes, which must be in the file and at most `limit`.
    pub fn read(&self, offset: FileOffset, len: u64, limit: u64) -> Result<Vec<u8>, Error> {
        if offset.0.checked_add(len).is_none_or(|end| end > self.size()) {
            return Err(Error::Corrupt("a part lies past the end of the file"));
        }
        if len > limit {
            return Err(Error::TooLarge { size: len, limit });
        }
        match self {
            Self::Memory(bytes) => Ok(bytes[offset.0 as usize..][..len as usize].to_vec()),
            Self::File(file) => {
                let mut bytes = Vec::new();
                bytes.try_reserve_exact(len as usize).map_err(io::Error::other)?;
                bytes.resize(len as usize, 0);
                file.read_exact_at(&mut bytes, offset.0)?;
                Ok(bytes)
            }
        }
    }

    /// Reads up to `len` bytes, stopping at the end of the file.
    pub fn read_at_most(&self, offset: FileOffset, len: u64) -> Result<Vec<u8>, Error> {
        self.read(offset, len.min(self.size().saturating_sub(offset.0)), len)
    }

    pub(crate) fn stream(&self, offset: FileOffset, len: u64) -> impl Read {
        BufReader::with_capacity(256 << 10, Stream(self, offset).take(len))
    }

    /// OpenTelemetry's hash of head, tail and length. Different programs can share it.
    pub fn htlhash(&self) -> Result<String, Error> {
        const PART: u64 = 4096;
        let digest = Sha256::new()
            .chain_update(self.read_at_most(FileOffset(0), PART)?)
            .chain_update(self.read_at_most(FileOffset(self.size().saturating_sub(PART)), PART)?)
            .chain_update(self.size().to_be_bytes())
            .finalize();
        Ok(hex::encode(&digest[..16]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn htlhash_hashes_a_small_file_twice() {
        let expected = hex::encode(&Sha256::digest(b"abcabc\0\0\0\0\0\0\0\x03")[..16]);
        assert_eq!(Contents::Memory(b"abc".to_vec()).htlhash().unwrap(), expected);
    }

    #[test]
    fn a_file_truncated_after_opening_gives_an_error() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(100).unwrap();
        let contents = Contents::File(Handle::new(file.try_clone().unwrap()).unwrap());
        file.set_len(0).unwrap();
        assert!(matches!(contents.read(FileOffset(0), 50, 100), Err(Error::Io(_))));
        assert!(matches!(contents.read(FileOffset(0), 50, 10), Err(Error::TooLarge { size: 50, limit: 10 })));
        assert!(matches!(contents.read(FileOffset(u64::MAX), 2, 100), Err(Error::Corrupt(_))));
    }
}
