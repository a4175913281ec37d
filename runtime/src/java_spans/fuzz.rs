use super::classes::{Classes, Metadata};
use crate::fuzzing::Case;
use crate::hotspot::Tables;

/// Later versions keep a class's fields in a stream.
pub(super) fn tables(has_streams: bool) -> Tables {
    let names = "Klass::_name Klass::_next_sibling Klass::_subklass Symbol::_length Symbol::_body ConstantPool \
            InstanceKlass::_constants InstanceKlass::_fields InstanceKlass::_java_fields_count";
    let mut tables = Tables::default();
    tables.numbers.extend(names.split_whitespace().map(str::to_owned).zip((0..).step_by(8)));
    tables.numbers.extend(has_streams.then(|| ("InstanceKlass::_fieldinfo_stream".to_owned(), 16)));
    tables
}

pub(crate) fn read(case: &Case<'_>) -> Option<()> {
    let metadata = Metadata { tables: &tables(case.choose(&[false, true])), memory: case };
    metadata.field_offset(case.head.owner, "value");
    Classes::under(case.head.object).look(metadata).filter(|count| *count > 0).map(drop)
}
