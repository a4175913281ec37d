//! What every source of unwind data is turned into.

use std::ops::Range;

use profcol_abi::Rule;

/// A row takes twelve times the bytes that describe it. The largest real functions have a few thousand.
pub(crate) const MAX_ROWS: usize = 1 << 15;

/// A rule that holds from `start` to the start of the next row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Row<R = Rule> {
    pub start: u64,
    pub rule: R,
}

/// A function with its rows.
pub(crate) struct Described {
    pub addresses: Range<u64>,
    pub rows: Vec<Row>,
}

#[derive(Clone, Copy)]
pub(crate) struct Function {
    pub start: u64,
    pub end: u64,
    /// Where its origin finds it again.
    pub position: usize,
}
