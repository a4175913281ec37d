//! Reads a `SharedFunctionInfo`.

use super::heap::{Heap, Tagged};
use super::positions;
use crate::objects::{Object, mix, read_value};

const FUNCTION_DATA: u16 = 8;
const SCRIPT_IN_DEBUG_INFO: u16 = 24;
/// From so many variables on, a scope has one table in place of their names.
const MAX_INLINE_NAMES: u64 = 75;

/// The address of an object, with its check or its id.
pub(super) type Key = (u64, u32);

pub(super) struct Shared {
    /// The check is as `v8_add_function` works it out.
    pub key: Key,
    pub name: Option<String>,
    /// Builtins and native functions have none.
    pub script: Option<Key>,
    /// Its offset in the script.
    pub start: u32,
    /// Bytecode offsets with their offsets in the script. V8 makes them only when it needs them.
    pub positions: Vec<[u32; 2]>,
}

/// The name and the start in a `ScopeInfo`.
fn read_scope(heap: Heap<'_>, scope: Tagged) -> Option<(Option<String>, u32)> {
    let (first_variable, slots) = (u64::from(heap.build.first_variable), scope.address()? + 8);
    let [_, _, variables, start] = read_value::<[u64; 4]>(heap.memory, slots)?.map(Tagged);
    let variables = u64::try_from(variables.integer()?).ok()?;
    let names = if variables < MAX_INLINE_NAMES { variables } else { 1 };
    let after = read_value::<[u64; 4]>(heap.memory, slots + 8 * (first_variable + names + variables))?;
    // Only a function has the name that was inferred for it. Older versions have the start after it.
    let [name, _, inferred, later] = after.map(Tagged);
    let start = if first_variable > 3 { start.integer() } else { inferred.integer().or(later.integer()) };
    Some((heap.name(name).or_else(|| heap.name(inferred)), start.unwrap_or(0) as u32))
}

fn read_positions(heap: Heap<'_>, mut data: Tagged) -> Option<Vec<[u32; 2]>> {
    // Baseline code stands before the bytecode.
    if heap.type_of(data)? == heap.build.types.code {
        data = heap.field(data, heap.build.code.deoptimization)?;
    }
    (heap.type_of(data)? == heap.build.types.bytecode).then_some(())?;
    let table = heap.bytes_of(heap.field(data, heap.build.bytecode_positions)?)?;
    let positions = positions::decode(&table, heap.build.version.0);
    Some(positions.filter_map(|(offset, position)| Some([offset, position.offset()?])).collect())
}

pub(super) fn script_key(heap: Heap<'_>, mut script: Tagged) -> Option<Key> {
    let mut kind = heap.type_of(script)?;
    if kind == heap.build.types.debug_info {
        script = heap.field(script, SCRIPT_IN_DEBUG_INFO)?;
        kind = heap.type_of(script)?;
    }
    (kind == heap.build.types.script).then_some(())?;
    Some((script.0, heap.field(script, heap.build.layout.script_id)?.integer()? as u32))
}

pub(super) fn read(heap: Heap<'_>, shared: Tagged) -> Option<Shared> {
    let (layout, types) = (&heap.build.layout, &heap.build.types);
    let object = Object::read(heap.memory, shared.address()?, layout.shared_literal_id.checked_add(4)?)?;
    let field = |offset| object.field(offset).map(Tagged);
    (heap.type_in_map(field(0)?)? == types.shared).then_some(())?;
    let (script, name) = (field(layout.shared_script)?, field(layout.shared_name)?);
    let script_id = heap.field(script, layout.script_id).map_or(0, |id| id.0);
    let checked = [script.0, script_id, name.0, object.field::<u32>(layout.shared_literal_id)?.into()];
    let (name, start) = if heap.type_of(name) == Some(types.scope_info) {
        read_scope(heap, name)?
    } else {
        (heap.name(name), 0)
    };
    Some(Shared {
        key: (shared.address()?.0, checked.into_iter().fold(0, mix) as u32),
        name,
        script: script_key(heap, script),
        start,
        positions: read_positions(heap, field(FUNCTION_DATA)?).unwrap_or_default(),
    })
}
