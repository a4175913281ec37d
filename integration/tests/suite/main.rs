//! Tests of the release binary. Those that profile do so in namespaces of their own, or in a guest.

mod backends;
mod chains;
mod commands;
mod correlation;
mod deployment;
mod diagnosis;
mod dotnet;
mod endurance;
mod erlang;
mod events;
mod export;
mod files;
mod history;
mod identity;
mod interop;
mod interpreter_faults;
mod interpreters;
mod java;
mod jit;
mod kubernetes;
mod manual;
mod memory;
mod mixed_fleet;
mod names;
mod native;
mod neighbours;
mod node;
mod overload;
mod pipelines;
mod pprof;
mod python;
mod record;
mod resilience;
mod sdk_spans;
mod small_functions;
mod spans;
mod unusual;
mod upstream;
mod viewer;
mod waits;
mod walker;

fn main() -> std::process::ExitCode {
    let mut suite = profcol_integration::Suite::default();
    for add in [
        backends::add,
        upstream::add,
        chains::add,
        commands::add,
        correlation::add,
        deployment::add,
        diagnosis::add,
        endurance::add,
        export::add,
        files::add,
        history::add,
        viewer::add,
        identity::add,
        jit::add,
        java::add,
        node::add,
        python::add,
        interpreters::add,
        interpreter_faults::add,
        unusual::add,
        erlang::add,
        dotnet::add,
        waits::add,
        memory::add,
        events::add,
        mixed_fleet::add,
        names::add,
        native::add,
        neighbours::add,
        kubernetes::add,
        interop::add,
        overload::add,
        pipelines::add,
        pprof::add,
        record::add,
        resilience::add,
        sdk_spans::add,
        // These call cargo, and `scripts/test` keeps it busy at first.
        spans::add,
        walker::add,
        manual::add,
    ] {
        add(&mut suite);
    }
    suite.run()
}
