//! Reads the name of a subroutine, and the file of a statement.

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::abi::{
    PERL_CV_FLAGS, PERL_CV_IS_NAMED, PERL_CV_NAME, PERL_CV_STASH, PERL_FILE_BYTES, PERL_GV_NAME,
    PERL_GV_STASH, PerlCode,
};
use crate::interpreted::{Code, Key, Language};
use crate::objects::{mix, read_text, read_until_zero, read_value};

const HASH_MAX: u64 = 24;
const HASH_BODY_BYTES: u64 = 32;
const ARRAY_IN_HEAD: u64 = 16;
const NAME_COUNT: u64 = 28;
const MAX_PATH_BYTES: usize = 4096;
const NOT_SUBS: [(PerlCode, &str); 5] = [
    (PerlCode::Main, "(main)"),
    (PerlCode::Eval, "(eval)"),
    (PerlCode::Sort, "(sort)"),
    (PerlCode::Format, "(format)"),
    (PerlCode::Pattern, "(code in a pattern)"),
];

#[derive(Clone, Copy)]
pub(super) struct Perl {
    pub minor: u8,
    pub has_threads: bool,
}

/// Of a `HEK`, which has a hash, a length, the bytes, a zero and its flags.
fn text(memory: &dyn Memory, key: ProcessAddress) -> Option<String> {
    const IS_UTF8: u8 = 1;
    let length = read_value::<u32>(memory, key + 4)?.into();
    if read_value::<u8>(memory, key + 9 + length)? & IS_UTF8 != 0 {
        return read_text(memory, key + 8, length);
    }
    let latin1 = crate::objects::read_array::<u8>(memory, key + 8, length, crate::objects::MAX_NAME_BYTES)?;
    Some(latin1.into_iter().map(char::from).collect())
}

/// `perl_file_hash` in `chain.h`.
fn file_hash(path: &[u8]) -> u64 {
    let padded = [&[0; 16], &path[..path.len().min(PERL_FILE_BYTES - 1)]].concat();
    let last: [u64; 2] = bytemuck::pod_read_unaligned(&padded[padded.len() - 16..]);
    last.into_iter().fold(padded.len() as u64 - 16, mix)
}

impl Perl {
    fn package(self, memory: &dyn Memory, stash: ProcessAddress) -> Option<String> {
        let body = memory.pointer(stash)?;
        let extra = match self.minor {
            36.. => body + HASH_BODY_BYTES,
            _ => {
                memory.pointer(stash + ARRAY_IN_HEAD)?
                    + memory.word(body + HASH_MAX)?.checked_add(1)?.checked_mul(8)?
            }
        };
        let names = memory.pointer(extra)?;
        text(
            memory,
            if read_value::<i32>(memory, extra + NAME_COUNT)? == 0 {
                names
            } else {
                memory.pointer(names)?
            },
        )
    }

    /// With its part of the check.
    fn sub(self, memory: &dyn Memory, object: u64) -> Option<(String, u64)> {
        let body = memory.pointer(ProcessAddress(object & !1))?;
        let fields =
            if object & 1 == 0 { [PERL_GV_NAME, PERL_GV_STASH] } else { [PERL_CV_NAME, PERL_CV_STASH] };
        if object & 1 != 0 && read_value::<u32>(memory, body + PERL_CV_FLAGS as u64)? & PERL_CV_IS_NAMED == 0
        {
            return None;
        }
        let [name, stash] = fields.map(|offset| memory.pointer(body + offset as u64));
        let (own, hash) = (text(memory, name?)?, mix(memory.word(name?)?, stash?.0));
        Some((self.package(memory, stash?).map_or(own.clone(), |package| format!("{package}::{own}")), hash))
    }

    fn file(self, memory: &dyn Memory, address: ProcessAddress) -> Option<(String, u64)> {
        if address.0 == 0 {
            return Some(("(eval)".to_owned(), 0));
        }
        if self.has_threads {
            let path = read_until_zero(memory, address, MAX_PATH_BYTES)?;
            return Some((String::from_utf8_lossy(&path).into_owned(), file_hash(&path)));
        }
        let glob = text(memory, memory.pointer(memory.pointer(address)? + PERL_GV_NAME as u64)?)?;
        Some((glob.strip_prefix("_<")?.to_owned(), address.0))
    }
}

impl Language for Perl {
    const KIND: &'static str = "perl";
    const UNKNOWN: &'static str = "[unknown Perl code]";
    const READS_ONCE: bool = true;

    fn read(&self, memory: &dyn Memory, key: Key) -> Option<Code> {
        let file = |of_name| {
            let (file, of_file) = self.file(memory, ProcessAddress(key.owner))?;
            (mix(of_name, of_file) as u32 == key.check).then_some(file)
        };
        let (name, file) = match NOT_SUBS.iter().find(|(code, _)| *code as u64 == key.object) {
            // The statements of a `require` are freed as it ends, and the file's name with them.
            Some((_, name)) => ((*name).to_owned(), file(0).unwrap_or_default()),
            None => self.sub(memory, key.object).and_then(|(name, hash)| Some((name, file(hash)?)))?,
        };
        Some(Code { name, file, ..Code::default() })
    }
}
