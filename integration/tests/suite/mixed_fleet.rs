//! A gateway names the frames of an agent of the other architecture.

use profcol_integration::{Case, Recording, Suite, tools};

pub fn add(suite: &mut Suite) {
    suite.on_arm64("mixed_fleet::an_arm64_agent", |case| {
        build(case, "cc");
        case.sandbox(AGENT);
        case.isolated(&here(GATEWAY));
        assert_named(case);
    });
    suite.on_arm64("mixed_fleet::an_arm64_gateway", |case| {
        build(case, "/usr/bin/cc");
        case.isolated(&here(AGENT));
        case.sandbox(GATEWAY);
        assert_named(case);
    });
}

const AGENT: &str = "start agent profcol; ./program; stop agent";
const GATEWAY: &str = "start gateway profcol; python3 post.py; stop gateway";
const POST: &str = r#"import urllib.request
records = open("unnamed", "rb")
while body := records.read(int.from_bytes(records.read(4), "big")):
    headers = {"Content-Type": "application/x-protobuf"}
    urllib.request.urlopen(urllib.request.Request("http://127.0.0.1:4318/v1development/profiles", body, headers))
"#;

/// The script, with this machine's profcol.
fn here(script: &str) -> String {
    format!("PATH='{}':$PATH; {script}", tools::profcol().with_file_name("").display())
}

fn build(case: &Case, compiler: &str) {
    case.shell(&format!(
        r#"{compiler} -O2 -g -DNAME=on_the_other_machine -o whole "$FIXTURES/life/named.c"; llvm-objcopy -S whole program
        install -D whole debug/$(readelf -n whole | awk '/Build ID/ {{print ".build-id/" substr($3, 1, 2) "/" substr($3, 3)}}').debug"#
    ));
    case.write("post.py", POST);
    case.write(
        "agent.yaml",
        "receivers: {profiling: {samples_per_second: 199}}
exporters: {file: {path: unnamed, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], exporters: [file]}}}",
    );
    case.write(
        "gateway.yaml",
        "receivers: {otlp: {protocols: {http: {endpoint: '127.0.0.1:4318'}}}}
processors: {symbolize: {debug_directories: [debug]}}
exporters: {file: {path: named, format: proto}}
service: {pipelines: {profiles: {receivers: [otlp], processors: [symbolize], exporters: [file]}}}",
    );
}

fn assert_named(case: &Case) {
    for (file, is_named) in [("unnamed", false), ("named", true)] {
        let received = Recording::from_records(&case.bytes(file)).without_start_and_exit();
        received.only(|sample| sample.executable() == "program").assert_share(0.95, |sample| {
            let own = sample.frames.iter().find(|frame| frame.name == "on_the_other_machine");
            own.is_some_and(|frame| frame.file.ends_with("named.c") && frame.line > 0) == is_named
        });
    }
}
