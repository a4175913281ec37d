//! Samples carry the span that was active, and never another.

use std::collections::{BTreeSet, HashMap};

use profcol_integration::{Case, Kernel, Recording, Sample, Suite, tests, tools};

pub fn add(suite: &mut Suite) {
    for (name, compiler, library, program) in C_BUILDS {
        let test = move |case: &Case| c_publisher(case, compiler, library, program);
        suite.here(&format!("spans::c::{name}"), test);
        suite.only_with_all(
            name.starts_with("program_")
                || name.contains("local")
                || (name.starts_with("musl") && !name.contains("opened")),
        );
        // There glibc refuses to open a library whose static variables are aligned as strictly as the fixture's.
        if !name.contains("local") && !name.contains("lld") && name != "opened_initial_exec" {
            let library =
                library.replace("dialect=gnu2", "dialect=desc").replace("dialect=gnu", "dialect=trad");
            suite.on_arm64(&format!("spans::c::{name}"), move |case| {
                c_publisher(case, compiler, &library, program)
            });
        }
        if ["opened_descriptor_in_vector", "musl_opened_general_dynamic"].contains(&name) {
            suite.on(Kernel::OLDEST, &format!("spans::c::{name}"), test);
            suite.only_with_all(true);
        }
    }
    for (name, environment, flags) in GO_BUILDS {
        let test = move |case: &Case| go_labels(case, environment, flags);
        suite.here(&format!("spans::go::{name}"), test);
        suite.only_with_all(name != "stripped");
        suite.on_arm64(&format!("spans::go::{name}"), test);
        if name == "stripped" {
            suite.on(Kernel::OLDEST, &format!("spans::go::{name}"), test);
            suite.only_with_all(true);
        }
    }
    for mode in ["threads", "fork", "asyncio", "gevent"] {
        suite.here(&format!("spans::python::{mode}"), move |case| python(case, mode, false));
    }
    // Before 3.14 the publisher does not see uvloop's switches, and must leave them to the SDK's reader.
    suite.here("spans::python::uvloop", |case| python(case, "uvloop", true));
    tests!(suite.here: rust_on_tokio, bad_records_give_no_link_and_are_counted);
    tests!(suite.on_request: libdd);
    suite.on(Kernel::OLDEST, "spans::libdd", libdd);
    suite.only_with_all(true);
    tests!(suite.in_guest: obi_is_the_fallback);
    tests!(suite.on_request: the_service_comes_from_a_late_context_or_the_environment);
}

pub const BUILD_WORK: &str = r#"cc -O2 -shared -fPIC -o libwork.so "$FIXTURES/spans/work.c""#;
const LINKED: &str = "-L. -lpublisher -Wl,-rpath,$PWD";
const OWN: &str = "$FIXTURES/spans/publisher.c -rdynamic";

/// A name, the compiler, the library's flags and the program's.
const C_BUILDS: [(&str, &str, &str, &str); 19] = [
    ("program", "cc -s", "", OWN),
    ("program_by_lld", "clang -fuse-ld=lld -s", "", OWN),
    ("program_at_fixed_address", "cc -no-pie", "", OWN),
    ("static_program", "cc", "", "$FIXTURES/spans/publisher.c -static"),
    ("initial_exec", "cc -s", "-ftls-model=initial-exec", LINKED),
    ("general_dynamic", "cc -s", "-mtls-dialect=gnu", LINKED),
    ("descriptor", "cc -s", "-mtls-dialect=gnu2", LINKED),
    ("local_dynamic", "cc", "-DHIDDEN -DLARGE -ftls-model=local-dynamic", LINKED),
    ("opened_initial_exec", "cc", "-ftls-model=initial-exec", "-DOPENED"),
    ("opened_general_dynamic", "cc", "-DLARGE -mtls-dialect=gnu", "-DOPENED"),
    ("opened_descriptor", "cc", "-mtls-dialect=gnu2", "-DOPENED"),
    ("opened_descriptor_in_vector", "cc", "-DLARGE -mtls-dialect=gnu2", "-DOPENED"),
    (
        "opened_local_descriptor",
        "cc",
        "-DHIDDEN -DLARGE -ftls-model=local-dynamic -mtls-dialect=gnu2",
        "-DOPENED",
    ),
    ("musl_program", "musl-gcc", "", OWN),
    ("musl_initial_exec", "musl-gcc", "-ftls-model=initial-exec", LINKED),
    ("musl_general_dynamic", "musl-gcc", "-mtls-dialect=gnu", LINKED),
    ("musl_descriptor", "musl-gcc", "-mtls-dialect=gnu2", LINKED),
    ("musl_opened_general_dynamic", "musl-gcc", "-mtls-dialect=gnu", "-DOPENED"),
    ("musl_opened_descriptor", "musl-gcc", "-mtls-dialect=gnu2", "-DOPENED"),
];

const GO_BUILDS: [(&str, &str, &str); 3] = [
    ("stripped", "CGO_ENABLED=0", "-ldflags='-s -w'"),
    ("cgo_pie", "CGO_ENABLED=1", "-buildmode=pie -ldflags='-s -w'"),
    ("1_23_stripped", "CGO_ENABLED=0 GOTOOLCHAIN=go1.23.12", "-ldflags='-s -w'"),
];

fn build_c(case: &Case, compiler: &str, library: &str, program: &str) {
    tools::program(compiler.split(' ').next().unwrap());
    // The symbols of the three functions are exported, so that they outlive stripping.
    case.shell(&format!(
        r#"{compiler} -O2 -shared -fPIC {library} -o libpublisher.so "$FIXTURES/spans/publisher.c"
        {compiler} -O2 -pthread -DSECONDS={} -o main "$FIXTURES/spans/main.c" "$FIXTURES/spans/work.c" \
            "$FIXTURES/../../sdk/python/native/process_context.c" -Wl,--export-dynamic {program}"#,
        if case.frequency() > 500 { 2 } else { 8 }
    ));
    if compiler == "musl-gcc" {
        case.take_along("/lib/ld-musl-x86_64.so.1");
    }
}

pub fn record(case: &Case, command: &str) -> Recording {
    case.record("", &format!("{command} >spans"));
    case.recording("out.otlp")
}

/// Checks against the spans that the fixture has printed, each after the function that runs in it. Gives the
/// samples in those functions.
fn assert_no_wrong_link(case: &Case, recording: &Recording) -> Recording {
    let printed = case.read("spans");
    let function_of: HashMap<_, _> = printed
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(function, ids)| (ids, function))
        .collect();
    let functions: BTreeSet<_> = function_of.values().collect();
    let is_in =
        |sample: &Sample, function: &str| sample.frames.iter().any(|frame| frame.name.ends_with(function));
    let inside = recording.only(|sample| functions.iter().any(|function| is_in(sample, function)));
    inside.assert_share(1.0, |sample| {
        sample.link.as_ref().is_none_or(|(trace, span)| {
            function_of.get(&*format!("{trace} {span}")).is_some_and(|function| is_in(sample, function))
        })
    });
    recording.only(|sample| is_in(sample, "outside")).assert_share(1.0, |sample| sample.link.is_none());
    assert_eq!(functions.len(), 2);
    inside
}

pub fn assert_links(case: &Case, recording: &Recording) {
    assert_no_wrong_link(case, recording).assert_share(0.99, |sample| sample.link.is_some());
}

fn services(recording: &Recording) -> BTreeSet<&str> {
    recording
        .samples
        .iter()
        .filter(|sample| sample.link.is_some())
        .map(|sample| &*sample.resource["service.name"])
        .collect()
}

fn c_publisher(case: &Case, compiler: &str, library: &str, program: &str) {
    build_c(case, compiler, library, program);
    let recording = record(case, "./main plain");
    assert_links(case, &recording);
    assert_eq!(services(&recording), ["own"].into());
}

fn bad_records_give_no_link_and_are_counted(case: &Case) {
    build_c(case, "cc", "", OWN);
    case.write(
        "profcol.yaml",
        "receivers: {profiling: {samples_per_second: 99}}
exporters: {file: {path: received, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], exporters: [file]}}}",
    );
    let metrics = case.sandbox(
        "start profcol profcol
        for mode in wild invalid half fork; do ./main $mode >/dev/null; done; sleep 1
        busybox wget -qO- 127.0.0.1:8888/metrics; stop profcol",
    );
    let received =
        Recording::from_records(&case.bytes("received")).only(|sample| sample.executable() == "main");
    let is_forking = |sample: &Sample| {
        sample.resource["service.name"] == "own" && sample.frames.iter().any(|frame| frame.kind() == "kernel")
    };
    received.assert_share(1.0, |sample| sample.link.is_none() || is_forking(sample));
    received.assert_share(0.99, Sample::is_complete);
    for reason in ["unreadable", "invalid"] {
        let line = metrics
            .lines()
            .find(|line| line.starts_with("profcol_profiler_span_faults") && line.contains(reason))
            .unwrap();
        assert!(line.rsplit(' ').next().unwrap().parse::<u32>().unwrap() > 20, "{line}");
    }
    for mode in ["schema", "oversized"] {
        record(case, &format!("./main {mode}")).assert_share(0.99, |sample| sample.link.is_none());
    }
}

fn the_service_comes_from_a_late_context_or_the_environment(case: &Case) {
    build_c(case, "cc", "", OWN);
    let late = record(case, "env OTEL_SERVICE_NAME=outer ./main late");
    let last = late
        .samples
        .iter()
        .filter(|sample| sample.link.is_some())
        .max_by_key(|sample| sample.timestamps[0])
        .unwrap();
    assert_eq!(last.resource["service.name"], "own");

    case.shell(&format!("{}; cp shapes plain", crate::chains::BUILD_SHAPES));
    let recording = record(
        case,
        "sh -c 'TOKEN=hunter2 OTEL_RESOURCE_ATTRIBUTES=service.name=a,team=x%20y OTEL_SERVICE_NAME=b ./shapes; ./plain'",
    );
    let resource = |name| {
        &recording
            .samples
            .iter()
            .find(|sample| sample.executable() == name && sample.has("leaf"))
            .unwrap()
            .resource
    };
    assert_eq!(
        [
            &resource("shapes")["service.name"],
            &resource("shapes")["team"],
            &resource("plain")["service.name"]
        ],
        ["b", "x y", "unknown_service:plain"]
    );
    assert!(!case.read("out.otlp").contains("hunter2"));
}

fn go_labels(case: &Case, environment: &str, flags: &str) {
    case.build_go("spans/go", environment, flags);
    case.write(
        "profcol.yaml",
        "receivers: {profiling: {samples_per_second: '${env:HZ}', include_labels: [tenant], targets: {include: [{process.executable.name: alternate}]}}}
processors: {symbolize: }
exporters: {file: {path: received, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], processors: [symbolize], exporters: [file]}}}",
    );
    case.in_lockstep("export HZ; start profcol $LEAD profcol; for _ in $(seq $((1 + 500 / HZ))); do ./alternate; done >spans; stop profcol");
    let recording =
        Recording::from_records(&case.bytes("received")).only(|sample| sample.executable() == "alternate");
    assert_links(case, &recording);
    let is_labelled = |sample: &Sample| {
        sample.attributes.get("process.context.label.tenant").is_some_and(|value| value == "blue")
    };
    recording
        .only(|sample| sample.has("main.inA"))
        .assert_share(0.99, |sample| is_labelled(sample) && sample.chain().starts_with("runtime.goexit;"));
    assert!(!case.read("received").contains("secret"));
}

fn rust_on_tokio(case: &Case) {
    case.shell(r#"here=$PWD; cd "$FIXTURES"; cargo build --quiet --workspace --example alternate"#);
    std::fs::copy(tools::target().join("debug/examples/alternate"), case.path("alternate")).unwrap();
    let recording = record(case, "sh -c \"for _ in $(seq -s' ' $((1 + 500 / HZ))); do ./alternate; done\"");
    assert_links(case, &recording);
    assert_eq!(services(&recording), ["alternate"].into());
}

fn libdd(case: &Case) {
    static BUILDING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let turn = BUILDING.lock();
    let target = tools::cache().join("libdd");
    case.shell(&format!(
        r#"{BUILD_WORK}
        cargo rustc --quiet --locked --manifest-path "$FIXTURES/spans/libdd/Cargo.toml" --target-dir {target:?} --example alternate \
            -- -L "$PWD" -C link-arg=-Wl,--export-dynamic-symbol=otel_thread_ctx_v1,-rpath,"$PWD" -C strip=symbols 2>&1
        cp {target:?}/debug/examples/alternate ."#
    ));
    drop(turn);
    let recording = record(case, "./alternate");
    assert_links(case, &recording);
    assert_eq!(services(&recording), ["own"].into());
}

/// The start of a command that runs a Python script under the SDK, with no change to it.
pub fn instrumented_python(case: &Case, exporter: &str) -> String {
    let bin = tools::python().with_file_name("");
    case.take_python_along("/usr/bin/python3");
    case.take_along(bin.parent().unwrap());
    let options = format!(
        "--service_name own --traces_exporter {exporter} --metrics_exporter none --logs_exporter none"
    );
    format!("{:?} {options} {:?}", bin.join("opentelemetry-instrument"), tools::python())
}

fn python(case: &Case, mode: &str, sdk_spans: bool) {
    case.shell(&format!(r#"{BUILD_WORK}; cp "$FIXTURES/spans/alternate.py" ."#));
    case.write(
        "profcol.yaml",
        format!(
            "receivers: {{profiling: {{samples_per_second: {}, sdk_spans: {sdk_spans}}}}}
processors: {{symbolize: }}
exporters: {{file: {{path: received, format: proto}}}}
service: {{pipelines: {{profiles: {{receivers: [profiling], processors: [symbolize], exporters: [file]}}}}}}",
            case.frequency()
        ),
    );
    let python = instrumented_python(case, "none");
    case.in_lockstep(&format!(
        "start profcol $LEAD profcol; {python} alternate.py {mode} >spans; stop profcol"
    ));
    let recording = Recording::from_records(&case.bytes("received"));
    assert_links(case, &recording);
    assert_eq!(services(&recording), ["own"].into());
}

fn obi_is_the_fallback(case: &Case) {
    case.shell(crate::chains::BUILD_SHAPES);
    let bpftool = case.take_along(tools::program("bpftool"));
    case.write(
        "profcol.yaml",
        "receivers: {profiling: {samples_per_second: 99, obi_process_ctx: true}}
exporters: {file: {path: received, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], exporters: [file]}}}",
    );
    let log = case.sandbox(&format!(
        r#"fails profcol --config profcol.yaml
        mount -t bpf none /sys/fs/bpf; start profcol profcol; cp shapes other
        sh -c 'until test -e go; do sleep 0.1; done; exec ./shapes' & task=$!
        id="$((task % 256)) $((task / 256)) 0 0"
        {bpftool} map update pinned /sys/fs/bpf/otel/traces_ctx_v1 key $id $id value $(seq 24)
        touch go; ./other; wait $task; stop profcol"#
    ));
    assert!(log.contains("bpf_fs_root"), "{log}");
    let received = Recording::from_records(&case.bytes("received"));
    let ids = ("0102030405060708090a0b0c0d0e0f10".to_owned(), "1112131415161718".to_owned());
    received
        .only(|sample| sample.executable() == "shapes")
        .assert_share(0.98, |sample| sample.link.as_ref() == Some(&ids));
    received.only(|sample| sample.executable() == "other").assert_share(1.0, |sample| sample.link.is_none());
}
