use profcol_sys::ProcessAddress;

use super::names::Erlang;
use crate::fuzzing::Case;
use crate::objects::read_value;

pub(crate) fn read(case: &Case<'_>) -> Option<()> {
    let (release, layout) = (case.choose(&[25, 26, 27, 28, 29]), read_value(case, case.head.owner)?);
    case.name(&Erlang { release, atoms: ProcessAddress(8), layout })
}
