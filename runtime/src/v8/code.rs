//! Finds the code that holds an address, and reads which functions it runs where.
//!
//! A function's own pointer to its code would not do: a frame goes on in code that has been replaced.

use std::ops::Range;

use foldhash::HashMap;
use profcol_sys::ProcessAddress;

use super::abi::V8_BLOCK_BYTES;
use super::baseline;
use super::function::{self, Shared};
use super::heap::{Heap, Tagged};
use super::positions::{self, SourcePosition};
use super::wasm::{self, Module, WasmCode};
use crate::objects::{Object, mix, read_array};
use crate::scopes::{NO_SCOPE, Scope, Scopes};

const MAX_CODE_BYTES: u64 = 1 << 20;
const SEARCH_STEP: u64 = 4096;
const CODE_OF_INSTRUCTIONS: u16 = 8;
const SHARED_IN_WRAPPER: u16 = 8;
const CODE_HEADER_BYTES: u16 = 64;
const KIND_MASK: u32 = 15;
const MAX_INLINED: usize = 4096;

pub(super) enum Kind {
    /// The first function is the one that was compiled. Positions are offsets in their scripts, or `NO_POSITION`.
    Optimized {
        functions: Vec<Shared>,
        scopes: Scopes,
    },
    /// Offsets in the code, each with that of its bytecode.
    Baseline(Vec<[u32; 2]>),
    RegExp,
    Wasm {
        module: Module,
        index: Option<u32>,
        scopes: Scopes,
    },
    /// Only the frame tells whose it is.
    Other,
}

pub(super) const NO_POSITION: u32 = u32::MAX;

pub(super) struct Code {
    pub addresses: Range<u64>,
    /// For each block that it touches, a part of what BPF gives as the position there.
    pub fingerprints: Box<[u16]>,
    pub kind: Kind,
}

/// Gives the header and the addresses of the code whose instructions are in the object at `address`.
fn code_at(heap: Heap<'_>, address: u64) -> Option<(Object, Range<u64>)> {
    let (offsets, object) = (&heap.build.code, Tagged(address + 1));
    let is_inline = heap.build.types.instructions.is_none();
    let code = if is_inline { object } else { heap.field(object, CODE_OF_INSTRUCTIONS)? };
    let header = Object::read(heap.memory, code.address()?, CODE_HEADER_BYTES)?;
    let start = if is_inline { address + u64::from(offsets.start) } else { header.field(offsets.start)? };
    let size = Some(u64::from(header.field::<u32>(offsets.size)?)).filter(|size| *size <= MAX_CODE_BYTES)?;
    (start.wrapping_sub(address) < SEARCH_STEP).then(|| (header, start..start + size))
}

/// Goes back to the first word that is the map of an object with instructions.
fn find(heap: Heap<'_>, pc: u64) -> Option<(Object, Range<u64>)> {
    let (types, mut end) = (&heap.build.types, pc & !7);
    while pc - end < MAX_CODE_BYTES {
        let start = end.checked_sub(1)? / SEARCH_STEP * SEARCH_STEP;
        let words = read_array::<u64>(heap.memory, ProcessAddress(start), (end - start) / 8, SEARCH_STEP)?;
        let is_map = |word: u64| {
            word % 8 == 1
                && (1 << 16..1 << 48).contains(&word)
                && heap.type_in_map(Tagged(word)) == Some(types.instructions.unwrap_or(types.code))
        };
        let maps = words.iter().enumerate().rev().filter(|(_, word)| is_map(**word));
        if let Some(found) = maps.filter_map(|(index, _)| code_at(heap, start + 8 * index as u64)).next() {
            return Some(found).filter(|(_, addresses)| addresses.contains(&pc));
        }
        end = start;
    }
    None
}

fn read_function(heap: Heap<'_>, object: Tagged) -> Option<Shared> {
    let is_wrapped =
        heap.build.types.shared_wrapper.is_some() && heap.type_of(object) == heap.build.types.shared_wrapper;
    function::read(heap, if is_wrapped { heap.field(object, SHARED_IN_WRAPPER)? } else { object })
}

fn read_optimized(heap: Heap<'_>, header: &Object) -> Option<Kind> {
    let offsets = &heap.build.code;
    let data = Tagged(header.field(offsets.deoptimization)?);
    let literals = heap.element(data, offsets.literals)?;
    let mut functions = vec![read_function(heap, heap.element(data, offsets.shared)?)?];
    // Each has the position of a call, and the callee's index among the literals, or -1 for a recursion.
    let inlinings = heap.bytes_of(heap.element(data, offsets.inlinings)?).unwrap_or_default();
    let (mut scopes, mut by_literal) = (Scopes::default(), HashMap::default());
    // For each inlined call, the scope of the call and the function that it calls.
    let mut calls = Vec::<(u32, u32)>::new();
    let scope_of = |position: SourcePosition, calls: &[(u32, u32)]| {
        let (caller, function) =
            position.inlining().map_or(Some((NO_SCOPE, 0)), |id| calls.get(id).copied())?;
        Some(Scope { caller, function, position: position.offset().unwrap_or(NO_POSITION) })
    };
    for entry in inlinings.as_chunks::<16>().0.iter().take(MAX_INLINED) {
        let [position, literal]: [u64; 2] = bytemuck::cast(*entry);
        let callee = match u32::try_from(literal as i32) {
            Err(_) => 0,
            Ok(literal) if by_literal.contains_key(&literal) => by_literal[&literal],
            Ok(literal) => {
                functions.push(read_function(heap, heap.element(literals, literal)?)?);
                *by_literal.entry(literal).or_insert(functions.len() as u32 - 1)
            }
        };
        calls.push((scopes.add_scope(scope_of(SourcePosition(position), &calls)?), callee));
    }
    let entry = scopes.add_scope(Scope { caller: NO_SCOPE, function: 0, position: NO_POSITION });
    scopes.add_place(0, entry);
    let table = heap.bytes_of(Tagged(header.field(offsets.positions)?)).unwrap_or_default();
    let mut known = HashMap::default();
    for (offset, position) in positions::decode(&table, heap.build.version.0).filter(|(_, it)| it.0 & 1 == 0)
    {
        let scope = scope_of(position, &calls)?;
        let scope = *known.entry(scope).or_insert_with(|| scopes.add_scope(scope));
        scopes.add_place(offset, scope);
    }
    scopes.shrink();
    Some(Kind::Optimized { functions, scopes })
}

pub(super) fn read(heap: Heap<'_>, pc: u64) -> Option<Code> {
    let (header, addresses) = find(heap, pc)?;
    let kind = match (header.field::<u32>(heap.build.code.flags)? & KIND_MASK) as u16 {
        // Every kind after baseline code is optimised.
        kind if kind > heap.build.baseline_kind => read_optimized(heap, &header).unwrap_or(Kind::Other),
        kind if kind == heap.build.baseline_kind => {
            let [bytecode, table] = [heap.build.code.deoptimization, heap.build.code.positions]
                .map(|at| header.field(at).map(Tagged));
            baseline::read_offsets(heap, bytecode?, table?).map_or(Kind::Other, Kind::Baseline)
        }
        kind if kind == heap.build.regexp_kind => Kind::RegExp,
        _ => Kind::Other,
    };
    with_fingerprints(heap, addresses, kind)
}

pub(super) fn read_wasm(heap: Heap<'_>, instance: Tagged, pc: u64) -> Option<Code> {
    let WasmCode { addresses, module, index, scopes } = wasm::find(heap, instance, pc)?;
    with_fingerprints(heap, addresses, Kind::Wasm { module, index, scopes })
}

fn with_fingerprints(heap: Heap<'_>, addresses: Range<u64>, kind: Kind) -> Option<Code> {
    let first = addresses.start / V8_BLOCK_BYTES * V8_BLOCK_BYTES;
    let words = (addresses.end - first).div_ceil(8);
    let words = read_array::<u64>(heap.memory, ProcessAddress(first), words, MAX_CODE_BYTES)?;
    let fingerprints =
        words.iter().step_by(V8_BLOCK_BYTES as usize / 8).map(|word| mix(0, *word) as u16).collect();
    Some(Code { addresses, fingerprints, kind })
}
