//! Debian's kernels, and the machines that QEMU gives them.

use std::path::PathBuf;
use std::process::Command;

use crate::{skip, tools};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    pub version: &'static str,
    suite: &'static str,
    flavour: &'static str,
}

impl Kernel {
    pub const OLDEST: Self = Self { version: "5.10", suite: "bullseye", flavour: "cloud-amd64" };
    pub const USUAL: Self = Self { version: "6.1", suite: "bookworm", flavour: "cloud-amd64" };
    pub const ALL: [Self; 3] =
        [Self::OLDEST, Self::USUAL, Self { version: "6.12", suite: "trixie", flavour: "cloud-amd64" }];
    pub const USUAL_ARM64: Self = Self { flavour: "cloud-arm64", ..Self::ALL[2] };
    pub const ARM64: [Self; 3] = [
        Self { flavour: "cloud-arm64", ..Self::OLDEST },
        Self::USUAL_ARM64,
        Self { flavour: "arm64-16k", ..Self::ALL[2] },
    ];

    pub fn is_arm64(self) -> bool {
        self.flavour.contains("arm64")
    }

    /// As in `6.1` and `6.12-arm64-16k`.
    pub fn name(self) -> String {
        format!("{}-{}", self.version, self.flavour).replace("-cloud", "").replace("-amd64", "")
    }

    pub(crate) fn image(self) -> PathBuf {
        let directory = tools::cache().join(format!("linux-{}", self.name()));
        if !directory.exists() {
            let mut unpack = Command::new(tools::workspace().join("scripts/unpack-debian"));
            unpack.args([self.suite, if self.is_arm64() { "arm64" } else { "amd64" }]).arg(&directory);
            unpack.args(["--alone", &format!("?reverse-depends(?exact-name(linux-image-{}))", self.flavour)]);
            let output = unpack.output().expect("unpack-debian is executable");
            if !output.status.success() {
                skip(format!("no Linux {}: {}", self.name(), String::from_utf8_lossy(&output.stderr)));
            }
        }
        let mut files = directory.join("boot").read_dir().into_iter().flatten().flatten();
        files
            .find(|file| file.file_name().as_encoded_bytes().starts_with(b"vmlinuz"))
            .expect("it has a kernel")
            .path()
    }

    /// QEMU with a console, and a second serial port on its standard streams. The boot arguments name the two.
    pub(crate) fn machine(self) -> (Command, &'static str) {
        let (program, arguments, ports) = match self.is_arm64() {
            false => ("qemu-system-x86_64", "-cpu qemu64 -serial stdio", "console=ttyS0 control=ttyS1"),
            // The standard algorithm for signatures would take most of the emulator's time.
            true => (
                "qemu-system-aarch64",
                "-M virt -cpu max,pauth-impdef=on,sve=off -chardev stdio,id=control -device pci-serial,chardev=control",
                "console=ttyAMA0 control=ttyS0",
            ),
        };
        let mut qemu = Command::new(tools::program(program));
        qemu.args(["-serial", "file:console"]).args(arguments.split(' '));
        (qemu, ports)
    }
}
