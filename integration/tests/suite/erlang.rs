//! Erlang's frames, with no flags, on real VMs.

use std::collections::BTreeSet;

use profcol_integration::{Case, Sample, Suite, skip, tools};

use crate::interpreters::{SYSTEM, assert_announced, known_frames};

pub fn add(suite: &mut Suite) {
    suite.on_arm64("erlang::system", |case| exact_chains(case, SYSTEM, ""));
    for release in [SYSTEM, "26", "27", "28", "29"] {
        for (mode, flags) in
            [("plain", ""), ("frame_pointers", "+JPperf fp"), ("single_mapping", "+JMsingle true")]
        {
            // Release 25 has neither.
            if flags.is_empty() || release != SYSTEM {
                suite.here(&format!("erlang::{release}::{mode}"), move |case| {
                    exact_chains(case, release, flags)
                });
                suite.only_with_all(release != SYSTEM);
            }
        }
    }
}

fn exact_chains(case: &Case, release: &str, flags: &str) {
    let home =
        if release == SYSTEM { "/usr".into() } else { tools::cache().join(format!("erlang{release}")) };
    if !home.join("bin/erl").exists() {
        skip(format!("scripts/test installs Erlang {release}"));
    }
    let home = home.display();
    case.shell(&format!(
        r#"cp "$FIXTURES/erlang/chain.erl" .; {home}/bin/erlc -W0 chain.erl
        cc -O2 -shared -fPIC -I{home}/lib/erlang/usr/include -o middle.so "$FIXTURES/erlang/middle.c""#
    ));
    case.record("", &format!("{home}/bin/erl {flags} +sbwt none -noshell -run chain main 0.15 >chains"));
    let recording = case.recording("out.otlp");
    let is_in_loop = |name: &str| {
        ["in_erlang", "half", "identity"].iter().any(|it| name.starts_with(&format!("chain:{it}/")))
    };
    let in_loop = |sample: &Sample| {
        sample.frames.iter().map(|it| it.name.clone()).filter(|it| is_in_loop(it)).collect::<Vec<_>>()
    };
    let at_work = recording.only(|it| it.has("c_even") || it.has("c_odd") || !in_loop(it).is_empty());
    let expected: BTreeSet<_> = case.read("chains").lines().map(str::to_owned).collect();
    assert_eq!(expected.len(), 16);
    assert_announced(&at_work, &expected, |sample| {
        known_frames(sample, "beam").split_inclusive(';').filter(|it| !is_in_loop(it)).collect()
    });
    let true_calls = ["chain:in_erlang/1", "chain:half/1", "chain:identity/1"];
    at_work
        .assert_share(0.999, |sample| in_loop(sample).iter().eq(&true_calls[..in_loop(sample).len().min(3)]));
}
