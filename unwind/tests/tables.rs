//! The tables of real files, against the reading of binutils.

use std::fs;
use std::process::Command;

use profcol_abi::{End, Page, PageId, Pages};
use profcol_executable::{Contents, ElfAddress, Executable, Handle};
use profcol_unwind::tree::find_rule;
use profcol_unwind::x86_64::{Cfa, Register, ReturnAddress, Rule, Saved};
use profcol_unwind::{Source, Table};

const LIBC: &str = "/lib/x86_64-linux-gnu/libc.so.6";
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
const NAMES: [&str; 16] = [
    "rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
    "r15",
];

fn table_of(file: &Executable, pages: &mut impl Pages) -> Table {
    Table::new(&Source::read(file, u64::MAX).unwrap(), pages, &mut Vec::new()).unwrap()
}

fn compile(bytes: Vec<u8>) -> impl FnMut(u64) -> Result<Rule, End> {
    let (file, mut pages) = (Executable::read(Contents::Memory(bytes)).unwrap(), Vec::new());
    let mut table = table_of(&file, &mut pages);
    move |address| table.rule_at(ElfAddress(address), &file, &mut pages).map(Rule::from)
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
    for path in [LIBC, "/usr/bin/python3", LOADER] {
        let mut rule_at = compile(fs::read(path).unwrap());
        let rows = readelf_rows(path);
        assert!(rows.len() > 1000, "{path}: readelf gave {} rows", rows.len());
        for row in &rows {
            for address in [row.start, row.end - 1] {
                let rule = rule_at(address).unwrap();
                assert!(agrees(rule, row), "{path} at {address:#x}: {rule:?} against {row:?}");
            }
        }
    }
}

#[test]
fn a_file_without_section_headers_has_the_same_rules() {
    let mut bytes = fs::read(LIBC).unwrap();
    let mut rule_at = compile(bytes.clone());
    bytes[0x28..0x30].fill(0);
    bytes[0x3c..0x40].fill(0);
    let mut bare_rule_at = compile(bytes);
    for row in readelf_rows(LIBC) {
        assert_eq!(bare_rule_at(row.start), rule_at(row.start));
    }
}

#[test]
fn a_table_takes_pages_only_for_the_parts_that_are_asked_for() {
    let (file, mut pages) =
        (Executable::read(Contents::Memory(fs::read(LIBC).unwrap())).unwrap(), Vec::new());
    let mut table = table_of(&file, &mut pages);
    table.rule_at(ElfAddress(file.elf.exported("qsort").unwrap().value), &file, &mut pages).unwrap();
    assert!(pages.len() <= 4, "{}", pages.len());
    table.parts_to_complete(&pages).for_each(|part| table.complete(part, &file, &mut pages).unwrap());
    assert!(table.parts_to_complete(&pages).is_empty());
    let complete = pages.len();
    for row in readelf_rows(LIBC) {
        table.rule_at(ElfAddress(row.start), &file, &mut pages).unwrap();
    }
    assert!(complete > 50 && pages.len() == complete && table.pages().len() == complete);
}

#[test]
fn a_part_of_a_file_that_has_been_overwritten_gives_no_rule() {
    let copy = tempfile::NamedTempFile::new().unwrap();
    fs::copy(LIBC, &copy).unwrap();
    copy.as_file().set_modified(std::time::UNIX_EPOCH).unwrap();
    let file = Executable::read(Handle::new(copy.reopen().unwrap()).unwrap().into()).unwrap();
    let (mut pages, address) = (Vec::new(), file.elf.exported("qsort").unwrap().value);
    let mut table = table_of(&file, &mut pages);
    fs::copy("/usr/bin/python3", &copy).unwrap();
    assert_eq!(table.rule_at(ElfAddress(address), &file, &mut pages), Err(End::FileUnreadable));
    fs::copy(LIBC, &copy).unwrap();
    assert!(table.rule_at(ElfAddress(address), &file, &mut pages).is_ok());
}

struct Scarce(Vec<Page>, usize);

impl Pages for Scarce {
    fn get(&mut self, id: PageId) -> &Page {
        Pages::get(&mut self.0, id)
    }

    fn replace(&mut self, id: PageId, page: &Page) {
        self.0.replace(id, page);
    }

    fn room(&self) -> usize {
        self.1
    }

    fn add(&mut self, page: &Page) -> Option<PageId> {
        self.1 = self.1.checked_sub(1)?;
        self.0.add(page)
    }
}

#[test]
fn a_part_without_room_ends_walks_in_bpf_until_there_is_some() {
    let file = Executable::read(Contents::Memory(fs::read(LIBC).unwrap())).unwrap();
    let (mut pages, address) = (Scarce(Vec::new(), 100), file.elf.exported("qsort").unwrap().value);
    let mut table = table_of(&file, &mut pages);
    pages.1 = 0;
    assert_eq!(table.rule_at(ElfAddress(address), &file, &mut pages), Err(End::NoTableMemory));
    table.reopen_refused(&mut pages);
    assert_eq!((find_rule(&mut pages, table.root(), address), table.wanted()), (Err(End::NoTableMemory), 1));
    pages.1 = 1;
    table.reopen_refused(&mut pages);
    assert!(table.rule_at(ElfAddress(address), &file, &mut pages).is_ok() && table.wanted() == 0);
}

#[test]
fn a_part_that_cannot_be_compiled_is_tried_once_and_stops_no_other() {
    let mut bytes = fs::read(LIBC).unwrap();
    let file = Executable::read(Contents::Memory(bytes.clone())).unwrap();
    let (mut pages, section) = (Vec::new(), file.elf.section(".eh_frame").unwrap());
    let mut table = table_of(&file, &mut pages);
    bytes[(section.offset.0 + section.size / 2) as usize..][..500].fill(0xff);
    let damaged = Executable::read(Contents::Memory(bytes)).unwrap();
    table.parts_to_complete(&pages).for_each(|part| table.complete(part, &damaged, &mut pages).unwrap());
    let ends: std::collections::HashSet<_> =
        readelf_rows(LIBC).iter().map(|row| find_rule(&mut pages, table.root(), row.start).err()).collect();
    assert_eq!(ends, [None, Some(End::FileUnreadable)].into());
}

#[test]
fn a_function_has_a_bounded_number_of_rows() {
    let directory = tempfile::tempdir().unwrap();
    let rows = ".rept 20000\npush %rax; .cfi_adjust_cfa_offset 8; pop %rax; .cfi_adjust_cfa_offset -8\n.endr";
    fs::write(
        directory.path().join("rows.s"),
        format!(".globl _start\n_start: .cfi_startproc\n{rows}\nret; .cfi_endproc\n"),
    )
    .unwrap();
    let built = std::process::Command::new("cc")
        .args(["-nostdlib", "-static", "rows.s"])
        .current_dir(&directory)
        .status();
    assert!(built.unwrap().success());
    let bytes = fs::read(directory.path().join("a.out")).unwrap();
    let start = Executable::read(Contents::Memory(bytes.clone())).unwrap().elf.entry.0;
    let mut rule_at = compile(bytes);
    assert_eq!([rule_at(start + 30_000), rule_at(start + 39_000)], [Ok(Rule::LEAF), Ok(Rule::Unsupported)]);
}

#[test]
fn code_at_the_end_of_the_address_space_is_left_out() {
    let mut bytes = fs::read(LOADER).unwrap();
    let file = Executable::read(Contents::Memory(bytes.clone())).unwrap();
    let headers = u64::from_le_bytes(bytes[0x28..0x30].try_into().unwrap()) as usize;
    let text = file.elf.sections.iter().position(|section| section.name == ".text").unwrap();
    bytes[headers + 64 * text + 16..][..8].fill(0xff);
    assert_eq!(compile(bytes)(1), Ok(Rule::FramePointer));
}

#[test]
fn damaged_call_frame_information_still_gives_an_answer_everywhere() {
    let original = fs::read(LOADER).unwrap();
    let file = Executable::read(Contents::Memory(original.clone())).unwrap();
    let section = file.elf.section(".eh_frame").unwrap();
    let mut random = fastrand::Rng::with_seed(7);
    for round in 0..200 {
        let mut bytes = original.clone();
        for _ in 0..=round {
            bytes[(section.offset.0 + random.u64(..section.size)) as usize] = random.u8(..);
        }
        let mut rule_at = compile(bytes);
        for address in (0..original.len() as u64).step_by(997) {
            assert!(matches!(rule_at(address), Ok(_) | Err(End::FileUnreadable)), "round {round}");
        }
    }
}

#[test]
fn a_file_for_another_machine_gets_no_table() {
    let mut bytes = fs::read(LIBC).unwrap();
    bytes[18] = 243;
    let file = Executable::read(Contents::Memory(bytes)).unwrap();
    assert!(Source::read(&file, u64::MAX).err().unwrap().to_string().contains("another kind of processor"));
}
