use super::names::Lua;
use crate::fuzzing::Case;

pub(crate) fn read(case: &Case<'_>) -> Option<()> {
    case.name(&Lua)
}
