//! Records in, profiles out. `docs/architecture.md` has the glossary and a sample's way.
//!
//! [`Profiler`] drives the stages with the running kernel. The stages reach the world only through traits, so
//! that tests can play any order of events.

mod budget;
mod claimed;
mod code;
mod driver;
mod events;
mod explain;
mod followed;
mod heaps;
mod identity;
mod process;
mod publisher;
mod regions;
#[cfg(feature = "testing")]
mod replay;
mod report;
mod runtimes;
mod settings;
mod stages;
mod tables;
#[cfg(test)]
mod tests;
mod tracker;
mod unwinder;
mod world;

pub use budget::{Budget, MIN_HEAP_MIB};
pub use driver::{Profiler, StartError};
pub use events::{Counted, Event, Origin, Weight};
pub use explain::{Facts, MappingFacts};
#[cfg(feature = "testing")]
pub use replay::{Outcome, Replay};
pub use settings::{Follow, Memory, Selector, Settings, cpu_trigger, off_cpu_trigger};
pub use world::{Counter, Gauge, Loss, Sink};
