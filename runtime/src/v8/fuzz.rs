use profcol_sys::ElfAddress;

use super::build::{Build, CodeOffsets, Types};
use super::heap::{Heap, Tagged};
use super::{abi, code, function, script};
use crate::fuzzing::{Case, Head};

pub(super) fn build(version: (u32, u32)) -> Build {
    let types = Types {
        shared: 130,
        shared_wrapper: Some(131),
        script: 132,
        debug_info: 133,
        scope_info: 134,
        bytecode: 135,
        byte_arrays: [Some(136), None],
        code: 137,
        instructions: Some(137),
        wasm_instance: Some(138),
        wasm_module: Some(139),
    };
    Build {
        version,
        layout: abi::V8Layout {
            shared_name: 16,
            shared_script: 32,
            shared_literal_id: 52,
            script_id: 64,
            ..Default::default()
        },
        builtins: [ElfAddress(0); 2],
        types,
        code: CodeOffsets {
            start: 40,
            size: 56,
            flags: 52,
            deoptimization: 8,
            positions: 16,
            literals: 3,
            inlinings: 8,
            shared: 7,
        },
        bytecode_data: 64,
        bytecode_sizes: None,
        bytecode_positions: 24,
        first_variable: 5,
        baseline_kind: 10,
        regexp_kind: 3,
    }
}

pub(crate) fn read(case: &Case<'_>) -> Option<()> {
    let build = &build(case.choose(&[(10, 2), (11, 3), (12, 4), (13, 6), (14, 1)]));
    let (heap, Head { object, owner, position, .. }) = (Heap { build, memory: case }, case.head);
    let object = Tagged(object.0);
    match case.choose(&[0, 1, 2, 3]) {
        0 => function::read(heap, object).map(drop).or(heap.name(object).map(drop)),
        1 => script::Script::read(heap, object, 0).map(|script| _ = script.line_at(position)),
        2 => code::read(heap, owner.0).map(drop),
        _ => match code::read_wasm(heap, object, owner.0)?.kind {
            code::Kind::Wasm { module, .. } => module.read_names(heap).map(drop),
            _ => None,
        },
    }
}
