use super::names::Perl;
use crate::fuzzing::Case;

pub(crate) fn read(case: &Case<'_>) -> Option<()> {
    case.name(&Perl { minor: case.choose(&[28, 36, 44]), has_threads: case.choose(&[false, true]) })
}
