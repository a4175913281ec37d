//! `convert` and `diff`.

use profcol_integration::{Case, Suite, synthetic, tests, tools};

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        pprof_keeps_every_stack_value_and_label_through_otlp,
        what_the_file_exporter_writes_is_read,
        different_units_are_never_added,
        a_bad_file_is_named_and_leaves_no_output,
        diff_lists_the_largest_change_first,
        a_recording_equals_itself_in_every_format,
        filters_select_and_say_what_they_keep,
        other_profilers_files_keep_their_totals,
    );
}

fn pprof_keeps_every_stack_value_and_label_through_otlp(case: &Case) {
    case.write("in.otlp", prost::Message::encode_to_vec(&synthetic::request(100)));
    case.shell("profcol convert in.otlp -o labelled.pb.gz");
    let shared =
        ["sample.cpu", "large.cpu"].map(|name| tools::shared_file(&format!("testdata/pprof/{name}")));
    for file in shared.into_iter().chain([case.path("labelled.pb.gz")]) {
        case.shell(&format!(
            "profcol convert '{}' -o a.otlp; profcol convert a.otlp -o b.json; profcol convert b.json -o back.pb.gz",
            file.display()
        ));
        for index in [0, 1] {
            // Merging a profile with nothing joins its equal samples.
            let [before, after] = [file.clone(), case.path("back.pb.gz")].map(|file| {
                let traces = case.shell(&format!(
                    "go tool pprof -traces -addresses -sample_index={index} '{0}' '{0}'",
                    file.display()
                ));
                let mut traces: Vec<_> = traces.split("-----------+").map(str::to_owned).collect();
                traces.sort_unstable();
                traces
            });
            assert!(before.len() > 5 && before == after, "{} differs", file.display());
        }
    }
}

fn what_the_file_exporter_writes_is_read(case: &Case) {
    case.write(
        "profcol.yaml",
        "receivers: {otlp: {protocols: {http: }}}
exporters: {file/1: {path: lines}, file/2: {path: records, format: proto}, file/3: {path: packed, compression: zstd}}
service: {pipelines: {profiles: {receivers: [otlp], exporters: [file/1, file/2, file/3]}}}",
    );
    case.isolated(&format!(
        "echo 'main;work 7' >in.folded; profcol convert in.folded -o in.otlp
        start profcol '{}' --feature-gates=+service.profilesSupport; post in.otlp; post in.otlp; stop profcol
        profcol convert lines records packed -o theirs.folded
        start profcol profcol; post in.otlp; post in.otlp; stop profcol
        profcol convert lines records packed -o ours.folded",
        tools::go_collector().display()
    ));
    assert_eq!(case.read("theirs.folded") + &case.read("ours.folded"), "main;work 42\n".repeat(2));
}

fn different_units_are_never_added(case: &Case) {
    let file = tools::shared_file("testdata/pprof/sample.cpu").display().to_string();
    let output = case.shell(&format!(
        "exec 2>&1; echo 'mine 7' >in.folded; profcol convert in.folded '{file}' -o all.folded
        profcol convert '{file}' --type cpu -o cpu.otlp; profcol convert in.folded '{file}' --type cpu -o cpu.folded
        fails profcol diff in.folded cpu.otlp"
    ));
    assert!(
        output.contains("only samples/count is written") && output.contains("measure different things"),
        "{output}"
    );
    assert!(case.read("all.folded").contains("mine 7\n") && !case.read("all.folded").contains("0000000\n"));
    assert!(!case.read("cpu.folded").contains("mine"));
}

fn a_bad_file_is_named_and_leaves_no_output(case: &Case) {
    case.write("good.otlp", prost::Message::encode_to_vec(&synthetic::request(100)));
    let output = case.shell(
        "exec 2>&1; head -c 300 good.otlp >cut.otlp; echo hello >letter; echo kept >out.folded
        mkdir empty; for bad in cut.otlp letter missing empty; do fails profcol convert good.otlp $bad -o out.folded; done; ls -A",
    );
    for message in
        ["cut.otlp: it is cut short", "letter: line 1", "missing: No such file", "empty: it holds no profile"]
    {
        assert!(output.contains(&format!("Error: cannot read {message}")), "{output}");
    }
    assert!(case.read("out.folded") == "kept\n" && !output.contains(".profcol"));
}

fn diff_lists_the_largest_change_first(case: &Case) {
    case.write("old", "main;same 10\nmain;gone 3\nmain;grown 2\n");
    case.write("new", "\u{feff}main;same 10\r\n\r\nmain;grown 20\r\n");
    let rows = |flags: &str| {
        let output = case.shell(&format!("profcol diff old new {flags}"));
        output
            .lines()
            .skip(3)
            .take_while(|line| !line.is_empty())
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect::<Vec<_>>()
    };
    assert_eq!(rows(""), ["+18 2 20 +18 grown", "~-3 3 0 ~-3 gone"]);
    assert_eq!(rows("--normalize -n 2"), ["~+16 4 20 ~+16 grown", "~-10 20 10 ~-10 same"]);
    assert_eq!(rows("--sort total --function gone"), ["0 0 0 ~-3 main", "~-3 3 0 ~-3 gone"]);
    let checks = case.shell(
        "exec 2>&1; profcol diff old new --fail-above 121; fails profcol diff old new --fail-above 119%
        profcol diff new old --fail-above 0; fails profcol diff old new --where servce=a; fails profcol diff old new --from 1s",
    );
    for expected in [
        "grown has grown by 18, which is more than 119% of the 15",
        "did you mean `service`",
        "have no times",
    ] {
        assert!(checks.contains(expected), "{checks}");
    }
}

fn a_recording_equals_itself_in_every_format(case: &Case) {
    case.take_python_along("/usr/bin/python3");
    case.write(
        "hot.py",
        "import zlib\nfor _ in range(300): zlib.compress(bytes(n % 251 for n in range(20_000)))",
    );
    case.sandbox("profcol record -o a.otlp -- /usr/bin/python3 hot.py");
    case.shell(
        "profcol convert a.otlp -o a.pb.gz; profcol convert a.pb.gz -o a.folded; profcol convert a.otlp -o a.speedscope.json
        profcol convert a.otlp --frames language -o own.folded; profcol convert a.otlp -o a.pprof; cmp a.pprof a.pb.gz",
    );
    let own = case.read("own.folded");
    assert!(own.contains("\n<module>;<genexpr> ") && own.contains("\n<module>;deflate;"), "{own}");
    assert_eq!(total(&own), total(&case.read("a.folded")));
    assert!(["<genexpr>", "+0x"].iter().all(|name| case.read("a.folded").contains(name)));
    for pair in ["a.otlp a.pb.gz", "a.folded a.otlp", "a.pb.gz a.folded", "a.speedscope.json a.otlp"] {
        let output = case.shell(&format!("profcol diff {pair}"));
        assert!(output.contains("No function has changed"), "{pair}: {output}");
    }
}

fn total(folded: &str) -> i64 {
    folded.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<i64>().unwrap()).sum()
}

fn filters_select_and_say_what_they_keep(case: &Case) {
    let output = case.shell(&format!(
        r#"exec 2>&1; mkdir -p all/day; {:?} -B "$FIXTURES/viewer/incident.py" >all/day/a.otlp; echo hello >all/notes
        profcol convert all --where 'service = billing' --from 20s --to -35s -o range.otlp
        profcol convert - --frames language --function render -o range.folded <range.otlp
        profcol top range.otlp --type off_cpu; profcol top all --trace 0AF7651916CD43DD8448EB211C80319C
        fails profcol convert range.otlp --where service=search -o none.folded; test ! -e none.folded"#,
        tools::python()
    ));
    assert_eq!(case.read("range.folded"), "<module>;<module>;handle;render_invoice 200\n");
    let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "Leaving out all/notes: line 1",
        "The filters keep 2.65 s of 31.8 s",
        "off_cpu/nanoseconds: 19.16 s",
        "billing 100.0% 100.0% render_invoice invoices.py:6",
        "no sample of range.otlp matches",
    ] {
        assert!(words.contains(expected), "{expected} in {output}");
    }
}

fn other_profilers_files_keep_their_totals(case: &Case) {
    let (perf, spy) = (tools::program("perf"), tools::python().with_file_name("py-spy"));
    case.write(
        "hot.js",
        "function hot() { let sum = 0; for (let at = 0; at < 3e8; at++) sum += at % 7; return sum; } hot();",
    );
    case.write(
        "hot.py",
        "import time\ndef hot():\n    while time.process_time() < 1: sum(range(9999))\nhot()",
    );
    case.isolated(&format!(
        "export HOME=$PWD; {perf:?} record -q -o perf.data -e cpu-clock -F 499 --call-graph dwarf -- /usr/bin/python3 hot.py
        {perf:?} script -i perf.data --no-inline | profcol convert - --type cpu -o perf.folded; {perf:?} report -i perf.data --stdio -g none >report
        {perf:?} script -i perf.data --header -F +pid --no-inline | profcol convert - -o samples.folded; {perf:?} report -i perf.data --stats >stats
        fails profcol convert perf.data -o no.folded 2>refusal
        node --cpu-prof --cpu-prof-name node.cpuprofile hot.js; profcol convert node.cpuprofile -o node.folded
        profcol convert node.cpuprofile --type wall -o wall.folded
        {spy:?} record -f speedscope -o spy.json -- /usr/bin/python3 hot.py >spy.log || test -s spy.json
        profcol convert spy.json -o spy.folded"
    ));
    let number_after = |file: &str, start: &str| -> i64 {
        case.read(file).split_once(start).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    };
    let node: serde_json::Value = serde_json::from_str(&case.read("node.cpuprofile")).unwrap();
    let deltas = node["timeDeltas"].as_array().unwrap();
    for (file, expected, function) in [
        ("perf.folded", number_after("report", "Event count (approx.):"), ";_PyEval_EvalFrameDefault"),
        ("samples.folded", number_after("stats", "SAMPLE events:"), ";Py_BytesMain;"),
        ("node.folded", deltas.len() as i64, ";hot "),
        ("wall.folded", 1000 * deltas.iter().map(|it| it.as_i64().unwrap()).sum::<i64>(), ";hot "),
        ("spy.folded", number_after("spy.log", "Samples:"), "<module>;hot "),
    ] {
        assert!(expected > 30 && case.read(file).contains(function), "{file}");
        assert_eq!(total(&case.read(file)), expected, "{file}");
    }
    assert!(case.read("refusal").contains("perf.data; give the output of `perf script`"));
}
