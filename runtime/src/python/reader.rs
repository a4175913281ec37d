//! Names the Python frames that BPF found, and puts them among the native ones.

use std::rc::Rc;

use profcol_abi::ChainEntry;
use profcol_sys::{LoadBias, ProcessAddress};

use super::abi::{PYTHON_ON_C_STACK, PythonEnd, PythonEntry, PythonLayout, PythonStyle};
use super::interpreter::Interpreter;
use super::layout::Layout;
use super::thread::WayToThread;
use crate::interpreted::{Namer, frames_in};
use crate::{Caches, Findings, Instance, Loaded, Resolved, Status, Walked};

pub(super) struct Python {
    interpreter: Rc<Interpreter>,
    bias: LoadBias,
    layout: PythonLayout,
    way: WayToThread,
    namer: Namer<Layout>,
}

fn is_on_c_stack(entry: &PythonEntry) -> bool {
    [entry.position, entry.check] == [PYTHON_ON_C_STACK; 2]
}

impl Python {
    pub fn new(interpreter: Rc<Interpreter>, loaded: &Loaded<'_>) -> Self {
        let offsets = interpreter.layout.offsets;
        let layout =
            PythonLayout { offsets, may_use_musl: loaded.uses_musl.into(), ..PythonLayout::default() };
        let namer = Namer::new(interpreter.layout);
        let mut python = Self { interpreter, bias: loaded.bias, layout, way: WayToThread::default(), namer };
        python.refresh(loaded);
        python
    }

    fn is_evaluator(&self, address: ProcessAddress) -> bool {
        self.interpreter.evaluator.iter().any(|part| part.contains(&self.bias.to_file(address).0))
    }

    /// The native frames that run `count` Python frames, one each.
    fn evaluators(&self, walked: &Walked<'_>, count: usize) -> Vec<usize> {
        let mut found = frames_in(walked, &self.interpreter.evaluator, self.bias);
        // The innermost has not linked its frame yet, or has unlinked it.
        if walked.is_whole && found.len() == count + 1 && found[0] <= 2 {
            found.remove(0);
        }
        found
    }

    /// Gives each entry with the native frame that runs it.
    fn place(&self, walked: &Walked<'_>, entries: &[PythonEntry]) -> Vec<(ChainEntry, usize)> {
        let outside = walked.addresses.len();
        let widened = |it: &PythonEntry| ChainEntry {
            object: it.address,
            owner: 0,
            position: it.position,
            check: it.check,
        };
        if self.layout.offsets.style == PythonStyle::CallPerFrame as u8 {
            let natives =
                self.evaluators(walked, entries.len()).into_iter().chain(std::iter::repeat(outside));
            return entries.iter().map(widened).zip(natives).collect();
        }
        let mut placed = Vec::with_capacity(entries.len());
        let mut native = 0;
        for run in entries.split_inclusive(is_on_c_stack) {
            let (run, on_stack) = match run {
                [run @ .., last] if is_on_c_stack(last) => (run, Some(last.address)),
                _ => (run, None),
            };
            if !run.is_empty() {
                native =
                    on_stack.and_then(|address| walked.frame_holding(address, native)).unwrap_or(outside);
                placed.extend(run.iter().map(|entry| (widened(entry), native)));
            }
        }
        placed
    }
}

impl Instance for Python {
    fn layout(&self) -> Option<&[u8]> {
        self.way.is_usable.then(|| bytemuck::bytes_of(&self.layout))
    }

    fn is_settled(&self) -> bool {
        self.way.is_settled
    }

    fn refresh(&mut self, loaded: &Loaded<'_>) {
        self.way.refresh(&self.interpreter, loaded);
        (self.layout.key, self.layout.variable) = (self.way.key, self.way.variable);
    }

    fn resolve(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        caches: &mut Caches,
        into: &mut Resolved,
    ) {
        let is_evaluating =
            |from| walked.addresses.iter().skip(from).any(|address| self.is_evaluator(*address));
        let Some((end, words)) = findings.section else {
            // BPF did not know yet that this is Python.
            into.is_cut |= is_evaluating(0);
            return;
        };
        let is = |expected: PythonEnd| end == expected as u16;
        if is(PythonEnd::NoThread) || is(PythonEnd::NoFrames) {
            // The evaluator's first and last instructions have no frame. Its thread has a state even then.
            let is_cut = is_evaluating(usize::from(is(PythonEnd::NoFrames)));
            into.is_cut |= is_cut;
            // An interpreter that is set up again makes a new key.
            self.way.is_settled &= !(is_cut && is(PythonEnd::NoThread));
            return;
        }
        // A child of `posix_spawn` runs on a stack of its own, and sees the frames of its parent's thread.
        if walked.process.fork.is_some() && walked.is_whole && !is_evaluating(0) {
            return;
        }
        into.is_cut |= !is(PythonEnd::Whole);
        if is(PythonEnd::Cyclic) {
            return;
        }
        let (entries, first) = (bytemuck::try_cast_slice(words).unwrap_or_default(), into.frames.len());
        self.namer.add(walked, &self.place(walked, entries), &mut caches.code, into);
        let added = &into.frames[first..];
        // A sample in the instructions that link a frame can find a chain that belongs to no native frame.
        into.is_cut |=
            walked.is_whole && added.last().is_some_and(|frame| frame.native == walked.addresses.len());
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        let layout = &self.interpreter.layout;
        let build = if layout.is_free_threaded { ", free-threaded" } else { "" };
        let sentence = format!("CPython 3.{}{build}, whose frames are read in BPF", layout.minor);
        Status::of_frames(sentence)
    }
}
