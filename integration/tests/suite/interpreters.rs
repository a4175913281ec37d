//! Ruby, PHP, Perl, LuaJIT and PyPy: their frames in call order with native ones, on real interpreters.

use std::collections::BTreeSet;

use profcol_integration::{Case, Kernel, Machine, Recording, Sample, Suite, skip, tools};

/// Debian's builds are stripped, and the default run has only them.
pub const SYSTEM: &str = "system";
const VERSIONS: [(&str, &[&str]); 4] = [
    ("ruby", &[SYSTEM, "3.2", "3.3", "3.4", "4.0"]),
    ("php", &[SYSTEM, "7.4", "8.0", "8.1", "8.5"]),
    ("perl", &[SYSTEM, "5.32", "5.44"]),
    ("luajit", &[SYSTEM, "2.1"]),
];
const YJIT: &str = "--yjit --yjit-call-threshold=1";
const OPCACHE: &str = "-d zend_extension=opcache -d opcache.enable_cli=1 -d opcache.file_update_protection=0";

pub fn add(suite: &mut Suite) {
    for (language, versions) in VERSIONS {
        for &version in versions {
            let name = format!("interpreters::{language}::{version}");
            let interpreter = move || Interpreter::new(language, version);
            for (mode, flags) in modes(language, version) {
                suite
                    .here(&format!("{name}::{mode}"), move |case| exact_chains(case, &interpreter(), &flags));
                suite.only_with_all(version != SYSTEM);
            }
            // Later versions of Ruby install no internal header.
            if ["php", "perl"].contains(&language)
                || (language == "ruby" && [SYSTEM, "3.2"].contains(&version))
            {
                suite.here(&format!("{name}::offsets"), move |case| {
                    offsets_match_the_headers(case, &interpreter())
                });
                suite.only_with_all(version != SYSTEM);
            }
        }
        let on_the_oldest = move |case: &Case| {
            exact_chains(case, &Interpreter::new(language, SYSTEM), &modes(language, SYSTEM)[0].1)
        };
        suite.on(Kernel::OLDEST, &format!("interpreters::{language}"), on_the_oldest);
        suite.only_with_all(true);
        // Debian builds Ruby for arm64 without YJIT.
        for (mode, flags) in modes(language, SYSTEM).into_iter().filter(|(mode, _)| *mode != "yjit") {
            let in_guest = move |case: &Case| exact_chains(case, &Interpreter::new(language, SYSTEM), &flags);
            suite.on_arm64(&format!("interpreters::{language}::{mode}"), in_guest);
        }
    }
    suite.on_arm64("interpreters::pypy", pypy_has_whole_native_stacks);
    suite.here("interpreters::pypy", pypy_has_whole_native_stacks);
    suite.on_request("interpreters::php::switching_fibers", a_php_fiber_has_only_its_own_frames);
}

fn a_php_fiber_has_only_its_own_frames(case: &Case) {
    let script = "function inside() { for (;;) Fiber::suspend(); }
        function outside($fiber) { for ($end = time() + 2; time() < $end;) $fiber->resume(); }
        $fiber = new Fiber(\"inside\"); $fiber->start(); outside($fiber);";
    case.record("", &format!("{} -n -r '{script}'", Interpreter::new("php", SYSTEM).program));
    let complete = case.recording("out.otlp").only(Sample::is_complete);
    complete.only(|it| it.has("inside")).assert_share(1.0, |it| it.frames[0].name != "_start");
    complete.only(|it| it.has("outside")).assert_share(1.0, |it| it.frames[0].name == "_start");
}

fn pypy_has_whole_native_stacks(case: &Case) {
    tools::program("pypy3");
    case.record(
        "",
        "pypy3 -m timeit -n 300 -r 3 'sorted(map(str, range(3000)), key=lambda text: text[::-1])'",
    );
    let compiled = case.recording("out.otlp").only(|sample| sample.has("(compiled code)"));
    compiled.assert_share(0.995, |sample| sample.is_complete() && sample.has("pypy_main_startup"));
}

fn modes(language: &str, version: &str) -> Vec<(&'static str, String)> {
    let jit = |kind| format!("{OPCACHE} -d opcache.jit_buffer_size=16M -d opcache.jit={kind}");
    let compiled = match (language, version) {
        ("luajit", _) => {
            return vec![("interpreted", "-joff".to_owned()), ("compiled", "-e 'jit.on()'".to_owned())];
        }
        ("ruby", "3.2") | ("perl", _) => vec![],
        ("ruby", _) => vec![("yjit", YJIT.to_owned())],
        (_, "7.4") => vec![("opcache", OPCACHE.to_owned())],
        _ => vec![("tracing_jit", jit("tracing")), ("function_jit", jit("function"))],
    };
    [("plain", String::new())].into_iter().chain(compiled).collect()
}

pub struct Interpreter {
    language: &'static str,
    pub program: String,
}

impl Interpreter {
    pub fn new(language: &'static str, version: &str) -> Self {
        let home = if version == SYSTEM {
            "/usr".into()
        } else {
            tools::cache().join(format!("{language}{version}"))
        };
        let program = home.join("bin").join(language);
        if !program.exists() {
            skip(format!("scripts/test installs {language} {version}"));
        }
        Self { language, program: program.display().to_string() }
    }

    fn version(&self, case: &Case) -> String {
        let script = match self.language {
            "ruby" => "-e 'print RUBY_VERSION'",
            "php" => "-r 'echo PHP_VERSION;'",
            _ => r#"-e 'printf "%vd", $^V'"#,
        };
        case.shell(&format!("{} {script}", self.program)).rsplit_once('.').unwrap().0.to_owned()
    }

    /// The flags that find its headers.
    fn includes(&self, case: &Case) -> String {
        let program = &self.program;
        case.shell(&match self.language {
            language if case.is_arm64() => format!(
                r#"cd "$ARM64_ROOT/usr"; printf -- '-D_GNU_SOURCE -D_REENTRANT'; for it in {}; do printf " -I$PWD/$it"; done"#,
                match language {
                    "ruby" => "include/ruby-* include/*/ruby-*",
                    "php" => "include/php/* include/php/*/main include/php/*/TSRM include/php/*/Zend",
                    _ => "lib/*/perl/*/CORE",
                }
            ),
            "ruby" => format!(r#"{program} -e 'RbConfig::CONFIG.values_at("rubyhdrdir", "rubyarchhdrdir").each {{ print " -I", _1 }}'"#),
            "luajit" => ":".to_owned(),
            "php" => format!("printf -- '-D_GNU_SOURCE %s' \"$({program}-config --includes)\""),
            // conda-forge builds it for an older C library, which has this header.
            _ => format!(
                r#"touch xlocale.h
                {program} -e 'print "-I. -D_GNU_SOURCE -D_REENTRANT", map {{ -e "$_/CORE/perl.h" ? " -I$_/CORE" : () }} @INC'"#
            ),
        })
    }

    /// Builds the extension, and gives the command that runs a script with it.
    pub fn prepare(&self, case: &Case, flags: &str) -> String {
        let (language, includes) = (self.language, self.includes(case));
        case.shell(&format!(r#"cp "$FIXTURES"/{language}/* .; cc -O2 -shared -fPIC {includes} -o middle.so "$FIXTURES/{language}/middle.c""#));
        let program = case.take_along(&self.program);
        if !matches!(case.machine(), Machine::Host) && language == "perl" {
            let directories = case.shell(&format!(r#"{program} -e 'print "$_\n" for grep -d, @INC'"#));
            directories
                .lines()
                .filter(|it| it.contains("/perl/") || it.ends_with("perl-base"))
                .for_each(|it| _ = case.take_along(it));
        }
        match language {
            "ruby" => format!("env LC_ALL=C.UTF-8 {program} --disable-gems {flags}"),
            "php" if case.is_arm64() => format!("php.default -n -d extension=./middle.so {flags}"),
            "php" => format!("{program} -n -d display_startup_errors=0 -d extension=./middle.so {flags}"),
            _ => format!("{program} {flags}"),
        }
    }
}

/// As the fixtures print a chain.
pub fn known_frames(sample: &Sample, kind: &str) -> String {
    let known = sample.frames.iter().filter_map(|frame| match frame.kind() == kind {
        true => (!frame.file.is_empty()).then(|| format!("{} {}:{};", frame.name, frame.file, frame.line)),
        false => ["c_middle", "c_even", "c_odd"].contains(&&*frame.name).then(|| format!("{};", frame.name)),
    });
    known.collect()
}

/// Each chain has been seen, and hardly any other.
pub fn assert_announced(
    at_work: &Recording,
    expected: &BTreeSet<String>,
    chain_of: impl Fn(&Sample) -> String,
) {
    let seen: BTreeSet<_> = at_work.samples.iter().map(&chain_of).collect();
    let [unseen, other]: [Vec<_>; 2] =
        [expected.difference(&seen).collect(), seen.difference(expected).collect()];
    assert!(unseen.is_empty(), "never seen: {unseen:#?}, but {other:#?}");
    println!("also seen: {other:#?}");
    at_work.assert_share(0.995, |sample| sample.is_complete() && expected.contains(&chain_of(sample)));
    at_work.assert_share(0.999, |sample| {
        !sample.is_complete() || chain_of(sample).contains("[unknown") || expected.contains(&chain_of(sample))
    });
}

/// Before 3.4, Ruby's own backtraces name no classes.
fn without_classes(chain: &str) -> String {
    ["Größe#", "Größe.", "Object#", "Class#", "Range#", "Kernel#", "Middle."]
        .iter()
        .fold(chain.to_owned(), |rest, it| rest.replace(it, ""))
}

fn exact_chains(case: &Case, interpreter: &Interpreter, flags: &str) {
    let (command, language) = (interpreter.prepare(case, flags), interpreter.language);
    let turns = match (flags.contains("jit"), language) {
        // Its compiled loop takes one cycle a turn.
        (true, "php") => "5e9",
        (true, _) => "1e9",
        (false, _) => "1e8",
    };
    let arguments = match case.machine() {
        Machine::Host => format!("0.1 {turns}"),
        Machine::Guest(_) if flags.contains("jit=tracing") => "0.4 5e7".to_owned(),
        Machine::Guest(_) => format!("0.4 {}", if flags.contains("jit") { "1e7" } else { "1e6" }),
    };
    let (script, count) = match language {
        "ruby" => ("chain.rb", 18),
        "php" => ("chain.php", 8),
        "luajit" => ("chain.lua", 16),
        _ => ("chain.pl", 17),
    };
    case.record("", &format!("{command} {script} {arguments} >chains"));
    let is_old_ruby = language == "ruby" && (case.is_arm64() || interpreter.version(case).as_str() < "3.4");
    // Compiled code does not say where it is, so the function that loops has its first line there.
    let (looping, hides_lines) = (format!("in_{language} "), flags.contains("jit") && language != "luajit");
    let comparable = |chain: &str| {
        let chain = chain
            .split_once(&looping)
            .filter(|_| hides_lines)
            .map_or(chain.to_owned(), |(outer, _)| format!("{outer}{looping}"));
        if is_old_ruby { without_classes(&chain) } else { chain }
    };
    let expected: BTreeSet<_> = case.read("chains").lines().map(comparable).collect();

    let is_at_work = |chain: String| {
        ["c_even;", "c_odd;", &format!("in_{language} ")].iter().any(|it| chain.contains(it))
            && !chain.contains("announce")
    };
    let at_work = case.recording("out.otlp").only(|sample| is_at_work(known_frames(sample, language)));
    assert_eq!(expected.len(), count);
    assert_announced(&at_work, &expected, |sample| comparable(&known_frames(sample, language)));
    assert!(
        language != "ruby"
            || at_work.samples.iter().any(|it| it.has("Größe#callback") || it.has("Größe.within"))
    );
    if hides_lines {
        let first_line =
            case.read(script).lines().position(|line| line.contains(looping.trim())).unwrap() + 1;
        at_work
            .only(|sample| sample.frames.last().unwrap().name == "(compiled code)")
            .assert_share(1.0, |sample| {
                known_frames(sample, language).ends_with(&format!("{script}:{first_line};"))
            });
    }
    assert_eq!(at_work.samples.iter().any(|it| it.has("(compiled code)")), flags.contains("jit"));
}

fn offsets_match_the_headers(case: &Case, interpreter: &Interpreter) {
    let (language, includes) = (interpreter.language, interpreter.includes(case));
    let header = match language {
        "ruby" => format!("-include {}/rb_mjit_min_header*.h", includes.rsplit("-I").next().unwrap()),
        _ => String::new(),
    };
    let printed = case.shell(&format!(
        r#"cc -O2 -w {includes} {header} -o offsets "$FIXTURES/{language}/offsets.c"; ./offsets"#
    ));
    assert_eq!(profcol_runtime::offsets(language, &interpreter.version(case)), Some(printed));
}
