//! The functions that the VM calls when an object does not fit in its thread's buffer, with or without a recorder.

use std::rc::Rc;

use object::elf::SHT_SYMTAB;
use profcol_abi::{Action, Argument, UserProbe};
use profcol_executable::{Elf, ElfAddress};

pub(super) fn probes_in(elf: &Elf) -> Option<Rc<[UserProbe]>> {
    let functions = elf.symbols_starting_with(SHT_SYMTAB, "_ZN11AllocTracer");
    // A part that the compiler has split off has a suffix, and other parameters.
    let probes = functions.filter(|(name, _)| !name.contains('.')).filter_map(|(name, symbol)| {
        // The class comes first, and in all but the oldest builds the object. A new buffer's size precedes the object's.
        let weight = 1 + usize::from(name.contains("HeapWord"));
        let (size, action) = match name.split_once("send_allocation_")?.1 {
            rest if rest.starts_with("in_new_tlab") => (weight + 1, Action::NewBuffer),
            rest if rest.starts_with("outside_tlab") => (weight, Action::BesideBuffer),
            _ => return None,
        };
        let [weight, size, class] = [weight, size, 0].map(|position| Argument::parameter(position, false));
        let (offset, arguments) =
            (elf.locate(ElfAddress(symbol.value))?.0.0, [weight?, size?, Argument::default(), class?]);
        Some(UserProbe { offset, semaphore: 0, action, arguments })
    });
    Some(probes.collect::<Rc<[_]>>()).filter(|probes| !probes.is_empty())
}

/// As the language writes it. `name` has dots already.
pub(super) fn class_name(name: &str) -> String {
    let element = name.trim_start_matches('[');
    let dimensions = name.len() - element.len();
    let element = match element {
        _ if dimensions == 0 => element,
        "Z" => "boolean",
        "B" => "byte",
        "C" => "char",
        "S" => "short",
        "I" => "int",
        "J" => "long",
        "F" => "float",
        "D" => "double",
        _ => element.strip_prefix('L').unwrap_or(element).trim_end_matches(';'),
    };
    format!("new {element}{}", "[]".repeat(dimensions))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrays_are_named_as_in_the_language() {
        let names = ["[[I", "[Ljava.lang.String;", "I", "a.B"].map(class_name);
        assert_eq!(names, ["new int[][]", "new java.lang.String[]", "new I", "new a.B"]);
    }
}
