//! Where the running kernel and its modules lie, so that kernel addresses can leave the host as offsets.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use crate::BuildIds;

pub const KERNEL_IMAGE_NAME: &str = "vmlinux";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelModule {
    pub name: String,
    pub start: u64,
    pub size: u64,
}

impl KernelModule {
    pub fn build_id(&self) -> Option<String> {
        let path = match self.name.as_str() {
            KERNEL_IMAGE_NAME => "/sys/kernel/notes".to_owned(),
            module => format!("/sys/module/{module}/notes/.note.gnu.build-id"),
        };
        let mut ids = BuildIds::default();
        ids.read_notes(&fs::read(path).ok()?, 4);
        ids.gnu
    }
}

/// The kernel image and the modules, sorted by address. Empty if the kernel hides its addresses.
#[derive(Clone, Debug, Default)]
pub struct KernelLayout {
    pub modules: Vec<KernelModule>,
}

impl KernelLayout {
    pub fn read() -> Self {
        let Some([start]) = addresses(["_stext"]) else { return Self::default() };
        // Finding the image's end would cost a read of all of kallsyms. No image is near this size.
        let image = KernelModule { name: KERNEL_IMAGE_NAME.to_owned(), start, size: 128 << 20 };
        Self { modules: vec![image] }.with_current_modules()
    }

    /// The functions that put a task to sleep.
    pub fn scheduler() -> Option<std::ops::Range<u64>> {
        addresses(["__sched_text_start", "__sched_text_end"]).map(|[start, end]| start..end)
    }

    pub fn with_current_modules(&self) -> Self {
        let Some(image) = self.modules.iter().find(|module| module.name == KERNEL_IMAGE_NAME) else {
            return Self::default();
        };
        let mut modules = parse_modules(&fs::read_to_string("/proc/modules").unwrap_or_default());
        modules.push(image.clone());
        modules.sort_by_key(|module| module.start);
        Self { modules }
    }

    pub fn module_at(&self, address: u64) -> Option<&KernelModule> {
        let module = self.modules[..self.modules.partition_point(|module| module.start <= address)].last()?;
        (address - module.start < module.size).then_some(module)
    }
}

/// Reads kallsyms up to the last of the `names`, which are in the order of their addresses.
fn addresses<const N: usize>(names: [&str; N]) -> Option<[u64; N]> {
    let mut lines = BufReader::new(File::open("/proc/kallsyms").ok()?).lines().map_while(Result::ok);
    let found = names.map(|name| {
        let line = lines.find(|line| line.rsplit(' ').next() == Some(name))?;
        u64::from_str_radix(line.split(' ').next()?, 16).ok().filter(|address| *address != 0)
    });
    found.iter().all(Option::is_some).then(|| found.map(Option::unwrap_or_default))
}

fn parse_modules(text: &str) -> Vec<KernelModule> {
    let parse = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let start =
            u64::from_str_radix(fields.get(5)?.strip_prefix("0x")?, 16).ok().filter(|start| *start != 0)?;
        Some(KernelModule { name: fields[0].to_owned(), start, size: fields[1].parse().ok()? })
    };
    text.lines().filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_are_found_by_address_and_hidden_ones_left_out() {
        let text = "xfs 4096 1 - Live 0xffffffffc0100000 (OE)\nhidden 4096 0 - Live 0x0000000000000000\n";
        let layout = KernelLayout { modules: parse_modules(text) };
        assert_eq!(layout.modules.len(), 1);
        assert_eq!(layout.module_at(0xffff_ffff_c010_0fff).unwrap().name, "xfs");
        assert_eq!(layout.module_at(0xffff_ffff_c010_1000), None);
    }
}
