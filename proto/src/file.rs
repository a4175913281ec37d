//! A file of profiles in any format, which its content tells.

use std::io::Read;

use foldhash::HashMap;
use profcol_model::Profiles;
use serde::de::IgnoredAny;

use crate::error::{DecodeError, Result};
use crate::foreign::{cpuprofile, perf_script, speedscope};
use crate::wire::Fields;
use crate::{folded, otlp, pprof, schema};

/// Enough for compressed records in a compressed file.
const MAX_WRAPPINGS: usize = 4;
const OTHER_FORMATS: [(&[u8], &str); 14] = [
    (b"PERFILE2", "perf.data; give the output of `perf script`"),
    (b"FLR\0", "a Java flight recording; convert it with async-profiler's `jfrconv -o pprof`"),
    (b"Nettrace", "a .NET trace; convert it with `dotnet-trace convert --format speedscope`"),
    (b"JAVA PROFILE", "a Java heap dump; open it in a heap analyzer"),
    (b"# callgrind", "Callgrind's output; open it in KCachegrind"),
    (b"\xfb\xa9\x03", "the output of Python's cProfile, which has no stacks; use `profcol record`"),
    (b"\x7fELF", "a program; profile it with `profcol record`"),
    (b"PK\x03\x04", "a zip archive; unpack it first"),
    (b"\xfd7zXZ", "packed with xz; unpack it first"),
    (b"BZh91AY", "packed with bzip2; unpack it first"),
    (b"<!doctype", "a web page; open it in a browser"),
    (b"<!DOCTYPE", "a web page; open it in a browser"),
    (b"<?xml", "XML or SVG; give the stacks that it was drawn from"),
    (b"<svg", "SVG; give the stacks that it was drawn from"),
];
const TAR_MARK: (usize, &[u8]) = (257, b"ustar");
const CHROME_TRACE: &str = "a list of events, as in a trace of Chrome; export it from speedscope";
/// By a key at the top.
const OTHER_JSON: [(&str, &str); 5] = [
    ("traceEvents", CHROME_TRACE),
    ("snapshot", "a heap snapshot of V8; open it in Chrome's tools"),
    ("head", "a heap profile of V8; export it from speedscope"),
    ("threads", "a profile of Firefox or samply; export it from speedscope"),
    ("resourceSpans", "OTLP traces; give profiles"),
];

fn refuse<T>(what: &str) -> Result<T> {
    invalid(format!("it is not a profile that profcol reads, but {what}"))
}

/// Reads pprof, OTLP in protobuf or JSON, the records of a `file` exporter, or one of the text formats. All that is
/// unpacked counts towards `limit`.
pub fn decode(bytes: &[u8], limit: usize) -> Result<Vec<Profiles>> {
    let mut reader = Reader { batches: Vec::new(), limit, unpacked: 0 };
    reader.any(bytes, 0)?;
    Ok(reader.batches)
}

fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(DecodeError::Invalid(message.into()))
}

struct Reader {
    batches: Vec<Profiles>,
    limit: usize,
    unpacked: usize,
}

impl Reader {
    fn any(&mut self, bytes: &[u8], depth: usize) -> Result<()> {
        if let Some((_, what)) = OTHER_FORMATS.iter().find(|(magic, _)| bytes.starts_with(magic)) {
            return refuse(what);
        }
        if bytes
            .get(TAR_MARK.0..)
            .is_some_and(|rest| rest.starts_with(TAR_MARK.1) && bytes[TAR_MARK.0 - 1] == 0)
        {
            return refuse("a tar archive; unpack it, and give the directory");
        }
        let is_binary = |byte: &u8| matches!(byte, 0..=6 | 0x0e..=0x1a);
        match bytes {
            _ if depth > MAX_WRAPPINGS => invalid(format!("it is packed more than {MAX_WRAPPINGS} times")),
            [] => invalid("it is empty"),
            [0x1f, 0x8b, ..] => self.packed("gzip", Ok(flate2::bufread::MultiGzDecoder::new(bytes)), depth),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => self.packed("zstd", zstd::Decoder::with_buffer(bytes), depth),
            [0xff, 0xfe, rest @ ..] => self.utf16(rest, u16::from_le_bytes),
            [0xfe, 0xff, rest @ ..] => self.utf16(rest, u16::from_be_bytes),
            // No protobuf message starts so, and every length below 128 MiB does.
            [0..8, ..] => self.records(bytes, depth),
            _ if bytes.iter().take(4096).any(is_binary) => self.protobuf(bytes),
            _ => self.text(&String::from_utf8_lossy(bytes)),
        }
    }

    fn keep(&mut self, batch: Profiles) -> Result<()> {
        self.spend(batch.heap_bytes())?;
        self.batches.push(batch);
        Ok(())
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.unpacked = self.unpacked.saturating_add(bytes);
        if self.unpacked > self.limit { Err(DecodeError::TooLarge(self.limit)) } else { Ok(()) }
    }

    fn packed(&mut self, name: &str, unpacker: std::io::Result<impl Read>, depth: usize) -> Result<()> {
        let (mut plain, room) = (Vec::new(), (self.limit - self.unpacked) as u64);
        if let Err(error) = unpacker.and_then(|it| it.take(room.saturating_add(1)).read_to_end(&mut plain)) {
            return invalid(format!("its {name} is cut short or damaged: {error}"));
        }
        self.spend(plain.len())?;
        self.any(&plain, depth + 1)
    }

    fn utf16(&mut self, bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<()> {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        self.text(&String::from_utf16_lossy(&units))
    }

    fn records(&mut self, mut bytes: &[u8], depth: usize) -> Result<()> {
        let mut number = 1;
        while !bytes.is_empty() {
            let split = bytes
                .split_first_chunk()
                .and_then(|(length, rest)| rest.split_at_checked(u32::from_be_bytes(*length) as usize));
            let Some((record, rest)) = split else {
                return invalid(format!("it is cut short in record {number}, or is not a profile"));
            };
            self.any(record, depth + 1).or_else(|error| invalid(format!("record {number}: {error}")))?;
            (bytes, number) = (rest, number + 1);
        }
        Ok(())
    }

    fn protobuf(&mut self, bytes: &[u8]) -> Result<()> {
        // An OTLP request has the fields 1 and 2 alone, and every pprof profile has others.
        let (mut fields, mut is_pprof) = (Fields::new("the file", bytes), false);
        let whole = loop {
            match fields.next() {
                Ok(Some(field)) => is_pprof |= field.number > 2,
                end => break end,
            }
        };
        match whole {
            Err(DecodeError::Truncated) => invalid("it is cut short, or is not a profile"),
            Err(_) => invalid("it is not a profile: neither pprof, OTLP nor folded stacks"),
            Ok(_) if is_pprof => self.keep(pprof::decode(bytes, usize::MAX)?),
            Ok(_) => self.keep(otlp::decode(bytes)?.profiles),
        }
    }

    fn text(&mut self, text: &str) -> Result<()> {
        let text = text.trim_start_matches('\u{feff}');
        let begins = |bracket, next: &[char]| {
            text.trim_start()
                .strip_prefix(bracket)
                .is_some_and(|rest: &str| rest.trim_start().starts_with(next))
        };
        if begins('[', &['{']) {
            return refuse(CHROME_TRACE);
        }
        if !begins('{', &['"', '}']) {
            return self.keep(if perf_script::is_one(text) {
                perf_script::decode(text)
            } else {
                folded::decode(text)
            }?);
        }
        let mut documents =
            serde_json::Deserializer::from_str(text).into_iter::<HashMap<String, IgnoredAny>>();
        let (mut start, before, mut other) = (0, self.batches.len(), None);
        while let Some(document) = documents.next() {
            let keys = document.or_else(|error| match error.is_eof() {
                true => invalid(format!("its JSON is cut short, in line {}", error.line())),
                false => invalid(format!("its JSON is damaged: {error}")),
            })?;
            let document = &text[std::mem::replace(&mut start, documents.byte_offset())..start];
            other = other.or(OTHER_JSON.iter().find(|(key, _)| keys.contains_key(*key)));
            if keys.contains_key("shared") {
                self.keep(speedscope::decode(document)?)?;
                continue;
            }
            if keys.contains_key("nodes") && keys.contains_key("startTime") {
                self.keep(cpuprofile::decode(document)?)?;
                continue;
            }
            let protobuf = schema::from_json(&schema::PROFILES, document.as_bytes())?;
            // A `file` exporter can write other signals between the profiles.
            if !protobuf.is_empty() {
                self.keep(otlp::decode_current(&protobuf)?)?;
            }
        }
        match other {
            _ if self.batches.len() > before => Ok(()),
            Some((_, what)) => refuse(what),
            None => {
                invalid("it is JSON, but holds no OTLP profiles, and is no .cpuprofile or file of speedscope")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STACKS: &str = "main;operator new(unsigned long) 3\nmain;é 2\n";

    fn read(bytes: &[u8]) -> Result<String> {
        let batches = decode(bytes, 1 << 20)?;
        Ok(batches.iter().map(|batch| String::from_utf8(folded::encode(batch)).unwrap()).collect())
    }

    fn every_format() -> Vec<Vec<u8>> {
        let batch = folded::decode(STACKS).unwrap();
        let record = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
        let (protobuf, json) = (otlp::encode(&batch), otlp::encode_json(&batch));
        vec![
            pprof::encode(&batch),
            record(&protobuf),
            record(&zstd::encode_all(&*json, 1).unwrap()),
            speedscope::encode(&batch),
            protobuf,
            json,
        ]
    }

    #[test]
    fn every_format_and_spelling_reads_alike() {
        let windows = format!("\u{feff}\r\n{}\r\n", STACKS.replace('\n', " \r\n\r\n"));
        let wide = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let others =
            [windows.into(), wide, STACKS.replace('\n', "\r").into(), STACKS.replace(" 3", "\t3.0").into()];
        for bytes in every_format().into_iter().chain(others) {
            assert_eq!(read(&bytes).as_deref(), Ok(STACKS), "{bytes:?}");
        }
    }

    #[test]
    fn a_file_that_is_cut_short_or_foreign_says_so() {
        let cut = every_format().into_iter().map(|bytes| (bytes[..bytes.len() - 3].to_vec(), "cut short"));
        let bomb = zstd::encode_all(&[b'a'; 2 << 20][..], 1).unwrap();
        let foreign = [
            ("", "empty"),
            ("Dear reader", "line 1"),
            ("a 1\nb;c", "line 2"),
            ("{\"a\": 1}", "no OTLP profiles"),
            ("PERFILE2", "perf.data"),
            ("{\"traceEvents\": []}", "Chrome"),
        ];
        for (bytes, cause) in
            cut.chain([(bomb, "too large")]).chain(foreign.map(|(text, cause)| (text.into(), cause)))
        {
            let error = read(&bytes).unwrap_err().to_string();
            assert!(error.contains(cause), "{cause} in {error}");
        }
    }
}
