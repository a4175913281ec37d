//! The page in a real browser, and `top` in a real terminal.

use profcol_integration::{Case, Recording, Sample, Suite, tests, tools};
use serde_json::Value;

use crate::chains::BUILD_CHAIN;
use crate::spans::instrumented_python;

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        a_person_clicks_through_a_live_profile,
        the_totals_are_those_of_pprof,
        hostile_names_stay_text,
        the_demo_runs_beside_a_collector,
        it_asks_for_credentials_and_refuses_foreign_hosts,
        top_shows_the_hottest_function_and_its_callers,
    );
    for step in [
        "what_grew",
        "namesakes",
        "narrow_window",
        "downloads",
        "waits",
        "live_page",
        "keyboard_alone",
        "one_function",
    ] {
        suite.here(&format!("viewer::on_call::{step}"), move |case| on_call(case, "on_call", step));
    }
    suite.here("viewer::on_call::in_firefox", |case| {
        tools::program("firefox-esr");
        on_call(case, "in_firefox", "");
    });
    suite.only_with_all(true);
}

fn browse(script: &str) -> String {
    tools::program("chromium");
    format!(
        r#"GOCACHE=$(go env GOCACHE) HOME=$PWD '{}' -B "$FIXTURES/viewer/{script}.py""#,
        tools::python().display()
    )
}

/// The script has the assertions.
fn on_call(case: &Case, script: &str, step: &str) {
    case.write(
        "profcol.yaml",
        "{receivers: {otlp: {protocols: {http: }}}, exporters: {viewer: },
          service: {pipelines: {profiles: {receivers: [otlp], exporters: [viewer]}}}}",
    );
    case.isolated(&format!(
        "{} >incident.otlp; start profcol profcol; post incident.otlp
        has_come() {{ curl -s localhost:4343/api/report | grep -q billing; }}; await has_come
        {} {step}; stop profcol
        mkdir -p '{shots}'; find . -maxdepth 1 -name '*.png' -exec cp {{}} '{shots}' ';'",
        browse("incident"),
        browse(script),
        shots = tools::cache().join("screenshots").display()
    ));
}

fn a_person_clicks_through_a_live_profile(case: &Case) {
    case.shell(BUILD_CHAIN);
    case.sandbox(&format!(
        r#"profcol demo --set receivers.profiling.off_cpu_threshold=1 --set receivers.profiling.reporter_interval=500ms \
            --set 'receivers.profiling.targets.include=[{{process.executable.name: chain}}, {{service.name: own}}]' \
            --set exporters.file.path=all --set exporters.file.format=proto \
            --set 'service.pipelines.profiles.exporters=[viewer, file]' >greeting 2>demo.log &
        await grep -q 'Open http://localhost:4343/' greeting
        ./chain; trace=$({} "$FIXTURES/viewer/traced.py"); echo $trace >trace
        has_names() {{ curl -s 'localhost:4343/api/report' | grep -q 'GET /checkout'; }}; await has_names; sleep 2
        {} $trace >seen
        PPROF_TMPDIR=. go tool pprof -top -sample_index=samples 'http://localhost:4343/debug/pprof/profile?seconds=900&where=service=chain' >top
        go tool pprof -top -sample_index=samples download.pb.gz >downloaded
        kill $!; wait $!; mkdir -p '{shots}'; cp ./*.png '{shots}'"#,
        instrumented_python(case, "otlp"),
        browse("click_through"),
        shots = tools::cache().join("screenshots").display()
    ));
    let (seen, everything) = (
        serde_json::from_str::<Value>(&case.read("seen")).unwrap(),
        Recording::from_records(&case.bytes("all")),
    );
    let chain =
        everything.only(|sample| sample.executable() == "chain" && sample.profile["type"] == "samples/count");
    let [all, three, one] =
        [chain.total(), chain.weight(|s| s.has("three_parts")), chain.weight(|s| s.has("one_part"))];
    let own = |name: &str| chain.weight(|sample| sample.frames.last().unwrap().name == name);
    let share = |part: i64| format!("{:.1}%", 100.0 * part as f64 / all as f64);
    let [from, to] = [0, 1].map(|end| seen["range"][end].as_u64().unwrap() * 1_000_000);
    let in_range = chain
        .samples
        .iter()
        .flat_map(|sample| &sample.timestamps)
        .filter(|time| (from..to).contains(time))
        .count();
    let is_traced =
        |sample: &Sample| sample.link.as_ref().is_some_and(|link| link.0 == case.read("trace").trim());
    let in_trace: usize =
        everything.only(is_traced).samples.iter().map(|sample| sample.timestamps.len()).sum();
    assert!(one > 30 && in_range > 30 && in_trace > 30);
    for (step, expected) in [
        ("service", format!("{all} samples")),
        ("hover", "one_part /".to_owned()),
        ("search", format!("{three} samples ({})", share(three))),
        ("found row", "three_parts /".to_owned()),
        ("first by self", "three_parts".to_owned()),
        ("by keyboard", "_start Reset zoom".to_owned()),
        ("in range", format!("{in_range} samples")),
        ("function", format!("{three} samples")),
        ("downloaded page", format!("{one} samples")),
        (
            "other trace",
            "Other traces have samples, and this one has none. It used less than the 10 ms".to_owned(),
        ),
        ("no trace", "That is no trace id".to_owned()),
    ] {
        assert!(seen[step].as_str().unwrap().starts_with(&expected), "{step}: {expected} in {seen:#}");
    }
    assert!(seen["named"].as_str().unwrap().ends_with("% of frames named"), "{seen:#}");
    let rows: Vec<Vec<String>> = serde_json::from_value(seen["wall time"].clone()).unwrap();
    let milliseconds =
        |row: usize, column: usize| rows[row][column].split_once(" ms").unwrap().0.parse::<f64>().unwrap();
    assert_eq!(rows[0][2..], ["Wall time", "On a CPU", "Waiting", "Suspended"]);
    assert_eq!(
        [&rows[1][0], &rows[2][0], &rows[3][0]],
        ["own: GET /checkout", "GET /checkout, outside its children", "query"]
    );
    assert!(milliseconds(2, 3) > 300.0 && milliseconds(3, 4) >= 299.0, "{rows:?}");
    for (step, part) in [
        (
            "hover",
            &*format!(
                "chain/main.c:11 total {one} samples ({}) · self {} samples",
                share(one),
                own("one_part")
            ),
        ),
        (
            "found row",
            &format!(" {} {} {three} {}", own("three_parts"), share(own("three_parts")), share(three)),
        ),
        ("spans", "GET /checkout"),
        ("first by total", " 0 0.0% "),
        ("trace", &format!(" in {in_trace} samples")),
    ] {
        assert!(seen[step].as_str().unwrap().contains(part), "{step}: {part} in {seen:#}");
    }
    assert_eq!((&seen["zoomed widths"][0], &seen["inverted top"]), (&seen["zoomed widths"][1], &18.into()));
    assert!(case.read("top").contains(&format!(" of {all} total")), "{}", case.read("top"));
    assert!(case.read("downloaded").contains(&format!(" of {one} total")));
}

fn the_totals_are_those_of_pprof(case: &Case) {
    for name in ["sample.cpu", "large.cpu"] {
        let file = tools::shared_file(&format!("testdata/pprof/{name}")).display().to_string();
        let top = case.shell(&format!("go tool pprof -top -sample_index=samples -nodefraction=0 '{file}'"));
        let total = top.split_once(" total\n").unwrap().0.rsplit(' ').next().unwrap();
        let hottest: Vec<_> = top
            .lines()
            .skip_while(|line| !line.contains("flat%"))
            .nth(1)
            .unwrap()
            .split_whitespace()
            .collect();
        let shown = case.isolated(&format!(
            r#"profcol convert '{file}' -o page.html; profcol view '{file}' >greeting & await grep -q Open greeting
            {} '#totals,#functions tbody tr' 'http://localhost:4343/#type=samples' "file://$PWD/page.html#type=samples/count" | tr -d ,; rm greeting"#,
            browse("read_page")
        ));
        let lines: Vec<_> = shown.lines().collect();
        let row: Vec<_> = lines[1].split(' ').collect();
        assert_eq!((lines[0], &lines[..2]), (&*format!("{total} samples"), &lines[2..]));
        assert_eq!([row[0], row[2], row[4]], [hottest[5], hottest[0], hottest[3]]);
    }
}

fn the_demo_runs_beside_a_collector(case: &Case) {
    case.write(
        "other.yaml",
        "{receivers: {otlp: {protocols: {grpc: }}}, exporters: {nop: },
          service: {pipelines: {traces: {receivers: [otlp], exporters: [nop]}}}}",
    );
    case.sandbox(
        "start other profcol; profcol demo >greeting & await grep -q Open greeting; kill $!; wait $!",
    );
    let greeting = case.read("greeting");
    assert!(greeting.contains("Port 4317 is taken") && !greeting.contains("Port 4318"), "{greeting}");
}

fn hostile_names_stay_text(case: &Case) {
    let name = "</script><img src=x onerror=alert(1)><!-- /* DATA */";
    case.write("<b>.folded", format!("main;{name} 5\nmain;\x1b[2J\x1b]0:title\x07 1\n"));
    case.write("old.folded", "main 1\n");
    let output = case.isolated(&format!(
        r#"profcol convert '<b>.folded' -o page.html; profcol diff old.folded '<b>.folded' -o diff.html
        {} '#title,#functions td' "file://$PWD/page.html" "file://$PWD/diff.html""#,
        browse("read_page")
    ));
    assert!(output.ends_with(&format!("<b>.folded\n{name}\nold.folded → <b>.folded\n{name}\n")), "{output}");
    assert!(output.contains(r"\u{1b}[2J") && !output.contains('\x1b'), "{output}");
}

fn it_asks_for_credentials_and_refuses_foreign_hosts(case: &Case) {
    case.write(
        "profcol.yaml",
        "receivers: {otlp: {protocols: {http: }}}
extensions: {basicauth: {htpasswd: {inline: 'me:secret'}}}
exporters: {viewer: {auth: {authenticator: basicauth}, tls: {cert_file: cert.pem, key_file: key.pem}}}
service: {extensions: [basicauth], pipelines: {profiles: {receivers: [otlp], exporters: [viewer]}}}",
    );
    let statuses = case.isolated(
        r#"openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem 2>/dev/null
        echo 'main;work 7' >in.folded; profcol convert in.folded -o in.otlp
        start profcol profcol; post in.otlp; kill -HUP $profcol; await grep -q Reloaded profcol.log
        ask() { curl -sk -o answer -w '%{http_code} ' "$@"; }
        for version in --http1.1 --http2; do ask $version -u me:secret -H 'Host: evil.example:4343' https://localhost:4343/api/report; done
        ask -D headers https://localhost:4343/; ask -u me:secret 'https://localhost:4343/api/report?where=x'
        ask -u me:secret https://127.0.0.1:4343/api/report; stop profcol"#,
    );
    assert_eq!(statuses, "403 403 401 400 200 ");
    assert!(
        case.read("answer").contains(r#""totals":[7,0]"#) && case.read("headers").contains("Basic realm")
    );
}

fn top_shows_the_hottest_function_and_its_callers(case: &Case) {
    tools::program("tmux");
    case.shell(BUILD_CHAIN);
    case.sandbox(
        r#"export LC_ALL=C.UTF-8 TMUX_TMPDIR=$PWD; name=$(printf 'c\033[2Jh'); cp chain "$name"; while :; do "./$name"; done >/dev/null &
        profcol top --duration 2s >plain
        tmux new-session -d -x 100 -y 24 'profcol top; echo ended with $?; sleep 600'
        shows() { tmux capture-pane -p >screen; grep -q "$1" screen; }
        await shows 'Callers of three_parts'; tmux send-keys Space; await shows paused; cp screen first
        tmux send-keys Down; await shows 'Callers of one_part'
        tmux send-keys Enter; await shows '^PID'; cp screen processes; tmux send-keys Left; await shows '^SERVICE'
        tmux send-keys q; await shows 'ended with 0'"#,
    );
    let (plain, first) = (case.read("plain"), case.read("first"));
    let hottest: Vec<_> = plain.lines().nth(2).unwrap().split_whitespace().collect();
    assert_eq!((hottest[0], hottest[3]), (r"c\u{1b}[2Jh", "three_parts"), "{plain}");
    let first_caller = first.lines().skip_while(|line| !line.starts_with("Callers of three_parts ")).nth(1);
    assert!(
        first_caller.is_some_and(|line| line.starts_with(" 100.0%  inlined  "))
            && first.contains("%  main.c:"),
        "{first}"
    );
    assert!(
        plain.matches(" three_parts").count() == 1 && case.read("processes").starts_with(r"service c\u{1b}")
    );
    assert!(!case.read("screen").contains("FUNCTION"));
}
