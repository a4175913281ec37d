//! The commands that start nothing.

use profcol_integration::{Case, Suite, tests, tools};

pub fn add(suite: &mut Suite) {
    tests!(suite.here: every_example_is_valid, a_wrong_config_names_file_line_and_key, components_lists_each_kind);
}

fn every_example_is_valid(case: &Case) {
    let examples = tools::workspace().join("deploy/examples");
    let script = format!(
        "for file in '{}'/*.yaml; do profcol validate --config \"$file\" 2>&1; echo valid; done",
        examples.display()
    );
    assert_eq!(case.shell(&script), "valid\n".repeat(examples.read_dir().unwrap().count()));
}

fn a_wrong_config_names_file_line_and_key(case: &Case) {
    case.write(
        "bad.yaml",
        "receivers:
  profiling:
    samples_per_secnd: 99
exporters:
  pprof: {directory: profiles}
service:
  pipelines:
    profiles: {receivers: [profiling], exporters: [pprof]}
",
    );
    let output =
        case.shell("fails profcol validate --config bad.yaml 2>&1; fails profcol --config bad.yaml 2>&1; ls");
    let message = "Error: bad.yaml:3: receivers.profiling.samples_per_secnd: unknown key; did you mean `samples_per_second`?\n";
    assert_eq!(output, format!("{message}{message}bad.yaml\n"));
}

fn components_lists_each_kind(case: &Case) {
    let listing = case.shell("profcol components");
    for name in ["profiling", "symbolize", "otlp_grpc", "pprof", "debug", "forward"] {
        assert!(listing.contains(&format!("- name: {name}\n")), "{listing}");
    }
}
