//! What a process has beyond native frames: interpreters, generated code and the active span.
//!
//! A runtime is a folder with a line in the list below. `docs/architecture.md` says how to add one.

mod cache;
mod frames;
#[cfg(any(test, feature = "testing"))]
pub mod fuzzing;
mod heap;
mod inspected;
mod interpreted;
pub mod jit;
mod machine_code;
mod objects;
pub mod process_context;
mod recent;
mod scopes;
mod seam;
mod spans;
mod tls;
mod usdt;

pub use cache::Caches;
pub use frames::{Findings, Frame, Function, Resolved, Span, SpanFault, Walked};
pub use heap::{AllocationSite, HeapReader, HeapSource};
pub use inspected::{ContextState, Fork, Inspected};
pub use otel_memory::probes_of_sampler;
pub use python::python_offsets;
pub use seam::{Definition, Instance, Loaded, NotReady, Options, Runtime, Status};
pub use usdt::Usdt;

macro_rules! runtimes {
    ($($(#[$condition:meta])* $name:ident,)*) => {
        $($(#[$condition])* mod $name;)*

        /// With their names in `interpreters`. A runtime's position is its number in a layout.
        pub const RUNTIMES: &[(&str, Definition)] = &[$($(#[$condition])* (stringify!($name), $name::DEFINITION),)*];
    };
}

// `ebpf/build.rs` reads this list too. Sources of the span come first, in order of trust.
runtimes! {
    thread_context,
    node_context,
    go,
    go_spans,
    java_spans,
    node_spans,
    python_spans,
    obi,
    python,
    v8,
    hotspot,
    ruby,
    php,
    perl,
    beam,
    dotnet,
    luajit,
    pypy,
    #[cfg(feature = "testing")] toy,
    go_heap,
    otel_memory,
}

/// The table by which a version of a runtime is read, for the tests that compare it with that version's headers.
pub fn offsets(runtime: &str, version: &str) -> Option<String> {
    match runtime {
        "perl" => Some(perl::offsets(version.strip_prefix("5.")?.parse().ok()?)),
        "php" => php::offsets(version),
        "ruby" => Some(ruby::offsets()),
        _ => None,
    }
}
