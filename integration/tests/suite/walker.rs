//! The walker in the kernel: its steppers, and its size.

use profcol_integration::{Case, Kernel, Suite, tests, tools};

pub fn add(suite: &mut Suite) {
    tests!(suite.here: a_stepper_walks_code_without_frame_pointers);
    suite.on(Kernel::OLDEST, "walker::a_stepper", a_stepper_walks_code_without_frame_pointers);
    suite.only_with_all(true);
    // Each version's verifier finds other loops hard.
    for kernel in Kernel::ALL {
        suite.on(
            kernel,
            "walker::the_verifier_has_half_its_limit_to_spare",
            the_verifier_has_half_its_limit_to_spare,
        );
    }
}

fn a_stepper_walks_code_without_frame_pointers(case: &Case) {
    case.shell(
        r#"cc -O2 -rdynamic -o toy "$FIXTURES/../../runtime/src/toy/vm.c"
        cd "$FIXTURES"; cargo build --quiet --workspace --example capture"#,
    );
    let capture = case.take_along(tools::target().join("debug/examples/capture"));
    let summary = case.in_lockstep(&format!("$LEAD '{capture}' $HZ walks.jsonl $FOLLOW ./toy"));
    let count = |wanted: &dyn Fn(&str) -> bool| -> u32 {
        let lines = summary.lines().filter_map(|line| line.split_once(' ')).filter(|(_, what)| wanted(what));
        lines.map(|(count, _)| count.parse::<u32>().unwrap()).sum()
    };
    // The first sample in generated code is always handed over, and it is among these.
    let whole = count(&|stack| stack.starts_with("toy;libc.so.6;libc.so.6;toy;outer;inner;"));
    assert!(
        whole > case.frequency() * 9 / 10 && whole == count(&|stack| stack.contains("inner;")),
        "{summary}"
    );
    let counter = |name: &str| count(&|what| what.starts_with(name));
    assert!(counter("FinishedInUserSpace") > 0 && counter("CrossChecksAgreed") > whole * 9 / 10, "{summary}");
    assert_eq!([counter("CrossChecksDiffered"), counter("UnnamedFrames")], [0, 0], "{summary}");
    assert!(case.read("walks.jsonl").contains(r#"["toy",[]]"#));
}

fn the_verifier_has_half_its_limit_to_spare(case: &Case) {
    case.shell(r#"cc -O2 -D_GNU_SOURCE -shared -fPIC -o log.so "$FIXTURES/verifier_log.c""#);
    let log = case
        .sandbox("LD_PRELOAD=$PWD/log.so profcol record --off-cpu --cross-check -o out.otlp -- sleep 0.1");
    let count = |line: &str| line.strip_prefix("processed ")?.split(' ').next()?.parse::<u32>().ok();
    // The loader also probes the kernel with tiny programs.
    let counts: Vec<_> = log.lines().filter_map(count).filter(|count| *count > 1000).collect();
    println!("verified instructions: {counts:?}");
    assert!(counts.len() == 2 && counts.iter().all(|count| *count <= 500_000), "{log}");
}
