//! Wire formats to and from the model: OTLP in protobuf and JSON, pprof, folded stacks and those of other profilers.

pub mod deflate;
mod error;
pub mod file;
pub mod folded;
pub mod foreign;
mod limits;
pub mod otlp;
pub mod pprof;
pub mod schema;
mod wire;

pub use error::DecodeError;

#[cfg(test)]
mod tests;
