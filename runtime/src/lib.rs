//! What a process has beyond native frames. Each module recognises its runtime in an executable, fills in
//! its part of the [`Hooks`] that BPF is given for a process, and reads the [`Note`]s that BPF returns.
//! `ebpf/bpf/runtime/` has the other half of each.

mod go;
mod notes;
pub mod process_context;
mod span;
mod thread_context;
mod tls;

use bytemuck::{Pod, Zeroable};
pub use go::label_lengths;
pub use notes::{Note, Notes};
use profcol_executable::Executable;
pub use span::{Span, SpanFault};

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
    pub uses_musl: bool,
}

/// `struct hooks` of the BPF programs. All zeros ask for nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Hooks {
    thread_context: [tls::Place; 2],
    go: go::Layout,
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

/// Which runtimes are looked for.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub thread_context: bool,
    pub go_labels: bool,
}

/// A runtime in an executable.
#[derive(Clone, Debug)]
pub enum Finding {
    ThreadContext(tls::Variable),
    Go(go::Runtime),
}

impl Finding {
    pub fn all_in(executable: &Executable, wanted: Wanted) -> Vec<Self> {
        let thread_context = wanted.thread_context.then(|| thread_context::recognize(&executable.elf));
        let go = wanted.go_labels.then(|| go::Runtime::recognize(executable));
        [thread_context.flatten().map(Self::ThreadContext), go.flatten().map(Self::Go)]
            .into_iter()
            .flatten()
            .collect()
    }

    /// Gives nothing if the process is not ready yet, as while its loader is still at work.
    pub fn attach(&self, loaded: &Loaded<'_>, hooks: &mut Hooks) -> Option<()> {
        match self {
            Self::ThreadContext(variable) => {
                let place = variable.place(loaded)?;
                // Two libraries can each have a variable of their own.
                if !hooks.thread_context.contains(&place) {
                    hooks.thread_context[usize::from(hooks.reads_thread_context())] = place;
                }
            }
            Self::Go(runtime) => hooks.go = runtime.layout(loaded)?,
        }
        Some(())
    }
}
