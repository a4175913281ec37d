//! The tables against binutils' reading of the same files.

use std::fs;
use std::process::Command;

use profcol_executable::{Contents, Executable};
use profcol_unwind::page::{Page, Target, find_rule};
use profcol_unwind::x86_64::{Cfa, Register, ReturnAddress, Rule, Saved};
use profcol_unwind::{Source, Table};

const LIBC: &str = "/lib/x86_64-linux-gnu/libc.so.6";
const NAMES: [&str; 16] = [
    "rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
    "r15",
];

fn compile(bytes: Vec<u8>) -> (Vec<Page>, Target) {
    let file = Executable::read(Contents::Memory(bytes)).unwrap();
    let mut pages = Vec::new();
    let table = Table::compile(&Source::read(&file, u64::MAX).unwrap(), usize::MAX).unwrap();
    let root = table.store(&mut pages, &mut Vec::new()).unwrap();
    (pages, root)
}

#[derive(Clone, Debug)]
struct Expected {
    start: u64,
    end: u64,
    signal: bool,
    columns: Vec<(String, String)>,
}

impl Expected {
    fn column(&self, name: &str) -> &str {
        self.columns.iter().find(|(column, _)| column == name).map_or("u", |(_, value)| value)
    }
}

fn readelf_rows(path: &str) -> Vec<Expected> {
    let output =
        Command::new("readelf").args(["--debug-dump=frames-interp,no-follow-links", path]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let hex = |text: &str| u64::from_str_radix(text, 16).unwrap();
    let mut commons = std::collections::HashMap::new();
    let mut all = Vec::new();
    for block in text.split("\n\n") {
        let mut lines = block.lines().filter(|line| !line.is_empty());
        let head: Vec<_> = lines.next().unwrap_or_default().split_whitespace().collect();
        let names: Vec<_> = lines.next().unwrap_or_default().split_whitespace().collect();
        let mut rows: Vec<_> = lines
            .map(|line| {
                // A register is printed as `r5 (rdi)`.
                let cells = line.split_whitespace().filter(|cell| !cell.starts_with('('));
                let columns: Vec<_> =
                    names.iter().zip(cells).map(|(n, c)| (n.to_string(), c.to_owned())).collect();
                Expected { start: hex(&columns[0].1), end: 0, signal: false, columns }
            })
            .collect();
        match head.get(3) {
            Some(&"CIE") => drop(commons.insert(head[0], (head[4].contains('S'), rows.pop()))),
            Some(&"FDE") => {
                let (signal, initial) = &commons[&head[4]["cie=".len()..]];
                let (start, end) = head[5]["pc=".len()..].split_once("..").unwrap();
                if rows.is_empty() {
                    rows.push(Expected { start: hex(start), ..initial.clone().unwrap() });
                }
                let ends: Vec<_> = rows.iter().skip(1).map(|row| row.start).chain([hex(end)]).collect();
                all.extend(rows.into_iter().zip(ends).map(|(row, end)| Expected {
                    end,
                    signal: *signal,
                    ..row
                }));
            }
            _ => {}
        }
    }
    all.retain(|row| row.start < row.end);
    all
}

fn agrees(rule: Rule, row: &Expected) -> bool {
    let number = |register| (0..16).find(|n| Register::new(*n) == Some(register)).unwrap() as usize;
    let saved = |saved, column| match (saved, row.column(column)) {
        (Saved::Unchanged, text) => text == "u" || text == "s",
        (Saved::AtCfa(offset), text) => text == format!("c{offset:+}"),
        (Saved::AtBp(_), text) => text == "exp",
        (Saved::Lost, text) => text.starts_with('r') || text == "exp",
    };
    match rule {
        Rule::Signal => row.signal,
        Rule::Outermost => row.column("ra") == "u",
        Rule::Unsupported => row.column("rsp") != "u",
        Rule::FramePointer | Rule::AfterClone => false,
        Rule::Call { cfa, return_address, bp, bx } => {
            let cfa = match cfa {
                Cfa::Offset { base, offset } => format!("{}{offset:+}", NAMES[number(base)]),
                Cfa::Loaded { .. } | Cfa::Plt { .. } => "exp".to_owned(),
            };
            let return_address = match return_address {
                ReturnAddress::AtCfa(offset) => format!("c{offset:+}"),
                ReturnAddress::In(register) => format!("r{}", number(register)),
            };
            row.column("CFA") == cfa
                && row.column("ra") == return_address
                && saved(bp, "rbp")
                && saved(bx, "rbx")
        }
    }
}

#[test]
fn every_row_of_libc_and_python_agrees_with_readelf() {
    for path in [LIBC, "/usr/bin/python3", "/lib64/ld-linux-x86-64.so.2"] {
        let (pages, root) = compile(fs::read(path).unwrap());
        let rows = readelf_rows(path);
        assert!(rows.len() > 1000, "{path}: readelf gave {} rows", rows.len());
        for row in &rows {
            for address in [row.start, row.end - 1] {
                let rule = find_rule(&pages, root, address).unwrap();
                assert!(agrees(rule, row), "{path} at {address:#x}: {rule:?} against {row:?}");
            }
        }
        println!("{path}: {} rows in {} pages", rows.len(), pages.len());
    }
}

#[test]
fn a_file_without_section_headers_has_the_same_rules() {
    let mut bytes = fs::read(LIBC).unwrap();
    let (pages, root) = compile(bytes.clone());
    bytes[0x28..0x30].fill(0);
    bytes[0x3c..0x40].fill(0);
    let (bare_pages, bare_root) = compile(bytes);
    for row in readelf_rows(LIBC) {
        assert_eq!(find_rule(&bare_pages, bare_root, row.start), find_rule(&pages, root, row.start));
    }
}

#[test]
fn damaged_call_frame_information_still_gives_rising_rows() {
    let original = fs::read("/lib64/ld-linux-x86-64.so.2").unwrap();
    let file = Executable::read(Contents::Memory(original.clone())).unwrap();
    let section = file.elf.section(".eh_frame").unwrap();
    let mut random = fastrand::Rng::with_seed(7);
    for round in 0..200 {
        let mut bytes = original.clone();
        for _ in 0..=round {
            bytes[(section.offset.0 + random.u64(..section.size)) as usize] = random.u8(..);
        }
        let damaged = Executable::read(Contents::Memory(bytes)).unwrap();
        let mut starts = Vec::new();
        Source::read(&damaged, u64::MAX).unwrap().for_each_row(|row| starts.push(row.start));
        assert!(starts[0] == 0 && starts.is_sorted_by(|a, b| a < b), "round {round}");
    }
}
