//! .NET's frames, with no variables set, on real runtimes.

use std::collections::BTreeSet;

use profcol_integration::{Case, Suite, skip, tools};

use crate::interpreters::{assert_announced, known_frames};

/// It has the compiler too.
const LATEST: u8 = 10;

pub fn add(suite: &mut Suite) {
    for version in 6..=LATEST {
        suite.here(&format!("dotnet::{version}"), move |case| exact_chains(case, version));
        suite.only_with_all(version != LATEST);
        suite
            .here(&format!("dotnet::between_methods::{version}"), move |case| between_methods(case, version));
        suite.only_with_all(version != LATEST);
    }
}

fn home(version: u8) -> String {
    let path = tools::cache().join(format!("dotnet{version}/lib/dotnet"));
    if path.exists() {
        path.display().to_string()
    } else {
        skip(format!("scripts/test installs .NET {version}"))
    }
}

/// Builds a fixture and runs `more` of a script that has `compile`. Gives the command that runs the program.
fn build(case: &Case, version: u8, name: &str, more: &str) -> String {
    let (compiler, home, invariant) =
        (home(LATEST), home(version), "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1");
    case.write(
        &format!("{name}.runtimeconfig.json"),
        format!(r#"{{"runtimeOptions": {{"framework": {{"name": "Microsoft.NETCore.App", "version": "{version}.0.0"}}}}}}"#),
    );
    case.shell(&format!(
        r#"cp "$FIXTURES/dotnet/{name}.cs" .
        compile() {{
            {invariant} {compiler}/dotnet {compiler}/sdk/*/Roslyn/bincore/csc.dll -nologo -warnaserror -optimize -unsafe -debug:portable "$@" \
                -lib:$(echo {home}/shared/Microsoft.NETCore.App/*) \
                $(printf -- '-r:System.%s.dll ' Private.CoreLib Runtime Console Diagnostics.StackTrace) >&2
        }}
        compile -out:{name}.dll {name}.cs
        {more}"#
    ));
    format!("env {invariant} {home}/dotnet {name}.dll")
}

fn between_methods(case: &Case, version: u8) {
    case.record("", &build(case, version, "Calls", ""));
    let recording = case.recording("out.otlp");
    recording.only(|it| it.has("Calls.Outer")).assert_share(0.995, |it| {
        it.chain().contains("Calls.Main;Calls.Outer;Calls.Dispatch;") || it.chain().contains("libclrjit")
    });
    recording.only(|it| it.has("Calls.Throw")).assert_share(0.99, |it| {
        it.is_complete() && it.chain().contains("Calls.Main;Calls.Catch;Calls.Throw;")
    });
}

fn exact_chains(case: &Case, version: u8) {
    let plugins = r#"cc -O2 -shared -fPIC -o middle.so "$FIXTURES/dotnet/middle.c"
        for name in Even Odd; do
            leaf=c_$(echo $name | tr EO eo)
            echo "public class $name { public static void Run() => Shop.Chain.$leaf(Shop.Chain.Announce(\"$leaf;\")); }" >$name.cs
            compile -t:library -r:Chain.dll $name.cs
        done"#;
    case.record("", &format!("{} 0.1 >chains", build(case, version, "Chain", plugins)));
    let at_work = case.recording("out.otlp").only(|sample| {
        ["c_even", "c_odd", "Shop.Chain.in_dotnet"].iter().any(|it| sample.has(it))
            && !sample.has("Shop.Chain.Announce")
    });
    // An assembly can be gone before its last samples are read.
    let at_work = at_work.only(|it| !(it.has("Shop.Chain.RunPlugin") && it.has("[unknown .NET code]")));
    let expected: BTreeSet<_> = case.read("chains").lines().map(str::to_owned).collect();
    assert_eq!(expected.len(), 8);
    assert_announced(&at_work, &expected, |sample| known_frames(sample, "dotnet"));
    at_work.assert_share(0.995, |sample| !sample.has("[unknown .NET code]"));
    // One is precompiled, and the other is an instance that belongs to the program's module.
    for helper in ["ArraySortHelper`1", "GenericArraySortHelper`1"] {
        assert!(
            at_work.samples.iter().any(|it| it.has(&format!("System.Collections.Generic.{helper}.Sort"))),
            "{helper}"
        );
    }
}
