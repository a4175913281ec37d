//! Names the Python frames that BPF found, and puts them among the native ones.

use std::rc::Rc;

use profcol_abi::ChainEntry;
use profcol_sys::{LoadBias, ProcessAddress};

use super::abi::{PYTHON_ON_C_STACK, PythonEnd, PythonEntry, PythonLayout, PythonStyle};
use super::interpreter::Interpreter;
use super::layout::Layout;
use super::thread::WayToThread;
use crate::interpreted::{Namer, frames_in};
use crate::objects::read_value;
use crate::{Caches, Findings, Instance, Loaded, Resolved, Status, Walked};

pub(super) struct Python {
    interpreter: Rc<Interpreter>,
    bias: LoadBias,
    layout: PythonLayout,
    way: WayToThread,
    namer: Namer<Layout>,
    list_to_publish: u64,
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
        let mut python = Self {
            interpreter,
            bias: loaded.bias,
            layout,
            way: WayToThread::default(),
            namer,
            list_to_publish: 0,
        };
        python.refresh(loaded);
        python
    }

    fn is_evaluator(&self, address: ProcessAddress) -> bool {
        self.interpreter.evaluator.iter().any(|part| part.contains(&self.bias.to_file(address).0))
    }

    /// Gives each entry with the native frame that runs it, and leaves the `evaluators` that run none.
    fn place(
        &self,
        walked: &Walked<'_>,
        entries: &[PythonEntry],
        evaluators: &mut Vec<usize>,
    ) -> Vec<(ChainEntry, usize)> {
        let outside = walked.addresses.len();
        let widened = |it: &PythonEntry| ChainEntry {
            object: it.address,
            owner: 0,
            position: it.position,
            check: it.check,
        };
        if self.layout.offsets.style == PythonStyle::CallPerFrame as u8 {
            // The innermost has not linked its frame yet, or has unlinked it.
            let first =
                usize::from(walked.is_whole && evaluators.len() == entries.len() + 1 && evaluators[0] <= 2);
            let natives = evaluators.drain(first..evaluators.len().min(first + entries.len()));
            return entries.iter().map(widened).zip(natives.chain(std::iter::repeat(outside))).collect();
        }
        let (mut placed, mut holders, mut native) = (Vec::with_capacity(entries.len()), Vec::new(), 0);
        for run in entries.split_inclusive(is_on_c_stack) {
            let (run, on_stack) = match run {
                [run @ .., last] if is_on_c_stack(last) => (run, Some(last.address)),
                _ => (run, None),
            };
            // The chains of several interpreters come in any order.
            let holder =
                |address| walked.frame_holding(address, native).or_else(|| walked.frame_holding(address, 0));
            native = on_stack.and_then(holder).unwrap_or(outside);
            placed.extend(run.iter().map(|entry| (widened(entry), native)));
            holders.push(native);
        }
        holders.sort_unstable();
        evaluators.retain(|evaluator| holders.binary_search(evaluator).is_err());
        placed
    }

    /// Tells whether there are interpreters of which BPF has not known. From now on it looks through all.
    fn finds_subinterpreters(&mut self, walked: &Walked<'_>) -> bool {
        let list = self.bias.to_process(self.interpreter.list);
        let has_several =
            || read_value(walked.process, list).is_some_and(|[newest, main]: [u64; 2]| newest != main);
        if self.layout.interpreters == 0 && self.list_to_publish == 0 && has_several() {
            self.list_to_publish = list.0;
        }
        self.list_to_publish != 0
    }
}

impl Instance for Python {
    fn layout(&self) -> Option<&[u8]> {
        self.way.is_usable.then(|| bytemuck::bytes_of(&self.layout))
    }

    fn is_settled(&self) -> bool {
        self.way.is_settled && self.list_to_publish == 0
    }

    fn refresh(&mut self, loaded: &Loaded<'_>) {
        self.way.refresh(&self.interpreter, loaded);
        (self.layout.key, self.layout.variable) = (self.way.key, self.way.variable);
        self.layout.interpreters |= std::mem::take(&mut self.list_to_publish);
    }

    fn resolve(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        caches: &mut Caches,
        into: &mut Resolved,
    ) {
        // `-X perf` calls the evaluator through a trampoline for each function, which would stand twice.
        into.hidden
            .extend(walked.generated().filter(|at| *at > 0 && self.is_evaluator(walked.addresses[at - 1])));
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
        let mut idle = frames_in(walked, &self.interpreter.evaluator, self.bias);
        let innermost = idle.first().copied();
        self.namer.add(walked, &self.place(walked, entries, &mut idle), &mut caches.code, into);
        // Only the innermost can be without frames. Any other runs those of a chain that has not been found.
        if walked.is_whole && !idle.is_empty() {
            into.is_cut |= self.finds_subinterpreters(walked) || idle.last().copied() != innermost;
        }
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
