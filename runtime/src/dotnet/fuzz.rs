use profcol_executable::Contents;

use super::code::CodeMap;
use super::metadata::Metadata;
use super::methods::Methods;
use super::ready_to_run::Image;
use super::{bounds, pdb};
use crate::fuzzing::{Case, Head};

pub(crate) fn read(case: &Case<'_>) -> Option<()> {
    let (Head { object, owner, position, .. }, major) = (case.head, case.choose(&[6, 7, 8, 9, 10]));
    match case.choose(&[0, 1, 2, 3]) {
        0 => Methods::new(CodeMap { major, root: owner }).at(case, object.0).map(drop),
        1 => {
            bounds::has_patchpoints(case, object);
            bounds::read(case, object, major).map(drop)
        }
        2 => Image::of(case, owner, 0..1 << 20)?.locate(case, object.0).map(drop),
        _ => Metadata::around(case, object)?.method_name(case, position, owner.0 as u32).map(drop),
    }
}

pub(crate) fn read_pdb(case: &Case<'_>) -> Option<()> {
    pdb::lines_in(Contents::Memory(case.bytes.to_vec()), |_| true, case.head.position).map(drop)
}
