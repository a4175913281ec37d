use std::borrow::Cow;

use crate::{Dictionary, LocationIndex, StackIndex};

/// How the name of the root frame of a cut stack begins.
pub const INCOMPLETE_PREFIX: &str = "[incomplete: ";

/// Why a stack is cut, if `name` is that of its root frame.
pub fn incomplete_reason(name: &str) -> Option<&str> {
    name.strip_prefix(INCOMPLETE_PREFIX).map(|reason| reason.trim_end_matches(']'))
}

/// Whether `name` only stands in for a function's: an address, or a runtime's mark for code that it cannot name.
pub fn is_unnamed(name: &str) -> bool {
    let address = name.strip_prefix("0x").or(name.rsplit_once("+0x").map(|(_, address)| address));
    name.starts_with("[unknown") || address.is_some_and(|address| u64::from_str_radix(address, 16).is_ok())
}

/// A frame as people read it: an inlined function is a frame of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// The function, or `FILE+0xADDRESS` where none is known.
    pub name: Cow<'a, str>,
    pub file: &'a str,
    pub line: i64,
}

impl Dictionary {
    /// The frames of a stack, leaf first.
    pub fn frames(&self, stack: StackIndex) -> impl Iterator<Item = Frame<'_>> {
        self.stack(stack).iter().flat_map(|location| self.frames_at(*location))
    }

    /// The frames of a location, innermost first. There is always at least one.
    pub fn frames_at(&self, index: LocationIndex) -> impl DoubleEndedIterator<Item = Frame<'_>> {
        let location = self.location(index);
        (0..location.lines.len().max(1)).map(move |position| {
            let line = location.lines.get(position).copied().unwrap_or_default();
            let function = self.function(line.function);
            let name = match (self.string(function.name), self.string(function.system_name)) {
                ("", "") => match self.string(self.mapping(location.mapping).filename) {
                    "" => format!("{:#x}", location.address).into(),
                    file => format!("{file}+{:#x}", location.address).into(),
                },
                ("", name) | (name, _) => name.into(),
            };
            Frame { name, file: self.string(function.filename), line: line.line }
        })
    }
}
