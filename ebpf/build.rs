//! Generates the C headers, and compiles the programs for BPF and the walker for user space.

use std::path::{Path, PathBuf};
use std::process::{Command, exit};
use std::{env, fs};

const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];
const ABI: &str = "../abi/src";
const RUNTIMES: &str = "../runtime/src";

fn main() {
    for source in ["bpf", ABI, RUNTIMES] {
        println!("cargo::rerun-if-changed={source}");
    }
    println!("cargo::rerun-if-env-changed=CLANG");
    let out = PathBuf::from(env::var("OUT_DIR").expect("cargo sets OUT_DIR"));
    let runtimes = listed_runtimes();
    write_abi(&runtimes, &out);
    for architecture in ARCHITECTURES {
        let own = out.join(architecture);
        fs::create_dir_all(&own).expect("the output directory can be written");
        for dispatch in
            [["chain", "chain", "0"], ["anchor", "anchor", "0"], ["step", "stepper", "END_NO_RULE"]]
        {
            write_dispatch(&runtimes, architecture, dispatch, &own);
        }
        let flags = [
            format!("-DARCH_{architecture}"),
            "-Ibpf".to_owned(),
            format!("-I{RUNTIMES}"),
            format!("-I{}", out.display()),
            format!("-I{}", own.display()),
            "-fno-strict-aliasing".to_owned(),
        ];
        if env::var("CARGO_CFG_TARGET_ARCH").as_deref() == Ok(architecture) {
            // Events have an object of their own, so that whoever uses none does not pay for linking them.
            let objects = [
                ("bpf/profiler.c", "preallocating.o", "0"),
                ("bpf/profiler.c", "growing.o", "MAP_NO_PREALLOCATION"),
                ("bpf/events.c", "events.o", "0"),
            ];
            std::thread::scope(|scope| {
                for (source, object, hash_flags) in objects {
                    let (object, flags) = (out.join(object), &flags);
                    scope.spawn(move || {
                        compile(source, &object, hash_flags, flags);
                        if env::var("PROFILE").as_deref() == Ok("release") {
                            hide_source_lines(&object);
                        }
                    });
                }
            });
        }
        // A panic in a callback unwinds through the walker.
        cc::Build::new()
            .file("bpf/host.c")
            .define("ENTRY", &*format!("profcol_walk_{architecture}"))
            .flags(&flags)
            .flags(["-fexceptions", "-Wno-unknown-pragmas"])
            .opt_level(2)
            .out_dir(own)
            .compile(&format!("walker_{architecture}"));
    }
}

/// The folders that `runtimes!` lists, in order.
fn listed_runtimes() -> Vec<String> {
    let text = fs::read_to_string(format!("{RUNTIMES}/lib.rs")).expect("the runtime crate is there");
    let list = text
        .split_once("\nruntimes! {")
        .and_then(|(_, rest)| rest.split_once('}'))
        .expect("it has the list")
        .0;
    let lines = list.lines().map(str::trim).filter(|line| line.ends_with(',') && !line.starts_with("//"));
    let is_wanted =
        |line: &&str| !line.starts_with("#[cfg") || env::var_os("CARGO_FEATURE_TESTING").is_some();
    lines
        .filter(is_wanted)
        .filter_map(|line| Some(line.trim_end_matches(',').rsplit(' ').next()?.to_owned()))
        .collect()
}

fn snake_case(name: &str) -> String {
    let with_gap = |(at, letter): (usize, char)| match letter.is_ascii_uppercase() && at > 0 {
        true => format!("_{letter}"),
        false => letter.to_string(),
    };
    name.char_indices().map(with_gap).collect::<String>().to_lowercase()
}

fn write_abi(runtimes: &[String], out: &Path) {
    let own = fs::read_dir(ABI).expect("the abi crate is there").flatten().map(|entry| entry.path());
    let of_runtimes = runtimes.iter().map(|name| Path::new(RUNTIMES).join(name).join("abi.rs"));
    let mut sources: Vec<_> =
        own.chain(of_runtimes).filter(|path| path.exists() && !path.ends_with("lib.rs")).collect();
    sources.sort();

    let mut config = cbindgen::Config::default();
    (config.language, config.style) = (cbindgen::Language::C, cbindgen::Style::Tag);
    (config.no_includes, config.documentation, config.pragma_once) = (true, false, true);
    config.enumeration.rename_variants = cbindgen::RenameRule::QualifiedScreamingSnakeCase;
    config.layout.aligned_n = Some("ALIGNED".to_owned());
    let numbers =
        [8, 16, 32, 64].map(|bits| format!("#define uint{bits}_t u{bits}\n#define int{bits}_t s{bits}\n"));
    config.after_includes = Some(numbers.concat() + "#define ALIGNED(n) __attribute__((aligned(n)))");
    // cbindgen writes only what functions use, unless it is given the names.
    for text in sources.iter().map(|path| fs::read_to_string(path).expect("a source can be read")) {
        for item in text.split("#[repr(").skip(1) {
            let mut words = item.split_whitespace().skip_while(|word| !["struct", "enum"].contains(word));
            let (Some(kind), Some(name)) = (words.next(), words.next()) else { continue };
            config.export.include.push(name.to_owned());
            config.export.rename.extend((kind == "struct").then(|| (name.to_owned(), snake_case(name))));
        }
    }
    let builder =
        sources.iter().fold(cbindgen::Builder::new().with_config(config), |all, path| all.with_src(path));
    builder.generate().expect("the shared types can be written in C").write_to_file(out.join("abi.h"));
}

/// Writes `KINDs.h`, whose `call_KIND` calls `NAME_FILE` of each runtime that has a `FILE.h`. One for the
/// architecture, in a folder of its name, comes first.
fn write_dispatch(runtimes: &[String], architecture: &str, [file, kind, otherwise]: [&str; 3], out: &Path) {
    let (mut includes, mut calls) = (String::new(), String::new());
    for (id, name) in runtimes.iter().enumerate() {
        let headers = [format!("{name}/{architecture}/{file}.h"), format!("{name}/{file}.h")];
        if let Some(header) = headers.iter().find(|header| Path::new(RUNTIMES).join(header).exists()) {
            includes += &format!("#include <{header}>\n");
            calls += &format!("    if (runtime == {id})\n        return {name}_{file}(slot);\n");
        }
    }
    let text = format!(
        "#pragma once\n{includes}INLINE int call_{kind}(u32 slot, u32 runtime) {{\n{calls}    (void)slot, (void)runtime;\n    return {otherwise};\n}}\n"
    );
    fs::write(out.join(format!("{kind}s.h")), text).expect("the output directory can be written");
}

fn compile(source: &str, object: &Path, hash_flags: &str, flags: &[String]) {
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".to_owned());
    let status = Command::new(&clang)
        .args(["-target", "bpfel", "-mcpu=v2", "-O2", "-g", "-Wall", "-Wextra", "-fdebug-compilation-dir=."])
        .args(flags)
        .args([&format!("-DHASH_MAP_FLAGS={hash_flags}"), "-c", source, "-o"])
        .arg(object)
        .status();
    match status {
        Ok(status) if status.success() => return,
        Ok(status) => eprintln!("{clang} could not compile the BPF programs: {status}"),
        Err(error) => {
            eprintln!("cannot run {clang}: {error}. Install clang 12 or later, or name it in $CLANG.")
        }
    }
    exit(1);
}

/// aya copies all lines for each function, which takes 17 MiB. Only the verifier's messages show them, so a debug
/// build is the one with which to read those.
fn hide_source_lines(path: &Path) {
    use object::{Object, ObjectSection};
    const LINE_INFO_LEN: usize = 20;
    let mut bytes = fs::read(path).expect("clang has written the object");
    let file = object::File::parse(&*bytes).expect("the object is an ELF file");
    let (header, _) = file.section_by_name(".BTF.ext").and_then(|it| it.file_range()).expect("it has BTF");
    bytes[header as usize + LINE_INFO_LEN..][..4].fill(0);
    fs::write(path, bytes).expect("the output directory can be written");
}
