//! Who calls whom, and at which lines the time goes, over all stacks of a tally.

use std::cmp::Reverse;

use foldhash::HashMap;

use crate::{Sum, Tally};

/// Functions are given by their positions in [`Tally::functions`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub caller: usize,
    pub callee: usize,
    pub values: [i64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LineWeight<'a> {
    pub function: usize,
    pub file: &'a str,
    pub line: i64,
    pub own: [i64; 2],
    pub total: [i64; 2],
}

/// A sum in which each stack counts once, however often it recurses.
#[derive(Clone, Copy, Default)]
pub(crate) struct OncePerStack {
    pub sum: Sum,
    /// Stacks count from 1.
    last: usize,
}

impl OncePerStack {
    pub fn add(&mut self, stack: usize, sum: &Sum) {
        if std::mem::replace(&mut self.last, stack) != stack {
            self.sum.add(sum);
        }
    }
}

fn heaviest(values: [i64; 2]) -> Reverse<u64> {
    Reverse(values[0].unsigned_abs().max(values[1].unsigned_abs()))
}

impl Tally {
    /// Those to and from one function, or all. Heaviest first.
    pub fn calls(&self, of: Option<usize>) -> Vec<Call> {
        let mut sums = HashMap::<_, OncePerStack>::default();
        for (number, (stack, sum)) in (1..).zip(&self.stacks) {
            for pair in stack.windows(2) {
                let [callee, caller] = [0, 1].map(|at| self.sites[pair[at] as usize].function as usize);
                if caller != callee && of.is_none_or(|of| of == caller || of == callee) {
                    sums.entry((caller, callee)).or_default().add(number, sum);
                }
            }
        }
        let call = |((caller, callee), it): (_, OncePerStack)| Call { caller, callee, values: it.sum.values };
        let mut calls: Vec<_> = sums.into_iter().map(call).collect();
        calls.sort_unstable_by_key(|call| (heaviest(call.values), call.caller, call.callee));
        calls
    }

    /// Those of one function, or all. Heaviest first.
    pub fn lines(&self, of: Option<usize>) -> Vec<LineWeight<'_>> {
        let mut sums = vec![(Sum::default(), OncePerStack::default()); self.sites.len()];
        for (number, (stack, sum)) in (1..).zip(&self.stacks) {
            stack.first().into_iter().for_each(|leaf| sums[*leaf as usize].0.add(sum));
            stack.iter().for_each(|site| sums[*site as usize].1.add(number, sum));
        }
        let all = self.sites.iter().zip(sums).map(|(site, (own, total))| LineWeight {
            function: site.function as usize,
            file: self.string(site.file),
            line: site.line,
            own: own.values,
            total: total.sum.values,
        });
        let mut lines: Vec<_> = all.filter(|it| of.is_none_or(|of| of == it.function)).collect();
        lines.sort_by_key(|it| heaviest(it.total));
        lines
    }
}
