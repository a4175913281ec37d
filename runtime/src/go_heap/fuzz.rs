use super::buckets::Shape;
use crate::fuzzing::Case;

pub(crate) fn read(case: &Case<'_>) -> Option<()> {
    let shape = Shape::of(case.choose(&[26, 27]))?;
    shape.parse(case.bytes);
    shape.read_list(case, shape.list(case.head.object, case.head.owner))?.buckets.first().map(drop)
}
