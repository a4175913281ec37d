//! Ruby, PHP, Perl and LuaJIT where their state is damaged, half written, or not to be read.

use profcol_integration::{Case, Recording, Sample, Suite, tests};

use crate::interpreters::{Interpreter, SYSTEM};

pub fn add(suite: &mut Suite) {
    tests!(suite.here:
        a_damaged_chain_costs_only_its_own_frames,
        an_unknown_version_keeps_its_native_stacks,
        each_can_be_turned_off,
        perls_calls_are_never_half_seen,
        rubys_enumerators_and_collector,
        a_replaced_lua_file_gives_no_name,
    );
}

fn record(case: &Case, command: &str) -> Recording {
    case.record("", command);
    case.recording("out.otlp")
}

fn names(sample: &Sample, kind: &str) -> String {
    sample
        .frames
        .iter()
        .filter(|it| it.kind() == kind)
        .map(|it| format!("{}:{};", it.name, it.line))
        .collect()
}

fn a_damaged_chain_costs_only_its_own_frames(case: &Case) {
    let load = r#"require DynaLoader; DynaLoader::dl_install_xsub("damaged", DynaLoader::dl_find_symbol(DynaLoader::dl_load_file("./middle.so"), "c_damaged"));"#;
    for (language, flag, load) in [("php", "-r", ""), ("perl", "-e", load)] {
        let command = Interpreter::new(language, SYSTEM).prepare(case, "");
        record(case, &format!("{command} {flag} '{load} damaged(0.2);'"))
            .only(|sample| sample.has("c_damaged"))
            .assert_share(1.0, |it| {
                it.chain().starts_with("[incomplete: interpreter frames cut];_start;libc;")
            });
    }
}

fn an_unknown_version_keeps_its_native_stacks(case: &Case) {
    let output = case.sandbox(
        r#"sed 's|PHP/[78][.]|PHP/9.|g' /usr/bin/php >future; chmod +x future
        ./future -n -r 'echo 1; while (true);' >ready &
        await test -s ready; profcol explain $! --duration 1s"#,
    );
    assert!(output.contains("native frames only") && output.contains("this is 9."), "{output}");
    assert!(output.contains(" samples, 100.0% complete"), "{output}");
}

fn each_can_be_turned_off(case: &Case) {
    case.write(
        "profcol.yaml",
        "receivers:
  profiling:
    samples_per_second: 499
    interpreters: {ruby: {disabled: true}, php: {disabled: true}, perl: {disabled: true}}
exporters: {file: {path: out, format: proto}}
service: {pipelines: {profiles: {receivers: [profiling], exporters: [file]}}}",
    );
    case.in_lockstep(
        "start profcol $LEAD profcol; ruby -e '20_000_000.times {}'; php -r 'for ($n = 0; $n < 1e8; $n++);'
        perl -e '1 for 1..2e7'; stop profcol",
    );
    let recording = Recording::from_records(&case.bytes("out"));
    for language in ["ruby", "php", "perl"] {
        recording
            .only(|sample| sample.executable().starts_with(language))
            .assert_share(0.98, |sample| sample.is_complete() && names(sample, language).is_empty());
    }
}

fn perls_calls_are_never_half_seen(case: &Case) {
    case.write(
        "calls.pl",
        "sub a2 { $_[0] + 1 }\nsub a1 { a2($_[0]) + 1 }\nsub b2 { return $_[0] * 2 }\nsub b1 { b2($_[0]) + 1 }
        for my $n (1 .. 3e6) { a1($n); b1($n) }\nsub spin { 1 for 1 .. 1e7 }\n'a' =~ /a(?{ spin() })/;",
    );
    let chains = [
        "(main):5;main::a1:2;main::a2:1;",
        "(main):5;main::b1:4;main::b2:3;",
        "(main):7;(code in a pattern):7;main::spin:6;",
    ];
    record(case, "perl calls.pl")
        .only(|sample| sample.has("Perl_runops_standard"))
        .assert_share(0.998, |sample| chains.iter().any(|chain| chain.starts_with(&names(sample, "perl"))));
}

fn rubys_enumerators_and_collector(case: &Case) {
    let script = "def work = 5_000_000.times {}; Enumerator.new { work; _1 << 1 }.next; def tidy = 100.times { GC.start }; tidy";
    let recording = record(case, &format!("ruby -e '{script}'"));
    recording.only(|sample| sample.has("Object#work")).assert_share(0.99, Sample::is_complete);
    recording.only(|sample| sample.has("Object#tidy")).assert_share(0.9, |it| it.has("(garbage collection)"));
}

fn a_replaced_lua_file_gives_no_name(case: &Case) {
    case.write(
        "deployed.lua",
        "local function old() local sum = 0 for n = 1, 1e8 do sum = (sum + n) % 7 end return sum end
        os.execute('sleep 0.1; echo \"local function new() end\" >deployed.lua')\nold()",
    );
    record(case, "luajit deployed.lua")
        .only(|sample| sample.has("(compiled code)") && sample.is_complete())
        .assert_share(1.0, |sample| sample.has("(anonymous)") && !sample.has("new"));
}
