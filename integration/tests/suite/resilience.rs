//! Bad requests, full queues, crashes and reloads.

use profcol_integration::{Case, Recording, Suite, synthetic, tests, tools};
use prost::Message;

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        bad_requests_are_refused_by_cause_and_the_next_is_served,
        a_full_queue_and_the_memory_limit_ask_for_a_retry,
        fifty_kills_lose_no_acknowledged_request,
        a_stop_says_how_much_it_has_dropped,
        only_a_later_second_signal_cuts_the_shutdown_short,
        reloads_lose_no_acknowledged_request,
        a_bad_reload_leaves_the_old_pipelines_running,
        a_full_disk_and_a_torn_file_lose_nothing_else,
        a_backend_without_profiles_gets_one_message_with_the_cure,
    );
}

pub const TO_FILE: &str = "receivers: {otlp: {protocols: {grpc: , http: }}}
exporters: {file: {path: received, format: proto}}
service: {pipelines: {profiles: {receivers: [otlp], exporters: [file]}}}
";

fn bad_requests_are_refused_by_cause_and_the_next_is_served(case: &Case) {
    let (good, mut wild) = (synthetic::request(30).encode_to_vec(), synthetic::request(30));
    wild.resource_profiles[0].scope_profiles[0].profiles[0].samples[0].stack_index = 999;
    case.write("profcol.yaml", TO_FILE);
    case.write("wild", wild.encode_to_vec());
    case.write("cut", &good[..good.len() - 9]);
    // A profile whose third field is a list, as it was in 1.7.
    case.write("old", b"\x0a\x07\x12\x05\x12\x03\x1a\x01\x00\x12\x02\x2a\x00");
    case.write("bomb", vec![0; 30 << 20]);
    case.write("json", "{\"resourceProfiles\": [{\"scopeProfiles\": 5}]}");
    case.write(
        "deep",
        format!(
            "{{\"resourceProfiles\": [{{\"resource\": {{\"attributes\": [{{\"value\": {}",
            "{\"arrayValue\": {\"values\": [".repeat(9999)
        ),
    );
    case.write("good", good);
    let output = case.isolated(&format!(
        r#"start profcol profcol; '{}' "$FIXTURES/send_grpc.py" wild cut old bomb good
        try() {{ file=$1; type=$2; shift 2
            curl -s -o body -w '%{{http_code}} ' -H "Content-Type: application/$type" --data-binary @$file "$@" \
                localhost:4318/v1development/profiles; tr -cd ' -~' <body; echo; }}
        gzip bomb
        for file in wild cut old; do try $file x-protobuf; done; try bomb.gz x-protobuf -H 'Content-Encoding: gzip'
        try good x-protobuf; try json json; try deep json; try good xml; stop profcol"#,
        tools::python().display()
    ));
    let (invalid, bad) = ("INVALID_ARGUMENT", "400");
    let expected = [
        (invalid, "999"),
        (invalid, "truncated"),
        (invalid, "1.8"),
        ("RESOURCE_EXHAUSTED", ""),
        ("OK", ""),
        (bad, "999"),
        (bad, "truncated"),
        (bad, "1.8"),
        ("413", ""),
        ("200", ""),
        (bad, "scopeProfiles"),
        (bad, "recursion limit"),
        ("415", "Content-Type"),
    ];
    assert_eq!(output.lines().count(), expected.len(), "{output}");
    for (line, (status, cause)) in output.lines().zip(expected) {
        assert!(
            line.starts_with(status) && line.contains(cause),
            "expected {status} and `{cause}` in {output}"
        );
    }
    assert_eq!(Recording::from_records(&case.bytes("received")).samples.len(), 2 * 90);
}

fn a_full_queue_and_the_memory_limit_ask_for_a_retry(case: &Case) {
    case.write("request", synthetic::request(30).encode_to_vec());
    case.write(
        "profcol.yaml",
        "receivers: {otlp: {protocols: {http: }}, otlp/limited: {protocols: {grpc: }}}
processors: {memory_limiter: {check_interval: 1s, limit_percentage: 1, spike_limit_percentage: 0, limit_mib: 1}}
exporters: {otlp: {endpoint: '127.0.0.1:9', sending_queue: {queue_size: 2, num_consumers: 1}}, nop: }
service:
  pipelines:
    profiles: {receivers: [otlp], exporters: [otlp]}
    profiles/limited: {receivers: [otlp/limited], processors: [memory_limiter], exporters: [nop]}",
    );
    let output = case.isolated(&format!(
        r#"start profcol profcol; for _ in 1 2 3 4; do post request -w '%{{http_code}} ' 2>/dev/null || true; done
        '{}' "$FIXTURES/send_grpc.py" request; curl -s localhost:8888/metrics >metrics; kill -9 $profcol"#,
        tools::python().display()
    ));
    assert_eq!(output, "200 200 503 503 UNAVAILABLE data refused due to high memory usage\n");
    for line in [
        r#"otelcol_receiver_accepted_profile_samples{receiver="otlp",transport="http"} 180"#,
        r#"otelcol_exporter_enqueue_failed_profile_samples{exporter="otlp"} 180"#,
    ] {
        assert!(case.read("metrics").contains(line), "{}", case.read("metrics"));
    }
}

fn queued(storage: &str, processors: &str) -> String {
    format!(
        "extensions: {{file_storage: {{directory: queue, create_directory: true}}}}
receivers: {{otlp: {{protocols: {{http: }}}}}}
processors: {{batch: }}
exporters:
  otlp_http:
    endpoint: http://127.0.0.1:5318
    encoding: json
    compression: none
    retry_on_failure: {{initial_interval: 50ms, max_interval: 100ms}}
    sending_queue: {{{storage}}}
service:
  extensions: [file_storage]
  pipelines: {{profiles: {{receivers: [otlp], processors: [{processors}], exporters: [otlp_http]}}}}"
    )
}

fn assert_nothing_lost(case: &Case, signal: &str, rounds: u32) {
    let output = case.isolated(&format!(r#"python3 "$FIXTURES/upset.py" {signal} {rounds}"#));
    let (acknowledged, lost) = output.trim().split_once(' ').unwrap();
    assert!(acknowledged.parse::<u32>().unwrap() >= 20 * rounds && lost == "0", "{output}");
}

fn fifty_kills_lose_no_acknowledged_request(case: &Case) {
    case.write("profcol.yaml", queued("storage: file_storage", ""));
    assert_nothing_lost(case, "SIGKILL", 50);
}

fn reloads_lose_no_acknowledged_request(case: &Case) {
    for (storage, processors) in [("", "batch"), ("storage: file_storage", "")] {
        case.write("profcol.yaml", queued(storage, processors));
        assert_nothing_lost(case, "SIGHUP", 15);
    }
    assert!(case.read("profcol.log").contains("Reloaded"));
}

fn a_bad_reload_leaves_the_old_pipelines_running(case: &Case) {
    case.write("request", synthetic::request(30).encode_to_vec());
    case.write("profcol.yaml", TO_FILE);
    case.write("wrong.yaml", TO_FILE.replace("format", "fromat"));
    case.write("cannot-start.yaml", TO_FILE.replace("received", "no/such/directory"));
    case.write("other.yaml", TO_FILE.replace("received", "other"));
    case.isolated(
        "start profcol profcol; post request
        reload() { cp $1.yaml profcol.yaml; kill -HUP $profcol; await grep -q \"$2\" profcol.log; post request; }
        reload wrong fromat; reload cannot-start no/such/directory; reload other Reloaded; stop profcol",
    );
    let samples = |file| Recording::from_records(&case.bytes(file)).samples.len();
    assert_eq!((samples("received"), samples("other")), (3 * 90, 90));
}

fn a_full_disk_and_a_torn_file_lose_nothing_else(case: &Case) {
    case.write("request", synthetic::request(300).encode_to_vec());
    case.write("profcol.yaml", queued("storage: file_storage", ""));
    case.write("backend.yaml", TO_FILE.replace("grpc: , http: ", "http: {endpoint: '127.0.0.1:5318'}"));
    let statuses = case.isolated(
        "mkdir queue; mount -t tmpfs -o size=300k none queue; start profcol profcol
        for _ in 1 2 3 4 5 6 7 8 9 10; do post request -w '%{http_code} ' 2>/dev/null || true; done
        kill -9 $profcol; truncate -s 1000 \"$(ls queue/*/*.req | head -n 1)\"
        start backend profcol; start profcol profcol
        is_empty() { ! ls queue/*/*.req; }; await is_empty; stop profcol backend",
    );
    let accepted = statuses.matches("200").count();
    assert!(accepted > 2 && statuses.ends_with("503 "), "{statuses}");
    assert_eq!(Recording::from_records(&case.bytes("received")).samples.len(), (accepted - 1) * 900);
}

fn a_backend_without_profiles_gets_one_message_with_the_cure(case: &Case) {
    case.write("request", synthetic::request(30).encode_to_vec());
    case.write("go.yaml", "receivers: {otlp: {protocols: {grpc: }}}\nexporters: {nop: }\nservice: {pipelines: {traces: {receivers: [otlp], exporters: [nop]}}}");
    case.write(
        "profcol.yaml",
        "receivers: {otlp: {protocols: {http: }}}
exporters: {otlp: {endpoint: 'localhost:4317', tls: {insecure: true}}}
service: {pipelines: {profiles: {receivers: [otlp], exporters: [otlp]}}}",
    );
    let go = tools::go_collector().display();
    case.isolated(&format!(
        "start go '{go}'; start profcol profcol; for _ in 1 2 3; do post request; done; stop profcol go"
    ));
    assert_eq!(
        case.read("profcol.log").matches("service.profilesSupport").count(),
        1,
        "{}",
        case.read("profcol.log")
    );
}

const TO_PORT_9: &str = "receivers: {otlp: {protocols: {http: }}}
exporters: {otlp_grpc: {endpoint: '127.0.0.1:9', tls: {insecure: true}}}
service: {pipelines: {profiles: {receivers: [otlp], exporters: [otlp_grpc]}}}";

fn a_stop_says_how_much_it_has_dropped(case: &Case) {
    case.write("request", synthetic::request(10).encode_to_vec());
    case.write("profcol.yaml", TO_PORT_9);
    case.isolated("start profcol profcol; post request; post request; stop profcol");
    let log = case.read("profcol.log");
    assert!(log.contains("dropped at the stop: 60 profile samples"), "{log}");
}

fn only_a_later_second_signal_cuts_the_shutdown_short(case: &Case) {
    case.write("request", synthetic::request(10).encode_to_vec());
    case.write("profcol.yaml", TO_PORT_9);
    let output = case.isolated(
        "python3 \"$FIXTURES/faults/mute.py\" 9 &
        await test -e up; start profcol profcol; post request; kill $profcol; kill -INT $profcol
        await grep -q 'Exporting what is pending' profcol.log; sleep 1; cp profcol.log before.log
        kill $profcol; wait $profcol || echo status $?",
    );
    let [before, after] = ["before.log", "profcol.log"].map(|log| case.read(log).contains("a second signal"));
    assert!(!before && after && output.contains("status 1"), "{}", case.read("profcol.log"));
}
