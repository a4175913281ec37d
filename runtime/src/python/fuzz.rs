use super::layout::Layout;
use crate::fuzzing::Case;

/// Later versions publish their layout in their own memory.
pub(crate) fn read(case: &Case<'_>) -> Option<()> {
    let minor = case.choose(&[6, 7, 8, 9, 10, 11, 12, 13]);
    case.name(&Layout::built_in(minor).or_else(|| Layout::published(case.bytes))?)
}
