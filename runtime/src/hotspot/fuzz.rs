use profcol_sys::{ElfAddress, LoadBias};

use super::abi::{HotspotLayout, HotspotOffsets};
use super::tables::{Exports, Tables};
use super::vm::{NmethodParts, Part, SourceFile, Vm};
use super::{compiled, method, properties, stubs};
use crate::fuzzing::{Case, Head};
use crate::objects::read_value;

pub(super) fn vm(version: u32) -> Vm {
    let part = |offset| Part { offset: Some(offset), ..Part::default() };
    let offsets = HotspotOffsets {
        nmethod_bytes: 64,
        const_method_bytes: 48,
        const_method_code_size: 8,
        ..Default::default()
    };
    Vm {
        version,
        layout: HotspotLayout { offsets, ..Default::default() },
        nmethod: NmethodParts {
            method: 0,
            code: part(8),
            metadata: part(16),
            places: part(24),
            places_end: part(32),
            scopes: part(40),
        },
        const_method_flags: 16,
        pool_bytes: 64,
        source_file: SourceFile::InPool(8),
        symbol_length: 4,
        symbol_body: 6,
        stub_list: None,
    }
}

pub(crate) fn read(case: &Case<'_>) -> Option<()> {
    let (vm, Head { object, owner, .. }) = (&vm(case.choose(&[8, 11, 17, 21, 25, 26, 27])), case.head);
    let variables = |count| (1..=count).map(|number| ElfAddress(8 * number)).collect::<Vec<_>>();
    match case.choose(&[0, 1, 2, 3, 4]) {
        0 => method::read(vm, case, object).map(drop),
        1 => compiled::read(vm, case, object, read_value(case, object)?).map(drop),
        2 => stubs::read(vm, case, object, 0).map(drop),
        3 => Exports { of_fields: variables(7), of_types: variables(4) }
            .read(case, LoadBias(0), &["A"])
            .map(drop),
        _ => {
            let names = ["Arguments::_num_jvm_args", "Arguments::_jvm_args_array"].map(str::to_owned);
            let tables =
                Tables { statics: names.into_iter().zip(variables(2)).collect(), ..Tables::default() };
            properties::resource(&tables, case, LoadBias(owner.0)).map(drop)
        }
    }
}
