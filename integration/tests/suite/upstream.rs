//! Configurations that were written for upstream's agent or the Go collector mean the same here.

use std::collections::BTreeSet;

use profcol_integration::{Case, Recording, Suite, synthetic, tests, tools};
use prost::Message;

use crate::chains::BUILD_SHAPES;

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        real_configurations_are_valid_for_profiles,
        current_keys_and_gates_are_not_fatal,
        without_symbolize_go_and_the_kernel_have_names_and_processors_see_no_service_name,
        detectors_read_their_servers,
        a_profiler_that_is_alone_or_short_of_locked_memory_says_so,
        the_operators_resources_hold_valid_configurations,
    );
    tests!(suite.on_request: both_agents_give_the_same_go_and_kernel_names);
}

fn real_configurations_are_valid_for_profiles(case: &Case) {
    let directory = tools::shared_file("testdata/configs");
    let output = case.shell(&format!(
        "for file in {directory:?}/*.yaml; do profcol validate --signals profiles --config $file; echo valid; done
        fails profcol validate --config {directory:?}/helm-preset-profiling.yaml 2>&1"
    ));
    assert_eq!(output.matches("valid\n").count(), directory.read_dir().unwrap().count());
    for word in ["`jaeger`", "`prometheus`", "`zipkin`", "--signals profiles"] {
        assert!(output.contains(word), "{output}");
    }
}

fn current_keys_and_gates_are_not_fatal(case: &Case) {
    case.write(
        "profcol.yaml",
        "extensions: {offcpu: {threshold: 0.5}}
receivers:
  profiling:
    probes: [offcpu]
    tracers: native,python,labels
    pid_namespace_translation_mode: auto
    interpreters: {thread_context: {disabled: true}}
  otlp: {protocols: {http: {keepalive: {idle_timeout: 30s}}}}
processors:
  resource_detection: {retry: {max_interval: 5s}, aks: {resource_attributes: {k8s.cluster.name: {enabled: true}}}}
exporters:
  otlp_http:
    endpoint: http://localhost:1
    keepalive: {max_idle_conns: 5}
    sending_queue: {batch: {partition: {cache_size: 10, idle_timeout: 1m}}}
service:
  extensions: [offcpu]
  pipelines: {profiles: {receivers: [profiling, otlp], processors: [resource_detection], exporters: [otlp_http]}}",
    );
    let output = case.shell("profcol validate --config profcol.yaml --feature-gates=+some.gate 2>&1");
    let named = ["cache_size", "partition.idle_timeout", "aks", "some.gate"];
    assert!(
        output.lines().count() == named.len() && named.iter().all(|key| output.contains(key)),
        "{output}"
    );
}

const WORKLOAD: &str = "./goservice & go=$!; ./shapes syscall; ./shapes syscall; kill $go";

fn without_symbolize_go_and_the_kernel_have_names_and_processors_see_no_service_name(case: &Case) {
    case.shell(BUILD_SHAPES);
    case.build_go("goservice", "CGO_ENABLED=0", "-ldflags=-s");
    case.write(
        "profcol.yaml",
        r#"receivers: {profiling: {samples_per_second: 99}}
processors:
  transform:
    profile_statements:
      - set(resource.attributes["service.name"], "mine") where resource.attributes["service.name"] == nil and resource.attributes["process.executable.name"] == "shapes"
exporters: {file: {path: received, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], processors: [transform], exporters: [file]}}}"#,
    );
    case.sandbox(&format!("start profcol profcol; {WORKLOAD}; stop profcol"));
    let received = Recording::from_records(&case.bytes("received"));
    for (program, service, kind) in
        [("goservice", "unknown_service:goservice", "go"), ("shapes", "mine", "kernel")]
    {
        received
            .only(|sample| sample.executable() == program && sample.frames.iter().any(|it| it.kind() == kind))
            .assert_share(1.0, |sample| {
                sample.resource["service.name"] == service
                    && sample.frames.iter().all(|it| it.name.is_empty() == (it.kind() == "native"))
            });
    }
    assert_eq!(case.read("profcol.log").matches("add `symbolize`").count(), 1);
}

fn both_agents_give_the_same_go_and_kernel_names(case: &Case) {
    let (upstream, example) = (
        tools::from_environment("UPSTREAM_PROFILER"),
        tools::shared_file("testdata/configs/upstream-local-devfiler.yaml"),
    );
    case.shell(&format!("{BUILD_SHAPES}; cp {example:?} agent.yaml"));
    case.build_go("goservice", "CGO_ENABLED=0", "-ldflags=-s");
    case.write(
        "backend.yaml",
        crate::resilience::TO_FILE.replace("service: {", "service: {telemetry: {metrics: {level: none}}, "),
    );
    let names = |agent: &str| {
        case.isolated(&format!(
            "mount -t tracefs none /sys/kernel/tracing; export OTEL_EXPORTER_OTLP_ENDPOINT=127.0.0.1:4317; rm -f received; start backend profcol
            start agent {agent} --feature-gates=+service.profilesSupport --set receivers.profiling.samples_per_second=199 \
                --set receivers.profiling.pid_namespace_translation=true
            ./goservice & sleep 2; for turn in 1 2 3 4; do ./shapes syscall; done; kill $!; sleep 6; stop agent backend
            # Go puts the resource's keys in the dictionary, where they stay unused once they are read.
            profcol convert received -o received.otlp"
        ));
        let received = case.recording("received.otlp");
        let frames = received.samples.iter().flat_map(|sample| &sample.frames);
        let names: BTreeSet<_> =
            frames.filter(|it| ["go", "kernel"].contains(&it.kind())).map(|it| it.name.clone()).collect();
        let is_hot = |name: &String| received.weight(|sample| sample.has(name)) * 20 > received.total();
        (names.iter().filter(|name| is_hot(name)).cloned().collect::<BTreeSet<_>>(), names)
    };
    let ((their_hot, _), (_, ours)) = (names(&upstream), names("profcol"));
    assert!(their_hot.contains("main.work") && their_hot.contains("vfs_read"), "{their_hot:?}");
    assert_eq!(their_hot.difference(&ours).collect::<Vec<_>>(), Vec::<&String>::new());
}

fn detectors_read_their_servers(case: &Case) {
    case.write("request", synthetic::request(30).encode_to_vec());
    let cases = [
        ("docker", "host.name=docker-host os.type=linux"),
        (
            "ec2",
            "cloud.platform=aws_ec2 cloud.region=eu-west-1 host.id=i-1 host.name=ip-10-0-0-1 ec2.tag.team=blue",
        ),
        ("eks", "cloud.provider=aws cloud.platform=aws_eks cloud.account.id=123"),
        (
            "gcp",
            "cloud.platform=gcp_compute_engine cloud.account.id=shop cloud.region=us-central1 host.id=42",
        ),
        ("azure", "cloud.platform=azure.vm cloud.region=westeurope host.name=vm azure.tag.team=red"),
    ];
    case.write(
        "profcol.yaml",
        "receivers: {otlp: {protocols: {http: }}}
processors:
  resource_detection:
    detectors: ${env:DETECTOR}
    retry: {initial_interval: 10ms}
    ec2: {tags: [^team], tags_from_imds: true}
    eks: {resource_attributes: {cloud.account.id: {enabled: true}}}
    azure: {endpoint: '${env:SERVER}', tags: [team]}
exporters: {file: {path: '${env:DETECTOR}', format: proto}}
service: {pipelines: {profiles: {receivers: [otlp], processors: [resource_detection], exporters: [file]}}}",
    );
    case.isolated(&format!(
        r#"python3 "$FIXTURES/backends/clouds.py" 2>asked & await curl -s localhost:8099
        export SERVER=127.0.0.1:8099 HTTP_PROXY=http://127.0.0.1:9 KUBERNETES_SERVICE_HOST=127.0.0.1 AWS_WEB_IDENTITY_TOKEN_FILE=/eks.amazonaws.com/token
        export DOCKER_HOST=tcp://$SERVER AWS_EC2_METADATA_SERVICE_ENDPOINT=http://$SERVER GCE_METADATA_HOST=$SERVER
        run() {{ export DETECTOR=$1; start profcol profcol; post request --noproxy '*'; stop profcol; }}
        run env; test $(grep -c HTTP asked) = 1
        for detector in {}; do run $detector; done
        export DOCKER_HOST=unix://$PWD/nothing DETECTOR=docker,env; run $DETECTOR
        fails profcol --config profcol.yaml --set processors.resource_detection.fail_on_missing_metadata=true"#,
        cases.map(|(name, _)| name).join(" ")
    ));
    for (detector, expected) in cases {
        let resource = Recording::from_records(&case.bytes(detector)).samples.remove(0).resource;
        for (key, value) in expected.split(' ').filter_map(|pair| pair.split_once('=')) {
            assert_eq!(resource.get(key).map(String::as_str), Some(value), "{detector}: {key}");
        }
        assert!(!resource.contains_key("ec2.tag.other"));
    }
}

fn a_profiler_that_is_alone_or_short_of_locked_memory_says_so(case: &Case) {
    let [unshare, setpriv] = ["unshare", "setpriv"].map(|name| case.take_along(tools::program(name)));
    case.write(
        "profcol.yaml",
        "receivers: {profiling: }
exporters: {nop: }
service: {telemetry: {metrics: {level: none}}, pipelines: {profiles: {receivers: [profiling], exporters: [nop]}}}",
    );
    // The allowance belongs to a user, so one that nothing else has keeps other tests out of it.
    let output = case.sandbox(&format!(
        r#"alone() {{ {unshare} --pid --fork --kill-child --mount-proc "$@"; }}
        alone profcol doctor; start profcol alone profcol; cat profcol.log; chmod a+rx .; cp $(command -v profcol) .
        user=$((50000 + $(date +%s) % 9999))
        confined() {{ ulimit -l $1; shift; exec {setpriv} --reuid=$user --inh-caps=+bpf,+perfmon --ambient-caps=+bpf,+perfmon "$@"; }}
        for n in 1 2 3 4 5 6; do cp profcol.yaml s$n.yaml; start s$n confined 64 ./profcol; done
        for n in $(seq 20); do
            confined 0 ./profcol --config profcol.yaml 2>$n.log & await grep -q -e ready -e Error $n.log
            if grep Error $n.log; then break; fi
        done"#
    ));
    assert_eq!(output.matches("`shareProcessNamespace: true`").count(), 2, "{output}");
    assert!(output.contains("CAP_IPC_LOCK") && !case.read("s1.log").contains("alone"), "{output}");
}

fn the_operators_resources_hold_valid_configurations(case: &Case) {
    for text in [
        include_str!("../../../deploy/operator/daemonset.yaml"),
        include_str!("../../../deploy/operator/sidecar.yaml"),
    ] {
        case.write("profcol.yaml", text.split_once("\n  config:\n").unwrap().1);
        assert_eq!(case.shell("K8S_NODE_NAME=a OTEL_CONFIG=$(cat profcol.yaml) profcol validate --config=env:OTEL_CONFIG 2>&1"), "");
    }
}
