//! How BPF finds the running goroutine.

use profcol_executable::{ElfAddress, Executable, GoTable};
use profcol_process::Memory;

use crate::Loaded;

#[derive(Clone, Copy)]
pub(crate) struct WayToGoroutine {
    /// From the thread pointer to the running `g`.
    g: i32,
    /// In a library, the loader puts that offset here.
    slot: Option<ElfAddress>,
    pub current_g_in_m: u8,
}

impl WayToGoroutine {
    pub fn of(Executable { elf, go, .. }: &Executable) -> Option<Self> {
        let program = go.as_ref()?;
        let current_g_in_m = match program.minor_version? {
            18..=24 => 192,
            25..=27 => 184,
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
            [0x48 | 0x4c, 0x8b, _, a, b, c, d, 0x64, ..] => (
                0,
                Some(ElfAddress((start + 7).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))),
            ),
            _ => return None,
        };
        Some(Self { g, slot, current_g_in_m })
    }

    pub fn offset_of_g(&self, loaded: &Loaded<'_>) -> Option<i32> {
        let from_loader = |slot| {
            (loaded.process.word(loaded.bias.to_process(slot))? as i64).try_into().ok().filter(|g| *g < 0)
        };
        self.slot.map_or(Some(self.g), from_loader)
    }
}
