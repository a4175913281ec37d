//! Names from `/proc/kallsyms`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use profcol_executable::{KERNEL_IMAGE_NAME, KernelLayout};

const REREAD_INTERVAL: Duration = Duration::from_secs(60);

/// kallsyms gives no sizes, so a function ends where the next symbol begins.
#[derive(Default)]
struct Module {
    /// The offset of each function, and of its name.
    symbols: Vec<(u32, u32)>,
    /// Each name ends with a line break. An empty one marks the end of the code.
    names: String,
}

#[derive(Default)]
pub(crate) struct KernelSymbols {
    modules: HashMap<String, Module>,
    read_at: Option<Instant>,
}

impl Module {
    fn name(&self, position: u32) -> &str {
        self.names[position as usize..].lines().next().unwrap_or_default()
    }
}

impl KernelSymbols {
    pub fn load(&mut self, module: &str) {
        if !self.modules.contains_key(module)
            && self.read_at.is_none_or(|time| time.elapsed() > REREAD_INTERVAL)
        {
            self.read_at = Some(Instant::now());
            if let Ok(file) = File::open("/proc/kallsyms") {
                self.modules = parse(BufReader::new(file), &KernelLayout::read());
            }
        }
    }

    pub fn name(&mut self, module: &str, offset: u64) -> Option<&str> {
        self.load(module);
        let module = self.modules.get(module)?;
        let before =
            &module.symbols[..module.symbols.partition_point(|(start, _)| u64::from(*start) <= offset)];
        let start = before.last()?.0;
        let aliases =
            before.iter().rev().take_while(|(other, _)| *other == start).map(|(_, name)| module.name(*name));
        let name =
            aliases.min_by_key(|name| (name.is_empty(), name.len() - name.trim_start_matches('_').len()))?;
        Some(name).filter(|name| !name.is_empty())
    }
}

fn parse(mut text: impl BufRead, layout: &KernelLayout) -> HashMap<String, Module> {
    let mut modules: Vec<_> = layout.modules.iter().map(|_| Module::default()).collect();
    let mut line = String::new();
    while text.read_line(&mut line).is_ok_and(|len| len > 0) {
        add_symbol(&line, layout, &mut modules);
        line.clear();
    }
    for module in &mut modules {
        module.symbols.sort_unstable();
        module.symbols.shrink_to_fit();
        module.names.shrink_to_fit();
    }
    layout.modules.iter().map(|module| module.name.clone()).zip(modules).collect()
}

fn add_symbol(line: &str, layout: &KernelLayout, modules: &mut [Module]) -> Option<()> {
    let mut fields = line.split_ascii_whitespace();
    let (address, kind, name) =
        (u64::from_str_radix(fields.next()?, 16).ok()?, fields.next()?, fields.next()?);
    // The padding before each function has a symbol too, and never runs.
    if !matches!(kind, "t" | "T" | "w" | "W") || name.starts_with("__pfx_") {
        return None;
    }
    let owner = fields.next().map_or(KERNEL_IMAGE_NAME, |owner| owner.trim_matches(['[', ']']));
    let position = layout.modules.partition_point(|module| module.start <= address).checked_sub(1)?;
    let placed = Some(&layout.modules[position]).filter(|module| module.name == owner)?;
    let module = &mut modules[position];
    module.symbols.push(((address - placed.start).try_into().ok()?, module.names.len().try_into().ok()?));
    module.names.extend([if matches!(name, "_etext" | "_einittext") { "" } else { name }, "\n"]);
    Some(())
}

#[cfg(test)]
mod tests {
    use profcol_executable::KernelModule;

    use super::*;

    #[test]
    fn a_function_reaches_to_the_next_symbol_and_not_past_the_text() {
        let module = |name: &str, start| KernelModule { name: name.into(), start, size: 0x1000 };
        let layout = KernelLayout { modules: vec![module("vmlinux", 0x1000), module("xfs", 0x5000)] };
        let text = "1000 T _stext\n1000 T first\n1100 t second\n1200 T _etext\n1300 D data\n5010 t xfs_read\t[xfs]\n";
        let mut symbols =
            KernelSymbols { modules: parse(text.as_bytes(), &layout), read_at: Some(Instant::now()) };
        for (module, offset, expected) in [
            ("vmlinux", 0xff, Some("first")),
            ("vmlinux", 0x100, Some("second")),
            ("vmlinux", 0x310, None),
            ("xfs", 0x8, None),
            ("xfs", 0x20, Some("xfs_read")),
        ] {
            assert_eq!(symbols.name(module, offset), expected);
        }
    }
}
