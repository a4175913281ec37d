//! Full queues, crowds of clients, and backends that are dead or mute.

use std::collections::BTreeMap;

use profcol_integration::{Case, Recording, Suite, synthetic, tests, tools};
use prost::Message;

use crate::chains::BUILD_SHAPES;
use crate::resilience::TO_FILE;

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        a_full_queue_takes_the_memory_that_it_states,
        a_queue_on_disk_takes_little_memory_also_after_a_restart,
        clients_that_never_finish_keep_no_one_else_out,
        a_dead_address_is_passed_over,
    );
    tests!(suite.on_request: a_reload_beside_a_mute_backend_keeps_ports_and_profiler);
}

const QUEUE_KIB: u64 = 64 << 10;

fn write_gateway(case: &Case, exporter: &str, signals: &str) {
    let pipeline = |signal| format!("{signal}: {{receivers: [otlp], exporters: [otlp_grpc]}}");
    let pipelines: Vec<_> =
        signals.split([' ', '*']).filter(|it| it.parse::<u32>().is_err()).map(pipeline).collect();
    case.write("request", synthetic::request(3000).encode_to_vec());
    case.write(
        "profcol.yaml",
        format!(
            "extensions: {{file_storage: {{directory: queue, create_directory: true}}}}
receivers: {{otlp: {{protocols: {{http: }}}}}}
exporters: {{otlp_grpc: {{endpoint: '127.0.0.1:9', tls: {{insecure: true}}, {exporter}}}}}
service: {{extensions: [file_storage], pipelines: {{{}}}}}",
            pipelines.join(", ")
        ),
    );
}

fn numbers(output: &str) -> Vec<u64> {
    output.split_whitespace().map(|word| word.parse().unwrap_or_else(|_| panic!("{output}"))).collect()
}

fn fill(signals: &str) -> String {
    format!(
        r#"start profcol profcol; {:?} "$FIXTURES/faults/fill_queue.py" $profcol {signals}; kill -9 $profcol"#,
        tools::python()
    )
}

fn a_full_queue_takes_the_memory_that_it_states(case: &Case) {
    for signals in ["traces", "metrics", "logs", "profiles", "traces metrics logs profiles", "logs*50"] {
        write_gateway(case, "", signals);
        let [growth, accepted] = numbers(&case.isolated(&fill(signals)))[..] else { panic!() };
        println!(
            "{signals}: {:.2} times max_memory_mib, for {accepted} MiB",
            growth as f64 / QUEUE_KIB as f64
        );
        assert!(growth <= QUEUE_KIB / 4 * 5 && accepted >= 48, "{signals}: {growth} KiB for {accepted} MiB");
    }
}

fn a_queue_on_disk_takes_little_memory_also_after_a_restart(case: &Case) {
    write_gateway(case, "sending_queue: {storage: file_storage}", "metrics");
    let output = case.isolated(&format!(
        "{}; start profcol profcol; await grep -q 'will retry' profcol.log
        awk '/RssAnon/ {{print $2}}' /proc/$profcol/status; stop profcol",
        fill("metrics")
    ));
    let [growth, accepted, restarted] = numbers(&output)[..] else { panic!() };
    assert!(accepted > 64 && growth.max(restarted) < QUEUE_KIB / 4, "{output}");
}

fn clients_that_never_finish_keep_no_one_else_out(case: &Case) {
    case.write("request", synthetic::request(3000).encode_to_vec());
    case.write("profcol.yaml", TO_FILE);
    let output = case.isolated(
        r#"ulimit -S -n 1024; start profcol profcol; python3 "$FIXTURES/faults/crowd.py" $profcol; stop profcol"#,
    );
    let found: BTreeMap<_, u32> = output
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(name, value)| (name, value.parse().unwrap()))
        .collect();
    assert_eq!([found["beside_connections"], found["beside_uploads"]], [200; 2], "{output}");
    assert!(found["with_keepalive"] >= 1200 && found["growth_mib"] < 100, "{output}");
}

fn a_dead_address_is_passed_over(case: &Case) {
    case.write("request", synthetic::request(30).encode_to_vec());
    case.write("hosts", "127.0.0.1 localhost\n127.0.0.2 backend\n127.0.0.3 backend\n");
    case.write(
        "backend.yaml",
        TO_FILE.replace(
            "grpc: , http: ",
            "grpc: {endpoint: '127.0.0.3:4317'}, http: {endpoint: '127.0.0.3:4318'}",
        ),
    );
    // Without retries, one attempt that waits for the dead address shows as a loss.
    case.write(
        "profcol.yaml",
        "receivers: {otlp: {protocols: {http: }}}
exporters:
  otlp_grpc: {endpoint: 'backend:4317', tls: {insecure: true}, retry_on_failure: {enabled: false}}
  otlp_http: {endpoint: 'http://backend:4318', timeout: 5s, retry_on_failure: {enabled: false}}
service: {pipelines: {profiles: {receivers: [otlp], exporters: [otlp_grpc, otlp_http]}}}",
    );
    case.isolated(
        r#"mount --bind hosts /etc/hosts; python3 "$FIXTURES/faults/dead_address.py" & await test -e up
        start backend profcol; start profcol profcol; for _ in $(seq 20); do post request; done; stop profcol backend"#,
    );
    assert_eq!(Recording::from_records(&case.bytes("received")).samples.len(), 2 * 20 * 90);
}

fn a_reload_beside_a_mute_backend_keeps_ports_and_profiler(case: &Case) {
    case.shell(BUILD_SHAPES);
    case.write("request", synthetic::request(30).encode_to_vec());
    case.write(
        "profcol.yaml",
        "extensions: {health_check: }
receivers: {profiling: {samples_per_second: 99, reporter_interval: 200ms}, otlp: {protocols: {http: }}}
exporters: {otlp_http: {endpoint: 'http://127.0.0.1:9', timeout: 1h}, file: {path: received, format: proto}}
service:
  extensions: [health_check]
  pipelines: {profiles: {receivers: [profiling, otlp], exporters: [otlp_http, file]}}",
    );
    let output = case.isolated(
        r#"python3 "$FIXTURES/faults/mute.py" 9 & await test -e up; start profcol profcol; ./shapes forever &
        identify() { cat /proc/$profcol/fdinfo/* 2>/dev/null | awk '/^prog_id/ {printf $2 " "; exit}'
            awk '$4 == "0A" {print $10}' /proc/net/tcp | sort | xargs; }
        reloaded() { test "$(grep -c Reloaded profcol.log)" = $1; }
        identify
        for round in 1 2 3 4 5; do
            post request; kill -HUP $profcol; post request; curl -sSf -o /dev/null localhost:13133; await reloaded $round
        done
        identify; sed -i s/99/97/ profcol.yaml; kill -HUP $profcol; await reloaded 6; identify
        sleep 1; stop profcol"#,
    );
    let lines: Vec<_> = output.lines().map(|line| line.split_once(' ').unwrap()).collect();
    let [(first_program, ports), (second_program, _), (third_program, _)] = lines[..] else {
        panic!("{output}")
    };
    assert!(first_program == second_program && first_program != third_program, "{output}");
    assert!(lines.iter().all(|(_, sockets)| *sockets == ports), "{output}");
    let received = Recording::from_records(&case.bytes("received"));
    assert_eq!(received.samples.iter().filter(|sample| sample.resource.contains_key("r.0")).count(), 10 * 90);
    for period in ["10101010", "10309278"] {
        assert!(
            received
                .samples
                .iter()
                .any(|sample| sample.profile["period"] == period && sample.executable() == "shapes")
        );
    }
}
