//! HotSpot's frames, on real VMs with no flag that is for the profiler.

use std::path::PathBuf;

use profcol_integration::{Case, Kernel, Recording, Suite, skip, tests, tools};

use crate::small_functions::{assert_calls, assert_chain, assert_no_stale_copy, seconds};

const VERSIONS: [u32; 5] = [8, 11, 17, 21, 25];
/// `scripts/test` installs the others only with `--all`.
const NEWEST: u32 = 25;
pub const ON_ARM64: &str = "/usr/lib/jvm/java-21-openjdk-arm64/bin/java -XX:-UsePerfData";
const NO_INLINING: &str = "'-XX:CompileCommand=dontinline,Chain::*'";
const PLACES: [(&str, [i64; 2]); 4] =
    [("Chain.java", [23, 24]), ("Chain.java", [17, 20]), ("Chain.java", [13, 13]), ("Chain.java", [9, 9])];

pub fn add(suite: &mut Suite) {
    for version in VERSIONS {
        let tests: [(&str, fn(&Case, u32)); 6] = [
            ("small_methods", small_methods),
            ("each_tier", each_tier),
            ("inlined_deep_and_through_c", inlined_deep_and_through_c),
            ("unloaded_classes", unloaded_classes),
            ("redefined_classes", redefined_classes),
            ("virtual_threads", virtual_threads),
        ];
        for (name, test) in tests.into_iter().filter(|(name, _)| version >= 21 || *name != "virtual_threads")
        {
            suite.here(&format!("java::{name}::{version}"), move |case| test(case, version));
            suite.only_with_all(version != NEWEST);
        }
    }
    suite.on(Kernel::OLDEST, "java::small_methods::25", |case| small_methods(case, NEWEST));
    suite.on_every_arm64("java::small_methods::21", |case| small_methods(case, 21));
    suite.on_arm64("java::each_tier::21", |case| each_tier(case, 21));
    suite.on_arm64("java::inlined_deep_and_through_c::21", |case| inlined_deep_and_through_c(case, 21));
    suite.on_arm64("java::virtual_threads::21", |case| virtual_threads(case, 21));
    tests!(suite.on_arm64: code_without_unwind_data_costs_only_its_own_callers);
    tests!(suite.here: stubs_have_their_real_callers, a_vm_that_is_already_running, code_without_unwind_data_costs_only_its_own_callers);
}

pub fn home(version: u32) -> PathBuf {
    let prefix = tools::cache().join(format!("jdk{version}"));
    let home = if version == 8 { prefix } else { prefix.join("lib/jvm") };
    if home.exists() { home } else { skip(format!("scripts/test installs JDK {version}")) }
}

/// Compiles the fixtures, and gives the `java` command.
fn prepare(case: &Case, version: u32) -> String {
    let (home, release) = if case.is_arm64() { (home(NEWEST), "--release 21") } else { (home(version), "") };
    case.shell(&format!(
        r#"home='{}'; "$home/bin/javac" {release} -d . "$FIXTURES"/java/*.java
        cc -O2 -shared -fPIC -I"$home/include" -I"$home/include/linux" -o chain.so "$FIXTURES/java/chain.c"
        printf 'Premain-Class: Churn\nCan-Redefine-Classes: true\n' >manifest; "$home/bin/jar" cfm agent.jar manifest"#,
        home.display()
    ));
    if case.is_arm64() {
        return ON_ARM64.to_owned();
    }
    for part in [
        "jvm.cfg",
        "modules",
        "libjava.so",
        "libjimage.so",
        "libnio.so",
        "server/libjvm.so",
        "server/classes.jsa",
    ] {
        case.take_along(home.join("lib").join(part));
    }
    format!("{} -XX:-UsePerfData", case.take_along(home.join("bin/java")))
}

fn record_chain(case: &Case, java: &str, flags: &str, way: &str) -> Recording {
    case.record("", &format!("{java} {flags} Chain {} {way} $PWD/chain.so", seconds(case)));
    case.recording("out.otlp")
}

fn small_methods(case: &Case, version: u32) {
    let recording = record_chain(case, &prepare(case, version), NO_INLINING, "plain");
    assert_calls(&assert_chain(&recording, &["JavaMain", "call_stub", "main"], PLACES), "leaf", 18);
}

fn each_tier(case: &Case, version: u32) {
    let java = prepare(case, version);
    // In the last, compiled and interpreted methods call each other through adapters.
    for (flags, deepest) in [
        ("-Xint", "leaf"),
        ("-XX:TieredStopAtLevel=1", "leaf"),
        ("-XX:CompileCommand=exclude,Chain::middle", "middle"),
    ] {
        let recording = record_chain(case, &java, &format!("{flags} {NO_INLINING}"), "plain");
        assert_calls(&assert_chain(&recording, &["JavaMain", "main"], PLACES), deepest, 18);
    }
}

fn inlined_deep_and_through_c(case: &Case, version: u32) {
    let java = prepare(case, version);
    let exact = "-XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints";
    let callers = ["throughLambda", "Chain$$Lambda.applyAsLong", "lambda$throughLambda$0", "descend"];
    assert_calls(&assert_chain(&record_chain(case, &java, exact, "lambda"), &callers, PLACES), "middle", 18);
    // Between safepoints, the VM's records do not tell how often a method was inlined into itself.
    assert_chain(&record_chain(case, &java, NO_INLINING, "deep"), &["descend"; 1000], PLACES);
    let callers = ["main", "throughC", "Java_Chain_throughC", "call_stub"];
    assert_chain(&record_chain(case, &java, NO_INLINING, "jni"), &callers, PLACES);
}

fn unloaded_classes(case: &Case, version: u32) {
    let java = prepare(case, version);
    let collectors = [("G1", 8), ("Parallel", 8), ("Z", 17), ("Shenandoah", 17)];
    for (collector, _) in collectors.into_iter().filter(|(_, since)| version >= *since) {
        case.record(
            "",
            &format!("{java} -Xmx128m -XX:+Use{collector}GC -XX:ReservedCodeCacheSize=5m Churn 3"),
        );
        let recording = case.recording("out.otlp").without_start_and_exit();
        recording.assert_share(0.995, |sample| sample.is_complete());
        assert_no_stale_copy(&recording, |frame| &frame.name);
    }
}

fn redefined_classes(case: &Case, version: u32) {
    case.record("", &format!("{} -javaagent:agent.jar Churn 3", prepare(case, version)));
    assert_no_stale_copy(&case.recording("out.otlp"), |frame| &frame.file);
}

fn virtual_threads(case: &Case, version: u32) {
    let recording = record_chain(case, &prepare(case, version), NO_INLINING, "virtual");
    let recording = recording.only(|sample| sample.has("Chain.outer"));
    recording.assert_share(0.995, |sample| {
        let mounted = sample.frames.iter().filter(|frame| frame.name == "Chain.yielding").count();
        sample.is_complete()
            && sample.has("jdk.internal.vm.Continuation.run")
            && (mounted == 100 || sample.has("[unmounted frames]"))
    });
    assert!(recording.weight(|sample| sample.has("[unmounted frames]")) > 0);
}

fn a_vm_that_is_already_running(case: &Case) {
    let output = case.in_lockstep(&format!(
        "unshare --pid --fork --mount-proc {} {NO_INLINING} Chain 600 plain & sleep 1
        pid=$(cat /proc/$!/task/$!/children)
        $LEAD profcol record --frequency $HZ --pid $pid --duration 1s -o out.otlp; $LEAD profcol explain $pid --duration 200ms",
        prepare(case, NEWEST)
    ));
    assert_chain(&case.recording("out.otlp"), &["JavaMain", "main"], PLACES);
    assert!(output.contains("HotSpot 25, whose frames are read in BPF"), "{output}");
}

fn code_without_unwind_data_costs_only_its_own_callers(case: &Case) {
    let recording = record_chain(case, &prepare(case, NEWEST), "", "undescribed");
    recording.only(|sample| sample.has("Java_Chain_inUndescribedCode")).assert_share(1.0, |sample| {
        let inner =
            "Chain.main;Chain.inUndescribedCode;[frames without unwind data];Java_Chain_inUndescribedCode;";
        sample.is_complete() && sample.chain().contains(inner)
    });
}

fn stubs_have_their_real_callers(case: &Case) {
    let java = prepare(case, NEWEST);
    let javac = tools::cache().join("jdk25/lib/jvm/bin/javac");
    case.shell(&format!(r#"'{}' -d . "$FIXTURES/java/stubs/Stubs.java""#, javac.display()));
    let through = |flags: &str, way: &str, stub: &str, is_right: fn(&str) -> bool| {
        case.record("", &format!("{java} {flags} '-XX:CompileCommand=dontinline,Stubs::*' Stubs {way}"));
        let recording = case.recording("out.otlp").only(|sample| sample.chain().contains(stub));
        recording.assert_share(0.99, |sample| sample.is_complete());
        recording.only(|sample| sample.is_complete()).assert_share(1.0, |sample| is_right(&sample.chain()));
    };
    through("", "exceptions", "ExceptionBlob", |chain| {
        chain.contains("Stubs.main;Stubs.catcher;ExceptionBlob;")
            && chain.matches("ExceptionBlob").count() == 1
    });
    through("-XX:+UseZGC", "handles", "invokeBasic", |chain| !chain.contains("Stubs.allocate;"));
    through("--enable-native-access=ALL-UNNAMED", "upcalls", ";upcall_stub;", |chain| {
        chain.contains("Stubs.sortUntil;") && chain.contains(";libc;upcall_stub;")
    });
}
