//! Reads the names of the code that the VM generates for itself.

use std::ops::Range;

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::vm::Vm;
use crate::objects::{Object, mix, read_c_string, read_value};

/// The VM has a few hundred.
const MAX_STUBS: usize = 2048;

/// Offsets in a blob with their names. The last is the whole blob's.
pub(super) type Stubs = Vec<(Range<u32>, String)>;

pub(super) fn read(vm: &Vm, memory: &dyn Memory, address: ProcessAddress, check: u32) -> Option<Stubs> {
    let offsets = &vm.layout.offsets;
    let blob = Object::read(memory, address, offsets.nmethod_bytes)?;
    let (name, size) = (blob.pointer(offsets.blob_name)?, blob.field::<u32>(offsets.blob_size)?);
    let name = read_c_string(memory, name).filter(|_| mix(size.into(), name.0) as u32 == check)?;
    let mut stubs = Stubs::new();
    if name.starts_with("StubRoutines") {
        // An entry has the next one, a group, a name, in version 8 a number, and then its bounds.
        let entry = |at: u64| read_value::<[u64; 6]>(memory, ProcessAddress(at));
        let first = vm.stub_list.and_then(|list| entry(memory.word(list)?));
        for words in std::iter::successors(first, |[next, ..]| entry(*next)).take(MAX_STUBS) {
            let [start, end] =
                [3, 4].map(|at| words[at + usize::from(vm.version <= 8)].wrapping_sub(address.0));
            if start < end && end <= size.into() {
                let name = read_c_string(memory, ProcessAddress(words[2]));
                stubs.extend(name.map(|name| (start as u32..end as u32, name)));
            }
        }
    }
    stubs.push((0..u32::MAX, name));
    Some(stubs)
}
