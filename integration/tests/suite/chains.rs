//! Exact call chains, and counts that match CPU time.

use profcol_integration::{Case, Machine, Recording, Sample, Suite, tests, tools};

pub fn add(suite: &mut Suite) {
    tests!(suite.oldest_too: c_through_a_library_and_a_callback);
    tests!(suite.on_every_arm64: c_through_a_library_and_a_callback);
    tests!(suite.on_arm64: the_plt_and_the_vdso_are_walked);
    tests!(suite.on_arm64: lazy_binding_stands_on_its_caller);
    tests!(suite.here:
        lazy_binding_stands_on_its_caller,
        cpp_with_threads,
        rust_with_threads,
        the_reference_workload_is_complete_and_the_walkers_agree,
        a_stack_of_1000_frames_is_whole_and_a_deeper_one_says_why_not,
        kernel_frames_stand_on_the_system_call,
        the_plt_and_the_vdso_are_walked,
        code_without_a_table_is_walked_by_frame_pointers,
        stripped_code_keeps_its_address,
        a_corrupt_library_costs_only_its_own_frames,
    );
}

pub const BUILD_CHAIN: &str = r#"
    cc -O2 -g -fomit-frame-pointer -shared -fPIC -o libchain.so "$FIXTURES/chain/library.c"
    cc -O2 -g -fomit-frame-pointer -o chain "$FIXTURES/chain/main.c" -L. -lchain -Wl,-rpath,"$PWD""#;
pub const BUILD_SHAPES: &str = r#"cc -O2 -fomit-frame-pointer -o shapes "$FIXTURES/shapes.c""#;

/// The number of stacks that were walked twice, with the same result each time.
fn agreed_walks(log: &str) -> i64 {
    assert!(log.contains("and differed on 0."), "{log}");
    log.split("agreed on ").nth(1).unwrap().split(' ').next().unwrap().replace(',', "").parse().unwrap()
}

pub fn record(case: &Case, command: &str) -> Recording {
    let log = case.record("--cross-check", &format!("{command} >stdout"));
    assert!(agreed_walks(&log) >= 30, "{log}");
    let recording = case.recording("out.otlp");
    match case.machine() {
        Machine::Host => recording,
        Machine::Guest(_) => recording.without_start_and_exit(),
    }
}

/// For a program that gets too little done in that guest.
pub fn repeated_on_arm64(case: &Case, program: &str) -> String {
    if case.is_arm64() { format!("sh -c '{program}; {program}; {program}'") } else { program.to_owned() }
}

/// The fixture has printed its CPU time.
fn assert_split_and_count(case: &Case, recording: &Recording, [large, small]: [&str; 2]) {
    let ratio = recording.weight(|s| s.has(large)) as f64 / recording.weight(|s| s.has(small)) as f64;
    assert!((2.7..3.3).contains(&ratio), "the split is {ratio}:1");
    let expected = case.read("stdout").trim().parse::<f64>().unwrap() * f64::from(case.frequency());
    let counted = recording.total() as f64;
    assert!((counted / expected - 1.0).abs() < 0.05, "{counted} samples instead of {expected}");
}

fn is_below(sample: &Sample, callers: &str, leaves: [&str; 2]) -> bool {
    leaves.iter().any(|leaf| sample.chain().starts_with(&format!("{callers};{leaf};")))
}

fn c_through_a_library_and_a_callback(case: &Case) {
    case.shell(BUILD_CHAIN);
    let (recording, leaves) = (record(case, "./chain"), ["three_parts", "one_part"]);
    recording.assert_share(0.99, |s| is_below(s, "_start;libc;main;in_library;libc;compare;inlined", leaves));
    assert_split_and_count(case, &recording, leaves);

    let source = include_str!("../../fixtures/chain/main.c");
    let sample = recording.samples.iter().find(|sample| sample.has("three_parts")).unwrap();
    for function in ["compare", "inlined"] {
        let line =
            source.lines().position(|line| line.ends_with(&format!("the call in {function}"))).unwrap() + 1;
        let frame = sample.frames.iter().find(|frame| frame.name == function).unwrap();
        assert!(frame.file.ends_with("chain/main.c") && frame.line == line as i64, "{frame:?}");
    }
}

fn assert_two_threads(case: &Case, recording: &Recording, [main, helper]: [&str; 2], leaves: [&str; 2]) {
    let is_helper = |sample: &Sample| sample.attributes["thread.name"] == "helper";
    let is_main = |sample: &Sample| sample.attributes["thread.id"] == sample.resource["process.pid"];
    assert!(recording.weight(is_helper) * 3 > recording.total());
    recording.assert_share(0.99, |sample| {
        // The standard library's own frames differ between its releases.
        let mut own = sample.clone();
        own.frames.retain(|frame| {
            !["std::", "core::", "alloc::", "<std::", "<core::", "<alloc::", "<&dyn core::"]
                .iter()
                .any(|p| frame.name.starts_with(p))
        });
        (is_main(sample) && is_below(&own, main, leaves))
            || (is_helper(sample) && is_below(&own, helper, leaves))
    });
    assert_split_and_count(case, recording, leaves);
}

fn cpp_with_threads(case: &Case) {
    case.shell(r#"c++ -O2 -fomit-frame-pointer -pthread -o threads "$FIXTURES/chain/threads.cpp""#);
    let mut recording = record(case, "./threads");
    for frame in recording.samples.iter_mut().flat_map(|sample| &mut sample.frames) {
        if frame.mapping.starts_with("libstdc++") {
            frame.name = "libstdc++".to_owned();
        }
    }
    let chains = [
        "_start;libc;main;shop::serve;shop::Checkout::run",
        "libc;libstdc++;shop::serve;shop::Checkout::run",
    ];
    assert_two_threads(case, &recording, chains, ["shop::work<3>", "shop::work<1>"]);
}

fn rust_with_threads(case: &Case) {
    case.shell(r#"rustc --edition 2024 -O -C force-frame-pointers=no -C symbol-mangling-version=v0 "$FIXTURES/chain/threads.rs""#);
    let below = "threads::serve;<threads::Checkout as threads::Job>::run";
    let chains = [&*format!("_start;libc;main;threads::main;{below}"), &*format!("libc;{below}")];
    assert_two_threads(
        case,
        &record(case, "./threads"),
        chains,
        ["threads::work::<3>", "threads::work::<1>"],
    );
}

fn the_reference_workload_is_complete_and_the_walkers_agree(case: &Case) {
    case.take_python_along("/usr/bin/python3");
    let workload = case.take_along(tools::workspace().join("integration/bench/reference_workload.py"));
    let log =
        case.sandbox(&format!("profcol record --cross-check --frequency $HZ -o out.otlp -- '{workload}' 3"));
    let recording = case.recording("out.otlp");
    recording.assert_share(0.99, Sample::is_complete);
    assert!(agreed_walks(&log) * 2 > recording.total(), "{log}");
}

fn a_stack_of_1000_frames_is_whole_and_a_deeper_one_says_why_not(case: &Case) {
    case.shell(BUILD_SHAPES);
    let whole = format!("_start;libc;main;{}leaf;", "recurse;".repeat(1000));
    record(case, "./shapes recurse 1000").assert_share(0.99, |sample| sample.chain().starts_with(&whole));
    let cut =
        |sample: &Sample| sample.chain().starts_with("[incomplete: too deep];recurse;") && sample.has("leaf");
    record(case, "./shapes recurse 3000").assert_share(0.99, cut);
}

fn kernel_frames_stand_on_the_system_call(case: &Case) {
    case.shell(BUILD_SHAPES);
    record(case, "./shapes syscall").assert_share(0.98, |sample| {
        sample.chain().starts_with("_start;libc;main;in_system_calls;libc;entry_SYSCALL_64")
            && sample.has("vfs_read")
            && sample.frames.last().unwrap().kind() == "kernel"
    });
}

fn the_plt_and_the_vdso_are_walked(case: &Case) {
    case.shell(BUILD_SHAPES);
    let recording = record(case, "./shapes vdso");
    recording
        .assert_share(0.99, |sample| sample.chain().starts_with("_start;libc;main;through_plt_and_vdso;"));
    let leaf = |sample: &Sample| sample.frames.last().unwrap().clone();
    assert!(recording.weight(|sample| leaf(sample).mapping.contains("vdso")) > 0);
    assert!(
        recording
            .weight(|sample| leaf(sample).mapping == "shapes" && leaf(sample).name != "through_plt_and_vdso")
            > 0
    );
}

fn code_without_a_table_is_walked_by_frame_pointers(case: &Case) {
    case.shell(
        r#"cc -O1 -fno-omit-frame-pointer -fno-asynchronous-unwind-tables -o shapes "$FIXTURES/shapes.c""#,
    );
    let whole = "_start;libc;main;recurse;recurse;recurse;leaf;";
    record(case, "./shapes recurse 3").assert_share(0.99, |sample| sample.chain().starts_with(whole));
}

fn stripped_code_keeps_its_address(case: &Case) {
    let symbol = case.shell(&format!("{BUILD_SHAPES}\nnm -S shapes | grep ' leaf$'; strip -N leaf shapes"));
    let [start, size] = [0, 1].map(|at| u64::from_str_radix(symbol.split(' ').nth(at).unwrap(), 16).unwrap());
    record(case, "./shapes recurse 1").assert_share(0.99, |sample| {
        let is_leaf = |frame: &profcol_integration::Frame| {
            frame.name.is_empty() && (start..start + size).contains(&frame.address)
        };
        sample.chain().starts_with("_start;libc;main;recurse;shapes;") && sample.frames.iter().any(is_leaf)
    });
}

fn a_corrupt_library_costs_only_its_own_frames(case: &Case) {
    let sections = case.shell(&format!("{BUILD_CHAIN}\nreadelf -SW libchain.so | cut -d']' -f2"));
    let mut library = case.bytes("libchain.so");
    for fields in sections.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()) {
        if fields
            .first()
            .is_some_and(|name| [".eh_frame", ".debug", ".symtab"].iter().any(|p| name.starts_with(p)))
        {
            let [offset, size] = [3, 4].map(|at| usize::from_str_radix(fields[at], 16).unwrap());
            library[offset..offset + size].fill(0xa5);
        }
    }
    case.write("libchain.so", library);
    record(case, "./chain").assert_share(0.99, |sample| {
        let chain = sample.chain();
        let above = chain.split("libc;compare;inlined;").next().unwrap();
        above == "_start;libc;main;in_library;"
            || (above.starts_with("[incomplete: ") && above.ends_with("];in_library;"))
    });
}

fn lazy_binding_stands_on_its_caller(case: &Case) {
    case.write(
        "lazy.c",
        "#include <time.h>
        #include <stdlib.h>
        volatile long sum;
        __attribute__((noinline)) void inner(void) { sum += rand(); }
        __attribute__((noinline)) void outer(void) { for (int turn = 0; turn < 1000; turn++) inner(); sum++; }
        int main(void) { while (clock() < CLOCKS_PER_SEC) outer(); }",
    );
    case.shell("cc -O2 -fomit-frame-pointer -Wl,-z,lazy -o lazy lazy.c");
    let binding = record(case, "env LD_BIND_NOT=1 ./lazy").only(|sample| sample.has("inner"));
    binding.assert_share(0.99, |sample| {
        sample.chain().starts_with("_start;libc;main;outer;inner;") && !sample.chain().contains("inner;inner")
    });
}
