//! The frames that a runtime adds to a native stack.

use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use profcol_process::{CodeMapping, Task};

use crate::Notes;

/// A larger distance between two frames is a switch to another stack.
const MAX_FRAME_BYTES: u32 = 16 << 20;

#[derive(Debug)]
pub struct Function {
    /// No other function has it.
    pub id: u64,
    /// The value of `profile.frame.type`.
    pub kind: &'static str,
    pub name: Box<str>,
    pub file: Rc<str>,
    pub start_line: u32,
}

impl Function {
    pub(crate) fn new(kind: &'static str, name: &str, file: Rc<str>, start_line: u32) -> Rc<Self> {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        Rc::new(Self {
            id: LAST_ID.fetch_add(1, Ordering::Relaxed),
            kind,
            name: name.into(),
            file,
            start_line,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Frame {
    /// The position of the native frame that runs it. One past the last puts it outside them all.
    pub native: usize,
    /// Whether it is that native frame, and not a callee of it.
    pub replaces: bool,
    pub function: Rc<Function>,
    pub line: u32,
}

#[derive(Debug, Default)]
pub struct Frames {
    /// Innermost first.
    pub added: Vec<Frame>,
    /// The runtime's own chain could not be followed to its end.
    pub is_cut: bool,
    /// The native frames from this position on were reached by frame pointers that the code does not keep.
    pub unreliable_from: Option<usize>,
    /// How many frames could not be named.
    pub unnamed: usize,
}

/// A sample whose native stack has been walked.
pub struct Walked<'a> {
    pub tasks: &'a [Task],
    /// Of the sample and of the process's start, on the monotonic clock.
    pub time: u64,
    pub started: u64,
    pub now: &'a dyn Fn() -> u64,
    pub notes: Notes<'a>,
    /// Leaf first.
    pub addresses: &'a [u64],
    /// The low half of each frame's, where the runtime has asked BPF for them.
    pub stack_pointers: &'a [u32],
    pub is_whole: bool,
    /// Whether the process wrote the code at an address itself. Nothing if it has no such code.
    pub is_generated: Option<&'a dyn Fn(u64) -> bool>,
    pub jitdump: &'a dyn Fn() -> Option<CodeMapping>,
    /// The most that a reader may remember.
    pub cache_bytes: usize,
}

impl Walked<'_> {
    /// The first frame from `first` on whose part of the stack holds `address`.
    pub(crate) fn frame_holding(&self, address: u64, first: usize) -> Option<usize> {
        let holds = |bounds: &[u32]| {
            let size = bounds[1].wrapping_sub(bounds[0]);
            (address as u32).wrapping_sub(bounds[0]) < size && size < MAX_FRAME_BYTES
        };
        let known = self.stack_pointers.get(first..self.stack_pointers.len().min(self.addresses.len()))?;
        known.windows(2).position(holds).map(|position| first + position)
    }
}

/// Names one runtime's frames in one process.
pub trait Reader {
    fn read(&mut self, walked: &Walked<'_>, frames: &mut Frames);

    /// What `profcol explain` says about it.
    fn describe(&mut self, walked: &Walked<'_>) -> String;

    /// Forgets what has not been needed since the last call.
    fn tidy(&mut self);

    fn heap_bytes(&self) -> usize;
}
