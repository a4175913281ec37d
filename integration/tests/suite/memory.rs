//! What is allocated, and what stays in use.

use profcol_integration::{Case, Kernel, Recording, Sample, Suite, tests, tools};

use crate::java;

const GIB: f64 = (1u64 << 30) as f64;
const BUILD_C: &str = r#"cc -O2 -o shares "$FIXTURES/memory/shares.c""#;

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        c_with_glibc_and_musl,
        cxx_over_each_allocator,
        rust,
        sanitized_programs_and_late_children_run,
        go_agrees_with_its_own_profile,
        an_agent_sees_what_grows_within_its_memory,
    );
    for version in ["3.9", "3.10", "3.12", "3.14", "3.14t", "3.15"] {
        suite.here(&format!("memory::python::{version}"), move |case| python(case, version));
        suite.only_with_all(version != "3.14");
    }
    for version in [8, 11, 17, 21, 25] {
        suite.here(&format!("memory::jvm::{version}"), move |case| jvm(case, version));
        suite.only_with_all(version != 25);
    }
    tests!(suite.on_arm64: c_with_glibc_and_musl, go_agrees_with_its_own_profile);
    suite.on(Kernel::USUAL, "memory::the_last_heap_before_an_oom_kill", the_last_heap_before_an_oom_kill);
    suite.only_with_all(true);
    tests!(suite.on_request: a_leak_is_seen_after_a_burst, go_says_when_the_linker_has_turned_sampling_off);
}

pub fn of_type(recording: &Recording, kind: &str) -> Recording {
    recording.only(|sample| sample.profile["type"].split('/').next() == Some(kind))
}

#[track_caller]
fn assert_near(recording: &Recording, kind: &str, function: &str, expected: f64) {
    let found = of_type(recording, kind).weight(|it| it.is_complete() && it.has(function)) as f64;
    println!("{kind} of {function}: {:.3} of what is expected", found / expected);
    assert!((found / expected - 1.0).abs() < 0.1, "{function} has {found} of {kind}, and not {expected}");
}

/// The names of the functions start with `prefix`.
#[track_caller]
fn assert_shares(recording: &Recording, prefix: &str) {
    let [small, large, leak] = ["small", "large", "leak"].map(|name| format!("{prefix}{name}"));
    for (function, gibibytes) in [(&small, 1.5), (&large, 0.5), (&leak, 1.0)] {
        assert_near(recording, "alloc_space", function, gibibytes * GIB);
    }
    assert_near(recording, "alloc_objects", &small, 6144.0 * 1024.0);
    assert_near(recording, "inuse_space", &leak, GIB);
    of_type(recording, "inuse_space").assert_share(0.98, |sample| sample.has(&leak));
}

fn record(case: &Case, command: &str) -> Recording {
    println!("{}", case.record("--memory", command));
    case.recording("out.otlp")
}

fn c_with_glibc_and_musl(case: &Case) {
    for compiler in ["cc", "musl-gcc"] {
        case.shell(&BUILD_C.replacen("cc", compiler, 1));
        let recording = record(case, "./shares");
        assert_shares(&recording, "");
        assert_near(&recording, "inuse_objects", "leak", 16.0 * 1024.0);
        of_type(&recording, "inuse_space").assert_share(0.99, |it| it.chain().ends_with("main;leak;"));
    }
}

fn cxx_over_each_allocator(case: &Case) {
    case.shell(r#"c++ -std=c++17 -O2 -o shares "$FIXTURES/memory/shares.cpp""#);
    for allocator in ["", "libjemalloc.so.2", "libtcmalloc_minimal.so.4"] {
        let output = case
            .record("--memory", &format!(r#"sh -c 'LD_PRELOAD="$LD_PRELOAD {allocator}" exec ./shares'"#));
        assert!(!output.contains("cannot be preloaded"), "{output}");
        assert_shares(&case.recording("out.otlp"), "");
    }
}

fn a_leak_is_seen_after_a_burst(case: &Case) {
    case.write(
        "burst.c",
        "#include <stdlib.h>\n#include <unistd.h>
        void *volatile seen;
        void leak(void) { for (int i = 0; i < 256; i++) seen = i % 2 ? valloc(1 << 20) : malloc(1 << 20); }
        int main(void) { for (int i = 0; i < 5000000; i++) free(seen = malloc(100000)); sleep(4); leak(); }",
    );
    case.shell("cc -o burst burst.c");
    let recording = record(case, "./burst");
    assert_near(&recording, "alloc_space", "main", 5e11);
    assert_near(&recording, "inuse_space", "leak", GIB / 4.0);
}

fn sanitized_programs_and_late_children_run(case: &Case) {
    case.write("plain.c", "#include <stdlib.h>\nint main(void) { free(malloc(1 << 20)); }");
    for sanitizer in ["address", "thread"] {
        case.shell(&format!("gcc -fsanitize={sanitizer} -o plain plain.c"));
        // ThreadSanitizer does not know the widest randomization of addresses.
        assert!(of_type(&record(case, "setarch -R ./plain"), "alloc_space").total() >= 1 << 19);
    }
    case.sandbox(
        "TMPDIR=$PWD profcol record --memory -o out.otlp -- sh -c '(until [ -e go ]; do sleep 0.1; done; /bin/echo late) >late 2>&1 &'
        touch go; await grep -q late late",
    );
    assert_eq!(case.read("late"), "late\n");
}

fn rust(case: &Case) {
    case.shell(r#"rustc --edition 2024 -O "$FIXTURES/memory/shares.rs""#);
    assert_shares(&record(case, "./shares"), "");
}

fn python(case: &Case, version: &str) {
    let python = tools::cache().join(format!("python{version}/bin/python"));
    if !python.exists() {
        profcol_integration::skip(format!("scripts/test installs Python {version}"));
    }
    let recording = record(case, &format!(r#"{python:?} "$FIXTURES/memory/shares.py""#));
    assert_shares(&recording, "");
    assert_eq!(of_type(&recording, "alloc_space").weight(|it| it.has("object_calloc")), 0);
}

fn go_agrees_with_its_own_profile(case: &Case) {
    for flags in ["-ldflags='-s -w'", "-buildmode=pie"] {
        case.build_go("memory/go", "CGO_ENABLED=0", flags);
        let ours = record(case, "./shares >own.pb.gz");
        case.shell(
            "profcol convert own.pb.gz -o own.otlp"
                .replace("profcol", &tools::profcol().to_string_lossy())
                .as_str(),
        );
        let own = case.recording("own.otlp");
        for kind in ["alloc_space", "alloc_objects", "inuse_space", "inuse_objects"] {
            for chain in ["main.main;main.small;", "main.main;main.large;", "main.main;main.leak;"] {
                let [found, expected] = [&ours, &own]
                    .map(|it| of_type(it, kind).weight(|sample| sample.chain().ends_with(chain)));
                // Each reading rounds its part.
                assert!(
                    (found - expected).abs() <= 64,
                    "{kind} of {chain} is {found}, and Go says {expected}"
                );
            }
        }
        assert_near(&ours, "inuse_space", "main.leak", GIB);
    }
}

fn go_says_when_the_linker_has_turned_sampling_off(case: &Case) {
    case.write(
        "main.go",
        "package main\nimport \"time\"\nfunc main() { for start := time.Now(); time.Since(start) < 2e9; {} }",
    );
    case.shell("go build -o plain main.go");
    for flags in ["--memory --duration 1s", "--memory"] {
        let output = case.record(flags, "./plain");
        assert!(output.contains("its linker saw no use"), "{output}");
    }
}

fn jvm(case: &Case, version: u32) {
    let home = java::home(version);
    case.shell(&format!(r#"{home:?}/bin/javac -d . "$FIXTURES/memory/Shares.java""#));
    let recording = record(case, &format!("{home:?}/bin/java -XX:+UseG1GC -Xmx512m Shares"));
    assert_near(&recording, "alloc_space", "Shares.main", 16.0 * GIB);
    for (method, class, gibibytes) in
        [("Shares.small", "new int[]", 12.0), ("Shares.large", "new byte[]", 4.0)]
    {
        let of_method = of_type(&recording, "alloc_space").only(|sample| sample.has(method));
        of_method
            .assert_share(0.99, |sample| sample.is_complete() && sample.frames.last().unwrap().name == class);
        let share = of_method.total() as f64 / (16.0 * GIB);
        println!("{method}: {share:.3}");
        assert!((share - gibibytes / 16.0).abs() < 0.05, "{method} has {share}");
    }
}

const AGENT: &str =
    "receivers: {profiling: {samples_per_second: 97, reporter_interval: 500ms, memory: {interval: 1s}}}
processors: {symbolize: }
exporters: {file: {path: out, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], processors: [symbolize], exporters: [file]}}}";

fn an_agent_sees_what_grows_within_its_memory(case: &Case) {
    case.shell(BUILD_C);
    case.write("agent.yaml", AGENT);
    case.sandbox(
        "profcol preload sampler.so; start agent profcol --set receivers.profiling.memory_limit_mib=12 \
            --set receivers.profiling.kernel_memory_mib=8 --set receivers.profiling.memory.max_samples_per_second=10000
        PROFCOL_SAMPLE_BYTES=65536 LD_PRELOAD=./sampler.so ./shares slowly &
        await grep -q 'table of live allocations is full' agent.log; sleep 2; kill -STOP $!; sleep 2; stop agent",
    );
    let recording = Recording::from_records(&case.bytes("out")).only(|sample| sample.has("leak"));
    let in_use = of_type(&recording, "inuse_space");
    let mut times: Vec<_> = in_use.samples.iter().map(|sample| &sample.profile["time"]).collect();
    times.dedup();
    let readings: Vec<_> =
        times.iter().map(|time| in_use.weight(|sample| sample.profile["time"] == **time) as f64).collect();
    let (first, last) = (readings[0], readings[readings.len() - 1]);
    assert!(readings.len() >= 4 && last > 2.0 * first, "{readings:?}");
    assert_near(&recording, "alloc_space", "leak", last);
    assert!(of_type(&recording, "page_faults").total() as f64 * 4096.0 > last / 2.0);
}

fn the_last_heap_before_an_oom_kill(case: &Case) {
    case.shell(BUILD_C.replace("-o shares", "-o in_c").as_str());
    case.build_go("memory/go", "CGO_ENABLED=0", "");
    case.write("agent.yaml", AGENT.replace("interval: 1s", "interval: 1h"));
    case.take_along(case.shell("realpath -s $(cc -print-file-name=libdl.so.2)").trim());
    case.sandbox(
        "mkdir -p groups; busybox mount -t cgroup2 none groups; echo +memory >groups/cgroup.subtree_control; mkdir groups/small
        echo 200M >groups/small/memory.max; profcol preload sampler.so; start agent profcol
        for program in in_c shares; do
            fails sh -c \"echo 0 >groups/small/cgroup.procs; LD_PRELOAD=./sampler.so exec ./$program slowly\"
        done
        sleep 2; stop agent; busybox rmdir groups/small; busybox umount groups",
    );
    let in_use = of_type(&Recording::from_records(&case.bytes("out")), "inuse_space");
    let is_marked = |sample: &Sample| sample.resource.contains_key("profcol.oom_killed");
    for leak in ["leak", "main.leak"] {
        let mebibytes = in_use.weight(|sample| is_marked(sample) && sample.has(leak)) >> 20;
        assert!((120..240).contains(&mebibytes), "{leak} has {mebibytes} MiB\n{}", case.read("agent.log"));
    }
}
