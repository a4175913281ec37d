//! The pprof labels of the running goroutine.

use std::rc::Rc;

use bytemuck::{Pod, Zeroable};
use profcol_executable::{ElfAddress, Executable, GoTable};

use crate::{Hooks, Loaded, Runtime, Span};

const IN_SLICE: u8 = 1;
const IN_MAP: u8 = 2;

/// `struct go_layout` of the BPF programs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Layout {
    /// From the thread pointer to the running `g`.
    g: i32,
    labels_in_g: u16,
    current_g_in_m: u8,
    container: u8,
}

#[derive(Clone, Copy, Debug)]
struct Go {
    layout: Layout,
    /// In a library, the loader puts the offset of `g` here.
    slot: Option<ElfAddress>,
}

pub(crate) fn recognize(executable: &Executable) -> Option<Rc<dyn Runtime>> {
    let (elf, program) = (&executable.elf, executable.go.as_ref()?);
    let (current_g_in_m, labels_in_g, container) = match program.minor_version? {
        18..=20 => (192, 360, IN_MAP),
        21 | 22 => (192, 344, IN_MAP),
        23 => (192, 352, IN_MAP),
        24 => (192, 352, IN_SLICE),
        25 => (184, 344, IN_SLICE),
        26 | 27 => (184, 352, IN_SLICE),
        _ => return None,
    };
    let table = GoTable::new(program, elf);
    let is_check = |function: &_| table.name(function).is_some_and(|name| name == "runtime.stackcheck");
    let start = table.functions().filter(|function| function.is_assembly).find(is_check)?.addresses.start;
    let code = elf.contents.read_at_most(elf.locate(ElfAddress(start))?.0, 16).ok()?;
    // The function starts by loading `g`, or its offset.
    let (g, slot) = match code[..] {
        [0x64, _, 0x8b, _, 0x25, a, b, c, d, ..] | [0x48 | 0x49, 0xc7, _, a, b, c, d, 0x64, ..] => {
            (i32::from_le_bytes([a, b, c, d]), None)
        }
        [0x48 | 0x4c, 0x8b, _, a, b, c, d, 0x64, ..] => {
            (0, Some(ElfAddress((start + 7).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))))
        }
        _ => return None,
    };
    Some(Rc::new(Go { layout: Layout { g, labels_in_g, current_g_in_m, container }, slot }))
}

impl Runtime for Go {
    fn attach(&self, loaded: &Loaded<'_>, hooks: &mut Hooks) -> Option<()> {
        let from_loader = |slot: ElfAddress| {
            (loaded.memory.word(slot.0.wrapping_add(loaded.bias))? as i64).try_into().ok().filter(|g| *g < 0)
        };
        hooks.go = Layout { g: self.slot.map_or(Some(self.layout.g), from_loader)?, ..self.layout };
        Some(())
    }
}

/// A bit for each length of key that BPF copies: those of ids and of `others`, which have at most 63 bytes.
pub fn label_lengths(others: &[String]) -> u64 {
    let keys = Span::KEYS.into_iter().chain(others.iter().map(String::as_str));
    keys.fold(0, |lengths, key| lengths | 1u64.checked_shl(key.len() as u32).unwrap_or(0))
}
