//! `profcol record`: what it follows, writes and exits with.

use profcol_integration::{Case, Suite, tests, tools};

use crate::chains::{BUILD_CHAIN, BUILD_SHAPES};

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        follows_children_and_orphans_but_no_bystander,
        follows_one_running_process,
        takes_waits_and_the_names_of_spans_too,
        sees_nested_namespaces_and_nothing_outside,
        exits_as_the_command_does,
        go_tool_pprof_reads_the_functions_and_labels,
        an_interrupt_still_writes_the_file,
        missing_privileges_and_btf_name_the_cure,
    );
    tests!(suite.on_request: follows_several_processes_a_family_or_a_service);
}

fn build_copies(case: &Case) {
    case.shell(&format!("{BUILD_SHAPES}\nfor name in child orphan bystander; do cp shapes $name; done"));
}

fn follows_children_and_orphans_but_no_bystander(case: &Case) {
    build_copies(case);
    case.sandbox(
        "sh -c 'while :; do ./bystander; done' &
        profcol record --frequency $HZ -o out.otlp -- sh -c '(./orphan &); ./child'",
    );
    let recording = case.recording("out.otlp");
    let weights = ["child", "orphan", "bystander"]
        .map(|name| recording.weight(|s| s.executable() == name && s.has("leaf")));
    assert!(matches!(weights, [(100..), (100..), 0]), "{weights:?}");
}

fn follows_one_running_process(case: &Case) {
    case.shell(&format!("{BUILD_CHAIN}\n{BUILD_SHAPES}"));
    let log = case.sandbox(
        "sh -c 'while :; do ./shapes; done' &
        printf '#!/bin/sh\\nuntil grep -q Recording log; do sleep 0.1; done; exec ./chain' >late; chmod +x late
        : >log; ./late &
        profcol record --pid $! --duration 2s --frequency $HZ -o out.folded 2>log; cat log",
    );
    let folded = case.read("out.folded");
    assert!(
        folded
            .lines()
            .any(|line| line.starts_with("_start;") && line.contains(";compare;inlined;three_parts ")),
        "{folded}"
    );
    assert!(!folded.contains(";leaf"), "{folded}");
    assert!(
        log.contains(" samples in 2.")
            && log.contains("with a complete stack")
            && log.contains("%  three_parts"),
        "{log}"
    );
}

fn follows_several_processes_a_family_or_a_service(case: &Case) {
    case.write("spin.c", "int main(void) { for (;;) {} }");
    case.shell("cc -o first spin.c; for name in second late bystander; do cp first $name; done");
    case.sandbox(
        r#"take() { name=$1; shift; profcol record --duration 1s --frequency $HZ "$@" -o $name.otlp 2>$name.log; }
        ./bystander & bystander=$!; OTEL_SERVICE_NAME=shop ./second & second=$!
        sh -c './first & until grep -qs Recording family.log; do sleep 0.1; done; ./late' & master=$!
        take family --pid $master --children; take master --pid $master; take two --pid $second --pid $bystander
        take services --service shop --service first; take none --service absent"#,
    );
    let busy = |name: &str| {
        let recording = case.recording(&format!("{name}.otlp"));
        let all = ["bystander", "first", "late", "second"].into_iter();
        all.filter(|program| recording.weight(|it| it.executable() == *program) > 0)
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        ["family", "master", "two", "services"].map(busy),
        ["first late", "", "bystander second", "first second"]
    );
    assert!(case.read("master.log").contains("2 child processes were left out. Add --children"));
    assert!(
        !case.read("master.log").contains("longer")
            && case.read("none.log").contains("No process of that service")
    );
}

fn takes_waits_and_the_names_of_spans_too(case: &Case) {
    let python = crate::spans::instrumented_python(case, "otlp");
    let log = case.sandbox(&format!(
        r#"profcol record --cpu --off-cpu --frequency $HZ -o out.otlp -- {python} "$FIXTURES/viewer/traced.py"
        sh -c 'while :; do OTEL_BSP_SCHEDULE_DELAY=100 "$@"; done' sh {python} "$FIXTURES/viewer/traced.py" >/dev/null 2>&1 &
        until profcol top --duration 4s >top; grep -q 'own .*%  GET /checkout' top; do :; done"#
    ));
    let (running, waiting) = log.split_once(" of waiting in ").unwrap();
    assert!(running.contains("%  GET /checkout") && waiting.contains("%  query"), "{log}");
    assert!(waiting.contains("%  <module>  traced.py:") && !log.contains("_PyEval"), "{log}");
    let recording = case.recording("out.otlp").only(|it| it.attributes.contains_key("span.name"));
    for value_type in ["samples/count", "off_cpu/nanoseconds"] {
        assert!(recording.weight(|it| it.profile["type"] == value_type) > 0, "{value_type}");
    }
}

fn sees_nested_namespaces_and_nothing_outside(case: &Case) {
    build_copies(case);
    case.sandbox(
        r#"sh -c 'while :; do ./bystander; done' &
        echo "./child & echo \$! >child.pid; unshare -pf ./orphan; wait" >inner
        unshare -pf --mount-proc sh -c "
            profcol record --duration 5m --frequency $HZ -o out.otlp 2>log &
            until grep -q Recording log; do sleep 0.1; done; sh inner; kill \$!; wait""#,
    );
    let recording = case.recording("out.otlp");
    let [child, nested, outside] =
        ["child", "orphan", "bystander"].map(|name| recording.only(|s| s.attributes["thread.name"] == name));
    child.assert_share(1.0, |sample| sample.resource["process.pid"] == case.read("child.pid").trim());
    nested.assert_share(0.99, |sample| {
        sample.has("leaf") && sample.is_complete() && sample.resource["process.pid"] != "1"
    });
    assert_eq!(outside.total(), 0);
}

fn exits_as_the_command_does(case: &Case) {
    let statuses = case.sandbox(
        "try() { profcol record \"$@\" 2>>log && echo 0 || echo $?; }
        try -o a.pb.gz -- sh -c 'exit 7'
        try -o b.otlp -- sh -c 'kill -9 $$'
        try -o c.folded -- ./missing
        try -o d.folded --duration 200ms -- sleep 500
        try -o e.svg -- touch ran
        try -o no/f.otlp -- touch ran
        try -o g.otlp --pid 99999
        ls",
    );
    assert_eq!(
        statuses.split_whitespace().collect::<Vec<_>>().join(" "),
        "7 137 127 0 1 1 1 a.pb.gz b.otlp d.folded log"
    );
    for message in [
        "cannot run ./missing",
        ".pb.gz, .folded, .otlp",
        "no/f.otlp: its directory does not exist",
        "no process 99999",
    ] {
        assert!(case.read("log").contains(message), "{message}");
    }
}

fn go_tool_pprof_reads_the_functions_and_labels(case: &Case) {
    tools::program("go");
    case.shell(BUILD_CHAIN);
    case.sandbox("profcol record --frequency $HZ -o out.pb.gz -- ./chain");
    let top = case.shell("go tool pprof -top out.pb.gz");
    let rows: Vec<Vec<_>> = top
        .lines()
        .skip_while(|line| !line.contains("flat%"))
        .skip(1)
        .map(|l| l.split_whitespace().collect())
        .collect();
    let cumulative = |row: &[&str]| row[4].trim_end_matches('%').parse::<f64>().unwrap();
    assert_eq!([rows[0][5], rows[1][5]], ["three_parts", "one_part"], "{top}");
    assert!((cumulative(&rows[0]) - 75.0).abs() < 3.0 && top.contains("inlined (inline)"), "{top}");
    let raw = case.shell("go tool pprof -raw out.pb.gz");
    for expected in [
        "samples/count cpu/nanoseconds",
        "process.executable.name:[chain]",
        "thread.name:[chain]",
        "process.pid:[",
    ] {
        assert!(raw.contains(expected), "{expected}");
    }
}

fn an_interrupt_still_writes_the_file(case: &Case) {
    case.shell(BUILD_SHAPES);
    let log = case.sandbox(
        "profcol record --frequency $HZ -o out.otlp -- sh -c './shapes; touch done; exec sleep 500' &
        await test -e done; kill -INT $!; wait $! || echo status $?",
    );
    assert!(log.contains("status 143"), "{log}");
    case.recording("out.otlp").assert_share(0.9, |sample| sample.has("leaf"));
}

fn missing_privileges_and_btf_name_the_cure(case: &Case) {
    let setpriv = case.take_along(tools::program("setpriv"));
    case.sandbox(&format!(
        "fails {setpriv} --bounding-set=-all --inh-caps=-all profcol record -o a.otlp -- touch ran 2>privileges
        mount -t tmpfs none /sys/kernel/btf; fails profcol record -o a.otlp -- touch ran 2>btf
        test ! -e ran"
    ));
    for (file, words) in [("privileges", ["CAP_BPF", "root"]), ("btf", ["BTF", "CONFIG_DEBUG_INFO_BTF"])] {
        let message = case.read(file);
        assert!(message.lines().count() == 1 && words.iter().all(|word| message.contains(word)), "{message}");
    }
}
