//! The BPF programs, and a safe, typed loader around them. It knows no language by name.

mod error;
mod examine;
mod host;
mod probes;
mod records;
mod ring;
mod sampler;
mod sideband;
mod sizes;
mod sys;
mod tables;
mod trigger;
mod walker;

pub use error::Error;
pub use examine::{Verdict, examine_host};
pub use host::{lack_of_neighbours, missing_optional_capabilities, online_cpus, parse_cpu_list};
pub use probes::{Attachment, Place, Probe};
pub use records::{EventWords, Incarnation, Record, Sample, Sections, Snapshot};
pub use ring::Ring;
pub use sampler::{Losses, Sampler, Settings};
pub use sideband::{Change, Event, Events, Mapped, Sideband};
pub use sizes::{MAX_GUESSES, MemoryLimit};
pub use sys::bpf_function_lengths;
pub use tables::{KernelTables, Tables};
pub use trigger::{Measure, Source, Trigger, TriggerId};
pub use walker::{Processor, Start, Surroundings, UserStack, Walker};
