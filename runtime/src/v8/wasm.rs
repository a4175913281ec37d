//! Finds the WebAssembly function that holds an address, and the names in its module.
//!
//! No symbol describes these objects, and their C++ classes change with every version. So a field is found by
//! what it points to, and each find is confirmed by the next.

use std::ops::Range;

use profcol_sys::ProcessAddress;

use super::function::{Key, script_key};
use super::heap::{Heap, Tagged};
use super::positions::{self, SourcePosition};
use crate::objects::{read_array, read_value};
use crate::scopes::{NO_SCOPE, Scope, Scopes};

const MAGIC: [u8; 4] = *b"\0asm";
const MANAGED_IN_MODULE_OBJECT: u16 = 24;
const MAX_TREE_DEPTH: usize = 64;
/// Of the code that V8 has not sorted into its tree yet, only the newest is searched.
const MAX_UNSORTED: u64 = 16 << 10;
const MAX_TABLE_BYTES: u64 = 4 << 20;
const MAX_SECTIONS: usize = 256;
const MAX_NAME_SECTION_BYTES: u64 = 16 << 20;
const MAX_NAME_BYTES: usize = 1024;
const FUNCTION_NAMES: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Module {
    pub script: Key,
    /// The address and the length of the file that it was made from.
    bytes: [u64; 2],
}

pub(super) struct WasmCode {
    pub addresses: Range<u64>,
    pub module: Module,
    /// Wrappers and tables of jumps have none.
    pub index: Option<u32>,
    /// Their functions are indices in the module. Only calls and traps have places.
    pub scopes: Scopes,
}

fn words<const N: usize>(heap: Heap<'_>, address: u64) -> Option<[u64; N]> {
    let is_pointer = address.is_multiple_of(8) && (1 << 16..1 << 48).contains(&address);
    is_pointer
        .then(|| read_array(heap.memory, ProcessAddress(address), N as u64, u64::MAX)?.try_into().ok())?
}

fn field_of_type(heap: Heap<'_>, object: Tagged, wanted: u16) -> Option<Tagged> {
    let fields = words::<40>(heap, object.address()?.0)?.map(Tagged);
    fields.into_iter().skip(1).find(|field| heap.type_of(*field) == Some(wanted))
}

/// From version 12 on, a frame has the instance's trusted data.
fn module_object(heap: Heap<'_>, in_frame: Tagged) -> Option<Tagged> {
    let types = &heap.build.types;
    let instance = match types.wasm_instance {
        Some(kind) if heap.type_of(in_frame)? != kind => field_of_type(heap, in_frame, kind)?,
        _ => in_frame,
    };
    field_of_type(heap, instance, types.wasm_module?)
}

/// A `NativeModule`: its address, its first words and its bytes.
fn native_module(heap: Heap<'_>, module_object: Tagged) -> Option<(u64, [u64; 72], [u64; 2])> {
    let holder = heap.field(heap.field(module_object, MANAGED_IN_MODULE_OBJECT)?, 8u16)?;
    words::<8>(heap, holder.0)?.into_iter().find_map(|shared_pointer| {
        let [address] = words(heap, shared_pointer)?;
        let fields = words(heap, address)?;
        let is_file = |[start, _]: &[u64; 2]| read_value(heap.memory, ProcessAddress(*start)) == Some(MAGIC);
        Some((address, fields, fields.iter().filter_map(|field| words(heap, *field)).find(is_file)?))
    })
}

/// The addresses, the index and the first words of a `WasmCode` of `module`.
fn code_at(heap: Heap<'_>, address: u64, module: u64) -> Option<(Range<u64>, i32, [u64; 8])> {
    let fields = words::<8>(heap, address).filter(|[owner, ..]| *owner == module)?;
    let numbers: [u32; 16] = bytemuck::cast(fields);
    let (size, index) = match heap.build.version.0 {
        ..=10 => (8, 12),
        11..=12 => (6, 11),
        13.. => (8, 14),
    };
    Some((fields[1]..fields[1].checked_add(numbers[size].into())?, numbers[index] as i32, fields))
}

/// From version 13 on, functions are inlined by default.
fn read_scopes(heap: Heap<'_>, fields: [u64; 8], index: u32) -> Option<Scopes> {
    // The sizes of the tables. The last of them comes first in memory.
    let [.., relocations, positions, inlinings, _, traps, _, _] =
        bytemuck::cast::<_, [u32; 16]>(fields).map(u64::from);
    (heap.build.version.0 >= 13 && inlinings > 0).then_some(())?;
    let tables = ProcessAddress(fields[3]) + (traps + relocations);
    let tables = read_array::<u8>(heap.memory, tables, positions + inlinings, MAX_TABLE_BYTES)?;
    let (positions, inlinings) = tables.split_at(positions as usize);
    let mut scopes = Scopes::default();
    scopes.add_scope(Scope { caller: NO_SCOPE, function: index, position: 0 });
    let scope_of = |position: SourcePosition| position.inlining().map_or(0, |id| id as u32 + 1);
    // Each has the callee, whether it was a tail call, and the position of the call.
    for entry in inlinings.as_chunks::<13>().0 {
        let caller = scope_of(SourcePosition(u64::from_le_bytes(*entry.last_chunk()?)));
        ((caller as usize) < scopes.scopes.len()).then_some(())?;
        scopes.add_scope(Scope { caller, function: u32::from_le_bytes(*entry.first_chunk()?), position: 0 });
    }
    positions::decode(positions, heap.build.version.0)
        .for_each(|(offset, position)| scopes.add_place(offset, scope_of(position)));
    Some(scopes)
}

/// The value at the greatest key up to `pc` in a `std::map` of libstdc++.
fn search_tree(heap: Heap<'_>, mut node: u64, pc: u64) -> Option<u64> {
    let mut found = None;
    for _ in 0..MAX_TREE_DEPTH {
        let Some([_, _, left, right, key, value]) = words(heap, node) else { break };
        (node, found) = if key <= pc { (right, Some(value)) } else { (left, found) };
    }
    found
}

pub(super) fn find(heap: Heap<'_>, in_frame: Tagged, pc: u64) -> Option<WasmCode> {
    let object = module_object(heap, in_frame)?;
    let (address, fields, bytes) = native_module(heap, object)?;
    let holding = |code| code_at(heap, code, address).filter(|(addresses, ..)| addresses.contains(&pc));
    // The tree has its root, its ends and its size, and the vector of unsorted code follows it.
    let (addresses, index, code) = fields.windows(6).find_map(|window| {
        let [root, _, _, size, start, end] = *window else { return None };
        let in_tree = || holding(search_tree(heap, root, pc).filter(|_| (1..1 << 24).contains(&size))?);
        let in_vector = || {
            code_at(heap, words::<1>(heap, start).filter(|_| start < end)?[0], address)?;
            let count = ((end - start) / 8).min(MAX_UNSORTED);
            read_array(heap.memory, ProcessAddress(end - 8 * count), count, count)?
                .into_iter()
                .rev()
                .find_map(holding)
        };
        in_tree().or_else(in_vector)
    })?;
    let script = script_key(heap, field_of_type(heap, object, heap.build.types.script)?)?;
    let index = index.try_into().ok();
    let scopes = index.and_then(|index| read_scopes(heap, code, index)).unwrap_or_default();
    Some(WasmCode { addresses, module: Module { script, bytes }, index, scopes })
}

fn number(bytes: &mut &[u8]) -> Option<u64> {
    prost::encoding::decode_varint(bytes).ok()
}

fn sized<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = number(bytes)?;
    bytes.split_off(..len as usize)
}

fn function_names(mut section: &[u8]) -> Option<Vec<(u32, Box<str>)>> {
    let mut subsections = std::iter::from_fn(|| Some((*section.split_off_first()?, sized(&mut section)?)));
    let mut names = subsections.find(|(id, _)| *id == FUNCTION_NAMES)?.1;
    number(&mut names)?;
    let next = || {
        let (index, name) = (number(&mut names)?, sized(&mut names)?);
        Some((index as u32, String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).into()))
    };
    Some(std::iter::from_fn(next).collect())
}

impl Module {
    /// By index, in order.
    pub fn read_names(self, heap: Heap<'_>) -> Option<Vec<(u32, Box<str>)>> {
        let ([start, len], mut offset) = (self.bytes, 8);
        let read = |offset: u64, most: u64| {
            let count = most.min(len.checked_sub(offset)?);
            read_array::<u8>(heap.memory, ProcessAddress(start) + offset, count, MAX_NAME_SECTION_BYTES)
        };
        for _ in 0..MAX_SECTIONS {
            let head = read(offset, 16)?;
            let mut rest = &head[..];
            let (id, size) = (*rest.split_off_first()?, number(&mut rest)?);
            offset += (head.len() - rest.len()) as u64;
            if id == 0 && rest.starts_with(b"\x04name") {
                return function_names(read(offset, size)?.get(5..)?);
            }
            offset = offset.checked_add(size)?;
        }
        None
    }
}
