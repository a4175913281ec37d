//! Stacks where programs do unusual things: bare assembly, fibers, code that they move, and other tracers.

use profcol_integration::{Case, Recording, Sample, Suite, skip, tests, tools};

use crate::python::{USUAL_VERSIONS, VERSIONS, home};

pub fn add(suite: &mut Suite) {
    tests!(suite.everywhere: native_chains);
    tests!(suite.here: go_before_bpf_knows_it, go_signalled_on_the_schedulers_stack);
    tests!(suite.here: a_greenlet_is_its_own_root, perf_trampolines_change_nothing);
    tests!(suite.on_request: boosts_fibers, openblas, sframe_3);
    suite.here("unusual::go", |case| go_on_the_schedulers_stack(case, ""));
    suite.on_arm64("unusual::go", |case| go_on_the_schedulers_stack(case, ""));
    suite.on_request("unusual::go_1_19", |case| go_on_the_schedulers_stack(case, "/usr/lib/go-1.19"));
    for version in VERSIONS {
        suite.here(&format!("unusual::subinterpreter::{version}"), move |case| subinterpreter(case, version));
        suite.only_with_all(!USUAL_VERSIONS.contains(&version));
    }
}

fn record(case: &Case, command: &str) -> Recording {
    case.record("", command);
    case.recording("out.otlp")
}

/// The argument, and the chain above `leaf`. Generated code has no name, or that of its file.
const CHAINS: [(&str, &str); 11] = [
    ("deep", "_start;libc;main;deep;deep;deep;deep;deep;deep;"),
    ("register", "_start;libc;main;kept_in_register;"),
    ("stack", "_start;libc;main;kept_on_stack;"),
    ("bp", "_start;libc;main;kept_under_bp;"),
    ("label", "_start;libc;main;jumps_to_label;"),
    ("context", "libc;task;"),
    ("zero", "task_that_exits;task;"),
    ("generated", "_start;libc;main;in_copied_code;;"),
    ("cached", "_start;libc;main;in_copied_code;code.cache;"),
    ("huge", "_start;libc;main;on_huge_pages;moved;task;"),
    ("probed", "_start;libc;main;under_return_probe;task;"),
];

fn native_chains(case: &Case) {
    let names = CHAINS.map(|(name, _)| name).join(" ");
    case.shell(&format!(
        r#"cc -O2 -o unusual "$FIXTURES/native/unusual.c"; for name in {names}; do ln unusual $name; done"#
    ));
    let recording = record(case, &format!("sh -ec 'for name in {names}; do ./$name $name; done'"));
    for (name, chain) in CHAINS {
        let own = recording.only(|sample| sample.executable() == name);
        own.only(|sample| sample.has("leaf"))
            .assert_share(1.0, |it| it.chain().starts_with(&format!("{chain}leaf;")));
        if ["register", "stack", "bp", "label", "generated", "cached"].contains(&name) {
            let (_, innermost) = chain.trim_end_matches(';').rsplit_once(';').unwrap();
            let in_assembly =
                own.only(|it| it.chain().ends_with(&format!("{innermost};")) || it.chain().ends_with(";;"));
            in_assembly.assert_share(1.0, |sample| sample.chain() == chain);
            own.assert_share(0.99, Sample::is_complete);
        }
    }
}

fn sframe_3(case: &Case) {
    let tools = tools::cache().join("binutils/x86_64-conda-linux-gnu/bin");
    if !tools.exists() {
        skip("scripts/test --all installs binutils 2.46");
    }
    let version = case.shell(&format!(
        r#"cc -O2 -B{tools:?} -Wa,--gsframe -DPLAIN_CFI -DSECONDS=0.3 -pthread -o program "$FIXTURES/native/special.c"
        {tools:?}/objcopy -R .eh_frame -R .eh_frame_hdr program; {tools:?}/readelf --sframe program"#
    ));
    assert!(version.contains("SFRAME_VERSION_3"), "{version}");
    // Its instructions do not show that the last call in a function never returns.
    record(case, "./program noreturn").only(|sample| sample.has("leaf")).assert_share(1.0, |it| {
        it.chain().starts_with("_start;libc;main;ends_in_a_call;never_returns;leaf;")
    });
}

fn boosts_fibers(case: &Case) {
    case.shell(r#"c++ -O2 -o fibers "$FIXTURES/native/fibers.cpp" -lboost_fiber -lboost_context"#);
    record(case, "./fibers 1")
        .only(|sample| sample.has("serve"))
        .assert_share(0.995, |sample| sample.frames[0].name == "make_fcontext");
}

fn openblas(case: &Case) {
    let script = "import numpy; square = numpy.ones((600, 600)); [square @ square for _ in range(50)]";
    let python = tools::python().display().to_string();
    record(case, &format!("env OPENBLAS_CORETYPE=Haswell OPENBLAS_NUM_THREADS=1 {python} -c '{script}'"))
        .only(|sample| sample.has("dgemm_kernel_HASWELL"))
        .assert_share(1.0, |sample| sample.frames[0].name == "_start");
}

/// An empty `root` stands for the usual Go.
fn go_on_the_schedulers_stack(case: &Case, root: &str) {
    if !root.is_empty() && !std::path::Path::new(root).exists() {
        skip(format!("{root} is not installed"));
    }
    case.build_go(
        "native/growth",
        &format!("GOROOT={root} PATH={root}/bin:$PATH").replace("PATH=/bin:", "PATH="),
        "",
    );
    let recording = record(case, &crate::chains::repeated_on_arm64(case, "./growth"));
    let is_growing = |sample: &Sample| sample.has("runtime.copystack") && sample.has("runtime.newstack");
    recording
        .only(|sample| is_growing(sample) && sample.is_complete())
        .assert_share(1.0, |it| it.chain().starts_with("runtime.goexit;"));
    // The first samples are marked, since a goroutine's stack is copied only once BPF knows the runtime.
    let first = recording.samples.iter().filter(|it| it.has("main.main")).flat_map(|it| &it.timestamps).min();
    let recording = recording.during(first.unwrap() + 200_000_000..u64::MAX);
    recording.only(is_growing).assert_share(0.99, |it| {
        it.is_complete() && it.chain().contains("main.descend;runtime.morestack;runtime.newstack;")
    });
    recording.only(|sample| sample.has("runtime.Stack.func1")).assert_share(0.99, |sample| {
        sample.chain().starts_with(
            "runtime.goexit;runtime.main;main.main;main.onSystemStack;runtime.Stack;runtime.systemstack;",
        )
    });
}

/// A probe takes the first samples of each process there.
fn go_before_bpf_knows_it(case: &Case) {
    case.build_go("native/growth", "", "");
    case.record("--event uprobe:./growth:runtime.copystack", "./growth");
    crate::memory::of_type(&case.recording("out.otlp"), "events")
        .assert_share(1.0, |it| !it.is_complete() || it.frames[0].name != "runtime.morestack");
}

fn go_signalled_on_the_schedulers_stack(case: &Case) {
    case.build_go("native/growth", "", "");
    // With one thread at work, the signals go to that one.
    case.record(
        "--event uprobe:./growth:runtime.sighandler",
        "sh -c './growth & while kill -URG $!; do sleep 0.002; done'",
    );
    crate::memory::of_type(&case.recording("out.otlp"), "events")
        .only(|sample| sample.has("runtime.copystack") && sample.is_complete())
        .assert_share(1.0, |sample| sample.frames[0].name == "runtime.goexit");
}

fn python_names(sample: &Sample) -> String {
    sample.frames.iter().filter(|it| it.kind() == "cpython").map(|it| format!("{};", it.name)).collect()
}

fn at_work(case: &Case, command: &str) -> Recording {
    case.shell(r#"cp "$FIXTURES/python/hosts.py" ."#);
    record(case, command).only(|sample| sample.has("leaf"))
}

fn subinterpreter(case: &Case, version: &str) {
    let at_work = at_work(case, &format!("{}/bin/python3 hosts.py subinterpreter", home(version).display()));
    let is_right = |sample: &Sample| python_names(sample) == "<module>;subinterpreter;<module>;outer;leaf;";
    at_work.assert_share(0.9, is_right);
    at_work.assert_share(1.0, |sample| is_right(sample) || !sample.is_complete());
}

fn perf_trampolines_change_nothing(case: &Case) {
    at_work(case, &format!("{}/bin/python3 -X perf hosts.py plain", home("3.14").display())).assert_share(
        1.0,
        |sample| {
            let is_trampoline = |name: &str| name.is_empty() || name.starts_with("py::");
            sample.is_complete()
                && python_names(sample) == "<module>;plain;outer;leaf;"
                && !sample.frames.iter().any(|it| it.mapping.is_empty() && is_trampoline(&it.name))
        },
    );
}

fn a_greenlet_is_its_own_root(case: &Case) {
    at_work(case, &format!("{}/sdks-current/bin/python hosts.py in_greenlet", tools::cache().display()))
        .assert_share(1.0, |sample| {
            sample.frames[0].name.ends_with("inner_bootstrap") && python_names(sample) == "outer;leaf;"
        });
}
