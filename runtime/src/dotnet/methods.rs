//! From an address to a method's name, through the runtime's description of it.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::bounds;
use super::code::{CodeMap, Located};
use super::metadata::Metadata;
use super::ready_to_run::Image;
use crate::objects::read_value;

pub(super) const STUB: &str = "(stub)";
/// Its memory is soon another's, so the name that is there now cannot be trusted.
const DYNAMIC: &str = "(dynamic method)";
const IS_DYNAMIC: u16 = 7;
/// `push bp`, and what optimized code starts with when it takes over in a loop.
const PROLOGUES: [&[u8]; 2] = [&[0x55], &[0x48, 0x8b, 0x45, 0]];
const CHUNK_BYTES: u64 = 24;
const TYPE_BYTES: u64 = 64;
const HAS_OTHER_MODULE: u16 = 0x10;
pub(super) const MAX_MODULES: usize = 4096;

/// What has been found out about the modules that stay loaded.
#[derive(Default)]
struct Modules {
    metadata: HashMap<ProcessAddress, Metadata>,
    images: HashMap<ProcessAddress, Image>,
}

#[derive(Clone)]
pub(super) struct Methods {
    map: CodeMap,
    modules: Arc<Mutex<Modules>>,
}

pub(super) struct Method {
    pub code: Located,
    pub name: String,
    /// An address in its assembly, and its row there.
    pub definition: Option<(ProcessAddress, u32)>,
    pub bounds: Vec<[u32; 2]>,
    pub has_patchpoints: bool,
    /// A stub counts as having one, as its entry is not known.
    pub has_frame_pointer: bool,
}

fn remembered<T: Clone>(
    known: &mut HashMap<ProcessAddress, T>,
    key: ProcessAddress,
    find: impl FnOnce() -> Option<T>,
) -> Option<T> {
    if known.len() >= MAX_MODULES {
        known.clear();
    }
    known.get(&key).cloned().or_else(|| Some(known.entry(key).insert_entry(find()?).get().clone()))
}

impl Methods {
    pub fn new(map: CodeMap) -> Self {
        Self { map, modules: Arc::default() }
    }

    /// The module that defines a type, and the type's row in it.
    fn definition_of(&self, memory: &dyn Memory, table: ProcessAddress) -> Option<(ProcessAddress, u32)> {
        if self.map.major >= 9 {
            return Some((memory.pointer(table + 24)?, read_value::<u32>(memory, table + 8)? >> 8));
        }
        // An instance of a generic type can be loaded into another module. Then an optional field has its own.
        let canonical = Some(memory.word(table + 40)?)
            .filter(|it| it & 3 != 0)
            .map_or(table, |it| ProcessAddress(it & !3));
        let [flags, row, virtual_methods]: [u16; 3] = read_value(memory, canonical + 8)?;
        let offset = match (flags & 15).count_ones() {
            _ if flags & HAS_OTHER_MODULE == 0 => 24,
            0 => 48,
            1 => {
                if flags & 15 == 2 {
                    48
                } else {
                    56
                }
            }
            earlier => TYPE_BYTES + 8 * (u64::from(earlier) - 2 + u64::from(virtual_methods).div_ceil(8)),
        };
        Some((memory.pointer(canonical + offset)?, row.into()))
    }

    pub fn at(&self, memory: &dyn Memory, address: u64) -> Option<Method> {
        // A read that hangs keeps the lock.
        let (mut modules, major) = (self.modules.try_lock().ok()?, self.map.major);
        let code = self.map.locate(memory, address, |module, addresses| {
            remembered(&mut modules.images, module, || Image::of(memory, module, addresses))
        })?;
        let first_bytes: [u8; 4] = read_value(memory, ProcessAddress(code.entry)).unwrap_or_default();
        let has_frame_pointer =
            code.method.is_none() || PROLOGUES.iter().any(|it| first_bytes.starts_with(it));
        let fields = code.method.map(|it| read_value::<[u16; 4]>(memory, it).ok_or(())).transpose().ok()?;
        let Some((method, [token, index, ..])) = code.method.zip(fields.filter(|it| it[3] & 7 != IS_DYNAMIC))
        else {
            let name = if code.is_collectible && code.method.is_some() { DYNAMIC } else { STUB }.to_owned();
            return Some(Method {
                code,
                name,
                definition: None,
                bounds: Vec::new(),
                has_patchpoints: false,
                has_frame_pointer,
            });
        };
        let (token_bits, name_in_module) = match major {
            6 => (14, 8),
            7 => (13, 0x100),
            8 | 9 => (12, 0x108),
            _ => (12, 0xc0),
        };
        let chunk = ProcessAddress(method.0.checked_sub(CHUNK_BYTES + 8 * u64::from(index as u8))?);
        let range = u32::from(read_value::<u16>(memory, chunk + 18)?);
        let row = (range << token_bits | u32::from(token) & ((1 << token_bits) - 1)) & 0xff_ffff;
        let (module, owner) = self.definition_of(memory, memory.pointer(chunk)?)?;
        let inside = memory.pointer(module + name_in_module)?;
        let find = || Metadata::around(memory, inside);
        let metadata = modules.metadata.get(&inside).cloned().or_else(|| match code.is_collectible {
            true => find(),
            false => remembered(&mut modules.metadata, inside, find),
        })?;
        Some(Method {
            name: metadata.method_name(memory, row, owner)?,
            definition: Some((inside, row)),
            bounds: code.debug_info.and_then(|it| bounds::read(memory, it, major)).unwrap_or_default(),
            has_patchpoints: code.debug_info.is_some_and(|it| bounds::has_patchpoints(memory, it)),
            has_frame_pointer,
            code,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::Noise;

    #[test]
    fn corrupt_memory_gives_no_method() {
        for seed in 0..400 {
            let (memory, major) = (Noise::new(seed, &[2, 3]), 6 + (seed % 5) as u8);
            let methods = Methods::new(CodeMap { major, root: ProcessAddress(1 << 16) });
            assert!(methods.at(&memory, 1 << 18).is_none_or(|method| method.definition.is_none()));
            assert!(
                bounds::read(&memory, ProcessAddress(1 << 16), major)
                    .is_none_or(|it| it.is_sorted_by_key(|[native, _]| *native))
            );
        }
    }
}
