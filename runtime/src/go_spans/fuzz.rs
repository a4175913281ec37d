use super::types::Types;
use crate::fuzzing::Case;

pub(crate) fn read(case: &Case<'_>) -> Option<()> {
    let (types, address) =
        (Types { memory: case, minor_version: case.choose(&[18, 21, 27]) }, case.head.object);
    types.is_unsampled_span(address);
    types.kind_of_context(address);
    types.layout_of_span(address).map(drop)
}
