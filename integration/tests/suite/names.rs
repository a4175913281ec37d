//! Names for stripped code, and names that agree with other tools'.

use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value};
use opentelemetry_proto::tonic::profiles::v1development::{
    KeyValueAndUnit, Location, Mapping, Sample, Stack,
};
use profcol_integration::{Case, Frame, Recording, Suite, synthetic, tests, tools};
use prost::Message;
use serde_json::Value;

use crate::chains::record;

pub fn add(suite: &mut Suite) {
    tests!(suite.here: every_kind_of_debug_file, split_dwarf_gives_inlined_frames, a_compressed_file_can_be_larger_than_the_limit, through_debuginfod_on_an_agent_and_on_a_gateway, bpf_programs_have_names, go_agrees_with_addr2line);
    for (language, build) in LARGE_PROGRAMS {
        suite.here(&format!("names::{language}_agrees_with_llvm_symbolizer"), move |case| {
            agrees_with_llvm_symbolizer(case, build)
        });
        suite.only_with_all(language == "c");
    }
}

const SPLIT: &str = r#"split() { name=$1; shift; cc -O2 -g -DNAME=$name -o $name "$FIXTURES/life/named.c" "$@"
    objcopy --only-keep-debug $name $name.debug; strip $name; }
    by_id() { readelf -n $1 2>/dev/null | awk '/Build ID/ {print ".build-id/" substr($3, 1, 2) "/" substr($3, 3) ".debug"}'; }"#;

fn every_kind_of_debug_file(case: &Case) {
    tools::program("dwz");
    case.shell(&format!(
        r#"{SPLIT}; link() {{ objcopy --add-gnu-debuglink=$1.debug $1; }}
        split by_id; install -D by_id.debug debug/$(by_id by_id); rm by_id.debug
        split by_link; link by_link; mkdir .debug; mv by_link.debug .debug
        split by_checksum -Wl,--build-id=none; link by_checksum
        for packing in zlib zstd; do split $packing; objcopy --compress-debug-sections=$packing $packing.debug; link $packing; done
        split shared -gdwarf-4; split other -gdwarf-4; dwz -m common.debug -M "$PWD/common.debug" shared.debug other.debug; link shared
        split standard; split another; dwz -5 -m common.sup standard.debug another.debug; link standard
        split mini; strip -g mini.debug; xz mini.debug; objcopy --add-section .gnu_debugdata=mini.debug.xz mini
        split stale; link stale; mv other.debug stale.debug"#
    ));
    case.write(
        "profcol.yaml",
        "receivers: {profiling: {samples_per_second: 199}}
processors: {symbolize: {debug_directories: [debug]}}
exporters: {file: {path: received, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], processors: [symbolize], exporters: [file]}}}",
    );
    let names = ["by_id", "by_link", "by_checksum", "zlib", "zstd", "shared", "standard", "mini", "stale"];
    case.sandbox(&format!(
        "start profcol profcol; for name in {}; do ./$name; done; stop profcol",
        names.join(" ")
    ));
    let received = Recording::from_records(&case.bytes("received")).without_start_and_exit();
    for name in names {
        received.only(|sample| sample.executable() == name).assert_share(0.95, |sample| {
            let own = sample.frames.iter().find(|frame| frame.name == name);
            own.map(|frame| frame.file.ends_with("named.c") && frame.line > 0)
                == (name != "stale").then_some(name != "mini")
                && !sample.has("other")
        });
    }
}

fn split_dwarf_gives_inlined_frames(case: &Case) {
    case.write(
        "split.c",
        "static volatile long sum;
        static inline __attribute__((always_inline)) void inlined(void) { for (long n = 0; n < 2e8; n++) sum += n; }
        int main(void) { inlined(); }",
    );
    let builds = ["gcc_4_dwo", "gcc_5_dwo", "clang_5_dwo", "gcc_4_dwp", "clang_5_dwp", "gcc_5_stale"];
    let names = builds.join(" ");
    case.shell(&format!(
        r#"for name in {names}; do
            set -- $(echo $name | tr _ ' ')
            $1 -O2 -gdwarf-$2 -gsplit-dwarf -c -o $name.o split.c; $1 -o $name $name.o
            if [ $3 = dwp ]; then llvm-dwp -o $name.dwp $name.dwo; rm $name.dwo; fi
        done
        cp clang_5_dwo.dwo gcc_5_stale.dwo"#
    ));
    case.record("", &format!("sh -c 'for name in {names}; do ./$name; done'"));
    let recording = case.recording("out.otlp");
    for name in builds {
        recording.only(|sample| sample.executable() == name && sample.has("main")).assert_share(
            0.95,
            |sample| {
                let own = sample.frames.iter().filter(|frame| frame.file.ends_with("split.c"));
                let expected =
                    if name.ends_with("stale") { &[("main", 2)][..] } else { &[("main", 3), ("inlined", 2)] };
                own.map(|frame| (&*frame.name, frame.line as u32)).eq(expected.iter().copied())
            },
        );
    }
}

/// The texts of the other units are random, so that they stay large.
fn a_compressed_file_can_be_larger_than_the_limit(case: &Case) {
    case.shell(&format!(
        r#"{SPLIT}; head -c 20000000 /dev/urandom | base64 | tr '\n' '\0' >texts
        printf '.section .debug_str, "", @progbits\n.incbin "texts"\n.section .note.GNU-stack\n' >texts.s
        split large texts.s; objcopy --compress-debug-sections=zlib large.debug; objcopy --add-gnu-debuglink=large.debug large"#
    ));
    case.write(
        "profcol.yaml",
        "receivers: {profiling: {samples_per_second: 199}}
processors: {symbolize: {memory_limit_mib: 16}}
exporters: {file: {path: received, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], processors: [symbolize], exporters: [file]}}}",
    );
    case.sandbox("start profcol profcol; ./large; stop profcol");
    let received = Recording::from_records(&case.bytes("received"));
    received.only(|sample| sample.has("large")).assert_share(1.0, |sample| {
        sample
            .frames
            .iter()
            .any(|frame| frame.name == "large" && frame.file.ends_with("named.c") && frame.line > 0)
    });
}

fn through_debuginfod_on_an_agent_and_on_a_gateway(case: &Case) {
    let server = tools::program("debuginfod");
    case.shell(&format!("{SPLIT}; split hidden; mkdir served; mv hidden.debug served"));
    let config = |receiver: &str, name: &str| {
        format!(
            "receivers: {{{receiver}}}
processors: {{symbolize: {{debuginfod: {{cache_directory: cache-{name}}}}}}}
exporters: {{file: {{path: {name}, format: proto}}, otlp: {{endpoint: 'localhost:4317', tls: {{insecure: true}}}}}}
service:
  telemetry: {{metrics: {{level: none}}}}
  pipelines:
    profiles: {{receivers: [{}], processors: [symbolize], exporters: [file]}}\n",
            receiver.split(':').next().unwrap()
        )
    };
    let unnamed = "    profiles/unnamed: {receivers: [profiling], exporters: [otlp]}";
    case.write(
        "agent.yaml",
        config("profiling: {samples_per_second: 199, reporter_interval: 200ms}", "agent") + unnamed,
    );
    case.write("gateway.yaml", config("otlp: {protocols: {grpc: }}", "gateway"));
    case.isolated(&format!(
        "{server:?} -F served -d :memory: -v >server.log 2>&1 &
        await curl -sf localhost:8002/buildid/$(readelf -n hidden | awk '/Build ID/ {{print $3}}')/debuginfo
        python3 $FIXTURES/faults/redirect.py 2>/dev/null & await curl -s 127.0.0.1:8003
        export DEBUGINFOD_URLS='ima:enforcing http://127.0.0.1:8003 ima:ignore'; start gateway profcol; start agent profcol
        for _ in 1 2 3 4 5 6; do ./hidden; done; stop agent gateway"
    ));
    for name in ["agent", "gateway"] {
        let own = Recording::from_records(&case.bytes(name)).only(|sample| sample.executable() == "hidden");
        own.assert_share(0.6, |sample| sample.chain().contains(";main;hidden;"));
    }
    let mut asked: Vec<_> = case
        .read("server.log")
        .lines()
        .filter(|line| line.contains("profcol/"))
        .map(|line| line.split("GET ").nth(1).unwrap().split(' ').next().unwrap().to_owned())
        .collect();
    asked.sort();
    assert!(asked.len() > 2 && asked.chunk_by(|a, b| a == b).all(|same| same.len() <= 2), "{asked:?}");
}

fn bpf_programs_have_names(case: &Case) {
    case.shell(r#"cc -O2 -o filtered "$FIXTURES/native/filtered.c""#);
    let is_slow = |sample: &profcol_integration::Sample| {
        sample.frames.last().is_some_and(|it| it.name.starts_with("bpf_prog_") && it.name.ends_with("_slow"))
    };
    record(case, "./filtered").assert_share(0.5, is_slow);
    case.sandbox(
        "./filtered >ready & await test -s ready; profcol record --frequency $HZ --pid $! -o earlier.otlp",
    );
    case.recording("earlier.otlp").assert_share(0.5, is_slow);
    // A seccomp filter has no name, and must not take that of the program before it.
    record(case, "./filtered calls")
        .assert_share(1.0, |sample| !sample.chain().contains("__seccomp_filter;bpf_prog_"));
}

/// Has a gateway name each address of `program`, from the root to the leaf.
fn named_by_gateway(case: &Case, addresses: &[u64]) -> Vec<Vec<Frame>> {
    let id = case.shell(&format!("{SPLIT}; install -D program debug/$(by_id program); by_id program"));
    let id = id.trim().trim_start_matches(".build-id/").trim_end_matches(".debug").replace('/', "");
    let mut request = synthetic::request(30);
    request.resource_profiles.truncate(1);
    let dictionary = request.dictionary.as_mut().unwrap();
    let attribute = |key_strindex, text: &str| {
        let value = Some(AnyValue { value: Some(any_value::Value::StringValue(text.to_owned())) });
        KeyValueAndUnit { key_strindex, value, unit_strindex: 0 }
    };
    dictionary.string_table.truncate(5);
    dictionary
        .string_table
        .extend(["process.executable.build_id.gnu", "profile.frame.type"].map(str::to_owned));
    dictionary.attribute_table = vec![KeyValueAndUnit::default(), attribute(5, &id), attribute(6, "native")];
    dictionary.mapping_table[1] = Mapping { attribute_indices: vec![1], ..Mapping::default() };
    let location = |address: &u64| Location {
        mapping_index: 1,
        address: *address,
        lines: Vec::new(),
        attribute_indices: vec![2],
    };
    dictionary.location_table.splice(1.., addresses.iter().map(location));
    dictionary
        .stack_table
        .splice(1.., (1..=addresses.len() as i32).map(|index| Stack { location_indices: vec![index] }));
    dictionary.function_table.truncate(1);
    dictionary.link_table.truncate(1);
    let profile = &mut request.resource_profiles[0].scope_profiles[0].profiles[0];
    profile.attribute_indices.clear();
    profile.samples = (1..=addresses.len() as i32)
        .map(|stack_index| Sample { stack_index, values: vec![1], ..Sample::default() })
        .collect();
    case.write("request", request.encode_to_vec());
    case.write(
        "profcol.yaml",
        "receivers: {otlp: {protocols: {http: }}}
processors: {symbolize: {debug_directories: [debug], memory_limit_mib: 2048, timeout: 5m}}
exporters: {file: {path: received, format: proto}}
service: {pipelines: {profiles: {receivers: [otlp], processors: [symbolize], exporters: [file]}}}",
    );
    case.isolated("start profcol profcol; post request; stop profcol");
    Recording::from_records(&case.bytes("received")).samples.into_iter().map(|sample| sample.frames).collect()
}

/// 10,000 addresses, spread evenly over the instructions of the program's functions.
fn addresses_in_functions(case: &Case) -> Vec<u64> {
    let hex = |text: &str| u64::from_str_radix(text, 16).unwrap();
    let symbols = case.shell("nm -S --defined-only program | awk '$3 ~ /^[tTW]$/ && $4 !~ /^(_start|_cgo|x_cgo)/ {print $1, $2}' | sort -u");
    let ranges = symbols
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(start, size)| hex(start)..hex(start) + hex(size));
    let mut all: Vec<_> = ranges.flatten().collect();
    all.sort_unstable();
    all.dedup();
    let addresses: Vec<_> = (0..10_000).map(|number| all[number * all.len() / 10_000]).collect();
    assert!(all.len() >= 10_000);
    case.write("addresses", addresses.iter().map(|address| format!("{address:#x}\n")).collect::<String>());
    addresses
}

const LARGE_PROGRAMS: [(&str, &str); 3] = [
    (
        "c",
        r#"source=$(dirname "$(cd "$FIXTURES"; cargo metadata --format-version 1 --filter-platform "$(uname -m)-unknown-linux-gnu" | grep -o '"[^"]*zstd-sys[^"]*Cargo.toml' | tr -d '"' | head -n 1)")/zstd/lib
        cc -O2 -g -shared -fPIC -DZSTD_DISABLE_ASM -o program "$source"/common/*.c "$source"/decompress/*.c"#,
    ),
    (
        "cpp",
        r#"printf '#include <regex>\nint main(int, char **words) { return std::regex_match(words[0], std::regex(words[1])); }' >large.cpp
        c++ -O2 -g -o program large.cpp"#,
    ),
    ("rust", r#"rustc --edition 2024 -O -g -o program "$FIXTURES/chain/threads.rs""#),
];

fn agrees_with_llvm_symbolizer(case: &Case, build: &str) {
    tools::program("llvm-symbolizer");
    case.shell(build);
    let ours = named_by_gateway(case, &addresses_in_functions(case));
    let theirs = case.shell("llvm-symbolizer --obj program --output-style=JSON --no-demangle <addresses");
    // Functions that the compiler has merged have several names, of which each reader may pick another.
    let symbols = case.shell("nm program");
    let places: std::collections::HashMap<_, _> =
        symbols.lines().filter_map(|line| Some((line.get(19..)?, line.get(..16)?))).collect();
    let mut differences = Vec::new();
    for (ours, theirs) in ours.iter().zip(theirs.lines()) {
        let [our_root, their_root] = [
            ours[0].system_name.clone(),
            theirs.rsplit("FunctionName\":\"").next().unwrap().split('"').next().unwrap().to_owned(),
        ];
        let is_alias = places.get(&*our_root).is_some_and(|place| places.get(&*their_root) == Some(place));
        let theirs: Value = serde_json::from_str(theirs).unwrap();
        let frames = theirs["Symbol"].as_array().unwrap().iter().rev();
        // Where the compiler has made a variant such as `f.part.0`, llvm gives that name and profcol the source's.
        let describe = |name: &str, file: &str, line: i64| {
            format!(
                "{} {}:{line}",
                name.split('.').next().unwrap(),
                if line > 0 { file.rsplit('/').next().unwrap() } else { "" }
            )
        };
        let expected: Vec<_> = frames
            .map(|it| {
                describe(
                    it["FunctionName"].as_str().unwrap(),
                    it["FileName"].as_str().unwrap(),
                    it["Line"].as_i64().unwrap(),
                )
            })
            .collect();
        let found: Vec<_> =
            ours.iter().map(|frame| describe(&frame.system_name, &frame.file, frame.line)).collect();
        let is_same = found == expected
            || (is_alias
                && found[1..] == expected[1..]
                && found[0].split(' ').nth(1) == expected[0].split(' ').nth(1));
        differences.extend((!is_same).then_some((found, expected)));
    }
    assert_eq!(ours.len(), theirs.lines().count());
    assert!(
        differences.is_empty(),
        "{} differ, such as {:?}",
        differences.len(),
        differences.iter().step_by(differences.len() / 3 + 1).collect::<Vec<_>>()
    );
}

fn go_agrees_with_addr2line(case: &Case) {
    case.build_go("goservice", "CGO_ENABLED=0", "-ldflags='-B 0x0123456789abcdef'");
    case.shell("mv goservice program");
    let addresses = addresses_in_functions(case);
    let theirs = case.shell("go tool addr2line program <addresses; strip program");
    let (ours, theirs) = (named_by_gateway(case, &addresses), theirs.lines().collect::<Vec<_>>());
    assert_eq!(2 * ours.len(), theirs.len());
    // It gives the outermost function, with the innermost line.
    for (frames, expected) in
        ours.iter().zip(theirs.chunks(2)).filter(|(_, expected)| !expected[1].ends_with(":-1"))
    {
        let leaf = frames.last().unwrap();
        assert_eq!([&frames[0].name, &format!("{}:{}", leaf.file, leaf.line)], expected);
    }
    assert!(ours.iter().filter(|frames| frames.len() > 1).count() > 500);
}
