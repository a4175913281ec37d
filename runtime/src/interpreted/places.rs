//! Which native frame runs which of an interpreter's frames.

use profcol_abi::ChainEntry;

pub(super) fn is_boundary(entry: &ChainEntry) -> bool {
    entry.object == 0 && entry.owner == 0
}

/// Gives each frame with its native one, and whether the two stacks fit together. Native frames can be missing just
/// inside of `gap`.
pub(super) fn place(
    entries: &[ChainEntry],
    evaluators: &[usize],
    gap: Option<usize>,
) -> (Vec<(ChainEntry, usize)>, bool) {
    let runs = entries.iter().filter(|entry| is_boundary(entry)).count();
    // The innermost evaluator may have no frames yet, or the innermost frames no evaluator. So the count goes inward.
    let from_outside = |run: usize, evaluators: &[usize]| {
        (evaluators.len() + run).checked_sub(runs).map(|at| evaluators[at])
    };
    let native_of = |run: usize| match gap {
        // The chain is cut within the frames of this evaluator.
        Some(gap) if run == runs && evaluators.get(run).is_some_and(|it| *it < gap) => evaluators[run],
        _ if run == runs => evaluators.last().map_or(0, |outermost| outermost + 1).max(gap.unwrap_or(0)),
        None => from_outside(run, evaluators).unwrap_or(0),
        Some(gap) => {
            let (inner, outer) = evaluators.split_at(evaluators.partition_point(|it| *it < gap));
            inner.get(run).copied().or(from_outside(run, outer)).unwrap_or(gap)
        }
    };
    let mut placed = Vec::with_capacity(entries.len());
    for (run, frames) in entries.split(is_boundary).enumerate() {
        let native = native_of(run);
        placed.extend(frames.iter().map(|entry| (*entry, native)));
    }
    (placed, gap.is_some() || runs.abs_diff(evaluators.len()) <= 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A `|` is a boundary.
    fn natives(chain: &str, evaluators: &[usize], gap: Option<usize>) -> (Vec<usize>, bool) {
        let entries: Vec<_> = chain
            .chars()
            .map(|it| ChainEntry { object: (it != '|').into(), ..ChainEntry::default() })
            .collect();
        let (placed, fits) = place(&entries, evaluators, gap);
        (placed.into_iter().map(|(_, native)| native).collect(), fits)
    }

    #[test]
    fn runs_meet_their_evaluators_from_the_outside() {
        assert_eq!(natives("ff|f|f", &[2, 7], None), (vec![2, 2, 7, 8], true));
        assert_eq!(natives("f|f|", &[7], None), (vec![0, 7], true));
        assert_eq!(natives("f|", &[0, 7], None), (vec![7], true));
        assert!(!natives("f|", &[0, 3, 7], None).1);
    }

    #[test]
    fn runs_whose_evaluators_were_not_walked_stand_at_the_gap() {
        assert_eq!(natives("f|f|f|f|", &[1, 9], Some(5)), (vec![1, 5, 5, 9], true));
    }
}
