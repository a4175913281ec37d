use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, Symbol};

/// A short mangled name can stand for gigabytes of text.
const MAX_NAME_BYTES: usize = 16 << 10;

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
    let mut text = Bounded(String::new());
    // Rust's older scheme is valid C++ too, and differs in ending with a hash.
    let is_rust = name.starts_with("_R") || name.contains("17h");
    match rustc_demangle::try_demangle(name) {
        Ok(rust) if is_rust => write!(text, "{rust:#}").ok()?,
        _ => {
            let options = DemangleOptions::new().no_params().no_return_type();
            Symbol::new(name).ok()?.structured_demangle(&mut text, &options).ok()?;
        }
    }
    Some(text.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_and_cpp_names_are_demangled_and_others_left() {
        for (mangled, expected) in [
            ("_ZN4core3fmt5write17h0123456789abcdefE", Some("core::fmt::write")),
            ("_RNvCs1234_7mycrate3foo", Some("mycrate::foo")),
            ("_ZN4shop4CartIiE5totalEv", Some("shop::Cart<int>::total")),
            ("_Zebra", None),
            ("i", None),
        ] {
            assert_eq!(demangle(mangled).as_deref(), expected);
        }
    }
}
