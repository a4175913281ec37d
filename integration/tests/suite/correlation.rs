//! `trace_correlation` joins samples with the spans that a real SDK exports.

use std::collections::HashMap;

use profcol_integration::{Case, Recording, Suite, synthetic, tests, tools};
use prost::Message;
use serde_json::{Value, json};

use crate::spans::{BUILD_WORK, instrumented_python};

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        links_and_names_are_those_that_the_go_collector_gets,
        links_can_point_at_the_local_root_and_nothing_waits_for_ever,
        vendors_labels_become_links,
    );
    tests!(suite.on_request: the_example_shows_cpu_by_span);
}

fn spans_in(lines: &str) -> Vec<Value> {
    let each = |parent: Value, key: &str| parent[key].as_array().cloned().unwrap_or_default();
    let requests = lines.lines().map(|line| serde_json::from_str(line).unwrap());
    requests
        .flat_map(|it| each(it, "resourceSpans"))
        .flat_map(|it| each(it, "scopeSpans"))
        .flat_map(|it| each(it, "spans"))
        .collect()
}

fn links_and_names_are_those_that_the_go_collector_gets(case: &Case) {
    case.shell(&format!(r#"{BUILD_WORK}; cp "$FIXTURES/spans/alternate.py" ."#));
    case.write(
        "go.yaml",
        "receivers: {otlp: {protocols: {grpc: {endpoint: '127.0.0.1:5317'}}}}
exporters: {file: {path: received, format: proto}, file/spans: {path: spans.json}}
service: {pipelines: {profiles: {receivers: [otlp], exporters: [file]}, traces: {receivers: [otlp], exporters: [file/spans]}}}",
    );
    case.write(
        "profcol.yaml",
        "receivers: {profiling: {samples_per_second: 199, reporter_interval: 200ms}, otlp: {protocols: {grpc: }}}
processors: {symbolize: , trace_correlation: {pyroscope_profile_id: true}}
exporters: {otlp: {endpoint: '127.0.0.1:5317', tls: {insecure: true}}}
service:
  pipelines:
    profiles: {receivers: [profiling], processors: [symbolize, trace_correlation], exporters: [otlp]}
    traces: {receivers: [otlp], processors: [trace_correlation], exporters: [otlp]}",
    );
    case.in_lockstep(&format!(
        "start go '{}' --feature-gates=+service.profilesSupport; start profcol $LEAD profcol
        OTEL_BSP_MAX_QUEUE_SIZE=99999 {} alternate.py threads >spans; stop profcol go",
        case.take_along(tools::go_collector()),
        instrumented_python(case, "otlp")
    ));
    let (text, text_of) = (case.read("spans.json"), |value: &Value| value.as_str().unwrap().to_owned());
    let spans: HashMap<_, _> = spans_in(&text)
        .into_iter()
        .map(|span| ((text_of(&span["traceId"]), text_of(&span["spanId"])), span))
        .collect();
    assert!(spans.len() > case.read("spans").lines().count());
    let received = Recording::from_records(&case.bytes("received"));
    received.only(|sample| sample.link.is_some()).assert_share(1.0, |sample| {
        let (link, attribute) = (sample.link.as_ref().unwrap(), |key| sample.attributes[key].as_str());
        let span = &spans[link];
        let is_marked =
            span["attributes"][0] == json!({"key": "pyroscope.profile.id", "value": {"stringValue": link.1}});
        is_marked
            && span["name"] == attribute("span.name")
            && ["a", "forking"].contains(&attribute("span.root.name"))
    });
    let in_b = received.only(|sample| sample.has("in_b"));
    in_b.assert_share(0.98, |sample| sample.attributes.get("span.name").is_some_and(|name| name == "b"));
    assert!(text.contains(&in_b.samples.last().unwrap().resource["service.instance.id"]));
}

fn write_config(case: &Case, settings: &str) {
    let config = "exporters: {file: {path: received, format: proto}, file/spans: {path: spans.json}}
receivers: {otlp: {protocols: {http: }}}
service:
  pipelines:
    profiles: {receivers: [otlp], processors: [trace_correlation], exporters: [file]}
    traces: {receivers: [otlp], processors: [trace_correlation], exporters: [file/spans]}";
    case.write("profcol.yaml", format!("{config}\nprocessors: {{trace_correlation: {settings}}}"));
}

/// The span of the synthetic request's first link, below a root.
const POST_SPANS: &str = r#"span() { curl -sSf -o /dev/null -H 'Content-Type: application/json' localhost:4318/v1/traces -d '{"resourceSpans":
    [{"scopeSpans": [{"spans": [{"traceId": "01010101010101010101010101010101", '"$1"'}]}]}]}'; }
    span '"name": "child", "spanId": "6565656565656565", "parentSpanId": "0707070707070707", "flags": 256'
    span '"name": "root", "spanId": "0707070707070707", "parentSpanId": "0909090909090909", "flags": 768'"#;

fn links_can_point_at_the_local_root_and_nothing_waits_for_ever(case: &Case) {
    case.write("request", synthetic::request(40).encode_to_vec());
    for (wait, then) in [("2s", "await test -s received"), ("1h", "test ! -s received")] {
        write_config(case, &format!("{{wait: {wait}, link_to: local_root, pyroscope_profile_id: true}}"));
        case.isolated(&format!("start profcol profcol; post request; {POST_SPANS}\n{then}; stop profcol"));
        let (sent, received) = (case.recording("request"), Recording::from_records(&case.bytes("received")));
        assert_eq!(received.samples.len(), sent.samples.len());
        for (mut expected, found) in sent.samples.into_iter().zip(received.samples) {
            if let Some((_, span)) = expected.link.as_mut().filter(|(_, span)| span.starts_with("65")) {
                *span = "07".repeat(8);
                expected.attributes.extend(
                    [("span.name", "child"), ("span.root.name", "root")]
                        .map(|(k, v)| (k.to_owned(), v.to_owned())),
                );
            }
            assert_eq!(found, expected);
        }
        let marks: Vec<_> =
            spans_in(&case.read("spans.json")).iter().map(|span| span["attributes"].is_array()).collect();
        assert_eq!(marks, [false, true]);
    }
}

fn vendors_labels_become_links(case: &Case) {
    let labels = [
        ("span_id", "aa".repeat(8)),
        ("trace_id", "bb".repeat(16)),
        ("profile_id", "65".repeat(8)),
        ("span id", 0x0707_0707_0707_0707_u64.to_string()),
        ("span_id", "cc".repeat(8)),
    ];
    let attributes = (1..).zip(&labels).map(|(key, (_, value))| json!({"keyStrindex": if key == 5 { 1 } else { key }, "value": {"stringValue": value}}));
    let samples = [json!([1, 2]), json!([3]), json!([4]), json!([5])]
        .map(|list| json!({"attributeIndices": list, "values": [1]}));
    let request = json!({
        "resourceProfiles": [{"scopeProfiles": [{"profiles": [{"samples": samples}]}]}],
        "dictionary": {"stringTable": ["", "span_id", "trace_id", "profile_id", "span id"], "attributeTable": Vec::from_iter([json!({})].into_iter().chain(attributes))},
    });
    case.write("request", request.to_string());
    write_config(case, "");
    case.isolated(&format!(
        "start profcol profcol; {POST_SPANS}
        curl -sSf -H 'Content-Type: application/json' -d @request localhost:4318/v1development/profiles; stop profcol"
    ));
    let describe = |sample: &profcol_integration::Sample| {
        let link = sample.link.iter().flat_map(|(trace, span)| [&trace[..2], &span[..2]]);
        link.chain(sample.attributes.values().map(String::as_str)).collect::<Vec<_>>().join(" ")
    };
    let found: Vec<_> =
        Recording::from_records(&case.bytes("received")).samples.iter().map(describe).collect();
    assert_eq!(found, ["bb aa", "01 65 child root", "01 07 root root", "cccccccccccccccc"]);
}

fn the_example_shows_cpu_by_span(case: &Case) {
    instrumented_python(case, "otlp");
    let example = case.take_along(tools::workspace().join("deploy/traced-shop"));
    let output =
        case.sandbox(&format!("PATH={:?}:$PATH '{example}/run'", tools::python().with_file_name("")));
    let lines: Vec<_> = output.lines().skip_while(|line| *line != "CPU by span").collect();
    assert!(
        lines[1].ends_with("ms  GET /checkout > check password") && output.contains("ms  GET /products"),
        "{output}"
    );
    assert!(lines[5].starts_with("Stacks of trace ") && lines[6].contains("[check password] "), "{output}");
}
