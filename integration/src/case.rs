//! One test's directory, and the sandbox in which it runs things.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::tools::{self, TIMEOUT_SECONDS, output_of, program};
use crate::{Kernel, Recording, guest};

/// For every script. `await` repeats a command until it succeeds. `fails` is a `!` that `set -e` heeds.
/// `start NAME COMMAND` runs a collector on `NAME.yaml` until `stop NAME`, and `post FILE` sends it profiles.
const PRELUDE: &str = r#"set -eu
fails() {
    if "$@"; then echo "this should have failed: $*" >&2; exit 1; fi
}
start() {
    name=$1; shift; : >"$name.log"
    "$@" --config "$name.yaml" 2>"$name.log" &
    eval "$name=$!"
    until grep -q 'Everything is ready' "$name.log"; do
        if ! kill -0 $! 2>/dev/null; then cat "$name.log"; exit 1; fi
        sleep 0.02
    done
}
stop() {
    for name; do eval "kill \$$name; wait \$$name"; done
}
post() {
    file=$1; shift
    curl -sSf -o /dev/null -H 'Content-Type: application/x-protobuf' --data-binary "@$file" "$@" \
        http://localhost:4318/v1development/profiles
}
await() {
    tries=0
    until "$@" >/dev/null 2>&1; do
        tries=$((tries + 1))
        if [ $tries -gt 1200 ]; then echo "gave up waiting for: $*"; tail -n 20 ./*.log; exit 1; fi
        sleep 0.1
    done
}
"#;

#[derive(Clone, Copy, Debug)]
pub enum Machine {
    /// New PID, mount and network namespaces on this kernel.
    Host,
    Guest(Kernel),
}

fn namespaces() -> Command {
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", &TIMEOUT_SECONDS.to_string()]).arg(program("unshare"));
    command.args(["--pid", "--kill-child", "--mount-proc", "--net"]);
    command
}

/// Asks about the machine alone, so that a fault of profcol's cannot send the tests to a guest.
static HOST_ALLOWS_BPF: LazyLock<bool> = LazyLock::new(|| {
    let mut probe = Command::new("unshare");
    probe.args(["--pid", "--fork", "--mount-proc", "--net", "bpftool", "prog", "show"]);
    Path::new("/sys/kernel/btf/vmlinux").exists()
        && probe.output().is_ok_and(|output| output.status.success())
});

pub struct Case {
    directory: TempDir,
    machine: Option<Machine>,
    needed_files: RefCell<Vec<PathBuf>>,
}

impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking()
            && self.directory.path().read_dir().is_ok_and(|mut it| it.next().is_some())
        {
            eprintln!("The test's files stay in {}", self.directory.path().display());
            self.directory.disable_cleanup(true);
        }
    }
}

impl Case {
    pub(crate) fn new(machine: Option<Machine>) -> Self {
        let directory =
            tempfile::Builder::new().prefix("profcol-test-").tempdir().expect("a temporary directory");
        Self { directory, machine, needed_files: RefCell::default() }
    }

    pub fn machine(&self) -> Machine {
        self.machine.unwrap_or(if *HOST_ALLOWS_BPF { Machine::Host } else { Machine::Guest(Kernel::USUAL) })
    }

    pub fn is_arm64(&self) -> bool {
        matches!(self.machine, Some(Machine::Guest(kernel)) if kernel.is_arm64())
    }

    fn profcol(&self) -> PathBuf {
        if self.is_arm64() { tools::profcol_for_arm64() } else { tools::profcol() }
    }

    /// A rate that the machine can keep up: a guest's processor is emulated.
    pub fn frequency(&self) -> u32 {
        if matches!(self.machine(), Machine::Host) { 997 } else { 199 }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).expect("the test's directory can be written");
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&self.bytes(name)).into_owned()
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn recording(&self, name: &str) -> Recording {
        Recording::from_requests([&self.bytes(name)[..]])
    }

    /// Makes a file or directory of this machine, and the libraries that it needs, exist in the sandbox.
    /// An arm64 guest has a system of its own.
    pub fn take_along(&self, path: impl Into<PathBuf>) -> String {
        let path = path.into();
        if !self.is_arm64() || path.starts_with(tools::target()) || path.starts_with(tools::workspace()) {
            self.needed_files.borrow_mut().push(path.clone());
        }
        path.display().to_string()
    }

    pub fn take_python_along(&self, python: impl AsRef<Path>) {
        let ask = ["-c", "import sysconfig; print(sysconfig.get_path('stdlib'))"];
        self.take_along(output_of(Command::new(python.as_ref()).args(ask)).trim());
        self.take_along(python.as_ref());
    }

    fn script(&self, text: &str) -> String {
        let [bin, fixtures, directory] = [
            self.profcol().with_file_name(""),
            tools::workspace().join("integration/fixtures"),
            self.path(""),
        ]
        .map(|path| format!("'{}'", path.display().to_string().replace('\'', r"'\''")));
        format!(
            "{PRELUDE}unset DEBUGINFOD_URLS\nPATH={bin}:$PATH FIXTURES={fixtures}\ncd {directory}\n{text}\n"
        )
    }

    /// Runs a script in the test's directory, outside any sandbox, and gives its stdout. It must not profile.
    pub fn shell(&self, script: &str) -> String {
        // Compilers must not starve the profiler of a test that runs beside them.
        let timeout = TIMEOUT_SECONDS.to_string();
        let mut shell = Command::new("nice");
        let compilers = if self.is_arm64() {
            shell.env("ARM64_ROOT", tools::arm64_root()).env("GOARCH", "arm64").env("CC", "cc");
            "PATH=$FIXTURES/../arm64:$PATH\n"
        } else {
            ""
        };
        output_of(shell.args([
            "timeout",
            &timeout,
            "sh",
            "-c",
            &self.script(&format!("{compilers}{script}")),
        ]))
    }

    /// Builds the Go module at `fixture` into the test's directory, under the module's name.
    pub fn build_go(&self, fixture: &str, environment: &str, flags: &str) {
        program("go");
        self.shell(&format!(
            r#"here=$PWD; cd "$FIXTURES/{fixture}"; {environment} go build -buildvcs=false {flags} -o "$here""#
        ));
    }

    fn with_loopback(&self, script: &str) -> String {
        program("busybox");
        format!(
            "exec 2>&1\nunset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY\nbusybox ip link set lo up\n{}",
            self.script(script)
        )
    }

    /// Runs a script on this kernel, with ports and processes of its own. Gives all that it printed.
    pub fn isolated(&self, script: &str) -> String {
        output_of(namespaces().args(["sh", "-c", &self.with_loopback(script)]))
    }

    /// Like [`Self::sandbox`], on one CPU. A profiler that is started through `$LEAD` has it whenever it has work,
    /// so the workload waits for it however busy the machine is. `$FOLLOW` starts a profiler's own child.
    pub fn in_lockstep(&self, script: &str) -> String {
        self.sandbox(&format!(
            "set -- $(cat /proc/self/stat); taskset -cp ${{39}} $$ >/dev/null
            LEAD='nice -n -20' FOLLOW='nice -n 20'
            {script}"
        ))
    }

    /// Records a command in lockstep into `out.otlp`, and gives what profcol printed.
    pub fn record(&self, flags: &str, command: &str) -> String {
        self.in_lockstep(&format!(
            "$LEAD profcol record --frequency $HZ {flags} -o out.otlp -- $FOLLOW {command}"
        ))
    }

    /// Runs a script in the test's directory, in the sandbox, with `$HZ` set. Gives all that it printed.
    pub fn sandbox(&self, script: &str) -> String {
        let script = format!("HZ={}\n{script}", self.frequency());
        match self.machine() {
            Machine::Host => self.isolated(&script),
            Machine::Guest(kernel) => {
                self.take_along(self.profcol());
                // Busybox has no unwind data, and an emulated processor takes seconds to work it out.
                for tool in [
                    "sh", "cat", "chroot", "cp", "date", "grep", "mkdir", "nice", "rm", "seq", "sleep",
                    "taskset",
                ] {
                    self.take_along(program(tool));
                }
                guest::run(
                    kernel,
                    self.directory.path(),
                    &self.needed_files.borrow(),
                    &self.with_loopback(&script),
                )
            }
        }
    }
}
