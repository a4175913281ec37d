//! What one process does costs no other its stacks, and short processes have theirs from the start.

use profcol_integration::{Case, Recording, Sample, Suite, tests};

use crate::endurance::{SAVE_METRICS, metric};
use crate::identity::TO_FILE;

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        a_storm_of_mappings_costs_a_bystander_nothing,
        a_process_that_ended_unread_does_not_hide_the_next_ones_runtime,
        short_forks_have_python_frames,
    );
    tests!(suite.on_request: workers_hold_no_descriptors);
}

fn prepare(case: &Case) {
    case.take_python_along("/usr/bin/python3");
    case.shell(r#"cp "$FIXTURES/python/workers.py" ."#);
    case.write("profcol.yaml", TO_FILE);
}

/// The samples of the workers of `workers.py`, whose parent has written its PID to `parent`.
fn of_workers(case: &Case) -> Recording {
    let (received, parent) = (Recording::from_records(&case.bytes("received")), case.read("parent"));
    received.only(|sample| {
        sample.executable().starts_with("python3") && sample.resource["process.pid"] != parent.trim()
    })
}

/// A new process also spends time in the kernel alone.
fn assert_python_frames(workers: &Recording, share: f64) {
    workers.only(|sample| sample.frames[0].kind() != "kernel").assert_share(share, |sample: &Sample| {
        sample.is_complete() && sample.has("<module>") && !sample.has("[unknown Python code]")
    });
}

fn a_storm_of_mappings_costs_a_bystander_nothing(case: &Case) {
    prepare(case);
    case.shell(r#"cc -O2 -o host "$FIXTURES/life/host.c"; touch go"#);
    case.in_lockstep(&format!(
        "start profcol $LEAD profcol; /usr/bin/python3 workers.py 1 600 & echo $! >parent
        # Until then the bystander meets code whose tables BPF lacks, however busy the machine is.
        is_warm() {{ {SAVE_METRICS}; grep -Eq '^profcol_profiler_samples_taken.* ([6-9]..|[0-9]{{4,}})$' metrics; }}; await is_warm
        date +%s%N >began; kill -STOP $profcol; ./host storm; sleep 2; kill -CONT $profcol; sleep 1; {SAVE_METRICS}; stop profcol"
    ));
    assert!(metric(case, "process_event_losses", "") > 0);
    // The samples of the warm-up would dilute the share.
    let began = case.read("began").trim().parse().unwrap();
    assert_python_frames(&of_workers(case).during(began..u64::MAX), 0.99);
}

fn a_process_that_ended_unread_does_not_hide_the_next_ones_runtime(case: &Case) {
    prepare(case);
    case.in_lockstep(
        r#"start profcol $LEAD profcol; mkdir box; touch go; export profcol
        unshare -m sh -ec 'mount -t tmpfs box box; cp /usr/bin/python3 box
            kill -STOP $profcol; box/python3 -c "sum(range(10**7))" & echo $! >parent; wait $!; kill -CONT $profcol
            sleep 1; box/python3 -c "
import time
while time.process_time() < 1: sum(range(1000))"'
        stop profcol"#,
    );
    assert_python_frames(
        &of_workers(case)
            .only(|sample| sample.has("PyEval_EvalCode") && !sample.has("Py_InitializeFromConfig")),
        0.99,
    );
}

fn short_forks_have_python_frames(case: &Case) {
    prepare(case);
    case.in_lockstep(
        "/usr/bin/python3 workers.py 60 0.05 >ready & parent=$!; echo $parent >parent; await test -s ready
        start profcol $LEAD profcol; touch go; wait $parent; stop profcol",
    );
    assert_python_frames(&of_workers(case), 0.98);
}

fn workers_hold_no_descriptors(case: &Case) {
    prepare(case);
    let open = case.in_lockstep(
        "start profcol $LEAD prlimit --nofile=256 profcol; touch go
        /usr/bin/python3 workers.py 300 0.015 stay >/dev/null & echo $! >parent; wait $!
        ls /proc/$profcol/fd | wc -l; stop profcol",
    );
    assert!(open.trim().parse::<u32>().unwrap() < 100, "{open}");
    assert_python_frames(&of_workers(case), 0.98);
}
