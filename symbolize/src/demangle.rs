use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

use crate::older_mangling::{rewritten, with_modules, without_requirements};

/// A short mangled name can stand for gigabytes of text.
const MAX_NAME_BYTES: usize = 16 << 10;
/// Boost nests its types deeper than the default allows.
const MAX_DEPTH: u32 = 320;

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_NAME_BYTES { Err(fmt::Error) } else { self.0.write_str(text) }
    }
}

pub(crate) fn is_mangled(name: &str) -> bool {
    name.starts_with("_Z") || name.starts_with("_R")
}

/// Leaves out Rust's hashes and C++'s parameter types, as pprof and perf do.
pub(crate) fn demangle(name: &str) -> Option<String> {
    if !is_mangled(name) {
        return None;
    }
    // Rust's older scheme is valid C++ too, and differs in ending with a hash.
    let is_rust = name.starts_with("_R") || name.contains("17h");
    match rustc_demangle::try_demangle(name) {
        Ok(rust) if is_rust => {
            let mut text = Bounded(String::new());
            write!(text, "{rust:#}").ok().map(|()| text.0)
        }
        _ => {
            // Compilers add such suffixes to the copies and the local versions of a function.
            let name = name.split('.').next()?;
            cpp(name).or_else(|| {
                let older = rewritten(name)?;
                cpp(&older).or_else(|| cpp(&without_requirements(&older)?)).map(|text| with_modules(&text))
            })
        }
    }
}

/// What is left over can only be of the parameters, unless it starts the arguments of a template.
fn cpp(name: &str) -> Option<String> {
    let (symbol, _) =
        Symbol::with_tail_and_options(name, &ParseOptions::default().recursion_limit(MAX_DEPTH))
            .ok()
            .filter(|(_, rest)| !rest.starts_with(b"I"))?;
    let (mut text, options) = (
        Bounded(String::new()),
        DemangleOptions::new().no_params().no_return_type().recursion_limit(MAX_DEPTH),
    );
    symbol.structured_demangle(&mut text, &options).ok().map(|()| text.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_can_be_nested_without_end() {
        for (level, depth, is_read) in [("1aI", 30, true), ("1aI", 5000, false), ("P", 5000, false)] {
            assert_eq!(
                demangle(&format!("_ZN1fI{}i{}EEv", level.repeat(depth), "E".repeat(depth))).is_some(),
                is_read
            );
        }
    }

    #[test]
    fn rust_and_cpp_names_are_demangled_and_others_left() {
        for (mangled, expected) in [
            ("_ZN4core3fmt5write17h0123456789abcdefE", Some("core::fmt::write")),
            ("_RNvCs1234_7mycrate3foo", Some("mycrate::foo")),
            ("_ZN4shop4CartIiE5totalEv", Some("shop::Cart<int>::total")),
            ("_ZN4shop5priceITkNS_3NumEiEEvT_", Some("shop::price<int>")),
            ("_Z5priceITk3NumSt6vectorIiES1_EvT_", Some("price<std::vector<int>, ...>")),
            (
                "_ZZN4shop5priceIiEEDaT_ENKUlTyS1_E_clIiEEDaS1_",
                Some("shop::price<int>(int)::{lambda(auto:1)#1}::operator()<int> const"),
            ),
            ("_ZN4shopW5store4leafEv", Some("shop::leaf@store")),
            ("_ZW3libW4partWP3own4leafv", Some("leaf@lib.part:own")),
            ("_ZN4shopL5inner3Ev.__uniq.12345", None),
            ("_ZN4shopL5innerEv.__uniq.12345", Some("shop::inner")),
            ("_ZNW2myW3mod1S1fEv", Some("S@my.mod::f")),
            ("_Z2c3IiEvT_QrqXcldtfp_4sizeEE", Some("c3<int>")),
            ("_Zebra", None),
            ("i", None),
        ] {
            assert_eq!(demangle(mangled).as_deref(), expected);
        }
    }
}
