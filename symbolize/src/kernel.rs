//! Names from `/proc/kallsyms`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::bufread::DeflateDecoder;
use flate2::write::DeflateEncoder;
use foldhash::HashMap;
use profcol_executable::{KERNEL_IMAGE_NAME, KernelLayout};

const REREAD_INTERVAL: Duration = Duration::from_secs(60);
const NAMES_PER_BLOCK: usize = 128;

/// A module as kallsyms lists it.
#[derive(Default)]
struct Listed {
    /// The offset of each function, and of its name.
    symbols: Vec<(u32, u32)>,
    /// Each name ends with a line break. An empty one marks the end of the code.
    names: String,
}

/// kallsyms gives no sizes, so a function ends where the next symbol begins.
struct Module {
    starts: Vec<u32>,
    /// Their names, deflated. Plain, they would be a fifth of the agent's memory, and few are ever needed.
    blocks: Vec<Box<[u8]>>,
    /// By position in `starts`.
    used: HashMap<usize, Box<str>>,
}

#[derive(Default)]
pub(crate) struct KernelSymbols {
    modules: HashMap<String, Module>,
    read_at: Option<Instant>,
}

impl Listed {
    /// Of several names for one function, keeps the one with the fewest leading underscores.
    fn pack(mut self) -> io::Result<Module> {
        self.symbols.sort_unstable();
        let name =
            |(_, position): &(u32, u32)| self.names[*position as usize..].lines().next().unwrap_or_default();
        let rank = |name: &&str| (name.is_empty(), name.len() - name.trim_start_matches('_').len());
        let functions = || self.symbols.chunk_by(|a, b| a.0 == b.0);
        let mut names =
            functions().filter_map(|aliases| aliases.iter().rev().map(name).min_by_key(rank)).peekable();
        let (mut blocks, mut encoder) = (Vec::new(), DeflateEncoder::new(Vec::new(), Compression::new(2)));
        while names.peek().is_some() {
            encoder
                .write_all(names.by_ref().take(NAMES_PER_BLOCK).collect::<Vec<_>>().join("\n").as_bytes())?;
            blocks.push(encoder.reset(Vec::new())?.into());
        }
        Ok(Module {
            starts: functions().map(|aliases| aliases[0].0).collect(),
            blocks,
            used: HashMap::default(),
        })
    }
}

impl Module {
    fn name(&mut self, offset: u64) -> Option<&str> {
        let position = self.starts.partition_point(|start| u64::from(*start) <= offset).checked_sub(1)?;
        let unpack = || {
            let names = io::read_to_string(DeflateDecoder::new(&*self.blocks[position / NAMES_PER_BLOCK]));
            names.unwrap_or_default().split('\n').nth(position % NAMES_PER_BLOCK).unwrap_or_default().into()
        };
        Some(&**self.used.entry(position).or_insert_with(unpack)).filter(|name| !name.is_empty())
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
        self.modules.get_mut(module)?.name(offset)
    }
}

fn parse(mut text: impl BufRead, layout: &KernelLayout) -> HashMap<String, Module> {
    let mut modules: Vec<_> = layout.modules.iter().map(|_| Listed::default()).collect();
    let mut line = String::new();
    while text.read_line(&mut line).is_ok_and(|len| len > 0) {
        add_symbol(&line, layout, &mut modules);
        line.clear();
    }
    layout
        .modules
        .iter()
        .zip(modules)
        .filter_map(|(module, listed)| Some((module.name.clone(), listed.pack().ok()?)))
        .collect()
}

fn add_symbol(line: &str, layout: &KernelLayout, modules: &mut [Listed]) -> Option<()> {
    let mut fields = line.split_ascii_whitespace();
    let (address, kind, name) =
        (u64::from_str_radix(fields.next()?, 16).ok()?, fields.next()?, fields.next()?);
    // The padding before each function has a symbol too, and never runs.
    if !matches!(kind, "t" | "T" | "w" | "W") || name.starts_with("__pfx_") || name.starts_with("__cfi_") {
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
        let text = "1000 T _stext\n1000 T first\n10f0 t __cfi_second\n1100 t second\n1200 T _etext\n1300 D data\n5010 t xfs_read\t[xfs]\n";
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
