//! Samples carry what ran at their moment, and no process can stall or mislead the profiler.

use profcol_integration::{Case, Machine, Recording, Sample, Suite, skip, tests};

pub fn add(suite: &mut Suite) {
    tests!(suite.everywhere: over_the_life_of_processes);
    tests!(suite.here: a_reused_pid, a_stalled_mount_holds_up_no_other_process);
    tests!(suite.in_guest: hidden_addresses_new_cpus_and_clock_steps);
    tests!(suite.on_request: odd_processes_cost_no_other);
}

const BUILD: &str = r#"named() { name=$1; shift; cc -O2 -DNAME=$name "$FIXTURES/life/named.c" "$@"; }
    cc -O2 -o host "$FIXTURES/life/host.c"; for name in one two three; do named $name -o $name; done"#;

fn record(case: &Case, script: &str) -> Recording {
    case.write("script", script);
    case.record("", "sh -e script");
    case.recording("out.otlp")
}

#[track_caller]
fn assert_runs(recording: &Recording, executable: &str, chain: &str) {
    let leaf = chain.trim_end_matches(';').rsplit(';').next().unwrap();
    let own = recording.only(|sample| sample.has(leaf) && sample.executable() == executable);
    own.assert_share(0.97, |sample| sample.is_complete() && sample.chain().contains(chain));
}

fn over_the_life_of_processes(case: &Case) {
    case.shell(&format!(
        "{BUILD}; for name in first second; do named $name -DSECONDS=0.06 -shared -fPIC -o lib$name.so; done
        named jailed -static -o jailed; named brief -DSECONDS=0.05 -o brief; named before -o before; named after -o after; cp host doomed; cp host hasty"
    ));
    let recording = record(
        case,
        "./host libraries pause; ./hasty libraries; ./host exec ./one; cp two spare; ./doomed unlink spare
        mkdir jail; cp jailed jail; chroot jail /jailed
        cp before same; ./same; rm same; cp after same; ./same
        for _ in $(seq 12); do ./brief; done",
    );
    for (executable, chain) in [
        ("host", ";main;use_first;main;first;"),
        ("host", ";main;use_second;main;second;"),
        ("host", ";main;leaf;"),
        ("one", ";main;one;"),
        ("doomed", ";main;leaf;"),
        ("jailed", ";main;jailed;"),
        ("same", ";main;before;"),
        ("same", ";main;after;"),
        ("brief", ";main;brief;"),
    ] {
        assert_runs(&recording, executable, chain);
    }
    recording.assert_share(1.0, |sample| {
        let is_mixed = (sample.has("use_first") && sample.has("second"))
            || (sample.has("use_second") && sample.has("first"));
        !is_mixed && !sample.has("two") && (!sample.has("one") || sample.executable() == "one")
    });
}

fn a_reused_pid(case: &Case) {
    case.shell(BUILD);
    let recording = record(case, "for name in one two three; do ./host pid_5000 ./$name; done");
    for name in ["one", "two", "three"] {
        recording.only(|sample| sample.has(name)).assert_share(1.0, |sample| {
            sample.resource["process.pid"] == "5000" && sample.executable() == name
        });
    }
}

fn odd_processes_cost_no_other(case: &Case) {
    // Where debug files would be, there are a FIFO and a link to another program.
    case.shell(&format!(
        r#"{BUILD}; cp host "$(printf 'odd\377\n;name')"; cp host crowded
        for name in piped linked; do named $name -g -o $name; objcopy --only-keep-debug $name $name.debug
            objcopy --strip-all --add-gnu-debuglink=$name.debug $name; rm $name.debug; done
        mkfifo piped.debug; ln -s "$PWD/one" linked.debug; named cut -g -o cut"#
    ));
    let recording = record(case, "./odd*name; ./crowded mappings; ./piped; ./linked; ./cut; : >cut; ./two");
    assert_runs(&recording, "odd\u{fffd}\n;name", ";main;leaf;");
    assert_runs(&recording, "two", ";main;two;");
    recording
        .only(|sample| sample.executable() == "crowded" && sample.has("leaf"))
        .assert_share(0.5, Sample::is_complete);
    for name in ["piped", "linked"] {
        let own = recording.only(|sample| sample.executable() == name).without_start_and_exit();
        own.assert_share(0.95, |sample| sample.chain().starts_with(&format!("{name};libc;{name};{name};")));
    }
}

pub const TO_FILE: &str = "receivers: {profiling: {samples_per_second: 199, reporter_interval: 500ms}}
processors: {symbolize: }
exporters: {file: {path: received, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], processors: [symbolize], exporters: [file]}}}";

fn a_stalled_mount_holds_up_no_other_process(case: &Case) {
    if !matches!(case.machine(), Machine::Host) || !std::path::Path::new("/dev/fuse").exists() {
        skip("this kernel has no FUSE, or refuses BPF");
    }
    case.shell(&format!("{BUILD}; named remote -DSECONDS=500 -o remote; named local -DSECONDS=500 -o local"));
    case.write("profcol.yaml", TO_FILE);
    case.sandbox(
        r#"mkdir mount; python3 "$FIXTURES/life/stalling_mount.py" remote mount & server=$!; await test -x mount/program
        mount/program & sleep 0.5; touch stall
        start profcol profcol; sleep 2; ./local & await grep -aq "$PWD/local" received; sleep 2
        # The kernel lets no thread end while a server holds its request.
        kill $profcol; await grep -q zombie /proc/$profcol/status; kill $server; wait $profcol"#,
    );
    let received = Recording::from_records(&case.bytes("received"));
    assert_runs(&received, "local", ";main;local;");
    received
        .only(|sample| sample.executable() == "program")
        .assert_share(1.0, |sample| !sample.is_complete());
}

fn hidden_addresses_new_cpus_and_clock_steps(case: &Case) {
    case.shell(&format!("{BUILD}; {}", crate::chains::BUILD_SHAPES));
    case.write("profcol.yaml", TO_FILE);
    case.sandbox(
        "echo 2 >/proc/sys/kernel/kptr_restrict; online() { echo $1 >/sys/devices/system/cpu/cpu1/online; }
        on_new_cpu() { taskset -acp 1 $profcol; sleep 6; taskset 2 $1; }
        start profcol nice -n -20 profcol; ./shapes syscall; sleep 3; ./shapes syscall; date -s 2001-02-03 >/dev/null; ./one
        online 1; on_new_cpu ./two
        kill -STOP $profcol; online 0; online 1; kill -CONT $profcol; on_new_cpu ./three
        date -s 2040-01-01 >/dev/null; stop profcol",
    );
    let received = Recording::from_records(&case.bytes("received"));
    assert_runs(&received, "one", ";main;one;");
    let on_new_cpu = received.only(|sample| sample.attributes["cpu.logical_number"] == "1");
    assert_runs(&on_new_cpu, "two", ";main;two;");
    assert_runs(&on_new_cpu, "three", ";main;three;");
    received
        .only(|sample| sample.has("in_system_calls"))
        .assert_share(0.9, |sample| sample.chain().ends_with(";libc;[kernel];"));
    assert_eq!(case.read("profcol.log").matches("kptr_restrict").count(), 1);
}
