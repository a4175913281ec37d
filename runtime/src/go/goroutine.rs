//! How BPF finds the running goroutine.

use profcol_executable::{ElfAddress, Executable, GoTable};

use crate::Loaded;
use crate::machine_code::aarch64::Listing;
use crate::tls::Variable;

#[derive(Clone, Copy)]
pub(crate) struct WayToGoroutine {
    /// It holds the running `g`.
    variable: Variable,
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
        let (table, name) = (
            GoTable::new(program, elf),
            if elf.is_aarch64() { "runtime.load_g" } else { "runtime.stackcheck" },
        );
        let is_loader = |function: &_| table.name(function).as_deref() == Some(name);
        let loader = table.functions().filter(|function| function.is_assembly).find(is_loader)?.addresses;
        if elf.is_aarch64() {
            return Some(Self { variable: Listing::read(elf, loader)?.variable(elf)?, current_g_in_m });
        }
        let code = elf.contents.read_at_most(elf.locate(ElfAddress(loader.start))?.0, 16).ok()?;
        // The function starts by loading `g`, or in a library its offset.
        let variable = match code[..] {
            [0x64, _, 0x8b, _, 0x25, a, b, c, d, ..] | [0x48 | 0x49, 0xc7, _, a, b, c, d, 0x64, ..] => {
                Variable::LocalExec { offset: i32::from_le_bytes([a, b, c, d]).into() }
            }
            [0x48 | 0x4c, 0x8b, _, a, b, c, d, 0x64, ..] => {
                let slot = (loader.start + 7).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into());
                Variable::InitialExec { slot: ElfAddress(slot), beyond: 0 }
            }
            _ => return None,
        };
        Some(Self { variable, current_g_in_m })
    }

    /// From the thread pointer.
    pub fn offset_of_g(&self, loaded: &Loaded<'_>) -> Option<i32> {
        Some(self.variable.place(loaded)?.offset)
    }
}
