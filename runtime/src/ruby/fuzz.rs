use profcol_sys::ProcessAddress;

use super::names::Ruby;
use crate::fuzzing::Case;

pub(crate) fn read(case: &Case<'_>) -> Option<()> {
    let version = case.choose(&[[3, 1], [3, 2], [3, 3], [3, 4], [4, 0]]);
    case.name(&Ruby { version, name_lists: vec![ProcessAddress(8)], last_operator: 170 })
}
