//! Time off the CPU, at the stack that blocked.

use profcol_integration::{Case, Kernel, Recording, Suite, tests, tools};

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        a_sleep_and_a_lock_show_at_their_stacks,
        sampled_waits_are_scaled,
        a_wait_that_goes_on_is_counted_in_each_interval,
        a_wait_has_its_python_frames_and_its_span,
        pprof_has_the_type,
    );
    tests!(suite.on_every_arm64: a_sleep_and_a_lock_show_at_their_stacks);
    suite.on(Kernel::OLDEST, "waits::a_sleep_and_a_lock", a_sleep_and_a_lock_show_at_their_stacks);
    suite.only_with_all(true);
}

const BUILD: &str = r#"cc -O2 -pthread -o waits "$FIXTURES/waits.c""#;

fn assert_near(recording: &Recording, function: &str, seconds: f64) {
    let found = recording.weight(|sample| sample.is_complete() && sample.has(function)) as f64 / 1e9;
    println!("{function}: {found:.3} s of {seconds:.3} s");
    assert!((found / seconds - 1.0).abs() < 0.1, "{function} has {found} s instead of {seconds} s");
}

/// Gives the seconds that the fixture has slept and waited for its lock too.
fn record(case: &Case, flag: &str, mode: &str) -> (Recording, Vec<f64>) {
    case.shell(BUILD);
    // If the test fails, the summary that stays tells whether a loss was counted.
    case.write(
        "summary",
        case.sandbox(&format!("profcol record {flag} -o out.otlp -- ./waits {mode} >stdout")),
    );
    let seconds = case.read("stdout").split_whitespace().map(|word| word.parse().unwrap()).collect();
    (case.recording("out.otlp"), seconds)
}

fn a_sleep_and_a_lock_show_at_their_stacks(case: &Case) {
    let (recording, seconds) = record(case, "--off-cpu --frequency $HZ", "loop");
    assert!(recording.samples.iter().all(|sample| sample.profile["type"] == "off_cpu/nanoseconds"));
    assert_near(&recording, "sleeping", seconds[0]);
    assert_near(&recording, "locking", seconds[1]);
    recording.only(|sample| sample.has("locking")).assert_share(0.99, |sample| {
        sample.chain().starts_with("_start;libc;main;locking;libc;") && sample.chain().contains("futex")
    });
}

fn sampled_waits_are_scaled(case: &Case) {
    let (recording, seconds) = record(case, "--off-cpu=0.25", "often");
    assert_near(&recording, "sleeping", seconds[0]);
    let waits: usize = recording.samples.iter().map(|sample| sample.values.len()).sum();
    assert!((1700..2500).contains(&waits), "{waits} of 8,000 waits were sampled");
}

fn a_wait_that_goes_on_is_counted_in_each_interval(case: &Case) {
    case.shell(BUILD);
    case.write(
        "agent.yaml",
        "receivers: {profiling: {off_cpu_threshold: 1, reporter_interval: 1s}}
processors: {symbolize: }
exporters: {file: {path: out, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], processors: [symbolize], exporters: [file]}}}",
    );
    case.sandbox("start agent profcol; ./waits long & sleep 4; stop agent");
    let recording = Recording::from_records(&case.bytes("out"))
        .only(|sample| sample.has("sleeping") && sample.profile["type"] == "off_cpu/nanoseconds");
    assert_near(&recording, "sleeping", 4.0);
    assert!(recording.samples.len() >= 3, "{recording:?}");
}

fn a_wait_has_its_python_frames_and_its_span(case: &Case) {
    let instrument = tools::python().with_file_name("opentelemetry-instrument");
    case.in_lockstep(&format!(
        r#"export OTEL_TRACES_EXPORTER=none OTEL_METRICS_EXPORTER=none OTEL_LOGS_EXPORTER=none
        $LEAD profcol record --off-cpu -o out.otlp -- $FOLLOW '{}' '{}' "$FIXTURES/python/waits.py" >stdout"#,
        instrument.display(),
        tools::python().display()
    ));
    let printed = case.read("stdout");
    let (nanoseconds, span) = printed.trim().split_once(' ').unwrap();
    let linked =
        case.recording("out.otlp").only(|sample| sample.link.as_ref().is_some_and(|link| link.1 == span));
    assert_near(&linked, "dozing", nanoseconds.parse::<f64>().unwrap() / 1e9);
}

fn pprof_has_the_type(case: &Case) {
    tools::program("go");
    case.sandbox("profcol record --off-cpu -o out.pb.gz -- sleep 0.3");
    let raw = case.shell("go tool pprof -raw out.pb.gz 2>&1");
    assert!(raw.contains("\noff_cpu/nanoseconds") && raw.contains("nanosleep"), "{raw}");
}
