//! From the profiler through a YAML pipeline to a real backend.

use profcol_integration::{Case, Recording, Suite, tests, tools};

use crate::chains::{BUILD_CHAIN, BUILD_SHAPES};

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        the_go_collector_and_pprof_files_get_the_same_samples,
        a_dead_backend_stops_nothing_else_and_an_end_leaves_nothing_behind,
        error_frames_can_be_left_out,
    );
}

fn write_example(case: &Case) {
    case.write("profcol.yaml", include_str!("../../../deploy/examples/profile-and-export.yaml"));
}

fn the_go_collector_and_pprof_files_get_the_same_samples(case: &Case) {
    let go_collector = case.take_along(tools::go_collector());
    write_example(case);
    case.write(
        "go.yaml",
        "receivers: {otlp: {protocols: {grpc: {endpoint: '127.0.0.1:4317'}}}}
exporters: {file: {path: received, format: proto}}
service: {pipelines: {profiles: {receivers: [otlp], exporters: [file]}}}",
    );
    let build_id = case.shell(&format!("{BUILD_CHAIN}\nreadelf -n chain | awk '/Build ID/ {{print $3}}'"));
    case.sandbox(&format!(
        "start go '{go_collector}' --feature-gates=+service.profilesSupport
        start profcol profcol
        ./chain
        stop profcol go"
    ));
    let received = Recording::from_records(&case.bytes("received"));
    let chain = received.only(|sample| sample.executable() == "chain");
    chain.assert_share(0.98, |sample| {
        sample.chain().starts_with("_start;libc;main;in_library;libc;compare;inlined;")
    });
    assert!((350..450).contains(&chain.total()), "{} samples in 4 s at 99 Hz", chain.total());

    let sample = chain.samples.iter().find(|sample| sample.has("main")).unwrap();
    let about = ["type", "period_type", "period"].map(|key| &*sample.profile[key]);
    assert_eq!(about, ["samples/count", "cpu/nanoseconds", "10101010"]);
    assert_eq!(sample.resource["process.executable.path"], case.path("chain").to_str().unwrap());
    assert!(sample.attributes.keys().eq(["cpu.logical_number", "thread.id", "thread.name"]));
    assert!(sample.values.is_empty() && !sample.timestamps.is_empty());
    assert_eq!(sample.frames[0].attributes["process.executable.build_id.gnu"], build_id.trim());
    assert_eq!(
        (sample.frames[0].kind(), sample.frames[0].attributes["process.executable.build_id.htlhash"].len()),
        ("native", 32)
    );

    let top = case.shell("go tool pprof -top -sample_index=samples profiles/*.pb.gz");
    assert!(
        top.contains(&format!("Total samples = {} ", received.total())) && top.contains("three_parts"),
        "{top}"
    );
}

fn a_dead_backend_stops_nothing_else_and_an_end_leaves_nothing_behind(case: &Case) {
    write_example(case);
    case.shell(BUILD_SHAPES);
    let bpftool = case.take_along(tools::program("bpftool"));
    case.sandbox(&format!(
        r#"start profcol profcol
        program=$(cat /proc/$profcol/fdinfo/* 2>/dev/null | awk '/^prog_id/ {{print $2; exit}}')
        {bpftool} prog show id "$program"
        ./shapes; ./shapes; ./shapes
        test "$(ls profiles | wc -l)" -ge 3
        kill -INT $profcol; wait $profcol
        is_gone() {{ ! {bpftool} prog show id "$program"; }}
        await is_gone"#
    ));
    assert!(case.read("profcol.log").contains("127.0.0.1:4317"), "{}", case.read("profcol.log"));
}

fn error_frames_can_be_left_out(case: &Case) {
    case.shell(BUILD_SHAPES);
    case.write(
        "profcol.yaml",
        "receivers: {profiling: {samples_per_second: 99, send_error_frames: false}}
processors: {symbolize: }
exporters: {debug: {verbosity: detailed}}
service: {pipelines: {profiles: {receivers: [profiling], processors: [symbolize], exporters: [debug]}}}",
    );
    case.sandbox("start profcol profcol; ./shapes recurse 2000; stop profcol");
    let log = case.read("profcol.log");
    assert!(log.contains("recurse") && !log.contains("[incomplete"));
}
