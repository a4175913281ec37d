//! The rules that are worked out from arm64's instructions, against those that the compiler wrote.

use profcol_abi::aarch64::{ARM_UNCHANGED, ArmKind, ArmRule};
use profcol_abi::{Rule, RuleKind};
use profcol_executable::{Contents, ElfAddress, Executable};
use profcol_unwind::aarch64::rule_by_following;
use profcol_unwind::{Source, Table};

const LIBC: &str = "/usr/aarch64-linux-gnu/lib/libc.so.6";

fn read(bytes: Vec<u8>) -> Executable {
    Executable::read(Contents::Memory(bytes)).unwrap()
}

fn compile(file: Executable) -> impl FnMut(u64) -> Rule {
    let mut pages = Vec::new();
    let mut table = Table::new(&Source::read(&file, u64::MAX).unwrap(), &mut pages, &mut Vec::new()).unwrap();
    move |address| {
        table.rule_at(ElfAddress(address), &file, &mut pages).unwrap_or(RuleKind::Unsupported.into())
    }
}

/// Fails unless nearly all of every `stride`th instruction have a rule, and the same frame as the compiler's.
fn compare(stride: usize, least_known: f64, mut rule_at: impl FnMut(u64) -> Rule) {
    let file = read(std::fs::read(LIBC).expect("scripts/test installs it"));
    let text = file.elf.section(".text").map(|it| it.address.0..it.address.0 + it.size).unwrap();
    let (mut stated, mut all, mut known, mut wrong) = (compile(file), 0, 0, Vec::new());
    for address in text.step_by(4 * stride) {
        let [theirs, ours]: [ArmRule; 2] = [stated(address), rule_at(address)].map(bytemuck::cast);
        all += usize::from(theirs.kind == ArmKind::Call as u8);
        if [theirs.kind, ours.kind] == [ArmKind::Call as u8; 2] {
            known += 1;
            // A register and its saved copy can both hold the value.
            let link = |rule: ArmRule| {
                (rule.link != ARM_UNCHANGED).then_some(rule.save_area + 8 * i32::from(rule.link))
            };
            let is_right = (theirs.base != ours.base || theirs.cfa_offset == ours.cfa_offset)
                && link(theirs).zip(link(ours)).is_none_or(|(theirs, ours)| theirs == ours);
            wrong.extend((!is_right).then_some(address));
        }
    }
    println!("of {all}, {known} have a rule and {} differ", wrong.len());
    assert!(
        known as f64 > least_known * all as f64 && wrong.len() * 1000 < known,
        "{:x?}",
        wrong.iter().step_by(wrong.len() / 40 + 1).collect::<Vec<_>>()
    );
}

#[test]
fn libc_without_its_unwind_data_has_the_same_frames() {
    let mut bytes = std::fs::read(LIBC).unwrap();
    let section = read(bytes.clone()).elf.section(".eh_frame").unwrap().clone();
    bytes[section.offset.0 as usize..][..section.size as usize].fill(0);
    compare(1, 0.95, compile(read(bytes)));
}

#[test]
fn the_way_to_the_return_gives_the_same_frames() {
    let bytes = std::fs::read(LIBC).unwrap();
    let read = |address, into: &mut [u8]| {
        bytes.get(address as usize..)?.get(..into.len()).map(|code| into.copy_from_slice(code))
    };
    compare(97, 0.8, |address| {
        rule_by_following(address, &read).map_or(RuleKind::Unsupported.into(), Rule::from)
    });
}

#[test]
fn any_instructions_come_to_an_end() {
    let (mut bytes, mut random) = (std::fs::read(LIBC).unwrap(), fastrand::Rng::with_seed(1));
    let file = read(bytes.clone());
    let [text, eh_frame] = [".text", ".eh_frame"].map(|name| file.elf.section(name).unwrap());
    bytes[eh_frame.offset.0 as usize..][..eh_frame.size as usize].fill(0);
    for _ in 0..text.size / 16 {
        bytes[(text.offset.0 + random.u64(..text.size)) as usize] = random.u8(..);
    }
    let noise = |_, into: &mut [u8]| Some(fastrand::Rng::with_seed(2)).map(|mut random| random.fill(into));
    assert!((0..500).filter_map(|start| rule_by_following(!0 - 4 * start - 3, &noise)).count() < 500);
    let mut rule_at = compile(read(bytes));
    assert!(
        (text.address.0..text.address.0 + text.size)
            .step_by(1024)
            .any(|address| rule_at(address).kind == ArmKind::Call as u8)
    );
}
