//! Reads which methods are inlined at each place of an `nmethod`.

use foldhash::HashMap;
use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use super::vm::{Part, Vm};
use crate::objects::{Object, read_array, read_value};
use crate::scopes::{NO_SCOPE, Scope, Scopes};

/// The largest methods have some tens of thousands.
const MAX_PLACES: u64 = 1 << 17;
const MAX_SCOPE_BYTES: u64 = 8 << 20;
const MAX_METHODS: u64 = 1 << 16;
const MAX_DEPTH: usize = 256;
/// Three numbers of five bytes.
const MAX_SCOPE_HEAD_BYTES: u64 = 15;

pub(super) struct Compiled {
    /// The offsets count from the `nmethod`, and the positions are bytecode indices.
    pub scopes: Scopes,
    /// The first is the one that was compiled.
    pub methods: Vec<ProcessAddress>,
}

impl Part {
    fn of(self, nmethod: &Object, address: ProcessAddress) -> Option<ProcessAddress> {
        let base = self.pointer.map_or(Some(address), |at| nmethod.pointer(at))?;
        let offset: u32 = self.offset.map_or(Some(0), |at| nmethod.field(at))?;
        let short_offset: u16 = self.short_offset.map_or(Some(0), |at| nmethod.field(at))?;
        Some(base + offset.into() + short_offset.into())
    }
}

/// Whether the code cache still has that compilation there. A freed block is soon overwritten.
pub(super) fn is_in_place(vm: &Vm, memory: &dyn Memory, address: ProcessAddress, compile_id: u32) -> bool {
    read_value(memory, address + vm.layout.offsets.nmethod_compile_id.into()) == Some(compile_id)
}

struct Decoder<'a> {
    vm: &'a Vm,
    bytes: &'a [u8],
    scopes: Scopes,
    by_offset: HashMap<u32, u32>,
    /// Scopes that differ only in their variables are one here.
    by_value: HashMap<Scope, u32>,
}

impl Decoder<'_> {
    fn scope_at(&mut self, offset: u32, depth: usize) -> Option<u32> {
        if offset == 0 {
            return Some(NO_SCOPE);
        }
        if let Some(known) = self.by_offset.get(&offset) {
            return Some(*known);
        }
        let mut numbers = self.vm.numbers(self.bytes.get(offset as usize..).filter(|_| depth < MAX_DEPTH)?);
        let (caller, function, after_index) = (numbers.unsigned()?, numbers.unsigned()?, numbers.unsigned()?);
        let scope = Scope {
            caller: self.scope_at(caller, depth + 1)?,
            function,
            position: after_index.saturating_sub(1),
        };
        let number = *self.by_value.entry(scope).or_insert_with(|| self.scopes.add_scope(scope));
        self.by_offset.insert(offset, number);
        Some(number)
    }
}

fn read_scopes(vm: &Vm, memory: &dyn Memory, nmethod: &Object, address: ProcessAddress) -> Option<Scopes> {
    let part = |part: Part| part.of(nmethod, address);
    let (first, code) = (part(vm.nmethod.places)?, part(vm.nmethod.code)?.0.wrapping_sub(address.0) as u32);
    let count = part(vm.nmethod.places_end)?.0.checked_sub(first.0)? / 16;
    // Each has an offset in the code and one in the scopes. Those at the ends have no scope.
    let mut places = read_array::<[u32; 4]>(memory, first, count, MAX_PLACES)?;
    places.retain(|[offset, scope, ..]| *offset as i32 >= 0 && *scope != 0);
    let len = u64::from(places.iter().map(|[_, scope, ..]| *scope).max()?) + MAX_SCOPE_HEAD_BYTES;
    let bytes = &read_array(memory, part(vm.nmethod.scopes)?, len, MAX_SCOPE_BYTES)?;
    let mut decoder = Decoder {
        vm,
        bytes,
        scopes: Scopes::default(),
        by_offset: HashMap::default(),
        by_value: HashMap::default(),
    };
    // A place describes the instructions that end at it.
    let mut start = code;
    for [end, scope, ..] in places {
        let scope = decoder.scope_at(scope, 0)?;
        decoder.scopes.add_place(start, scope);
        start = code.checked_add(end).filter(|end| *end >= start)?;
    }
    decoder.scopes.add_place(start, NO_SCOPE);
    decoder.scopes.shrink();
    Some(decoder.scopes)
}

pub(super) fn read(
    vm: &Vm,
    memory: &dyn Memory,
    address: ProcessAddress,
    compile_id: u32,
) -> Option<Compiled> {
    let nmethod = Object::read(memory, address, vm.layout.offsets.nmethod_bytes)?;
    let mut compiled =
        Compiled { scopes: Scopes::default(), methods: vec![nmethod.pointer(vm.nmethod.method)?] };
    // The wrapper of a native method has no scopes.
    if let Some(scopes) = read_scopes(vm, memory, &nmethod, address) {
        let count = scopes.scopes.iter().map(|scope| scope.function).max()?;
        let metadata = vm.nmethod.metadata.of(&nmethod, address)?;
        compiled.methods.extend(read_array::<ProcessAddress>(memory, metadata, count.into(), MAX_METHODS)?);
        compiled.scopes = scopes;
    }
    is_in_place(vm, memory, address, compile_id).then_some(compiled)
}
