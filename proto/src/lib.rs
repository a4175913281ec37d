//! Wire formats to and from the model: OTLP, pprof and folded stacks.

pub mod folded;
pub mod otlp;
pub mod pprof;
mod wire;
