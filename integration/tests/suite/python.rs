//! Python frames, in call order with native ones, on real interpreters.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use profcol_integration::{Case, Kernel, Machine, Recording, Sample, Suite, skip, tests, tools};

pub const VERSIONS: [&str; 9] = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15", "3.13t", "3.14t"];

/// `scripts/test` installs the others only with `--all`.
pub const USUAL_VERSIONS: [&str; 3] = ["3.10", "3.14", "3.15"];

pub fn add(suite: &mut Suite) {
    for version in VERSIONS {
        let name = format!("python::exact_chains::{version}");
        suite.here(&name, move |case| exact_chains(case, version));
        suite.only_with_all(!USUAL_VERSIONS.contains(&version));
        if ["3.10", "3.11", "3.15"].contains(&version) {
            suite.on(Kernel::OLDEST, &name, move |case| exact_chains(case, version));
            suite.only_with_all(version != "3.10");
        }
        suite.here(&format!("python::offsets::{version}"), move |case| {
            offsets_match_the_headers(case, version)
        });
        suite.only_with_all(!USUAL_VERSIONS.contains(&version));
    }
    for version in ["3.9", "3.12", "3.14"] {
        suite.here(&format!("python::embedded::{version}"), move |case| {
            embedded_in_a_container(case, version)
        });
        suite.only_with_all(!USUAL_VERSIONS.contains(&version));
    }
    tests!(suite.on_every_arm64: the_systems_stripped_interpreter);
    tests!(suite.here:
        the_systems_stripped_interpreter,
        damage_costs_only_its_own_frames,
        an_unknown_version_keeps_its_native_stacks,
        it_can_be_turned_off,
        a_spawned_child_does_not_get_its_parents_frames,
    );
    tests!(suite.on_request: flask_under_gunicorn_agrees_with_py_spy);
}

pub fn home(version: &str) -> PathBuf {
    let path = tools::cache().join(format!("python{version}"));
    if path.exists() { path } else { skip(format!("scripts/test installs Python {version}")) }
}

/// Builds the extension module, and gives the interpreter.
fn prepare(case: &Case, version: &str) -> String {
    let home = home(version);
    let include = home.join(format!("include/python{version}"));
    build_module(case, &include.to_string_lossy());
    case.take_along(home.join(format!("lib/python{version}")));
    case.take_along(home.join("bin/python3"))
}

fn build_module(case: &Case, include: &str) {
    case.shell(&format!(
        r#"cc -O2 -shared -fPIC -I'{include}' -o middle.so "$FIXTURES/python/middle.c"; cp "$FIXTURES"/python/*.py ."#
    ));
}

fn known_frames(sample: &Sample) -> String {
    let known = sample.frames.iter().filter_map(|frame| match frame.kind() {
        "cpython" => Some(format!("{} {}:{};", frame.name, frame.file, frame.line)),
        _ => ["c_middle", "c_even", "c_odd"].contains(&&*frame.name).then(|| format!("{};", frame.name)),
    });
    known.collect()
}

fn assert_chains(case: &Case, python: &str) {
    let arguments = if matches!(case.machine(), Machine::Host) { "0.1 4e7" } else { "0.4 1e6" };
    let log = case.record("", &format!("env LC_ALL=C.UTF-8 {python} chain.py {arguments} >chains"));
    let printed = case.read("chains");
    let expected: BTreeSet<_> = printed.lines().collect();
    let recording = case.recording("out.otlp");
    let at_work =
        recording.only(|s| ["c_even", "c_odd", "in_python"].iter().any(|f| s.has(f)) && !s.has("announce"));
    at_work.assert_share(0.99, |sample| sample.is_complete() && expected.contains(&*known_frames(sample)));
    let seen: BTreeSet<_> = at_work.samples.iter().map(known_frames).collect();
    let unseen: Vec<_> = expected.iter().filter(|chain| !seen.contains(**chain)).collect();
    assert!(expected.len() == 19 && unseen.is_empty(), "of {}, never seen: {unseen:#?}", expected.len());
    assert!(!log.contains("reused 0"), "no address was used twice");
}

fn exact_chains(case: &Case, version: &str) {
    assert_chains(case, &prepare(case, version));
}

fn the_systems_stripped_interpreter(case: &Case) {
    let include = case.shell(match case.is_arm64() {
        true => r#"echo "$ARM64_ROOT"/usr/include/python3*"#,
        false => "/usr/bin/python3 -c \"import sysconfig; print(sysconfig.get_path('include'))\"",
    });
    build_module(case, include.trim());
    case.take_python_along("/usr/bin/python3");
    assert_chains(case, "/usr/bin/python3");
}

fn embedded_in_a_container(case: &Case, version: &str) {
    prepare(case, version);
    let home = home(version).display().to_string();
    case.shell(&format!(
        r#"strip -o libpython{version}.so.1.0 '{home}/lib/libpython{version}.so.1.0'
        cc -O2 -s -I'{home}/include/python{version}' -o host "$FIXTURES/python/embed.c" libpython*.so.1.0 -Wl,-rpath,"$PWD:{home}/lib""#
    ));
    assert_chains(case, &format!("unshare --pid --fork --mount-proc env PYTHONHOME='{home}' ./host"));
}

fn offsets_match_the_headers(case: &Case, version: &str) {
    let home = home(version);
    let include = home.join(format!("include/python{version}")).display().to_string();
    let printed = case.shell(&format!(
        r#"cc -I'{include}' -I'{include}/internal' -I'{include}/internal/mimalloc' -o offsets "$FIXTURES/python/offsets.c"; ./offsets"#
    ));
    let contents = profcol_executable::Contents::Memory(std::fs::read(home.join("bin/python3")).unwrap());
    let ours =
        profcol_runtime::python_offsets(&profcol_executable::Executable::read(contents).unwrap()).unwrap();
    let fields: Vec<_> = ours.split([',', '{', '}']).map(str::trim).collect();
    let wrong: Vec<_> = printed.lines().filter(|line| !fields.contains(line)).collect();
    assert!(printed.lines().count() >= 15 && wrong.is_empty(), "{wrong:?} beside {ours}");
}

fn damage_costs_only_its_own_frames(case: &Case) {
    let python = prepare(case, "3.10");
    case.record("", &format!("{python} corrupt.py"));
    let recording = case.recording("out.otlp");
    recording.only(|sample| sample.has("c_even")).assert_share(1.0, |sample| {
        sample.frames[0].name == "[incomplete: interpreter frames cut]" && sample.has("Py_BytesMain")
    });
    recording.only(|sample| sample.has("c_odd")).assert_share(0.99, |sample| {
        sample.is_complete() && sample.has("work_with") && sample.has("[unknown Python code]")
    });
}

fn an_unknown_version_keeps_its_native_stacks(case: &Case) {
    let mut future = std::fs::read(prepare(case, "3.14")).unwrap();
    let is_header = |bytes: &[u8]| bytes.starts_with(b"xdebugpy") && bytes[10..12] == [14, 3];
    let header = future.windows(12).position(is_header).unwrap();
    future[header + 10] = 99;
    case.write("future", future);
    let output = case.sandbox(&format!(
        "chmod +x future; PYTHONHOME='{}' ./future -c 'import middle; print(1, flush=True); middle.c_even(60.0)' >ready &
        await test -s ready; profcol explain $! --duration 1s",
        home("3.14").display()
    ));
    assert!(output.contains("native frames only") && output.contains("this is 3.99"), "{output}");
    assert!(output.contains(" samples, 100.0% complete"), "{output}");
}

fn it_can_be_turned_off(case: &Case) {
    let python = prepare(case, "3.14");
    case.write(
        "agent.yaml",
        "receivers: {profiling: {samples_per_second: 199, interpreters: {python: {disabled: true}}}}
processors: {symbolize: }
exporters: {file: {path: out, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], processors: [symbolize], exporters: [file]}}}",
    );
    case.in_lockstep(&format!(
        "start agent $LEAD profcol; {python} -c 'import middle; middle.c_even(0.5)'; stop agent"
    ));
    Recording::from_records(&case.bytes("out"))
        .only(|sample| sample.has("c_even"))
        .assert_share(1.0, |sample| sample.is_complete() && known_frames(sample) == "c_even;");
}

fn shares(weights: impl Iterator<Item = (String, i64)>) -> HashMap<String, f64> {
    let mut sums: HashMap<_, f64> = HashMap::new();
    weights.for_each(|(function, weight)| *sums.entry(function).or_default() += weight as f64);
    let total: f64 = sums.values().sum();
    assert!(total > 1500.0, "there are only {total} samples");
    sums.into_iter().map(|(function, sum)| (function, 100.0 * sum / total)).collect()
}

fn flask_under_gunicorn_agrees_with_py_spy(case: &Case) {
    let bin = tools::python().with_file_name("").display().to_string();
    case.sandbox(&format!(
        r#"cp "$FIXTURES/python/site_app.py" .
        '{bin}gunicorn' --bind 127.0.0.1:8000 site_app:app 2>gunicorn.log &
        await curl -sf localhost:8000/item/1
        worker=$(sed -n 's/.*Booting worker with pid: //p' gunicorn.log)
        # A client must not preempt the worker that wakes it, since py-spy would count that wait as work.
        for client in 1 2; do chrt --batch 0 curl -s -o /dev/null 'localhost:8000/?[1-100000]' >/dev/null & done
        profcol record --pid $worker --duration 12s -o out.otlp &
        '{bin}py-spy' record --pid $worker --duration 12 --rate 300 --format raw --nolineno --full-filenames -o spy
        wait $!"#
    ));
    let spied = case.read("spy");
    let theirs = shares(spied.lines().map(|line| {
        let (stack, count) = line.rsplit_once(' ').unwrap();
        (stack.rsplit(';').next().unwrap().to_owned(), count.parse().unwrap())
    }));
    let recording = case.recording("out.otlp");
    recording.assert_share(0.99, Sample::is_complete);
    let ours = shares(recording.samples.iter().filter_map(|sample| {
        let leaf = sample.frames.iter().rfind(|frame| frame.kind() == "cpython")?;
        Some((format!("{} ({})", leaf.name, leaf.file), sample.weight()))
    }));
    let mut hottest: Vec<_> = theirs.iter().collect();
    hottest.sort_by(|a, b| b.1.total_cmp(a.1));
    let difference =
        |(function, share): &(&String, &f64)| (ours.get(*function).unwrap_or(&0.0) - *share).abs();
    let worst = hottest[..10].iter().map(difference).fold(0.0, f64::max);
    println!("the ten hottest functions differ from py-spy's by up to {worst:.1} points");
    assert!(worst <= 3.0, "{:#?}", hottest[..10].iter().map(|it| (it, ours.get(it.0))).collect::<Vec<_>>());
}

fn a_spawned_child_does_not_get_its_parents_frames(case: &Case) {
    case.write(
        "spawn.py",
        "import os\nfor _ in range(1500): os.waitpid(os.posix_spawn('/bin/true', ['true'] * 500, {}), 0)",
    );
    case.record("", "/usr/bin/python3 spawn.py");
    let before_exec = case.recording("out.otlp").only(|sample| {
        sample.has("__x64_sys_execve")
            && sample.executable().starts_with("python")
            && sample.frames[0].kind() != "kernel"
    });
    before_exec.assert_share(0.99, |sample| {
        sample.is_complete() && sample.frames.iter().all(|frame| frame.kind() != "cpython")
    });
}
