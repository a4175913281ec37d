//! Questions about profiles: which samples, which functions, which call tree, and when. No I/O.

mod breakdown;
mod calls;
mod change;
mod condition;
mod export;
mod frames;
mod naming;
mod rows;
mod selection;
mod tally;
mod timeline;
mod tree;
mod wall_time;

pub use breakdown::{Breakdown, attribute_keys};
pub use calls::{Call, LineWeight};
pub use change::{Change, Order, Shift, Yardstick};
pub use condition::Condition;
pub use frames::{Frames, keep_language_frames};
pub use naming::{Naming, runtime_problems};
pub use rows::{
    CPU, EVERY_TYPE, RAN_AND_WAITED, SERVICE, THREAD, TICKS, TRACE_ID, WAITS, default_type, extent,
    find_type, service_of, types,
};
pub use selection::Selection;
pub use tally::{Amount, FunctionWeight, Sum, Tally};
pub use timeline::Timeline;
pub use tree::{Node, Tree};
pub use wall_time::{SpanLabel, SpanTrees, TimedSpan, Times, WallTime, has_waits};

#[cfg(test)]
mod tests;
