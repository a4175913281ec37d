//! What the tests stand on: places to run in, the tools they need, and independent readers of the output.

mod case;
mod guest;
mod kernel;
mod otlp;
mod rules;
mod runner;
pub mod synthetic;
pub mod tools;

pub use case::{Case, Machine};
pub use kernel::Kernel;
pub use otlp::{Frame, Recording, Sample};
pub use runner::{Suite, skip};
