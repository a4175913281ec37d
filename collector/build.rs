//! Builds the library that samples `malloc`, which the binary carries.

use std::path::PathBuf;

const SOURCES: &str = "../sdk/malloc";

fn main() {
    println!("cargo::rerun-if-changed={SOURCES}");
    let library = PathBuf::from(std::env::var("OUT_DIR").expect("cargo sets OUT_DIR")).join("sampler.so");
    // With no C library, its symbols have no versions, so one file serves every glibc and musl.
    let flags = "-O2 -Wall -Wextra -fPIC -shared -nostdlib -fno-builtin -fno-stack-protector -fexceptions \
                 -Wl,-z,now,--build-id,--no-as-needed";
    let mut compiler = std::process::Command::new(cc::Build::new().get_compiler().path());
    compiler
        .args(flags.split(' '))
        .args([&format!("{SOURCES}/sampler.c"), "-l:libdl.so.2", "-o"])
        .arg(library);
    if std::env::var("CARGO_CFG_TARGET_ARCH").as_deref() == Ok("aarch64") {
        // libgcc's would need glibc.
        compiler.arg("-mno-outline-atomics");
    }
    assert!(
        compiler.status().expect("a C compiler can be run").success(),
        "the sampler of malloc does not compile"
    );
}
