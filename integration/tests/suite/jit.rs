//! Generated code is walked through, and named from what its runtime writes.

use profcol_integration::{Case, Recording, Sample, Suite, tests, tools};

use crate::endurance::{SAVE_METRICS, metric};
use crate::identity::TO_FILE;

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        node_with_a_perf_map_in_a_container,
        node_with_a_jitdump_has_lines,
        a_runtime_that_cannot_be_read_is_named_with_its_cure,
        the_latest_whole_line_of_a_map_wins,
        new_code_does_not_lend_its_name_to_earlier_samples,
        a_bad_map_costs_only_its_names,
        a_fork_has_the_names_of_its_parents_map,
        two_compilers_name_each_frame_once,
    );
    tests!(suite.on_request: large_maps_are_read_once);
}

/// Runtimes leave their maps in `/tmp`, which also holds the test's directory.
const OWN_TMP: &str = "mount -t tmpfs tmp /tmp";
const BUILD_GENERATE: &str = r#"cc -O2 -fno-omit-frame-pointer -o generate "$FIXTURES/jit/generate.c""#;
const NODE: &str = "node --interpreted-frames-native-stack --no-turbo-inlining";

fn record(case: &Case, command: &str) -> Recording {
    // The checkout can be in `/tmp` too, so nothing of it is needed afterwards.
    case.shell(r#"cp "$FIXTURES/jit/hot.js" ."#);
    case.sandbox(&format!(
        "profcol record --frequency $HZ -o out.otlp -- unshare --pid --fork --mount-proc sh -c \"{OWN_TMP}; cp -r . /tmp; cd /tmp; {command}\""
    ));
    case.recording("out.otlp")
}

fn has_in_order(sample: &Sample, names: &[&str]) -> bool {
    let mut frames = sample.frames.iter();
    sample.is_complete() && names.iter().all(|name| frames.any(|frame| frame.name.contains(name)))
}

/// The samples of the last second, by when the code is compiled.
fn once_warm(recording: Recording) -> Recording {
    let end = *recording.samples.iter().flat_map(|sample| &sample.timestamps).max().unwrap();
    recording.during(end - 1_200_000_000..end - 200_000_000)
}

const THROUGH_NODE: [&str; 6] = ["node::Start", "outer", "RunInContext", "middle", "compare", "hot"];

fn node_with_a_perf_map_in_a_container(case: &Case) {
    tools::program("node");
    let recording = once_warm(record(case, &format!("{NODE} --perf-basic-prof hot.js")));
    recording.assert_share(0.95, |sample| has_in_order(sample, &THROUGH_NODE));
    let hot =
        recording.samples.iter().flat_map(|sample| &sample.frames).find(|frame| frame.name == "hot").unwrap();
    assert!(hot.kind() == "v8js" && hot.file.ends_with("/tmp/hot.js"), "{hot:?}");
}

fn node_with_a_jitdump_has_lines(case: &Case) {
    tools::program("node");
    once_warm(record(case, &format!("{NODE} --perf-prof hot.js"))).assert_share(0.95, |sample| {
        has_in_order(sample, &THROUGH_NODE)
            && sample.frames.iter().any(|frame| frame.name == "hot" && frame.line == 4)
    });
}

fn a_runtime_that_cannot_be_read_is_named_with_its_cure(case: &Case) {
    case.shell(BUILD_GENERATE);
    case.write("profcol.yaml", TO_FILE);
    case.sandbox(
        "start profcol profcol
        ./generate unnamed &
        profcol explain $! --duration 500ms >explain; profcol record --pid $! --duration 500ms -o out.otlp 2>record
        profcol top --duration 500ms >top; await grep -q 'frames cannot all be read' profcol.log; stop profcol",
    );
    for file in ["explain", "record", "top", "profcol.log"] {
        assert!(
            case.read(file).contains("its code has no names: its runtime has to write /tmp/perf-PID.map"),
            "{}",
            case.read(file)
        );
    }
    for file in ["record", "top"] {
        assert!(
            case.read(file).contains("frames named") && !case.read(file).contains("100.0% of"),
            "{}",
            case.read(file)
        );
    }
    assert!(case.recording("out.otlp").samples[0].resource["profcol.runtime.problem"].contains("jitdump"));
}

fn generate(case: &Case, kind: &str) -> Recording {
    case.shell(BUILD_GENERATE);
    record(case, &format!("./generate {kind}"))
        .only(|sample| sample.has("first_leaf") || sample.has("second_leaf"))
}

fn the_latest_whole_line_of_a_map_wins(case: &Case) {
    generate(case, "plain").assert_share(0.99, |sample| {
        ["before;first_leaf;", "after;second_leaf;"]
            .iter()
            .any(|end| sample.chain().starts_with(&format!("_start;libc;main;{end}")))
    });
}

fn new_code_does_not_lend_its_name_to_earlier_samples(case: &Case) {
    let recording = generate(case, "sudden");
    recording.assert_share(1.0, |sample| !(sample.has("after") && sample.has("first_leaf")));
    recording.only(|sample| sample.has("second_leaf")).assert_share(0.99, |sample| sample.has("after"));
}

fn a_bad_map_costs_only_its_names(case: &Case) {
    for kind in ["link", "pipe", "huge"] {
        generate(case, kind).assert_share(0.99, |sample| {
            sample.is_complete()
                && sample.has("main")
                && (kind == "huge" || !(sample.has("before") || sample.has("after")))
        });
    }
}

fn is_in_first_function(sample: &Sample) -> bool {
    sample.chain().starts_with("_start;libc;main;before;first_leaf;")
}

fn a_fork_has_the_names_of_its_parents_map(case: &Case) {
    generate(case, "fork").assert_share(0.99, is_in_first_function);
}

fn two_compilers_name_each_frame_once(case: &Case) {
    case.shell(&format!("{BUILD_GENERATE} -DTWO_COMPILERS -rdynamic"));
    let recording = record(case, "./generate -XX:+PreserveFramePointer plain");
    recording.only(|sample| sample.has("first_leaf")).assert_share(0.99, is_in_first_function);
}

fn large_maps_are_read_once(case: &Case) {
    case.shell(BUILD_GENERATE);
    case.write("profcol.yaml", TO_FILE);
    let read_bytes = case.in_lockstep(&format!(
        r#"start profcol $LEAD profcol
        for _ in $(seq 8); do unshare -m sh -c '{OWN_TMP}; exec ./generate large' & done
        read_bytes() {{ grep rchar /proc/$profcol/io; }}
        sleep 4; read_bytes; sleep 6; read_bytes; {SAVE_METRICS}; stop profcol"#
    ));
    let counts: Vec<u64> = read_bytes.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    // Each map has 2.7 MB.
    assert!(counts[0] > 20_000_000 && counts[1] - counts[0] < 2_000_000, "{read_bytes}");
    assert_eq!(metric(case, "processes_evicted", ""), 0);
    let received = Recording::from_records(&case.bytes("received"));
    received.only(|sample| sample.has("first_leaf")).assert_share(0.99, is_in_first_function);
}
