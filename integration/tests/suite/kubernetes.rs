//! Against a real API server, with workloads and profcol's own image under runc.

use std::collections::BTreeSet;

use profcol_integration::{Case, Machine, Recording, Sample, Suite, skip, tests, tools};

use crate::resilience::TO_FILE;

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        a_node_agent_follows_restarts_deletions_and_annotations,
        without_the_api_profiles_flow_and_a_new_token_is_picked_up,
        without_the_api_containerd_names_the_pods,
    );
    tests!(suite.on_request: the_image_runs_as_a_sidecar_with_the_manifests_capabilities);
    tests!(suite.on_request: the_cache_empties_after_5000_pods);
    tests!(suite.on_request: the_helm_chart_starts_and_profiles);
}

/// `$DEPLOY` has the manifests, and a backend on port 4317 writes `received`.
fn in_cluster(case: &Case, script: &str) -> String {
    if !matches!(case.machine(), Machine::Host) {
        skip("this kernel refuses BPF, and an API server is too slow in a guest");
    }
    tools::program("runc");
    case.write(
        "backend.yaml",
        TO_FILE.replace("service: {", "service: {telemetry: {metrics: {level: none}}, "),
    );
    case.isolated(&format!(
        r#"PATH={:?}:$PATH DEPLOY={:?}; . "$FIXTURES/cluster/cluster.sh"
        export BACKEND=127.0.0.1:4317 BACKEND_INSECURE=true K8S_NODE_NAME=node-1
        start_cluster; start backend profcol
        {script}"#,
        tools::kubernetes(),
        tools::workspace().join("deploy/kubernetes")
    ))
}

const AS_AGENT: &str = r#"kubectl apply -k "$DEPLOY/daemonset" >/dev/null; cp "$DEPLOY/daemonset/profcol.yaml" .
    start_agent() { start profcol profcol --set receivers.profiling.reporter_interval=300ms --set receivers.profiling.samples_per_second=199 "$@"; }"#;

fn of_application(case: &Case, file: &str) -> Recording {
    Recording::from_records(&case.bytes(file)).only(|sample| sample.executable() == "shapes")
}

fn is_named(sample: &Sample, pod: &str) -> bool {
    let expected = [
        ("k8s.pod.name", pod),
        ("k8s.namespace.name", "default"),
        ("k8s.deployment.name", "cart"),
        ("k8s.container.name", "app"),
        ("container.image.tags", r#"["1.2"]"#),
        ("service.name", "cart"),
    ];
    expected.iter().all(|(key, value)| sample.resource.get(*key).is_some_and(|found| found == value))
}

fn a_node_agent_follows_restarts_deletions_and_annotations(case: &Case) {
    let times = in_cluster(
        case,
        &format!(
            r#"{AS_AGENT}
            use_account profcol profcol-agent; create_pod one; report_container one first; run_application first
            start_agent; sleep 1; end_container first
            run_application restarted; sleep 0.5; report_container one restarted; sleep 1
            kubectl delete pod one --force >/dev/null 2>&1; sleep 1; end_container restarted
            stop_api_server; start_api_server; create_pod two; report_container two later
            knows_two() {{ curl -s localhost:8888/metrics | grep -q 'pod_table_size.* [3-9]'; }}; await knows_two; sleep 3
            run_application later; sleep 1
            kubectl annotate pod two profiling=off >/dev/null; sleep 1.5; date +%s%N; sleep 1; date +%s%N
            kubectl annotate pod two profiling- >/dev/null; sleep 2; stop profcol backend
            for run in first restarted later; do container_id $run; done"#
        ),
    );
    let (received, lines) = (of_application(case, "received"), times.lines().collect::<Vec<_>>());
    for (id, pod) in lines[2..].iter().zip(["one", "one", "two"]) {
        received
            .only(|sample| sample.resource["container.id"] == *id)
            .assert_share(1.0, |sample| is_named(sample, pod));
    }
    received.assert_share(0.98, |sample| sample.chain().starts_with("_start;libc;main;leaf;"));
    let (off, on) = (lines[0].parse::<u64>().unwrap(), lines[1].parse::<u64>().unwrap());
    let taken = || received.samples.iter().flat_map(|sample| &sample.timestamps);
    assert!(!taken().any(|time| (off..on).contains(time)) && taken().any(|time| *time > on));
}

fn the_image_runs_as_a_sidecar_with_the_manifests_capabilities(case: &Case) {
    tools::program("buildah");
    let storage = r#"export BUILDER=buildah STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot CONTAINERS_STORAGE_CONF="$PWD/storage.conf""#;
    case.write(
        "storage.conf",
        format!(
            "[storage]\ndriver = 'vfs'\ngraphroot = {:?}\nrunroot = {:?}\n",
            case.path("graph"),
            case.path("run")
        ),
    );
    case.shell(&format!(
        r#"{storage}; {:?} localhost/profcol:test 2>&1
        cp -a "$(buildah mount "$(buildah from localhost/profcol:test)")" profcol-root
        cp "$(go mod download -json github.com/moby/profiles/seccomp@v0.3.0 | awk -F'"' '/"Dir"/ {{print $4}}')/default.json" seccomp.json"#,
        tools::workspace().join("scripts/image")
    ));
    let output = in_cluster(
        case,
        r#"for kind in sidecar gateway daemonset; do kubectl apply -k "$DEPLOY/$kind" >/dev/null; done
        kubectl -n profcol-gateway get networkpolicy profcol-gateway >/dev/null
        kubectl get deployment example -o json >sidecar.json
        kubectl -n profcol-gateway get deployment profcol-gateway -o json >gateway.json
        use_account default profcol-sidecar; create_pod one; report_container one app; run_application app
        cp image/app/shapes outsider; ./outsider forever &
        run_profcol() { run=$1 kind=$2; shift 2
            run_container $run --root profcol-root --workload $kind.json --config "$DEPLOY/$kind" --seccomp seccomp.json "$@"
            await grep -q 'Everything is ready' $run.log; }
        finish() { runc kill $1 TERM; await grep -q 'Shutdown complete' $1.log; end_container $1; }
        stop backend; start backend profcol --set receivers.otlp.protocols.grpc.endpoint=127.0.0.1:5317 \
            --set receivers.otlp.protocols.http.enabled=false --set exporters.file.append=true
        run_profcol gateway gateway --env BACKEND=127.0.0.1:5317 --env BACKEND_DIALECT=otlp -- /profcol
        for without in nothing BPF PERFMON SYS_PTRACE DAC_READ_SEARCH CHECKPOINT_RESTORE SYSLOG; do
            run_profcol $without sidecar --beside app --without $without --env BACKEND=127.0.0.1:4317 --env K8S_NAMESPACE=default \
                --env K8S_POD_NAME=one --env KUBERNETES_SERVICE_HOST=127.0.0.1 --env KUBERNETES_SERVICE_PORT=6443 \
                -- /profcol --set receivers.profiling.samples_per_second=499
            sleep 1; curl -sf -o /dev/null localhost:13134; curl -s localhost:8889/metrics | grep '^profcol_profiler_running'
            finish $without; sleep 0.3; cp received without-$without; : >received
        done; finish gateway"#,
    );
    let running: String = output.lines().map(|line| line.chars().last().unwrap()).collect();
    assert_eq!(running, "1001111", "{output}");
    let everything = Recording::from_records(&case.bytes("without-nothing"));
    everything.assert_share(1.0, |sample| sample.executable() == "shapes" && is_named(sample, "one"));
    everything.assert_share(0.99, |sample| sample.chain().starts_with("_start;libc;main;leaf;"));
    assert!(!case.read("nothing.log").contains("\twarn\t"), "{}", case.read("nothing.log"));
    for capability in ["BPF", "PERFMON", "SYS_PTRACE", "DAC_READ_SEARCH", "CHECKPOINT_RESTORE", "SYSLOG"] {
        let log = case.read(&format!("{capability}.log"));
        let warnings: Vec<_> = log.lines().filter(|line| !line.contains("\tinfo\t")).collect();
        assert!(warnings.len() == 1 && warnings[0].contains(&format!("CAP_{capability}")), "{log}");
    }
    for (capability, is_whole) in
        [("SYS_PTRACE", false), ("DAC_READ_SEARCH", false), ("CHECKPOINT_RESTORE", true), ("SYSLOG", true)]
    {
        Recording::from_records(&case.bytes(&format!("without-{capability}")))
            .assert_share(0.98, |sample| sample.has("leaf") == is_whole);
    }
}

fn without_the_api_profiles_flow_and_a_new_token_is_picked_up(case: &Case) {
    in_cluster(
        case,
        &format!(
            r#"{AS_AGENT}
            kubectl create serviceaccount nobody >/dev/null; use_account default nobody
            create_pod one; report_container one app; run_application app
            start_agent; sleep 2; stop profcol; cp received excluded
            start_agent --set 'receivers.profiling.targets.exclude=[]'; sleep 3; cp received forbidden; cp profcol.log forbidden.log
            kubectl delete serviceaccount nobody >/dev/null; use_account profcol profcol-agent
            await grep -q k8s.deployment.name received; stop profcol
            stop_api_server; stop backend; start backend profcol
            start_agent --set 'receivers.profiling.targets.exclude=[]'; sleep 1; stop profcol backend"#
        ),
    );
    // The manifest excludes pods by an annotation, which an unknown pod may have.
    assert_eq!(of_application(case, "excluded").total(), 0);
    for file in ["forbidden", "received"] {
        let received = of_application(case, file);
        received
            .assert_share(0.98, |sample| sample.has("leaf") && !sample.resource.contains_key("k8s.pod.name"));
        assert_eq!(
            received
                .samples
                .iter()
                .map(|sample| sample.resource["k8s.pod.uid"].len())
                .collect::<BTreeSet<_>>(),
            [36].into()
        );
    }
    assert_eq!(case.read("forbidden.log").matches("`get`, `list` and `watch` on `pods`").count(), 1);
}

fn the_cache_empties_after_5000_pods(case: &Case) {
    case.write(
        "profcol.yaml",
        "receivers: {otlp: {protocols: {http: {endpoint: 'localhost:5318'}}}}
processors: {k8s_attributes: {auth_type: kubeConfig, wait_for_metadata: true, pod_delete_grace_period: 2s}}
exporters: {nop: }
service: {pipelines: {traces: {receivers: [otlp], processors: [k8s_attributes], exporters: [nop]}}}",
    );
    let kibibytes = in_cluster(
        case,
        r#"start profcol env HTTPS_PROXY=http://127.0.0.1:9 profcol; has() { curl -s localhost:8888/metrics | grep -q "pod_table_size.* $1\$"; }
        heap() { awk '/RssAnon/ {print $2}' /proc/$profcol/status; }
        await has 0; before=$(heap); python3 "$FIXTURES/cluster/many_pods.py"; await has 5000; echo $(($(heap) - before))
        curl -sf -o /dev/null -X DELETE --cacert certs/apiserver.crt -H 'Authorization: Bearer admin-token' \
            https://127.0.0.1:6443/api/v1/namespaces/default/pods || true
        await has 0; stop profcol"#,
    );
    println!("{:.2} KiB for each cached pod", kibibytes.trim().parse::<f64>().unwrap() / 5000.0);
}

fn without_the_api_containerd_names_the_pods(case: &Case) {
    if !matches!(case.machine(), Machine::Host) {
        skip("this kernel refuses BPF, and containerd is too slow in a guest");
    }
    let _ = ["containerd", "buildah", "runc"].map(tools::program);
    case.write(
        "profcol.yaml",
        "receivers: {profiling: {samples_per_second: 99, reporter_interval: 300ms}}
processors: {symbolize: , k8s_attributes: {cri: {endpoint: 'unix:///run/containerd/containerd.sock'}}}
exporters: {file: {path: received, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], processors: [symbolize, k8s_attributes], exporters: [file]}}}",
    );
    case.isolated(&format!(
        r#". "$FIXTURES/cluster/cluster.sh"; start_containerd; start profcol profcol
        {:?} "$FIXTURES/cluster/kubelet.py" /run/containerd/containerd.sock "$CGROUP"; sleep 2; stop profcol"#,
        tools::python()
    ));
    let expected = [
        ("k8s.pod.name", "cart-5d4f7-x2x9z"),
        ("k8s.namespace.name", "shop"),
        ("k8s.container.name", "app"),
        ("container.image.name", "localhost/shop/cart"),
        ("container.image.tags", r#"["1.2"]"#),
        ("service.name", "cart"),
    ];
    of_application(case, "received").assert_share(1.0, |sample| {
        expected.iter().all(|(key, value)| sample.resource.get(*key).is_some_and(|found| found == value))
    });
}

fn the_helm_chart_starts_and_profiles(case: &Case) {
    let (helm, chart) = (tools::program("helm"), tools::from_environment("COLLECTOR_CHART"));
    let values = tools::workspace().join("deploy/helm/values.yaml");
    case.write(
        "detect.yaml",
        "processors: {resource_detection: {detectors: [k8s_api], k8s_api: {auth_type: kubeConfig}}}
service: {pipelines: {profiles: {processors: [k8s_attributes, symbolize, resource_detection]}}}",
    );
    in_cluster(
        case,
        &format!(
            r#"{helm:?} template profcol {chart:?} --kube-version 1.31 -f {values:?} | kubectl apply -f - >/dev/null
            echo '{{"apiVersion": "v1", "kind": "Node", "metadata": {{"name": "node-1"}}}}' | kubectl create -f - >/dev/null
            mkdir /run/conf; kubectl get configmap -o 'jsonpath={{.items[*].data.relay}}' >/run/conf/relay.yaml
            arguments=$(kubectl get daemonset -o 'jsonpath={{.items[0].spec.template.spec.containers[0].args[*]}}' | sed s,/conf,/run/conf,)
            use_account default profcol-opentelemetry-collector; create_pod one; report_container one app; run_application app
            export MY_POD_IP=127.0.0.1 BACKEND_DIALECT=otlp
            run() {{ profcol $arguments "$@" 2>profcol.log & profcol=$!; await curl -sf localhost:13133; sleep 3; stop profcol; }}
            run; sleep 0.5; cp received as-rendered; run --config detect.yaml; stop backend"#
        ),
    );
    of_application(case, "as-rendered")
        .assert_share(1.0, |sample| is_named(sample, "one") && sample.has("main"));
    let has =
        |key: &str| of_application(case, "received").weight(|sample| sample.resource.contains_key(key)) > 0;
    assert!(has("k8s.node.uid") && has("k8s.cluster.uid"));
}
