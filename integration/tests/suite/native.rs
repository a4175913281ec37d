//! Every kind of native binary and frame gives its exact chain, here and on Debian's kernels.

use profcol_integration::{Case, Machine, Recording, Sample, Suite, tests, tools};

use crate::chains::{record, repeated_on_arm64};

pub fn add(suite: &mut Suite) {
    tests!(suite.oldest_too: every_toolchain_and_frame);
    tests!(suite.everywhere: go_across_its_stacks);
    tests!(suite.on_every_arm64: every_toolchain_and_frame, go_across_its_stacks);
    tests!(suite.on_arm64: go_through_its_signal_handler);
    tests!(suite.here: millions_of_rows, go_through_its_signal_handler, a_go_profile_guides_the_compiler);
}

const START: &str = "_start;libc;main;";
/// In a static program libc's frames have their own names, and the program's mapping.
const STATIC_START: &str = "_start;__libc_start_main;__libc_start_call_main;main;";
const NO_TABLES: &str = "-fno-asynchronous-unwind-tables -fno-unwind-tables";

/// A name, the compiler, what is done to the program afterwards, the frame, and the chain above `leaf`.
fn cases() -> Vec<[String; 5]> {
    let headers_gone = r"printf '\0\0\0\0\0\0\0\0' | dd of=$0 bs=1 seek=40 conv=notrunc; printf '\0\0\0\0' | dd of=$0 bs=1 seek=60 conv=notrunc";
    let without_eh_frame = "objcopy -R .eh_frame -R .eh_frame_hdr $0";
    let mut all = Vec::new();
    let mut add = |name: &str, compiler: &str, edit: &str, frame: &str, chain: String| {
        all.push([format!("{name}_{frame}"), compiler.to_owned(), edit.to_owned(), frame.to_owned(), chain]);
    };
    for (name, compiler) in [("gcc", "gcc"), ("clang", "clang -fuse-ld=lld"), ("musl", "musl-gcc")] {
        for (frame, chain) in [
            ("noreturn", "ends_in_a_call;never_returns;"),
            ("signal", "interrupted;libc;handler;"),
            ("altstack", "interrupted;libc;handler;"),
            ("realigned", "realigned;"),
            ("large", "large_frame;"),
            ("expression", "by_expression;"),
        ] {
            // musl's `_start` jumps on, and does not call.
            let start = if name == "musl" { "*libc;main;" } else { START };
            add(name, compiler, ":", frame, format!("{start}{chain}"));
        }
        add(name, compiler, ":", "thread", "libc;in_thread;libc;compare;".to_owned());
    }
    add("gcc", "gcc", ":", "unknown", "[incomplete: no unwind rule];unknown_opcode;".to_owned());
    for (name, compiler, edit, start) in [
        ("fixed", "gcc -no-pie", ":", START),
        ("clang_bfd", "clang -fuse-ld=bfd", ":", START),
        ("gcc_lld", "gcc -fuse-ld=lld", ":", START),
        ("static", "gcc -static", ":", STATIC_START),
        ("static_pie", "gcc -static-pie", ":", STATIC_START),
        ("musl_static", "musl-gcc -static", ":", "*main;"),
        ("stripped", "gcc -rdynamic -s", ":", START),
        ("no_section_headers", "gcc -rdynamic -s", headers_gone, START),
        ("no_search_table", "gcc -Wl,--no-eh-frame-hdr", ":", START),
        ("debug_frame", &format!("gcc -g {NO_TABLES}"), without_eh_frame, START),
        (
            "zdebug_frame",
            &format!("gcc -g {NO_TABLES}"),
            "objcopy -R .eh_frame -R .eh_frame_hdr --compress-debug-sections=zlib-gnu $0",
            START,
        ),
        ("sframe", "gcc -Wa,--gsframe -DPLAIN_CFI", without_eh_frame, START),
        ("no_tables", &format!("gcc {NO_TABLES} -DPLAIN_CFI"), ":", START),
    ] {
        add(name, compiler, edit, "noreturn", format!("{start}ends_in_a_call;never_returns;"));
    }
    // Only BPF can walk these. They ask for whole tables, and would leave the others no lazy ones to test.
    all.sort_by_key(|[.., frame, _]| frame == "altstack" || frame == "large");
    all
}

fn every_toolchain_and_frame(case: &Case) {
    tools::program("musl-gcc");
    case.take_along("/lib/ld-musl-x86_64.so.1");
    let (mut cases, mut run) = (cases(), String::new());
    // Those two are written in x86-64's assembly.
    cases.retain(|[.., frame, _]| !case.is_arm64() || !["expression", "unknown"].contains(&&**frame));
    for [name, compiler, edit, frame, _] in &cases {
        // The linker warns about the unknown opcode, and then writes no search table.
        let unknown = if frame == "unknown" { "-DUNKNOWN_OPCODE" } else { "" };
        let seconds = if matches!(case.machine(), Machine::Host) { 0.25 } else { 0.7 };
        case.shell(&format!(
            r#"{compiler} -O2 -fomit-frame-pointer -pthread -DSECONDS={seconds} {unknown} -o {name} "$FIXTURES/native/special.c" 2>&1
            sh -c "{edit}" {name} 2>&1"#,
            edit = edit.replace('$', r"\$")
        ));
        run += &format!("./{name} {frame}; ");
    }
    let recording = record(case, &format!("sh -c '{run}'"));
    let mut wrong = Vec::new();
    for [name, .., chain] in &cases {
        let own = recording.only(|sample| sample.executable() == name && sample.has("leaf"));
        let is_exact = |sample: &Sample| match chain.strip_prefix('*') {
            Some(rest) => sample.is_complete() && sample.chain().contains(&format!("{rest}leaf;")),
            None => sample
                .chain()
                .replace("__kernel_rt_sigreturn", "libc")
                .replace("__libc_start_main_impl", "__libc_start_main")
                .starts_with(&format!("{chain}leaf;")),
        };
        // The first stacks of a process come with a copy of 64 KiB, which ends before a large frame or another stack does.
        let is_first = |sample: &Sample| sample.chain().starts_with("[incomplete: stack ");
        let others = own.only(|sample| !is_exact(sample));
        if own.weight(is_exact) < 30
            || others.weight(is_first) * 10 > own.total()
            || others.weight(is_first) < others.total()
        {
            wrong.push(format!(
                "{name}: {} of {}: {:?}",
                others.total(),
                own.total(),
                others.samples.last().map(Sample::chain)
            ));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn millions_of_rows(case: &Case) {
    let function = "f%d: .cfi_startproc\n.rept 500\npush %rax; .cfi_adjust_cfa_offset 8; pop %rax; .cfi_adjust_cfa_offset -8\n.endr\nret; .cfi_endproc\n";
    let functions: String = (0..2500).map(|number| function.replace("%d", &number.to_string())).collect();
    case.write("rows.s", functions + ".section .note.GNU-stack\n");
    case.shell(r#"cc -O2 -o rows rows.s "$FIXTURES/shapes.c""#);
    record(case, "sh -c './rows; ./rows'")
        .assert_share(0.8, |sample| sample.chain().starts_with("_start;libc;main;leaf;"));
}

fn build_go(case: &Case, flags: &str) {
    case.build_go("native/cgo", "CGO_ENABLED=1", flags);
}

fn go_across_its_stacks(case: &Case) {
    build_go(case, "-ldflags='-s -w -extldflags=-rdynamic'");
    let recording: Recording = record(case, "./cgo");
    let check = |function: &str, parts: &[&str]| {
        recording.only(|sample| sample.chain().contains(function)).assert_share(0.95, |sample| {
            let chain = sample.chain();
            let mut rest = chain.strip_prefix("runtime.goexit;runtime.main;main.main;");
            parts.iter().for_each(|part| rest = rest.and_then(|rest| Some(rest.split_once(part)?.1)));
            rest.is_some()
        });
    };
    let into_c = ["main.throughC;", "runtime.cgocall;runtime.asmcgocall;", "in_c;"];
    check(";main.inlined;", &["main.spin;main.inlined;"]);
    check(";c_leaf;", &into_c);
    check(
        ";main.callback;",
        &[&into_c[..], &["crosscall2;runtime.cgocallback;", "main.callback;main.spin;"]].concat(),
    );
    check(
        ";runtime.Stack.func1;",
        &["main.onSystemStack;runtime.Stack;runtime.systemstack;runtime.Stack.func1;"],
    );
}

fn go_through_its_signal_handler(case: &Case) {
    // With cgo, the C library would bring the trampoline.
    case.build_go("native/gosignals", "CGO_ENABLED=0", "-ldflags='-s -w'");
    let in_handler =
        record(case, &repeated_on_arm64(case, "./gosignals")).only(|sample| sample.has("runtime.sigtramp"));
    let trampoline = if case.is_arm64() { "__kernel_rt_sigreturn" } else { "runtime.sigreturn__sigaction" };
    in_handler.assert_share(0.95, |sample| {
        sample.chain().starts_with("runtime.goexit;runtime.main;main.main;main.signalled;")
            && sample.chain().contains(&format!(";{trampoline};runtime.sigtramp;"))
    });
}

fn a_go_profile_guides_the_compiler(case: &Case) {
    build_go(case, "-ldflags='-s -w'");
    case.sandbox("profcol record --frequency $HZ -o cpu.pb.gz -- ./cgo");
    let weights = case.shell("go tool preprofile -i cpu.pb.gz");
    assert!(weights.contains("main.spin\nmain.inlined\n2 "), "{weights}");
    build_go(case, &format!("-n -pgo={:?} 2>/dev/null", case.path("cpu.pb.gz")));
}
