//! Runs scripts on Debian's kernels, under QEMU. Each kernel boots once, and serves one test at a time.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tempfile::TempDir;

use crate::Kernel;
use crate::tools::{self, TIMEOUT_SECONDS, output_of, program};

/// Takes the name of a directory from the second serial port, and its files from the mailbox. After the script
/// it puts back what tests change of the whole machine.
const INIT: &str = r#"#!/busybox sh
/busybox mkdir -p /proc /sys /dev /tmp /bin /applets
/busybox --install -s /applets
/busybox ln -s /usr/bin/sh /bin/sh
export PATH=/applets
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup /sys/fs/cgroup
echo 1 >/sys/bus/pci/devices/0000:00:05.0/enable
settings=$(sysctl kernel.kptr_restrict kernel.perf_event_paranoid)
exec 3<>"/dev/$control"; stty raw -echo <&3; uname -r >&3
while read -r directory <&3; do
    /mailbox read | cpio -idu 2>/dev/null
    cd "$directory"; time=$(date +%s)
    # For a bare name Busybox would run its own shell, which prefers applets to the PATH.
    PATH=/usr/bin:/usr/sbin:/applets /applets/unshare -m /bin/sh .script >.output 3>&-
    echo $? >.status; kill -9 -1
    echo "$settings" >/settings; sysctl -qp /settings; date -s "@$time" >/dev/null
    echo 0 >/sys/devices/system/cpu/cpu1/online
    find . -type f | cpio -o -H newc | /mailbox write
    cd /; rm -rf "$directory"; echo done >&3
done
"#;

/// Its arguments are cpio, the mailbox's source, a compiler, Busybox, and for arm64 the files of a whole system.
const PACK: &str = r#""$2" -O2 -static -o mailbox "$1"; cp "$3" busybox
printf '%s\n' init busybox mailbox | "$0" -o -H newc >initramfs
if [ -n "${4:-}" ]; then
    ln -s usr/lib lib; echo lib | "$0" -o -H newc >>initramfs
    (cd "$4"; find etc usr ! -name '*.[ah]' ! -path 'usr/lib/gcc/*' | "$0" -o -H newc) >>initramfs
fi"#;

/// The guest's clock counts instructions, so the load on the host changes nothing that a test can see. Its second
/// CPU is offline until a test needs it.
const MACHINE: &str = "-accel tcg -icount shift=2 -smp 2 -m 3072 -nodefaults -display none -no-reboot
    -initrd initramfs
    -object memory-backend-file,id=mailbox,mem-path=shared,size=1G,share=on -device ivshmem-plain,memdev=mailbox,addr=5";
const BOOT_ARGUMENTS: &str = "quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check maxcpus=1";

static GUESTS: [Mutex<Option<Guest>>; Kernel::ALL.len() + Kernel::ARM64.len()] =
    [const { Mutex::new(None) }; _];

struct Guest {
    qemu: Child,
    replies: Receiver<String>,
    stage: TempDir,
    /// The files of this machine that it has.
    sent: BTreeSet<PathBuf>,
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.qemu.kill().and_then(|()| self.qemu.wait());
    }
}

impl Guest {
    fn boot(kernel: Kernel) -> Self {
        let ((mut qemu, ports), image) = (kernel.machine(), kernel.image());
        let stage = tempfile::tempdir().expect("a temporary directory");
        fs::write(stage.path().join("init"), INIT).expect("the stage can be written");
        fs::set_permissions(stage.path().join("init"), fs::Permissions::from_mode(0o755))
            .expect("init exists");
        let (mut pack, mailbox) =
            (Command::new("sh"), tools::workspace().join("integration/fixtures/mailbox.c"));
        pack.args(["-ec", PACK]).args([program("cpio"), mailbox]).current_dir(&stage);
        match kernel.is_arm64() {
            true => pack.args([
                program("aarch64-linux-gnu-gcc"),
                tools::arm64_root().join("usr/bin/busybox"),
                tools::arm64_root(),
            ]),
            false => pack.args([program("cc"), program("busybox")]),
        };
        output_of(&mut pack);

        let arguments = format!("{BOOT_ARGUMENTS} {ports}");
        qemu.args(MACHINE.split_whitespace()).args(["-append", &arguments, "-kernel"]).arg(image);
        let mut qemu = qemu
            .current_dir(&stage)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("QEMU starts");
        let (lines, (sender, replies)) =
            (BufReader::new(qemu.stdout.take().expect("it is piped")).lines(), channel());
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let guest = Self { qemu, replies, stage, sent: BTreeSet::new() };
        assert!(guest.reply().starts_with(&format!("{}.", kernel.version)));
        fs::remove_file(guest.stage.path().join("initramfs")).expect("QEMU has read it");
        guest
    }

    fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.stage.path().join("console")).unwrap_or_default()).into_owned()
    }

    fn reply(&self) -> String {
        let reply = self.replies.recv_timeout(Duration::from_secs(TIMEOUT_SECONDS));
        reply.unwrap_or_else(|_| panic!("the guest does not answer:\n{}", self.console()))
    }

    /// Brings the directory into the guest, runs its `.script`, and brings it back.
    fn run(&mut self, directory: &Path, needed: &[PathBuf]) {
        let mut paths = self.sent.clone();
        needed.iter().map(PathBuf::as_path).chain([directory]).for_each(|path| gather(path, &mut paths));
        let list: String =
            paths.difference(&self.sent).map(|path| format!(".{}\0", path.display())).collect();
        paths.retain(|path| !path.starts_with(directory));
        self.sent = paths;

        let (archive, shared) = (self.stage.path().join("archive"), self.stage.path().join("shared"));
        fs::write(self.stage.path().join("list"), list).expect("the stage can be written");
        let pack = r#"(cd / && "$0" -o -0 -L -H newc --reproducible) <list >archive"#;
        output_of(Command::new("sh").args(["-c", pack]).arg(program("cpio")).current_dir(&self.stage));
        let mut exchange = || {
            let (mailbox, mut bytes) =
                (File::options().read(true).write(true).open(&shared)?, fs::read(&archive)?);
            let mut length = (bytes.len() as u64).to_le_bytes();
            mailbox.write_all_at(&length, 0)?;
            mailbox.write_all_at(&bytes, 8)?;
            writeln!(self.qemu.stdin.as_mut().expect("it is piped"), "{}", directory.display())?;
            assert_eq!(self.reply(), "done");
            mailbox.read_exact_at(&mut length, 0)?;
            bytes.resize(u64::from_le_bytes(length) as usize, 0);
            mailbox.read_exact_at(&mut bytes, 8)?;
            fs::write(&archive, bytes)
        };
        exchange().expect("the guest can be reached");
        output_of(Command::new(program("cpio")).args(["-idu", "-F"]).arg(&archive).current_dir(directory));
    }
}

/// `needed` are files of this machine, beside those in the test's directory.
pub(crate) fn run(kernel: Kernel, directory: &Path, needed: &[PathBuf], script: &str) -> String {
    fs::write(directory.join(".script"), script).expect("the test's directory can be written");
    let position =
        Kernel::ALL.iter().chain(&Kernel::ARM64).position(|known| *known == kernel).expect("it is listed");
    let mut slot = GUESTS[position].lock().unwrap_or_else(PoisonError::into_inner);
    // A guest that fails to answer is dropped, and the next test boots another.
    let mut guest = slot.take().unwrap_or_else(|| Guest::boot(kernel));
    guest.run(directory, needed);
    let read =
        |name| String::from_utf8_lossy(&fs::read(directory.join(name)).unwrap_or_default()).into_owned();
    let (console, output) = (slot.insert(guest).console(), read(".output"));
    assert!(read(".status") == "0\n", "in the guest:\n{output}\n{console}");
    output
}

pub(crate) fn stop_all() {
    GUESTS.iter().for_each(|slot| *slot.lock().unwrap_or_else(PoisonError::into_inner) = None);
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
