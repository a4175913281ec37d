//! Where the binary, the peers and the fixtures are. What is missing skips the test.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use crate::runner::Skip;
use crate::skip;

/// Only ends a test that hangs.
pub(crate) const TIMEOUT_SECONDS: u64 = 600;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is inside the workspace")
}

pub fn target() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Keeps downloads and peers from one run to the next.
pub fn cache() -> PathBuf {
    let path = target().join("integration");
    fs::create_dir_all(&path).expect("the target directory can be written");
    path
}

pub fn profcol() -> PathBuf {
    let path = target().join("release/profcol");
    if path.exists() { path } else { skip("run `cargo build --release` first") }
}

/// The files of Debian for arm64, which those guests have.
pub fn arm64_root() -> PathBuf {
    let path = cache().join("arm64-root");
    if path.exists() { path } else { skip("scripts/test --all unpacks Debian for arm64") }
}

pub fn profcol_for_arm64() -> PathBuf {
    let path = target().join("dist/arm64/profcol");
    if path.exists() { path } else { skip("run `scripts/static --arch arm64` first") }
}

pub fn program(name: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|directory| directory.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| skip(format!("{name} is not installed")))
}

/// The Python that has `requirements.txt` installed.
pub fn python() -> PathBuf {
    let path = cache().join("venv/bin/python");
    if path.exists() { path } else { skip("scripts/test makes the Python environment") }
}

/// The directory with `kube-apiserver`, `kubectl` and `etcd`.
pub fn kubernetes() -> PathBuf {
    let path = cache().join("kubernetes/bin");
    if path.join("kube-apiserver").exists() { path } else { skip("scripts/test installs Kubernetes") }
}

/// A public test file, which is kept beside the checkout.
pub fn shared_file(name: &str) -> PathBuf {
    let path = workspace().join("../shared").join(name);
    if !path.exists() {
        let reason = format!("../shared/{name} is missing");
        std::panic::resume_unwind(Box::new(Skip { reason, is_allowed_in_ci: true }));
    }
    path
}

/// Gives what the command printed, and fails the test if the command does.
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{:?}: {}\n{stdout}{stderr}", command.get_program(), output.status);
    stdout.into_owned()
}

pub fn go_collector() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    let mut go = Command::new("nice");
    go.arg(program("go"));
    BUILT.get_or_init(|| {
        let binary = cache().join("gocollector");
        go.current_dir(workspace().join("integration/gocollector")).env("CGO_ENABLED", "0");
        output_of(go.args(["build", "-buildvcs=false", "-ldflags=-s -w", "-o"]).arg(&binary));
        binary
    })
}

/// The path in the variable `name`, for a peer that has to be built or downloaded by hand.
pub fn from_environment(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| skip(format!("${name} is not set")))
}
