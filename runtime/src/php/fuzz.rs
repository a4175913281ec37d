use super::names::Php;
use crate::fuzzing::Case;

pub(crate) fn read(case: &Case<'_>) -> Option<()> {
    case.name(&Php(super::offsets_of(case.choose(&["7.4", "8.2", "8.5"]))?))
}
