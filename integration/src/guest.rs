//! Runs a script on one of Debian's kernels, under QEMU.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use crate::case::PATIENCE_SECONDS;
use crate::skip;
use crate::tools::{self, output_of, program};

#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    pub version: &'static str,
    suite: &'static str,
}

impl Kernel {
    pub const OLDEST: Self = Self { version: "5.10", suite: "bullseye" };
    pub const USUAL: Self = Self { version: "6.1", suite: "bookworm" };
    pub const ALL: [Self; 3] = [Self::OLDEST, Self::USUAL, Self { version: "6.12", suite: "trixie" }];

    fn image(self) -> PathBuf {
        static DOWNLOADING: Mutex<()> = Mutex::new(());
        let _turn = DOWNLOADING.lock();
        let image = tools::cache().join(format!("vmlinuz-{}", self.version));
        if !image.exists() {
            let mut fetch = Command::new(tools::workspace().join("integration/fetch-kernel"));
            let output = fetch.arg(self.suite).arg(&image).output().expect("fetch-kernel is executable");
            if !output.status.success() {
                skip(format!("no Linux {}: {}", self.version, String::from_utf8_lossy(&output.stderr)));
            }
        }
        image
    }
}

/// The script's output and the files that it wrote leave through the second serial port.
const INIT: &str = r#"#!/busybox sh
/busybox mkdir -p /proc /sys /dev /tmp /bin /applets
/busybox --install -s /applets
/busybox ln -s /usr/bin/sh /bin/sh
export PATH=/usr/bin:/usr/sbin:/applets
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup /sys/fs/cgroup
cd "$(cat /directory)"
touch /began; sleep 1; uname -r >.release
sh /script >.output; echo $? >.status
stty -F /dev/ttyS1 raw
find . -type f -newer /began -exec tar -cz {} + >/dev/ttyS1
reboot -f
"#;

pub(crate) fn run(kernel: Kernel, directory: &Path, luggage: &[PathBuf], script: &str) -> String {
    let (qemu, busybox, image) = (program("qemu-system-x86_64"), program("busybox"), kernel.image());
    let stage = tempfile::tempdir().expect("a temporary directory");
    let mut paths = BTreeSet::new();
    for path in luggage.iter().map(PathBuf::as_path).chain([directory]) {
        gather(path, &mut paths);
    }
    let list: String = paths.iter().map(|path| format!(".{}\0", path.display())).collect();
    for (name, text) in
        [("init", INIT), ("script", script), ("directory", &directory.to_string_lossy()), ("list", &list)]
    {
        fs::write(stage.path().join(name), text).expect("the stage can be written");
    }
    fs::set_permissions(stage.path().join("init"), fs::Permissions::from_mode(0o755)).expect("init exists");
    fs::copy(busybox, stage.path().join("busybox")).expect("busybox can be read");
    let pack = r#"printf '%s\n' init script directory busybox | "$0" -o -H newc >initramfs &&
        (cd / && "$0" -o -0 -L -H newc --reproducible) <list >>initramfs"#;
    output_of(Command::new("sh").args(["-c", pack]).arg(program("cpio")).current_dir(stage.path()));

    let mut machine = Command::new("timeout");
    machine.current_dir(stage.path()).arg(PATIENCE_SECONDS).arg(qemu).arg("-kernel").arg(image);
    machine.args(
        "-accel tcg -cpu qemu64 -smp 2 -m 2048 -nodefaults -display none -no-reboot -initrd initramfs"
            .split(' '),
    );
    machine.args(["-serial", "file:console", "-serial", "file:results"]);
    machine
        .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check"]);
    let succeeds = |command: &mut Command| command.status().is_ok_and(|status| status.success());
    let mut unpack = Command::new("tar");
    unpack.arg("-xzmf").arg(stage.path().join("results")).current_dir(directory);
    let has_ended = succeeds(&mut machine) && succeeds(&mut unpack);

    let read = |path: PathBuf| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let (console, output) = (read(stage.path().join("console")), read(directory.join(".output")));
    assert!(has_ended && read(directory.join(".status")) == "0\n", "in the guest:\n{output}\n{console}");
    assert!(read(directory.join(".release")).starts_with(&format!("{}.", kernel.version)));
    output
}

/// Adds `path`, what it holds, the directories above it, and the libraries of every program among them.
fn gather(path: &Path, paths: &mut BTreeSet<PathBuf>) {
    let is_bulk = path.file_name().is_some_and(|name| name == "test" || name == "idlelib");
    if is_bulk || !path.exists() || !paths.insert(path.to_owned()) {
        return;
    }
    paths.extend(path.ancestors().map(Path::to_owned));
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        gather(&entry.path(), paths);
    }
    let mut magic = [0; 4];
    if File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"\x7fELF" {
        let listing = Command::new("ldd").arg(path).output().expect("ldd is installed").stdout;
        for library in String::from_utf8_lossy(&listing)
            .split_whitespace()
            .filter(|word| word.starts_with('/') && Path::new(word).exists())
        {
            // `dir/../lib` needs `dir` too, and sorts before the real `lib`.
            let real = Path::new(library)
                .parent()
                .filter(|_| library.contains("/../"))
                .and_then(|p| p.canonicalize().ok());
            let path =
                real.zip(Path::new(library).file_name()).map_or(library.into(), |(dir, name)| dir.join(name));
            paths.extend(path.ancestors().map(Path::to_owned));
        }
    }
}
