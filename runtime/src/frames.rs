//! What a runtime is given of a sample, and what it adds to it.

use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use profcol_abi::RawFrame;
use profcol_executable::{ElfAddress, Executable, FileId};
use profcol_process::CodeMapping;
use profcol_sys::{ProcessAddress, Timestamp};

use crate::inspected::Inspected;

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
    pub fn new(kind: &'static str, name: &str, file: Rc<str>, start_line: u32) -> Rc<Self> {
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
    /// Whether it stands for that native frame, and is not a callee of it.
    pub replaces: bool,
    pub function: Rc<Function>,
    pub line: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Some writers of Go labels leave it out.
    pub trace_id: Option<[u8; 16]>,
    pub span_id: [u8; 8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpanFault {
    Unreadable,
    Invalid,
}

impl Span {
    pub(crate) fn new(trace_id: Option<[u8; 16]>, span_id: [u8; 8]) -> Result<Self, SpanFault> {
        let is_valid = trace_id != Some([0; 16]) && span_id != [0; 8];
        is_valid.then_some(Self { trace_id, span_id }).ok_or(SpanFault::Invalid)
    }

    /// From a trace id and then a span id.
    pub(crate) fn from_words(words: &[u64]) -> Result<Self, SpanFault> {
        let [first, second, span_id] = *words else { return Err(SpanFault::Invalid) };
        Self::new(Some(bytemuck::cast([first, second])), span_id.to_ne_bytes())
    }
}

#[derive(Debug, Default)]
pub struct Resolved {
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// The runtime's own chain could not be followed to its end.
    pub is_cut: bool,
    /// The positions of native frames that are not shown, whatever names them.
    pub hidden: Vec<usize>,
    /// The native frames from this position on were reached by frame pointers that the code does not keep.
    pub unreliable_from: Option<usize>,
    /// How many of `frames` have no real name.
    pub unnamed: usize,
    pub span: Option<Result<Span, SpanFault>>,
    /// Names and values.
    pub labels: Vec<(String, String)>,
}

impl Resolved {
    /// The first source that names a span decides.
    pub(crate) fn offer_span(&mut self, span: Result<Span, SpanFault>) {
        if !matches!(self.span, Some(Ok(_))) {
            self.span = Some(span);
        }
    }
}

/// What one instance's C code has found in one sample.
#[derive(Clone, Copy, Debug, Default)]
pub struct Findings<'a> {
    /// The detail and the words of its chain. Nothing if BPF did not run it.
    pub section: Option<(u16, &'a [u64])>,
    pub raw_frames: &'a [RawFrame],
}

/// A sample whose native stack has been walked.
pub struct Walked<'a> {
    pub process: &'a Inspected<'a>,
    pub time: Timestamp,
    /// Leaf first.
    pub addresses: &'a [ProcessAddress],
    /// The low half of each frame's, where the runtime has asked BPF for them.
    pub stack_pointers: &'a [u32],
    pub is_whole: bool,
    /// It is there if the sample is of an allocation. The address is that of its class, or 0.
    pub allocated: Option<ProcessAddress>,
    /// The first frame at which the walk has resumed, with some frames missing inside it.
    pub gap: Option<usize>,
    /// Whether an address lies in generated code, outside the ranges that steppers claim. Nothing if there is no
    /// such code.
    pub is_generated: Option<&'a dyn Fn(ProcessAddress) -> bool>,
    pub jitdump: &'a dyn Fn() -> Option<CodeMapping>,
    /// The executable that a walk has passed through at an address, and the address in it.
    pub file_at: &'a dyn Fn(ProcessAddress) -> Option<(&'a Executable, ElfAddress)>,
}

impl Walked<'_> {
    /// The positions of the frames in generated code.
    pub(crate) fn generated(&self) -> impl Iterator<Item = usize> {
        self.is_generated
            .into_iter()
            .flat_map(move |test| (0..self.addresses.len()).filter(move |at| test(self.addresses[*at])))
    }

    /// The positions of the innermost frames, for as long as they are in one file.
    pub(crate) fn innermost_in(&self, file: FileId) -> std::ops::Range<usize> {
        let is_inside =
            |address: &&ProcessAddress| (self.file_at)(**address).is_some_and(|(it, _)| it.id == file);
        0..self.addresses.iter().take_while(is_inside).count()
    }

    /// The positions of the frames that are in one file.
    pub(crate) fn all_in(&self, file: FileId) -> impl Iterator<Item = usize> {
        let is_inside =
            move |at: &usize| (self.file_at)(self.addresses[*at]).is_some_and(|(it, _)| it.id == file);
        (0..self.addresses.len()).filter(is_inside)
    }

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
