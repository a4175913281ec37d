//! The shipped examples against Pyroscope and Parca, and against mocks that follow their rules.

use std::collections::{BTreeMap, BTreeSet};

use profcol_integration::{Case, Machine, Recording, Sample, Suite, skip, tests, tools};

use crate::chains::BUILD_SHAPES;

pub fn add(suite: &mut Suite) {
    tests!(suite.here: a_mock_of_pyroscope_holds_what_was_sent);
    tests!(suite.on_request: pyroscope_holds_what_was_sent, parca_holds_what_was_sent);
    tests!(suite.on_request: a_mock_of_parca_holds_what_was_sent);
}

/// Beside the example's own parts: waits, memory, a scrape, and a file of what was sent. At the usual rate, a busy machine
/// can give the traced program a few samples only, all at one phase of its work.
const MORE: &str = "receivers:
  profiling: {samples_per_second: 97, off_cpu_threshold: 0.2, memory: {interval: 2s, page_faults: false}, targets: {exclude: [{service.name: 'unknown*'}]}}
  pprof/scraped: {remote: {endpoint: 'http://127.0.0.1:6060', collection_interval: 2s}}
exporters: {file: {path: sent, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling, pprof/scraped], exporters: [otlp_grpc, file]}}}";
/// Functions whose names are compared. Backends have their own ways to show a frame without one.
const KNOWN: [&str; 4] = ["leaf", "leak", "main.work", "main.spin"];

/// By type, service and innermost function.
type Totals = BTreeMap<[String; 3], i64>;

fn note(totals: &mut Totals, [kind, service, leaf]: [&str; 3], value: i64) {
    let leaf = if KNOWN.contains(&leaf) { leaf } else { "other" };
    if value != 0 {
        *totals.entry([kind, service, leaf].map(str::to_owned)).or_default() += value;
    }
}

/// Each service has two processes. `query` runs at the end, and `stored` then has the backend's lines.
fn run(
    case: &Case,
    backend: &str,
    start: &str,
    query: &str,
    [processes, seconds]: [u32; 2],
) -> (Recording, String) {
    if !matches!(case.machine(), Machine::Host) {
        skip("this kernel refuses BPF, and a backend is too slow in a guest");
    }
    case.write("more.yaml", MORE);
    case.shell(&format!(
        "{BUILD_SHAPES}; cp {:?}/{backend}.yaml profcol.yaml",
        tools::workspace().join("deploy/examples")
    ));
    case.shell(r#"cc -O2 -o shares "$FIXTURES/memory/shares.c"; profcol preload sampler.so"#);
    case.build_go("goservice", "", "");
    case.build_go("spans/go", "CGO_ENABLED=0", "");
    let python = tools::python();
    case.isolated(&format!(
        r#"PYTHON={python:?}; . "$FIXTURES/backends/servers.sh"; {start}
        profcol doctor --config profcol.yaml
        OTEL_SERVICE_NAME=goservice ./goservice & busy=$!
        profcol --config profcol.yaml --config more.yaml 2>profcol.log & profcol=$!
        await grep -q 'Everything is ready' profcol.log
        OTEL_SERVICE_NAME=leaky LD_PRELOAD=./sampler.so ./shares slowly &
        for n in $(seq {processes}); do OTEL_SERVICE_NAME=busy-$((n / 2)) nice -n 19 ./shapes forever & busy="$busy $!"; done
        OTEL_SERVICE_NAME=traced ./alternate >/dev/null; sleep {seconds}; kill $busy; stop profcol
        SPANS=$(profcol convert sent --type samples -o sent.pb.gz 2>/dev/null && go tool pprof -tags sent.pb.gz | grep -oE ': [0-9a-f]{{16}}$' | cut -c3-)
        {query}"#
    ));
    let log = case.read("profcol.log");
    assert!(!log.contains("cannot export"), "{log}");
    (Recording::from_records(&case.bytes("sent")), case.read("stored"))
}

fn lines_of<'a>(stored: &'a str, kind: &'a str) -> impl Iterator<Item = (Vec<&'a str>, i64)> {
    let rows = stored.lines().map(|line| line.split('\t').collect::<Vec<_>>());
    rows.filter(move |row| row[0] == kind)
        .map(|row| (row[1..row.len() - 1].into(), row[row.len() - 1].parse().unwrap()))
}

fn leaf_of(sample: &Sample) -> &str {
    sample.frames.last().map_or("", |frame| &frame.name)
}

fn assert_totals(stored: &str, expected: &Totals) {
    let mut totals = Totals::new();
    lines_of(stored, "stack").for_each(|(keys, value)| note(&mut totals, [keys[0], keys[1], keys[2]], value));
    let both = totals.keys().chain(expected.keys()).map(|key| (key, totals.get(key), expected.get(key)));
    let wrong: BTreeSet<_> = both.filter(|(_, found, sent)| found != sent).collect();
    assert!(wrong.is_empty(), "stored and sent differ: {wrong:?}");
}

/// The type that Pyroscope's own clients use, and the value in its unit.
fn in_pyroscope(sample: &Sample) -> Option<(String, i64)> {
    // Go reports some goroutines without a stack, and neither backend keeps those.
    sample.frames.first()?;
    let about = |key: &str| sample.profile[key].replace('/', ":");
    let (kind, period, is_scraped) = (about("type"), about("period_type"), about("scope") != "profcol");
    let name = match &*period {
        "cpu:nanoseconds" if kind == "samples:count" => {
            let nanos = sample.weight() * about("period").parse::<i64>().unwrap();
            return (!is_scraped)
                .then_some(("process_cpu:cpu:nanoseconds:cpu:nanoseconds".to_owned(), nanos));
        }
        "cpu:nanoseconds" => "process_cpu".to_owned(),
        "space:bytes" => "memory".to_owned(),
        "contentions:count" => about("scope"),
        other => other.split(':').next().unwrap().to_owned(),
    };
    Some((format!("{name}:{kind}:{period}"), sample.weight()))
}

fn check_pyroscope((sent, stored): (Recording, String)) {
    let (mut expected, mut spans) = (Totals::new(), BTreeMap::<_, i64>::new());
    for (sample, (kind, value)) in sent.samples.iter().filter_map(|it| Some((it, in_pyroscope(it)?))) {
        note(&mut expected, [&kind, &sample.resource["service.name"], leaf_of(sample)], value);
        if let Some((_, span)) = sample.link.as_ref().filter(|_| kind.starts_with("process_cpu")) {
            *spans.entry(span.as_str()).or_default() += value;
        }
    }
    assert_totals(&stored, &expected);
    for wanted in [
        ["process_cpu", "busy", "leaf"],
        ["off_cpu", "goservice", ""],
        ["memory", "scraped", "main.work"],
        ["memory:inuse_space", "leaky", "leak"],
        ["memory:alloc_objects", "goservice", "main.work"],
        ["mutex", "scraped", ""],
    ] {
        assert!(
            expected.keys().any(|key| key.iter().zip(wanted).all(|(it, start)| it.starts_with(start))),
            "{wanted:?}"
        );
    }
    let mut stored_spans = BTreeMap::<_, i64>::new();
    lines_of(&stored, "span")
        .filter(|it| it.1 != 0)
        .for_each(|(keys, value)| *stored_spans.entry(keys[0]).or_default() += value);
    assert!(spans.len() > 3 && stored_spans == spans, "{stored_spans:?} for {spans:?}");
    // `nice` and the shell run for a moment under each service's name.
    let kinds: BTreeSet<_> = expected.keys().map(|key| &key[..2]).collect();
    let series = lines_of(&stored, "series").map(|(_, count)| count).max().unwrap();
    assert!(series as usize <= 3 * kinds.len(), "{series} series for {} types and services", kinds.len());
}

fn check_parca((sent, stored): (Recording, String)) {
    let mut expected = Totals::new();
    for sample in sent.samples.iter().filter(|sample| !sample.frames.is_empty()) {
        let kind = sample.profile["type"].split('/').next().unwrap();
        // Parca answers with the time that ticks stand for.
        let factor = if kind == "samples" { sample.profile["period"].parse().unwrap() } else { 1 };
        note(&mut expected, [kind, "", leaf_of(sample)], sample.weight() * factor);
    }
    assert_totals(&stored, &expected);
    assert!(
        [["samples", "", "leaf"], ["off_cpu", "", "other"]]
            .iter()
            .all(|key| expected.contains_key(&key.map(str::to_owned)))
    );
}

fn with_mock(case: &Case, backend: &str) -> (Recording, String) {
    let start =
        format!(r#"$PYTHON "$FIXTURES/backends/mock.py" {backend} >stored & await grep -q ready stored"#);
    run(case, backend, &start, "", [32, 2])
}

fn with_server(case: &Case, backend: &str) -> (Recording, String) {
    let start = format!("start_{backend} {:?}", tools::from_environment(&backend.to_uppercase()));
    run(
        case,
        backend,
        &start,
        &format!(r#"sleep 5; $PYTHON "$FIXTURES/backends/query.py" {backend} $SPANS >stored"#),
        [200, 60],
    )
}

fn a_mock_of_pyroscope_holds_what_was_sent(case: &Case) {
    check_pyroscope(with_mock(case, "pyroscope"));
}

fn a_mock_of_parca_holds_what_was_sent(case: &Case) {
    check_parca(with_mock(case, "parca"));
}

fn pyroscope_holds_what_was_sent(case: &Case) {
    check_pyroscope(with_server(case, "pyroscope"));
}

fn parca_holds_what_was_sent(case: &Case) {
    check_parca(with_server(case, "parca"));
}
