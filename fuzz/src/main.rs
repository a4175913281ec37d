//! Fuzzes the parser that `PARSER` names. Built without `cargo fuzz`, it runs that parser on its arguments.
#![cfg_attr(fuzzing, no_main)]

mod parsers;

use std::sync::LazyLock;

static PARSER: LazyLock<parsers::Parser> = LazyLock::new(|| {
    let name = std::env::var("PARSER").unwrap_or_default();
    parsers::ALL.into_iter().find(|(known, _)| *known == name).expect("PARSER names a parser").1
});

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| _ = PARSER(bytes));

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    for path in std::env::args().skip(1) {
        println!("{path}: {}", if PARSER(&std::fs::read(&path)?).is_some() { "accepted" } else { "refused" });
    }
    Ok(())
}
