//! Probes, counted events and the network.

use profcol_integration::{Case, Kernel, Machine, Recording, Suite, tests, tools};

use crate::memory::of_type;

const BUILD: &str = r#"cc -O2 -fno-omit-frame-pointer -fno-optimize-sibling-calls -idirafter "/usr/include/$(uname -m)-linux-gnu" -o probed "$FIXTURES/probed.c""#;

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        each_kind_counts_exactly,
        stacks_stay_right_with_the_clock_waits_and_a_probe,
        a_probe_that_fires_too_often_is_throttled_and_then_detached,
        probes_vanish_on_sigkill_and_follow_a_new_file,
        a_go_function_is_counted_once_and_gets_no_return_probe,
        what_is_unknown_is_refused_by_name,
        network_bytes,
    );
    tests!(suite.in_guest: kprobes);
    tests!(suite.on_arm64: each_kind_counts_exactly, kprobes);
    suite.on(Kernel::USUAL, "events::network_bytes", network_bytes);
    suite.only_with_all(true);
    suite.on(Kernel::OLDEST, "events::an_old_kernel_is_named", |case| {
        let output = case.sandbox("fails profcol record --network -o out.otlp -- sleep 0");
        assert!(output.contains("need Linux 5.15"), "{output}");
    });
    suite.only_with_all(true);
}

/// An emulated processor takes long enough over a sample to be throttled.
fn flags(events: &[&str]) -> String {
    events.iter().map(|event| format!("--event {event},max_samples_per_second=1000000 ")).collect()
}

/// Of the whole stacks that have the chain.
fn total(recording: &Recording, kind: &str, chain: &str) -> i64 {
    of_type(recording, kind).weight(|sample| sample.is_complete() && sample.chain().contains(chain))
}

fn each_kind_counts_exactly(case: &Case) {
    case.shell(BUILD);
    let events = flags(&[
        "uprobe:./probed:counted",
        "uprobe:./probed:counted,weight=arg1,name=second",
        "uprobe:./probed:counted,period=10,name=tenths",
        "uprobe:./probed:nested,weight=duration",
        "usdt:./probed:shop:order,weight=arg1,name=orders",
        "syscalls:sys_enter_write,weight=count,name=writes",
        "syscalls:sys_exit_write,weight=ret,name=written,unit=bytes",
        "uretprobe:./probed:failing,weight=retval,name=results",
        "minor-faults",
    ]);
    let output = case.record(&events, "./probed 500 >stdout");
    let (recording, chain) = (case.recording("out.otlp"), "_start;libc;main;often;counted;");
    assert_eq!(
        ["events", "second", "orders"].map(|kind| total(&recording, kind, chain)),
        [500, 3500, 1500],
        "{output}"
    );
    assert!((total(&recording, "tenths", chain) - 500).abs() <= 10);
    assert_eq!(["writes", "written"].map(|kind| total(&recording, kind, "main;writing;libc;")), [100, 1000]);
    assert_eq!(of_type(&recording, "results").total(), 250);
    assert!((4096..4100).contains(&total(&recording, "minor_faults", "main;faulting;")));
    let share = total(&recording, "duration", "main;nested;") as f64
        / case.read("stdout").trim().parse::<f64>().unwrap();
    assert!(
        (0.5..=1.0).contains(&share) && total(&recording, "duration", "main;nested;") >= 100_000_000,
        "{share}"
    );
    assert!(output.contains("B of written in "), "{output}");
}

fn stacks_stay_right_with_the_clock_waits_and_a_probe(case: &Case) {
    case.shell(BUILD);
    let events = flags(&["uprobe:./probed:counted", "uprobe:./probed:often,weight=duration"]);
    let output = case.in_lockstep(&format!(
        "$LEAD profcol record -F 9973 --cpu --off-cpu {events} -o out.otlp -- $FOLLOW ./probed 100000 1"
    ));
    let recording = case.recording("out.otlp");
    assert_eq!(total(&recording, "events", "_start;libc;main;often;counted;"), 100_000, "{output}");
    assert!(!output.contains("Generated code"), "{output}");
    for kind in ["samples", "off_cpu"] {
        let inside = of_type(&recording, kind).only(|it| it.has("counted") || it.has("often"));
        inside
            .only(|it| it.is_complete())
            .assert_share(1.0, |it| it.chain().starts_with("_start;libc;main;often;"));
        inside.assert_share(0.99, |it| it.is_complete());
    }
}

const AGENT: &str = "receivers:
  profiling: {reporter_interval: 200ms, probes: [{type: kprobe, mode: uprobe, target: probed, symbol: counted}]}
exporters: {file: {path: out, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], exporters: [file]}}}";

fn a_probe_that_fires_too_often_is_throttled_and_then_detached(case: &Case) {
    case.shell(BUILD);
    // A walk that is preempted counts as 64 samples. Under a lower limit, a few would leave too few for a total.
    case.write("agent.yaml", AGENT.replace("counted}", "counted, max_samples_per_second: 1000}"));
    let metrics = case.sandbox(
        "start agent profcol; ./probed 20000; await grep -q 'it is throttled' agent.log; sleep 1; cp out first
        ./probed 1000000000 & await grep -q 'a probe is detached' agent.log; kill $!
        curl -s localhost:8888/metrics; stop agent",
    );
    let events = of_type(&Recording::from_records(&case.bytes("first")), "events");
    let samples: usize = events.samples.iter().map(|sample| sample.values.len()).sum();
    println!("{} in {samples} samples", events.total());
    assert!(
        (18_000..22_000).contains(&events.total()) && samples < 2000,
        "{} in {samples} samples",
        events.total()
    );
    let has = |name: &str| {
        metrics
            .lines()
            .any(|line| line.starts_with(name) && line.contains("uprobe:counted") && !line.ends_with(" 0"))
    };
    assert!(has("profcol_profiler_events_throttled") && has("profcol_profiler_probes_detached"), "{metrics}");
}

fn probes_vanish_on_sigkill_and_follow_a_new_file(case: &Case) {
    case.shell(&format!("{BUILD}; {}", BUILD.replace("-O2", "-O0").replace("-o probed", "-o newer")));
    case.write("agent.yaml", AGENT);
    case.sandbox(
        r#"start agent profcol; mv newer probed; await grep -q 'its file has changed' agent.log
        ./probed 1000000 100000 & offset=$(nm probed | sed -n 's/ T counted//p')
        first_byte() { dd if=/proc/$!/mem bs=1 count=1 skip=$((0x$(head -n1 /proc/$!/maps | cut -d- -f1) + 0x$offset)) status=none | od -An -tx1; }
        is() { [ "$(first_byte)" = " $1" ]; }
        await is cc; kill -KILL $agent; await is 55"#,
    );
}

fn a_go_function_is_counted_once_and_gets_no_return_probe(case: &Case) {
    case.write(
        "main.go",
        "package main
        //go:noinline
        func deep(left int, weight int) int { var pad [512]int; pad[left%512] = left; if left == 0 { return 0 }; return deep(left-1, weight) + pad[left%7] }
        func main() { deep(499, 3) }",
    );
    case.shell("go build -ldflags='-s -w' -o deep main.go");
    case.record(&flags(&["uprobe:./deep:main.deep,weight=arg1"]), "./deep");
    assert_eq!(of_type(&case.recording("out.otlp"), "weight").total(), 1500);
    let output =
        case.sandbox("fails profcol record -e uprobe:./deep:main.deep,weight=duration -o out.otlp -- ./deep");
    assert!(output.contains("would crash a Go program"), "{output}");
}

fn what_is_unknown_is_refused_by_name(case: &Case) {
    case.shell(BUILD);
    for (event, message) in [
        ("cyles", "did you mean `cycles`?"),
        ("node-prefetch-misses", "cannot sample node-prefetch-misses: this machine has no such counter"),
        ("uprobe:./probed:nothing", "no function `nothing`"),
        ("uprobe:./absent:main", "./absent: "),
        ("usdt:./probed:shop:refund", "no USDT `shop:refund`"),
        ("sched:sched_nothing", "no tracepoint `sched:sched_nothing`"),
        ("syscalls:sys_exit_write,weight=bytes", "`bytes` is not one of its numbers"),
        ("uprobe:./probed:counted,weight=arg9", "`arg9` is no argument"),
        ("cs,perod=2", "did you mean `period`?"),
    ] {
        let output = case.sandbox(&format!("fails profcol record -e {event} -o out.otlp -- ./probed"));
        assert!(output.contains(message), "{event}: {output}");
    }
}

fn kprobes(case: &Case) {
    case.shell(BUILD);
    let events = flags(&[
        "kprobe:ksys_write",
        "kretprobe:ksys_write,weight=retval",
        "kprobe:do_nanosleep,weight=duration",
    ]);
    let output = case.sandbox(&format!(
        "profcol record -F 19 {events} -o out.otlp -- ./probed; fails profcol record -e kprobe:nothing -o none.otlp -- ./probed"
    ));
    let recording = case.recording("out.otlp");
    assert_eq!(
        ["events", "weight"].map(|kind| total(&recording, kind, "main;writing;libc;")),
        [100, 1000],
        "{output}"
    );
    assert_eq!(
        of_type(&recording, "events").weight(|it| it.has("writing") && it.chain().ends_with(";ksys_write;")),
        100
    );
    assert!(total(&recording, "duration", "main;nested;") >= 100_000_000);
    assert!(output.contains("no function `nothing`"), "{output}");
}

fn network_bytes(case: &Case) {
    let python = "/usr/bin/python3";
    case.take_python_along(python);
    let (script, messages) = (
        case.take_along(tools::workspace().join("integration/fixtures/python/traffic.py")),
        // An emulated processor would be throttled so hard that too few samples were left.
        if matches!(case.machine(), Machine::Host) { 20 * case.frequency() } else { 50 },
    );
    case.record("--network", &format!("{python:?} {script:?} {messages}"));
    let recording = case.recording("out.otlp");
    for (kind, function, bytes) in [
        ("network_sent", "upload", 3000),
        ("network_received", "download", 3000),
        ("network_sent", "datagrams", 1000),
        ("network_received", "datagrams", 1000),
    ] {
        let share =
            of_type(&recording, kind).weight(|it| it.has(function)) as f64 / f64::from(bytes * messages);
        println!("{kind} in {function}: {share:.4}");
        assert!((share - 1.0).abs() < 0.02, "{kind} in {function} is {share} of what it was");
    }
    assert_eq!(recording.weight(|sample| sample.has("local")), 0);
}
