//! What a process has beyond native frames.
//!
//! A runtime is a module with a line in [`RUNTIMES`]. It recognises itself in an executable, fills in its
//! part of the [`Hooks`] that BPF is given for a process, and makes frames of the [`Note`]s that BPF returns.
//! `ebpf/bpf/runtime/` has the other half of each.

mod frames;
mod go;
pub mod jit;
mod notes;
pub mod process_context;
mod python;
mod span;
mod thread_context;
mod tls;

use std::rc::Rc;

use bytemuck::{Pod, Zeroable};
pub use frames::{Frame, Frames, Function, Reader, Walked};
pub use go::label_lengths;
pub use notes::{Note, Notes};
use profcol_executable::Executable;
use profcol_process::Task;
pub use python::python_offsets;
pub use span::{Span, SpanFault};

/// The name that turns [`thread_context`] off.
pub const THREAD_CONTEXT: &str = "thread_context";

type Recognize = fn(&Executable) -> Option<Rc<dyn Runtime>>;

/// By their names in `interpreters`.
const RUNTIMES: [(&str, Recognize); 7] = [
    (THREAD_CONTEXT, thread_context::recognize),
    ("go", go::recognize),
    ("python", python::recognize),
    ("v8", |file| jit::V8.recognize(file)),
    ("hotspot", |file| jit::HOTSPOT.recognize(file)),
    ("beam", |file| jit::BEAM.recognize(file)),
    ("dotnet", |file| jit::DOTNET.recognize(file)),
];

pub fn is_supported(name: &str) -> bool {
    RUNTIMES.iter().any(|(known, _)| *known == name)
}

/// The runtimes in an executable, with their names.
pub fn recognize(executable: &Executable) -> Vec<(&'static str, Rc<dyn Runtime>)> {
    RUNTIMES.into_iter().filter_map(|(name, recognize)| Some((name, recognize(executable)?))).collect()
}

/// A runtime as one executable has it.
pub trait Runtime {
    /// Gives nothing if the process is not ready yet, as while its loader is still at work.
    fn attach(&self, _: &Loaded<'_>, _: &mut Hooks) -> Option<()> {
        Some(())
    }

    /// What names its frames in one process.
    fn reader(self: Rc<Self>, _: &Loaded<'_>) -> Option<Box<dyn Reader>> {
        None
    }

    /// Whether the code in the process's plain memory is this runtime's.
    fn generates_code(&self) -> bool {
        false
    }
}

/// A running process's memory.
pub trait Memory {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()>;

    fn word(&self, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes).map(|()| u64::from_le_bytes(bytes))
    }
}

/// An executable as one process has loaded it.
pub struct Loaded<'a> {
    /// What is added to the file's addresses.
    pub bias: u64,
    pub memory: &'a dyn Memory,
    pub tasks: &'a [Task],
    pub uses_musl: bool,
}

/// `struct hooks` of the BPF programs. All zeros ask for nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Hooks {
    thread_context: [tls::Place; 2],
    go: go::Layout,
    python: python::Hook,
}

impl Hooks {
    pub fn reads_thread_context(&self) -> bool {
        self.thread_context[0].is_set()
    }

    pub fn reads_go_labels(&self) -> bool {
        self.go != go::Layout::default()
    }

    pub fn without_thread_context(self) -> Self {
        Self { thread_context: Default::default(), ..self }
    }
}
