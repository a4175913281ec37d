//! Choosing targets, least privilege, packages, and life beside a Go collector.

use profcol_integration::{Case, Kernel, Recording, Suite, tests, tools};

use crate::chains::BUILD_SHAPES;
use crate::spans::{BUILD_WORK, instrumented_python};

pub fn add(suite: &mut Suite) {
    tests!(suite.here: targets_choose_processes_before_any_table_is_made, beside_a_go_collector);
    tests!(suite.on_request: the_deb_records_a_profile);
    tests!(suite.in_guest: a_strict_perf_event_paranoid_has_two_cures);
    suite.only_with_all(true);
    suite.on(
        Kernel::OLDEST,
        "deployment::a_strict_perf_event_paranoid_has_two_cures",
        a_strict_perf_event_paranoid_has_two_cures,
    );
    suite.only_with_all(true);
}

fn targets_choose_processes_before_any_table_is_made(case: &Case) {
    case.shell(&format!("{BUILD_SHAPES}\nfor name in shop-a shop-b other named; do cp shapes $name; done"));
    case.write(
        "profcol.yaml",
        "receivers:
  profiling:
    samples_per_second: 199
    targets:
      include:
        - {process.executable.name: 'shop-*', process.executable.path: '/*/profcol-test-*'}
        - {process.executable.name: other, process.pid: 0}
        - service.name: wanted
      exclude:
        - process.executable.name: '*-b'
exporters: {file: {path: received, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], exporters: [file]}}}",
    );
    let metrics = case.sandbox(
        "start profcol profcol; ./other & ./shop-b; sleep 4; busybox wget -qO- 127.0.0.1:8888/metrics
        ./shop-a & OTEL_SERVICE_NAME=wanted ./named; wait $!; stop profcol",
    );
    assert!(metrics.contains("profcol_profiler_table_bytes{receiver=\"profiling\"} 0\n"), "{metrics}");
    let received = Recording::from_records(&case.bytes("received"));
    let weights = ["shop-a", "named"].map(|name| received.weight(|sample| sample.executable() == name));
    assert!(
        weights.iter().all(|weight| *weight > 200) && weights.iter().sum::<i64>() == received.total(),
        "{weights:?}"
    );
}

fn a_strict_perf_event_paranoid_has_two_cures(case: &Case) {
    case.shell(BUILD_SHAPES);
    let setpriv = case.take_along(tools::program("setpriv"));
    let log = case.in_lockstep(&format!(
        "record() {{ $LEAD {setpriv} --bounding-set=-all,+bpf,+perfmon,+sys_ptrace,+dac_read_search,+checkpoint_restore,+syslog$2 \
            profcol record --frequency $HZ -o $1 -- $FOLLOW ./shapes; }}
        ulimit -l unlimited; test $(cat /proc/sys/kernel/perf_event_paranoid) = 3
        fails record refused.otlp ''
        record admin.otlp ,+sys_admin
        echo 2 >/proc/sys/kernel/perf_event_paranoid; record least.otlp ''"
    ));
    let refusal = log.lines().next().unwrap();
    assert!(refusal.contains("kernel.perf_event_paranoid=2") && refusal.contains("CAP_SYS_ADMIN"), "{log}");
    for file in ["admin.otlp", "least.otlp"] {
        case.recording(file)
            .without_start_and_exit()
            .assert_share(0.98, |sample| sample.chain().starts_with("_start;libc;main;leaf;"));
    }
}

fn beside_a_go_collector(case: &Case) {
    case.shell(&format!(r#"{BUILD_WORK}; cp "$FIXTURES/spans/alternate.py" ."#));
    case.write("profcol.yaml", include_str!("../../../deploy/examples/beside-go-collector.yaml"));
    case.write(
        "go.yaml",
        "receivers: {otlp: {protocols: {grpc: , http: }}}
exporters: {file: {path: received, format: proto}, file/spans: {path: spans.json}}
service: {pipelines: {profiles: {receivers: [otlp], exporters: [file]}, traces: {receivers: [otlp], exporters: [file/spans]}}}",
    );
    case.sandbox(&format!(
        "start go '{}' --feature-gates=+service.profilesSupport; start profcol profcol
        OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:14317 {} alternate.py threads >/dev/null 2>&1; stop profcol go",
        case.take_along(tools::go_collector()),
        instrumented_python(case, "otlp")
    ));
    let (received, spans) = (Recording::from_records(&case.bytes("received")), case.read("spans.json"));
    let named = received.only(|sample| sample.attributes.contains_key("span.name"));
    assert!(
        named.total() > 10
            && named.samples.iter().all(|sample| spans.contains(&sample.link.as_ref().unwrap().1))
    );
    assert!(!case.read("profcol.log").contains("\twarn\t"), "{}", case.read("profcol.log"));
}

fn the_deb_records_a_profile(case: &Case) {
    let (script, package) =
        (tools::workspace().join("scripts/deb"), tools::target().join("dist/profcol.deb"));
    case.shell(&format!(
        "{BUILD_SHAPES}; {script:?} 2>&1; mkdir -p root/var/lib/dpkg
        dpkg --root=$PWD/root --force-script-chrootless --log=dpkg.log -i {package:?}
        root/usr/bin/profcol validate --config root/etc/profcol/profcol.yaml; ldd root/usr/bin/profcol 2>&1 | grep -q static
        grep -q parquet root/etc/profcol/profcol.yaml; echo earlier >root/etc/profcol/profcol.yaml
        dpkg --root=$PWD/root --force-script-chrootless --log=dpkg.log -i {package:?}; grep -qx earlier root/etc/profcol/profcol.yaml"
    ));
    case.sandbox("root/usr/bin/profcol record --frequency $HZ -o out.otlp -- ./shapes");
    case.recording("out.otlp")
        .without_start_and_exit()
        .assert_share(0.98, |sample| sample.chain().starts_with("_start;libc;main;leaf;"));
}
