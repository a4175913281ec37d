//! `profcol doctor` and `profcol explain`.

use profcol_integration::{Case, Suite, tests, tools};

pub fn add(suite: &mut Suite) {
    tests!(suite.here: a_go_program_that_is_too_old_is_named);
    tests!(suite.here: doctor_proves_a_sample_and_names_each_cure, explain_says_how_each_mapping_fares);
}

fn doctor_proves_a_sample_and_names_each_cure(case: &Case) {
    let setpriv = case.take_along(tools::program("setpriv"));
    case.write("backend.yaml", crate::resilience::TO_FILE);
    case.write(
        "profcol.yaml",
        "receivers: {profiling: }
exporters:
  otlp/good: {endpoint: 'localhost:4317', tls: {insecure: true}}
  otlp/down: {endpoint: 'localhost:9', tls: {insecure: true}}
  otlphttp/wrong: {profiles_endpoint: 'http://localhost:4318/other'}
service: {pipelines: {profiles: {receivers: [profiling], exporters: [otlp/good, otlp/down, otlphttp/wrong]}}}",
    );
    let output = case.sandbox(&format!(
        "start backend profcol; profcol doctor; fails profcol doctor --config profcol.yaml
        fails {setpriv} --bounding-set=-all profcol doctor; {setpriv} --bounding-set=-all profcol doctor --config backend.yaml
        {setpriv} --bounding-set=-sys_ptrace profcol doctor >limited 2>&1"
    ));
    assert_eq!(case.read("limited").matches("CAP_SYS_PTRACE").count(), 1, "{}", case.read("limited"));
    for (start, words) in [
        ("ok    own sample", "whole"),
        ("ok    otlp/good", "takes profiles"),
        ("FAIL  otlp/down", "localhost:9"),
        ("FAIL  otlphttp/wrong", "profiles"),
        ("FAIL  capabilities", "sudo"),
    ] {
        assert!(
            output.lines().any(|line| line.starts_with(start) && line.contains(words)),
            "{start} in {output}"
        );
    }
}

fn explain_says_how_each_mapping_fares(case: &Case) {
    case.shell(r#"cc -O2 -DSECONDS=500 -DUNKNOWN_OPCODE -s -o special "$FIXTURES/native/special.c" 2>&1"#);
    case.write(
        "profcol.yaml",
        "receivers: {profiling: {targets: {include: [{process.executable.name: other}]}}}
exporters: {nop: }
service: {pipelines: {profiles: {receivers: [profiling], exporters: [nop]}}}",
    );
    let output = case.sandbox("./special unknown & profcol explain $! --duration 1s --config profcol.yaml; fails profcol explain 99999");
    for expected in [
        "Target: no",
        "Spans: none are read",
        " samples, 0.0% complete",
        "\nspecial\n  unwound by: .eh_frame\n  named by:   exported symbols alone",
        " stacks end here: no unwind rule",
        "\nlibc.so.6\n",
        "no process 99999",
    ] {
        assert!(output.contains(expected), "{expected} in {output}");
    }
}

fn a_go_program_that_is_too_old_is_named(case: &Case) {
    case.write(
        "old.c",
        r#"#include <time.h>
        __attribute__((section(".gopclntab"))) const unsigned header[] = {0xfffffffb, 0x08010000};
        int main(void) { while (clock() < CLOCKS_PER_SEC / 4) continue; }"#,
    );
    case.shell("cc -o old old.c");
    let output = case.record("", "./old");
    assert!(
        output.contains("old: Go, with native frames only: the tables of releases before 1.18"),
        "{output}"
    );
}
