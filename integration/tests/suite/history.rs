//! The `parquet` exporter on a disk and in a real S3 server, and reading it back with profcol and with DuckDB.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::SystemTime;

use profcol_integration::{Case, Suite, skip, tests, tools};
use serde_json::{Value, json};

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        what_was_acknowledged_outlasts_kills_and_outages,
        doctor_tries_each_bucket,
        a_full_disk_acknowledges_nothing_and_recovers,
        duckdb_gives_the_totals_of_convert,
        last_week_and_another_version_can_be_compared,
        a_page_at_which_the_library_panics_is_only_an_error,
    );
}

const DAY: u64 = 86_400_000_000_000;
const PERIOD: i64 = 10_000_000;
const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";

fn config(exporters: &str, names: &str) -> String {
    format!(
        "receivers: {{otlp: {{protocols: {{http: }}}}}}\nextensions: {{file_storage: {{directory: queue, create_directory: true}}}}
exporters: {{{exporters}}}
service: {{extensions: [file_storage], pipelines: {{profiles: {{receivers: [otlp], exporters: [{names}]}}}}}}"
    )
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64
}

/// Ticks in `main;FUNCTION`, one each millisecond up to `end`. Those of `render` are in a trace.
fn write_request(case: &Case, name: &str, [pod, version]: [&str; 2], end: u64, functions: [(&str, u64); 2]) {
    let attribute = |key, value| json!({"key": key, "value": {"stringValue": value}});
    let sample = |stack: usize| {
        let (name, ticks) = functions[stack - 1];
        let times: Vec<_> = (0..ticks).map(|tick| (end - tick * 1_000_000).to_string()).collect();
        json!({"stackIndex": stack, "linkIndex": usize::from(name == "render"), "timestampsUnixNano": times})
    };
    let profile = json!({
        "sampleType": {"typeStrindex": 1, "unitStrindex": 2},
        "periodType": {"typeStrindex": 3, "unitStrindex": 4},
        "period": PERIOD,
        "timeUnixNano": (end - 1_000_000_000).to_string(),
        "durationNano": 1_000_000_001,
        "samples": [sample(1), sample(2)],
    });
    let location = |function| json!({"lines": [{"functionIndex": function}]});
    let request = json!({
        "resourceProfiles": [{
            "resource": {"attributes": [attribute("service.name", "shop"), attribute("k8s.pod.name", pod), attribute("service.version", version)]},
            "scopeProfiles": [{"profiles": [profile]}],
        }],
        "dictionary": {
            "stringTable": ["", "samples", "count", "cpu", "nanoseconds", "main", functions[0].0, functions[1].0],
            "functionTable": [{}, {"nameStrindex": 5}, {"nameStrindex": 6}, {"nameStrindex": 7}],
            "locationTable": [{}, location(1), location(2), location(3)],
            "stackTable": [{}, {"locationIndices": [2, 1]}, {"locationIndices": [3, 1]}],
            "linkTable": [{}, {"traceId": TRACE, "spanId": "b7ad6b7169203331"}],
        },
    });
    case.write(&format!("{name}.json"), request.to_string());
    case.shell(&format!("profcol convert {name}.json -o {name}.otlp"));
}

/// By the stack, in nanoseconds.
fn folded(case: &Case, name: &str) -> BTreeMap<String, i64> {
    let line = |line: &str| {
        line.rsplit_once(' ').map(|(stack, count)| (stack.to_owned(), count.parse::<i64>().unwrap() * PERIOD))
    };
    case.read(name).lines().filter_map(line).collect()
}

fn beside_s3(case: &Case, script: &str) -> String {
    // It keeps sockets at fixed paths in `/tmp`, so only one can run.
    static SERVER: Mutex<()> = Mutex::new(());
    let server = tools::cache().join("seaweedfs/bin/weed");
    if !server.exists() {
        skip("scripts/test installs SeaweedFS");
    }
    let _turn = SERVER.lock();
    case.isolated(&format!(r#". "$FIXTURES/history/s3.sh"; start_s3 {server:?}; {script}"#))
}

fn doctor_tries_each_bucket(case: &Case) {
    let exporters = "parquet/good: {url: 's3://profiles/good'}, parquet/local: {directory: history},
  parquet/down: {url: 's3://profiles/down', endpoint: 'http://127.0.0.1:9'},
  parquet/denied: {url: 's3://profiles/denied', access_key_id: a-wrong-key-id}";
    case.write(
        "profcol.yaml",
        config(exporters, "parquet/good, parquet/local, parquet/down, parquet/denied"),
    );
    let output = beside_s3(
        case,
        r#"fails profcol doctor --config profcol.yaml; to_s3 "$AWS_ENDPOINT_URL/profiles?list-type=2" >left"#,
    );
    for (start, words) in [
        ("ok    parquet/good", "takes profiles"),
        ("FAIL  parquet/down", "refused"),
        ("FAIL  parquet/denied", "InvalidAccessKeyId"),
    ] {
        assert!(output.lines().any(|it| it.starts_with(start) && it.contains(words)), "{start} in {output}");
    }
    assert!(!output.contains("-key") && !case.path("history").exists(), "{output}");
    assert!(case.read("left").contains(">ready<") && !case.read("left").contains("doctor"));
}

fn what_was_acknowledged_outlasts_kills_and_outages(case: &Case) {
    let python = tools::python();
    for (prefix, queue) in [("direct", "{}"), ("queued", "{storage: file_storage}")] {
        let retry = "retry_on_failure: {initial_interval: 20ms, max_interval: 50ms}";
        let exporter = format!(
            "parquet: {{url: 's3://profiles/{prefix}', endpoint: 'http://127.0.0.1:8334', {retry}, sending_queue: {queue}}}"
        );
        case.write(&format!("{prefix}.yaml"), config(&exporter, "parquet"));
    }
    let output = beside_s3(
        case,
        &format!(
            r#"for prefix in direct queued; do
            cp $prefix.yaml profcol.yaml; {python:?} "$FIXTURES/history/faults.py" 50 >$prefix.acknowledged
            profcol convert s3://profiles/$prefix -o $prefix.folded
        done
        fails env AWS_ACCESS_KEY_ID=a-wrong-key-id profcol convert s3://profiles/direct -o none.folded
        fails env -u AWS_ACCESS_KEY_ID -u AWS_SECRET_ACCESS_KEY profcol convert s3://profiles/direct -o none.folded"#
        ),
    );
    for prefix in ["direct", "queued"] {
        let (stored, acknowledged) =
            (folded(case, &format!("{prefix}.folded")), case.read(&format!("{prefix}.acknowledged")));
        let acknowledged: BTreeSet<_> = acknowledged.split_whitespace().collect();
        let lost: Vec<_> = acknowledged.iter().filter(|number| !stored.contains_key(**number)).collect();
        let twice = stored.values().filter(|value| **value > PERIOD).count();
        println!("{prefix}: {} acknowledged, {} lost, {twice} twice", acknowledged.len(), lost.len());
        assert!(acknowledged.len() >= 100 && lost.is_empty(), "{lost:?}");
    }
    let said = output + &case.read("profcol.log");
    assert!(
        said.contains("will retry")
            && said.contains("InvalidAccessKeyId")
            && said.contains("there are no credentials"),
        "{said}"
    );
    assert!(!said.contains("-key") && !said.contains("Leaving out"), "{said}");
}

fn a_full_disk_acknowledges_nothing_and_recovers(case: &Case) {
    write_request(case, "request", ["a", "1"], now(), [("parse", 3), ("render", 4)]);
    case.write(
        "profcol.yaml",
        config("parquet: {directory: disk/history, retry_on_failure: {enabled: false}}", "parquet"),
    );
    let output = case.isolated(
        "mkdir disk; mount -t tmpfs -o size=64k none disk; start profcol profcol; post request.otlp
        fails cp /dev/zero disk/filler; fails post request.otlp; rm disk/filler; post request.otlp; stop profcol
        profcol convert disk/history -o all.folded; cat profcol.log; find disk -name '*#*'",
    );
    assert!(
        output.contains("503")
            && output.contains("cannot write to disk/history")
            && !output.contains("Leaving out"),
        "{output}"
    );
    assert_eq!(folded(case, "all.folded").values().sum::<i64>(), 14 * PERIOD);
}

/// Two pods of a week ago, and one of a newer version now, which has become slower. The old hour is merged.
fn write_history(case: &Case) -> u64 {
    let now = now();
    write_request(case, "old-a", ["a", "1.9"], now - 7 * DAY, [("parse", 100), ("render", 200)]);
    write_request(case, "old-b", ["b", "1.9"], now - 7 * DAY, [("parse", 50), ("render", 100)]);
    write_request(case, "new", ["c", "2.0"], now, [("parse", 150), ("audit", 900)]);
    case.write(
        "profcol.yaml",
        config("parquet: {directory: history}, viewer: {history: history}", "parquet, viewer"),
    );
    case.isolated(
        "start profcol profcol; post old-a.otlp; post old-b.otlp; stop profcol
        start profcol profcol; await sh -c 'ls history/*/*/*_merged.parquet'; stop profcol",
    );
    now
}

fn duckdb_gives_the_totals_of_convert(case: &Case) {
    write_history(case);
    case.isolated("start profcol profcol; post new.otlp; stop profcol");
    let (python, page) = (tools::python(), tools::workspace().join("docs/history.md"));
    let answers = case.shell(&format!(
        r#"profcol convert history -o all.folded; profcol convert history --trace {TRACE} -o trace.folded
        for pod in a b c; do profcol convert history --where k8s.pod.name=$pod -o $pod.folded; done
        {python:?} "$FIXTURES/history/queries.py" {page:?} {TRACE}"#
    ));
    let answers: Vec<BTreeMap<String, i64>> =
        answers.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let functions = folded(case, "all.folded")
        .into_iter()
        .map(|(stack, value)| (stack.replace("main;", ""), value))
        .collect();
    let pods = ["a", "b", "c"]
        .map(|pod| (pod.to_owned(), folded(case, &format!("{pod}.folded")).values().sum()))
        .into();
    assert_eq!(answers, [functions, pods, folded(case, "trace.folded")]);
    assert_eq!(
        answers.iter().map(|it| it.values().sum::<i64>() / PERIOD).collect::<Vec<_>>(),
        [1500, 1500, 300]
    );
}

fn last_week_and_another_version_can_be_compared(case: &Case) {
    let week_ago = (write_history(case) - 7 * DAY) / 1_000_000;
    let output = case.isolated(&format!(
        "start profcol profcol; post new.otlp; ask() {{ curl -sSf -o $1 \"localhost:4343/api/report?$2\"; }}
        ask now ''; ask week 'compare=1&base.from={}&base.to={}'; ask version 'compare=1&base.where=service.version=1.9'; ask both from=1
        stop profcol; profcol view history >view.log & await ask viewed ''
        profcol diff history history --from -1h --before-from -7d1h --before-to -167h -n 1
        profcol diff history history --where service.version=2.0 --before-where service.version=1.9 -n 1",
        week_ago - 60_000,
        week_ago + 60_000
    ));
    assert_eq!(
        output.lines().filter(|line| line.contains("+9 s") && line.contains("audit")).count(),
        2,
        "{output}"
    );
    for (name, ticks) in [
        ("now", [1050, 0]),
        ("week", [1050, 450]),
        ("version", [1050, 450]),
        ("both", [1500, 0]),
        ("viewed", [1050, 0]),
    ] {
        let report: Value = serde_json::from_str(&case.read(name)).unwrap();
        assert_eq!(report["totals"], json!(ticks.map(|it| it * PERIOD)), "{name}");
        let bars =
            report["timeline"]["series"][0][1].as_array().unwrap().iter().map(|it| it.as_i64().unwrap());
        assert_eq!(bars.sum::<i64>(), 1500 * PERIOD, "{name}");
    }
}

fn a_page_at_which_the_library_panics_is_only_an_error(case: &Case) {
    let output =
        case.sandbox(r#"fails profcol convert "$FIXTURES/history/damaged_page.parquet" -o out.folded"#);
    assert!(
        output.contains("damaged_page.parquet: it is damaged") && !output.contains("panicked"),
        "{output}"
    );
}
