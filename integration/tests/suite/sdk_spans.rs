//! Real services with OpenTelemetry's own packages get links, names and wall times with no change.

use std::path::PathBuf;

use profcol_integration::{Case, Frame, Kernel, Machine, Recording, Sample, Suite, skip, tests, tools};
use serde_json::Value;

use crate::python::{USUAL_VERSIONS, VERSIONS};
use crate::spans::{BUILD_WORK, assert_links, record};

/// Prepares a service for the packages of an age, and gives the command that starts it.
type Service = fn(&Case, &str) -> String;

const LAST_TRACE: &str = "aa000000000000000000000000000001";
const POOL: &str = "CachedThreadPool";
const VIRTUAL: &str = "VirtualThreadPerTaskExecutor";

/// The first of each language also runs with packages that are a year old, and for 100,000 samples.
const SERVICES: [(&str, Service); 4] = [
    ("java_agent", |case, age| java(case, age, 25, "-XX:+UseG1GC", &format!("agent {POOL}"))),
    ("node", |case, age| node(case, age, 26, "")),
    ("python_uvloop", |case, age| python(case, age, "python routes.py")),
    ("go", |case, age| go(case, age, "-ldflags='-s -w'")),
];

/// Each with whether it runs without `--all`.
const OTHERS: [(&str, bool, Service); 18] = [
    ("java_sdk_virtual_shenandoah", false, |case, age| {
        java(case, age, 25, "-XX:+UseShenandoahGC -XX:+UseCompactObjectHeaders", &format!("sdk {VIRTUAL}"))
    }),
    ("java_agent_virtual_21", false, |case, age| {
        java(case, age, 21, "-XX:+UseParallelGC", &format!("agent {VIRTUAL}"))
    }),
    ("java_sdk_old", false, |case, _| {
        java(case, "old", 25, "-XX:-UseCompressedOops", &format!("sdk {POOL}"))
    }),
    ("java_17", false, |case, age| {
        java(case, age, 17, "-XX:-UseCompressedClassPointers -XX:-CompactStrings", &format!("sdk {POOL}"))
    }),
    ("java_11", false, |case, age| java(case, age, 11, "-XX:+UseG1GC", &format!("agent {POOL}"))),
    ("java_8", false, |case, age| java(case, age, 8, "", &format!("agent {POOL}"))),
    ("java_publisher_in_agent", false, |case, age| {
        let flags = format!("-XX:+UseZGC -Dotel.javaagent.extensions={}", java_publisher(case));
        java(case, age, 25, &flags, &format!("agent {POOL}"))
    }),
    ("java_publisher_in_sdk", true, |case, age| {
        let jar = java_publisher(case);
        java(case, age, 25, "-XX:+UseZGC", &format!("sdk {POOL}")).replace("-cp '", &format!("-cp '{jar}:"))
    }),
    ("node_24", false, |case, age| node(case, age, 24, "")),
    ("node_22_with_frames", false, |case, age| node(case, age, 22, "--experimental-async-context-frame")),
    ("node_publisher", true, |case, age| node_with_publisher(case, age, "node".into())),
    ("node_18_publisher", false, |case, _| node_with_publisher(case, "old", node_binary(18))),
    ("node_22_publisher", false, |case, age| node_with_publisher(case, age, node_binary(22))),
    ("node_26_publisher", false, |case, age| {
        case.write("receiver", "sdk_spans: false");
        node_with_publisher(case, age, node_binary(26))
    }),
    ("python_prefork", false, |case, age| {
        python(case, age, "gunicorn -w 2 -k uvicorn.workers.UvicornWorker -b 127.0.0.1:8080 routes:app")
    }),
    ("go_pie", false, |case, age| go(case, age, "-buildmode=pie")),
    ("go_1_24", false, |case, _| go(case, "old", "-ldflags=-s")),
    ("go_unoptimized", false, |case, age| go(case, age, "-gcflags=-N")),
];

pub fn add(suite: &mut Suite) {
    for (name, service) in SERVICES {
        suite.here(&format!("sdk_spans::{name}"), move |case| short_run(case, &service(case, "current")));
        suite.here(&format!("sdk_spans::{name}::old"), move |case| short_run(case, &service(case, "old")));
        suite.only_with_all(true);
        suite
            .here(&format!("sdk_spans::{name}::long"), move |case| long_run(case, &service(case, "current")));
        suite.only_with_all(true);
    }
    for (name, is_usual, service) in OTHERS {
        suite.here(&format!("sdk_spans::{name}"), move |case| short_run(case, &service(case, "current")));
        suite.only_with_all(!is_usual);
    }
    suite.on(Kernel::OLDEST, "sdk_spans::go", |case| short_run(case, &go(case, "current", "")));
    suite.only_with_all(true);
    suite.on_arm64("sdk_spans::go", |case| short_run(case, &go(case, "current", "")));
    tests!(suite.on_arm64: node_objects_of_other_shapes);
    suite.on_arm64("sdk_spans::python", |case| python_version(case, "3.14"));
    suite.on_arm64("sdk_spans::java", |case| {
        short_run(case, &java(case, "current", 25, "", &format!("sdk {POOL}")))
    });
    for version in VERSIONS {
        suite.here(&format!("sdk_spans::python::{version}"), move |case| python_version(case, version));
        suite.only_with_all(!USUAL_VERSIONS.contains(&version));
    }
    tests!(suite.here: node_objects_of_other_shapes, the_thread_context_for_node, a_service_has_the_name_that_it_was_given);
    tests!(suite.on_request: elastics_agent);
}

fn packages(age: &str) -> PathBuf {
    let path = tools::cache().join(format!("sdks-{age}"));
    if path.exists() { path } else { skip(format!("scripts/test installs the {age} SDKs")) }
}

fn jdk(version: u32) -> String {
    crate::java::home(version).display().to_string()
}

fn java(case: &Case, age: &str, version: u32, flags: &str, arguments: &str) -> String {
    let (home, packages) = (jdk(version), packages(age).display().to_string());
    case.shell(&format!(
        r#"'{home}/bin/javac' {release} -d . -cp '{packages}/jars/*' "$FIXTURES/traced/java/Routes.java""#,
        release = if case.is_arm64() { "--release 21" } else { "" }
    ));
    case.take_along(format!("{packages}/jars"));
    let java =
        if case.is_arm64() { crate::java::ON_ARM64 } else { &format!("'{home}/bin/java' -XX:-UsePerfData") };
    let agent = format!("-javaagent:{packages}/opentelemetry-javaagent.jar");
    let agent = if arguments.starts_with("agent") { &agent } else { "" };
    // Frames tell the check which span is right, and inlined ones are only as exact as the VM's records.
    let exact = "-XX:CompileCommand=quiet '-XX:CompileCommand=dontinline,Routes::work_in_*'";
    format!(
        "{java} -Xmx160m {exact} {flags} {agent} -Dotel.service.name=routes -cp '.:{packages}/jars/*' Routes {arguments}"
    )
}

fn java_publisher(case: &Case) -> String {
    case.shell(r#"cp -r "$FIXTURES/../../sdk/java" sdk; mvn -q -B -f sdk package 2>&1"#);
    case.path("sdk/target/profcol-otel.jar").display().to_string()
}

fn node_binary(major: u32) -> PathBuf {
    let path = tools::cache().join(format!("node{major}/bin/node"));
    if path.exists() { path } else { skip(format!("scripts/test installs Node.js {major}")) }
}

fn node(_: &Case, age: &str, major: u32, flags: &str) -> String {
    format!(
        "env NODE_PATH={:?} {:?} {flags} $FIXTURES/traced/node/routes.js",
        packages(age).join("node_modules"),
        node_binary(major)
    )
}

fn node_with_publisher(case: &Case, age: &str, binary: PathBuf) -> String {
    let headers = tools::cache().join("node26");
    case.shell(&format!(r#"npm_config_nodedir={headers:?} npm install --silent --prefix . --install-links "$FIXTURES/../../sdk/node""#));
    node(case, age, 26, "--require profcol-otel")
        .replace(&format!("{:?}", node_binary(26)), &format!("{binary:?}"))
}

fn python(case: &Case, age: &str, command: &str) -> String {
    case.shell(r#"cp "$FIXTURES/traced/python/routes.py" ."#);
    format!(
        "env PATH={:?}:\"$PATH\" opentelemetry-instrument --service_name routes {command}",
        packages(age).join("bin")
    )
}

fn go(case: &Case, age: &str, flags: &str) -> String {
    // In the older build no frame of gRPC's keeps the context, so there the handler has a use for it.
    let older = "export GOTOOLCHAIN=go1.24.11; rm go.mod go.sum; go mod init routes
        sed -i 's/Check(context.Context, /Check(ctx context.Context, _ /; s/CheckResponse{}, nil/CheckResponse{}, ctx.Err()/' main.go
        go get go.opentelemetry.io/otel/sdk@v1.39.0 go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp@v1.39.0 \
            go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp@v0.64.0 \
            go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc@v0.64.0";
    let older = if age == "old" { older } else { "" };
    case.shell(&format!("exec 2>&1; cp \"$FIXTURES\"/traced/go/* .\n{older}\nCGO_ENABLED=0 go build -buildvcs=false {flags} -o service"));
    "./service".to_owned()
}

/// The script that runs a service under load. The first requests make it load what they need.
fn script(case: &Case, service: &str, hz: &str, load: &str) -> String {
    let more = std::fs::read_to_string(case.path("receiver")).unwrap_or_default();
    case.write(
        "profcol.yaml",
        format!(
            "receivers:
  profiling: {{samples_per_second: '${{env:HZ}}', reporter_interval: 500ms, {more}}}
  otlp: {{protocols: {{http: }}}}
processors: {{symbolize: , trace_correlation: {{max_memory_mib: 512, wait: 10m}}}}
exporters: {{file: {{path: received, format: proto}}, viewer: {{max_memory_mib: 512}}}}
service:
  pipelines:
    profiles: {{receivers: [profiling], processors: [symbolize, trace_correlation], exporters: [file, viewer]}}
    traces: {{receivers: [otlp], processors: [trace_correlation], exporters: [viewer]}}"
        ),
    );
    case.take_python_along("/usr/bin/python3");
    case.shell(r#"cp "$FIXTURES/traced/load.py" ."#);
    format!(
        "export HZ={hz} OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318 \
            OTEL_METRICS_EXPORTER=none OTEL_LOGS_EXPORTER=none OTEL_BSP_SCHEDULE_DELAY=200 OTEL_NODE_RESOURCE_DETECTORS=env
        start profcol $LEAD profcol
        {service} >service.log 2>&1 & service=$!
        answers() {{ busybox wget -qO- 127.0.0.1:8080/$1 >/dev/null 2>&1; }}
        until answers a && answers b; do kill -0 $service || {{ cat service.log; exit 1; }}; sleep 0.3; done
        /usr/bin/python3 load.py 1; date +%s%N >began; {load}
        has_pauses() {{ busybox wget -qO- '127.0.0.1:4343/wall-time.json?where=span.name=b' >times; grep -q 'onCpu.:[1-9].*pause' times; }}
        # A service sends its spans in order, and some do not send the last ones as they end.
        last={LAST_TRACE}; busybox wget -qO- --header \"traceparent: 00-$last-0000000000000001-01\" 127.0.0.1:8080/a
        has_last() {{ busybox wget -qO- 127.0.0.1:4343/wall-time.json?where=trace_id=$last | grep -q '^...service.:.routes.,.name.:.GET[^,]*,.spans.:1,'; }}
        await has_last; await has_pauses; kill $service; wait $service || true; stop profcol"
    )
}

fn short_run(case: &Case, service: &str) {
    // Go's RPC gets the fewest samples, and a share of 99% needs hundreds.
    let seconds =
        if matches!(case.machine(), Machine::Host) && !case.path("go.mod").exists() { 3 } else { 10 };
    case.in_lockstep(&script(case, service, "$HZ", &format!("/usr/bin/python3 load.py {seconds}")));
    check(case);
}

/// Here the collector's threads run beside the handlers. Under half of the samples in spans can be in handlers.
fn long_run(case: &Case, service: &str) {
    let load = "in_spans() { busybox wget -qO- 127.0.0.1:8888/metrics | sed -n 's/^profcol_profiler_samples_in_spans.* //p'; }
        enough=$(($(in_spans) + 330000)); while [ $(in_spans) -lt $enough ]; do /usr/bin/python3 load.py 5; done";
    case.isolated(&format!("LEAD='nice -n -20'\n{}", script(case, service, "4999", load)));
    let samples = check(case);
    assert!(samples >= 100_000, "{samples}");
}

/// Gives the number of samples in handlers.
fn check(case: &Case) -> i64 {
    let route = |sample: &Sample| {
        let name = sample.frames.iter().find_map(|frame| frame.name.split_once("work_in_"))?.1;
        let name = name.replace("unsampled", "none");
        ["a", "b", "rpc", "none"].into_iter().find(|route| *route == name)
    };
    let began = case.read("began").trim().parse().unwrap();
    let is_kept = |frame: &Frame| frame.name.contains("work_in_") || frame.name == "runtime.copystack";
    let all = Recording::from_records_keeping(&case.bytes("received"), is_kept).during(began..u64::MAX);
    assert_eq!(all.weight(|sample| sample.has("runtime.copystack") && sample.link.is_some()), 0);
    let all = all.only(|sample| !sample.has("runtime.copystack"));
    let inside = all.only(|sample| route(sample).is_some_and(|route| route != "none"));
    let after_its_span = all.only(|sample| route(sample) == Some("none"));
    assert!(after_its_span.total() > 0 && after_its_span.weight(|sample| sample.link.is_some()) == 0);
    // A name shows that the trace has a span with that id, and which.
    inside.assert_share(1.0, |sample| {
        let (route, name) =
            (route(sample).unwrap(), |key| sample.attributes.get(key).map_or("", String::as_str));
        sample.link.as_ref().is_none_or(|(trace, _)| {
            let (own, root) = (name("span.name"), name("span.root.name"));
            match route {
                "rpc" => trace.starts_with("bb") && own.ends_with("Health/Check"),
                "a" => trace.starts_with("aa") && root.starts_with("GET") && own == root,
                _ => trace.starts_with("bb") && root.starts_with("GET") && own == "b",
            }
        })
    });
    // Outside the handlers too, no ids are made of other bytes.
    all.assert_share(1.0, |sample| {
        sample.link.as_ref().is_none_or(|(trace, _)| ["aa", "bb", "cc"].contains(&&trace[..2]))
    });
    for wanted in ["a", "b"].into_iter().chain(case.path("go.mod").exists().then_some("rpc")) {
        inside
            .only(|sample| route(sample) == Some(wanted))
            .assert_share(0.99, |sample| sample.link.is_some());
    }
    inside.assert_share(1.0, |sample| sample.resource["service.name"] == "routes");

    let times: Value = serde_json::from_str(&case.read("times")).unwrap();
    let part = |name: &str, key: &str| {
        times[0]["parts"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()[key]
            .as_u64()
            .unwrap()
    };
    assert!(part("pause", "suspended") >= 9_000_000 * part("pause", "spans"), "{times}");
    assert!(part("b", "onCpu") > 2 * part("pause", "onCpu"), "{times}");
    println!(
        "{} samples in handlers, {} with a link",
        inside.total(),
        inside.weight(|sample| sample.link.is_some())
    );
    inside.total()
}

/// With so many other variables that the trie has each kind of node.
fn python_version(case: &Case, version: &str) {
    let python = if case.is_arm64() {
        "/usr/bin/python3".into()
    } else {
        crate::python::home(version).join("bin/python3")
    };
    let age = if version == "3.9" { "old" } else { "current" };
    case.shell(&format!(
        r#"{BUILD_WORK}; cp "$FIXTURES/spans/alternate.py" .
        cp -r {:?}/lib/python*/site-packages/opentelemetry* {0:?}/lib/python*/site-packages/typing_extensions.py .
        test {age} = current || cp -r {0:?}/lib/python*/site-packages/importlib_metadata {0:?}/lib/python*/site-packages/zipp ."#,
        packages(age)
    ));
    case.write(
        "main.py",
        "import contextvars, os, runpy
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
trace.set_tracer_provider(TracerProvider())
contextvars.ContextVar('current_context').set({'current': 1})
for number in range(int(os.environ['OTHERS'])): contextvars.ContextVar(f'other{number}').set(number)
runpy.run_path('alternate.py')",
    );
    for (others, mode) in [(40, "asyncio"), (0, "fork")] {
        assert_links(case, &record(case, &format!("env OTHERS={others} {python:?} main.py {mode}")));
    }
}

fn node_shapes(case: &Case, mode: &str) -> Recording {
    let modules = packages("current").join("node_modules");
    case.take_along(modules.join("@opentelemetry"));
    let script = case.take_along(tools::workspace().join("integration/fixtures/traced/node/shapes.js"));
    let node = if case.is_arm64() { crate::node::on_arm64(case).into() } else { node_binary(26) };
    record(case, &format!("env NODE_PATH={modules:?} {node:?} {script:?} {mode}"))
}

fn node_objects_of_other_shapes(case: &Case) {
    assert_links(case, &node_shapes(case, "sdk"));
}

fn the_thread_context_for_node(case: &Case) {
    assert_links(case, &node_shapes(case, "datadog"));
}

fn elastics_agent(case: &Case) {
    let (home, jars) = (jdk(21), packages("current").join("jars/*"));
    let agent = tools::cache().join("elastic-apm-agent.jar").display().to_string();
    case.shell(&format!(r#"'{home}/bin/javac' -d . -cp {jars:?} "$FIXTURES/traced/java/Alternate.java""#));
    let options = [
        "universal_profiling_integration_enabled=true",
        "disable_send=true",
        "cloud_provider=NONE",
        "log_level=OFF",
    ];
    let options = options.map(|option| format!("-Delastic.apm.{option}")).join(" ");
    assert_links(
        case,
        &record(
            case,
            &format!("'{home}/bin/java' -XX:+UseZGC -javaagent:{agent} {options} -cp .:{jars:?} Alternate"),
        ),
    );
}

fn a_service_has_the_name_that_it_was_given(case: &Case) {
    case.write("Spin.java", "class Spin { public static void main(String[] a) { while (a.length > 0) {} } }");
    case.write("options", "-Dotel.resource.attributes=service.name=lost,team=blue -Dotel.service.name=given");
    let java = format!("'{}/bin/java' -XX:-UsePerfData", jdk(25));
    case.write("spin.c", "int main(int count, char **words) { for (words[0][0] = 0; count;) {} }");
    let output = case.sandbox(&format!(
        "cc -o checker spin.c; ln -s checker server; ln -s checker a-server-with-a-long-name
        OTEL_SERVICE_NAME=outer {java} @options Spin.java on & sleep 2; profcol explain $! --duration 500ms; kill $!
        ./a-server-with-a-long-name & sleep 0.2; profcol explain $! --duration 100ms; kill $!
        profcol record --duration 500ms -o out.otlp -- ./server"
    ));
    for expected in [
        "service.name: given",
        "team: blue",
        "has not used OpenTelemetry",
        "0.0% of the samples had a span",
        "unknown_service:a-server-with-a-long-name",
    ] {
        assert!(output.contains(expected), "{output}");
    }
    let recording =
        case.recording("out.otlp").only(|sample| sample.has("main") && sample.executable() == "checker");
    recording.assert_share(1.0, |sample| sample.resource["service.name"] == "unknown_service:server");
}
