//! Each parser, with what is done to its result in production. It gives nothing if the input is refused.

use std::sync::LazyLock;

use profcol_config::Config;
use profcol_executable::{Contents, ElfAddress, Executable, GoTable};
use profcol_model::Profiles;
use profcol_pipeline::Signal;
use profcol_proto::{file, folded, foreign, otlp, pprof, schema};
use profcol_runtime::fuzzing::{memory_readers, read_memory};
use profcol_runtime::jit::records;
use profcol_runtime::process_context::ProcessContext;
use profcol_symbolize::{DebugFiles, Symbolizer};
use profcol_unwind::{Source, Table};

type Parser = fn(&[u8]) -> Option<()>;

const UNPACKED_BYTES: usize = 1 << 20;

const ALL: [(&str, Parser); 16] = [
    ("otlp", |bytes| written_and_read_again(&otlp::decode(bytes).ok()?.profiles)),
    ("otlp_json", json),
    ("pprof", |bytes| file::decode(bytes, UNPACKED_BYTES).ok()?.iter().try_for_each(written_and_read_again)),
    ("folded", |bytes| written_and_read_again(&folded::decode(str::from_utf8(bytes).ok()?).ok()?)),
    ("perf_script", |bytes| {
        written_and_read_again(&foreign::perf_script::decode(str::from_utf8(bytes).ok()?).ok()?)
    }),
    ("cpuprofile", |bytes| {
        written_and_read_again(&foreign::cpuprofile::decode(str::from_utf8(bytes).ok()?).ok()?)
    }),
    ("speedscope", |bytes| {
        written_and_read_again(&foreign::speedscope::decode(str::from_utf8(bytes).ok()?).ok()?)
    }),
    ("config", config),
    ("ottl", |bytes| profcol_ottl::run_alone(str::from_utf8(bytes).ok()?, &folded::decode("a;b 1").ok()?)),
    ("cfi", |bytes| table(&executable(bytes)?)),
    ("dwarf", names),
    ("gopclntab", go),
    ("perf_map", generated_code),
    ("process_context", |bytes| {
        ProcessContext::read(&bytes.to_vec(), Default::default()).ok().map(|it| _ = it.has_known_records())
    }),
    ("disk_queue", queue_file),
    ("parquet", |bytes| written_and_read_again(&profcol_history::decode(bytes.to_vec().into()).ok()?)),
];

/// Runs the parser, or the reader of a runtime's memory, that the variable `PARSER` names.
pub fn run(bytes: &[u8]) {
    static NAME: LazyLock<String> = LazyLock::new(|| std::env::var("PARSER").unwrap_or_default());
    if let Some((_, parser)) = ALL.into_iter().find(|(name, _)| *name == *NAME) {
        parser(bytes);
    } else {
        read_memory(memory_readers().find(|name| *name == *NAME).expect("PARSER names a parser"), bytes);
    }
}

fn written_and_read_again(batch: &Profiles) -> Option<()> {
    let again = otlp::decode_current(&otlp::encode(batch)).expect("what was accepted can be sent on");
    assert_eq!(again.sample_count(), batch.sample_count());
    assert_eq!(batch.compacted().sample_count(), batch.sample_count());
    drop((
        pprof::encode(batch),
        folded::encode(batch),
        otlp::encode_json(batch),
        foreign::speedscope::encode(batch),
    ));
    Some(())
}

fn json(bytes: &[u8]) -> Option<()> {
    for signal in [&schema::TRACES, &schema::METRICS, &schema::LOGS] {
        if let Ok(protobuf) = schema::from_json(signal, bytes) {
            let _ = (schema::check_cost(signal, &protobuf), schema::to_json(signal, &protobuf));
        }
    }
    written_and_read_again(&otlp::decode_current(&schema::from_json(&schema::PROFILES, bytes).ok()?).ok()?)
}

fn config(bytes: &[u8]) -> Option<()> {
    // It would read whichever file of this machine the input names.
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains("file:"))?;
    Config::load(&[format!("yaml:{text}")], &[]).ok()?.decode::<serde_json::Value>(&[]).ok().map(drop)
}

fn executable(bytes: &[u8]) -> Option<Executable> {
    Executable::read(Contents::Memory(bytes.to_vec())).ok()
}

fn table(executable: &Executable) -> Option<()> {
    for (_, definition) in profcol_runtime::RUNTIMES {
        (definition.recognize)(
            executable,
            &profcol_runtime::Options { profiles_memory: true, ..Default::default() },
        );
    }
    let source = Source::read(executable, UNPACKED_BYTES as u64).ok()?;
    let mut pages = Vec::new();
    let mut table = Table::new(&source, &mut pages, &mut Vec::new()).ok()?;
    table.parts_to_complete(&pages).try_for_each(|part| table.complete(part, executable, &mut pages)).ok()
}

fn names(bytes: &[u8]) -> Option<()> {
    let executable = executable(bytes)?.into();
    let mut symbolizer = Symbolizer::new(16 << 20, DebugFiles { directories: Vec::new(), downloads: None });
    let mut resolve = symbolizer.in_file(&executable).ok()?;
    ((0x500..0x1000).step_by(37).filter(|address| resolve(ElfAddress(*address)).is_ok()).count() > 0)
        .then_some(())
}

fn go(bytes: &[u8]) -> Option<()> {
    let executable = executable(bytes)?;
    let functions = GoTable::new(executable.go.as_ref()?, &executable.elf);
    for function in functions.functions().take(100) {
        drop((
            functions.name(&function),
            functions.frames(ElfAddress(function.addresses.start.wrapping_add(9))),
        ));
    }
    table(&executable)
}

fn generated_code(bytes: &[u8]) -> Option<()> {
    let mut found = 0;
    assert!(records::read_perf_map(bytes, 0, |_| found += 1) <= bytes.len() as u64);
    records::read_jitdump(bytes, 0, |_| found += 1);
    records::read_lines(bytes, 1..=u64::MAX >> 16).for_each(drop);
    (found > 0).then_some(())
}

/// The checksum is put right first, or nothing behind it would be reached.
fn queue_file(bytes: &[u8]) -> Option<()> {
    let mut bytes = bytes.to_vec();
    if let Some((header, request)) = bytes.split_first_chunk_mut::<16>() {
        header[12..].copy_from_slice(&crc32fast::hash(request).to_le_bytes());
    }
    let signals = [Signal::Profiles, Signal::Traces, Signal::Metrics, Signal::Logs];
    (signals.map(|signal| profcol_delivery::is_queue_file(&bytes, signal)) != [false; 4]).then_some(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_parser_refuses_noise() {
        for (name, parser) in super::ALL {
            assert_eq!(parser(&[0xff; 100]), None, "{name}");
        }
        for name in super::memory_readers() {
            assert_eq!(super::read_memory(name, &[0xff; 100]), None, "{name}");
        }
    }
}
