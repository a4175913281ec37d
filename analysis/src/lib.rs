//! Questions about profiles: which samples, which functions, which call tree, and when. No I/O.

mod breakdown;
mod naming;
mod rows;
mod selection;
mod tally;
mod timeline;
mod tree;
mod wall_time;

pub use breakdown::{Breakdown, attribute_keys};
pub use naming::{Naming, runtime_problems};
pub use rows::{
    CPU, RAN_AND_WAITED, SERVICE, TICKS, TRACE_ID, WAITS, default_type, extent, find_type, types,
};
pub use selection::{Condition, Selection};
pub use tally::{Amount, FunctionWeight, Side, Tally};
pub use timeline::Timeline;
pub use tree::{Node, Tree};
pub use wall_time::{SpanLabel, SpanTrees, TimedSpan, Times, WallTime, has_waits};

#[cfg(test)]
mod tests;
