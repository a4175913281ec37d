//! Names the Python frames that BPF found, and puts them among the native ones.

use std::rc::Rc;
use std::time::Duration;

use profcol_sys::{LoadBias, ProcessAddress, Timestamp};

use super::abi::{PYTHON_ON_C_STACK, PythonEnd, PythonEntry, PythonLayout, PythonStyle};
use super::interpreter::Interpreter;
use super::thread::WayToThread;
use super::{code, lines};
use crate::cache::{CodeCache, Owner};
use crate::{Caches, Findings, Frame, Function, Instance, Loaded, Resolved, Status, Walked};

const KIND: &str = "cpython";
/// How long a process whose memory cannot be opened is left alone.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Python {
    interpreter: Rc<Interpreter>,
    bias: LoadBias,
    layout: PythonLayout,
    way: WayToThread,
    owner: Owner,
    unknown: Rc<Function>,
    next_read: Timestamp,
}

fn is_on_c_stack(entry: &PythonEntry) -> bool {
    [entry.position, entry.check] == [PYTHON_ON_C_STACK; 2]
}

impl Python {
    pub fn new(interpreter: Rc<Interpreter>, loaded: &Loaded<'_>) -> Self {
        let offsets = interpreter.layout.offsets;
        let layout =
            PythonLayout { offsets, may_use_musl: loaded.uses_musl.into(), ..PythonLayout::default() };
        let mut python = Self {
            interpreter,
            bias: loaded.bias,
            layout,
            way: WayToThread::default(),
            owner: Owner::default(),
            unknown: Function::new(KIND, "[unknown Python code]", "".into(), 0),
            next_read: Timestamp::default(),
        };
        python.refresh(loaded);
        python
    }

    /// Reads the code objects that are not cached, and gives whether there were any.
    fn learn(&mut self, walked: &Walked<'_>, entries: &[PythonEntry], cache: &mut CodeCache) -> bool {
        let keys =
            entries.iter().filter(|entry| !is_on_c_stack(entry)).map(|entry| (entry.address, entry.check));
        let mut missing: Vec<_> =
            keys.filter(|&(address, check)| cache.get(&self.owner, address, check).is_none()).collect();
        if missing.is_empty() || walked.time < self.next_read {
            return false;
        }
        missing.sort_unstable();
        missing.dedup();
        self.next_read = walked.time + RETRY_INTERVAL;
        // The code that a memory has been asked for in vain.
        let mut absent = Vec::new();
        for memory in walked.process.memories() {
            self.next_read = Timestamp::default();
            let (layout, wanted, mut budget) = (self.interpreter.layout, missing.clone(), cache.limit / 2);
            let found = memory.inspect(move |memory| {
                let within_budget = |(address, check)| {
                    let code = code::read(&layout, memory, ProcessAddress(address), check);
                    budget =
                        budget.checked_sub(code.as_ref().map_or(0, |it| it.lines.len() + it.file.len()))?;
                    Some(code)
                };
                wanted.into_iter().map_while(within_budget).collect::<Vec<_>>()
            });
            let mut found = found.into_iter().flatten();
            missing.retain(|&(address, check)| {
                let Some(answer) = found.next() else { return true };
                let Some(code) = answer else {
                    absent.push((address, check));
                    return true;
                };
                let function = Function::new(KIND, &code.name, cache.file(&code.file), code.first_line);
                cache.insert(&self.owner, address, check, function, code.lines);
                false
            });
            if missing.is_empty() {
                break;
            }
        }
        for (address, check) in absent.into_iter().filter(|key| missing.binary_search(key).is_ok()) {
            cache.insert(&self.owner, address, check, self.unknown.clone(), Box::default());
        }
        true
    }

    /// Gives nothing for the frame that 3.13 and later put under `__init__`, which Python hides too.
    fn frame(&self, entry: &PythonEntry, native: usize, cache: &mut CodeCache) -> Option<Frame> {
        let (function, line) = match cache.get(&self.owner, entry.address, entry.check) {
            None => (self.unknown.clone(), 0),
            Some(code) => {
                let line = code.line_at(entry.position, |code| match entry.position as i32 {
                    -1 => code.function.start_line,
                    position => lines::line_at(
                        self.interpreter.layout.minor,
                        &code.lines,
                        code.function.start_line,
                        position,
                    ),
                });
                (code.function.clone(), line)
            }
        };
        (&*function.file != "__init__").then_some(Frame { native, replaces: false, function, line })
    }

    fn is_evaluator(&self, address: ProcessAddress) -> bool {
        self.interpreter.evaluator.iter().any(|part| part.contains(&self.bias.to_file(address).0))
    }

    /// The native frames that run `count` Python frames, one each.
    fn evaluators(&self, walked: &Walked<'_>, count: usize) -> Vec<usize> {
        let mut found: Vec<_> =
            (0..walked.addresses.len()).filter(|at| self.is_evaluator(walked.addresses[*at])).collect();
        // The innermost has not linked its frame yet, or has unlinked it.
        if walked.is_whole && found.len() == count + 1 && found[0] <= 2 {
            found.remove(0);
        }
        found
    }

    /// Adds a frame for each entry, below the native frame that runs it.
    fn place(
        &self,
        walked: &Walked<'_>,
        entries: &[PythonEntry],
        cache: &mut CodeCache,
        frames: &mut Vec<Frame>,
    ) {
        let outside = walked.addresses.len();
        if self.layout.offsets.style == PythonStyle::CallPerFrame as u8 {
            let natives =
                self.evaluators(walked, entries.len()).into_iter().chain(std::iter::repeat(outside));
            frames.extend(
                entries.iter().zip(natives).filter_map(|(entry, native)| self.frame(entry, native, cache)),
            );
            return;
        }
        let mut native = 0;
        for run in entries.split_inclusive(is_on_c_stack) {
            let (run, on_stack) = match run {
                [run @ .., last] if is_on_c_stack(last) => (run, Some(last.address)),
                _ => (run, None),
            };
            if !run.is_empty() {
                native =
                    on_stack.and_then(|address| walked.frame_holding(address, native)).unwrap_or(outside);
                frames.extend(run.iter().filter_map(|entry| self.frame(entry, native, cache)));
            }
        }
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
        let unnamed = |frames: &[Frame], unknown: &Function| {
            frames.iter().filter(|it| it.function.id == unknown.id).count()
        };
        into.frames.reserve(entries.len());
        self.place(walked, entries, &mut caches.code, &mut into.frames);
        if unnamed(&into.frames[first..], &self.unknown) > 0 && self.learn(walked, entries, &mut caches.code)
        {
            into.frames.truncate(first);
            self.place(walked, entries, &mut caches.code, &mut into.frames);
        }
        let added = &into.frames[first..];
        // A sample in the instructions that link a frame can find a chain that belongs to no native frame.
        into.is_cut |=
            walked.is_whole && added.last().is_some_and(|frame| frame.native == walked.addresses.len());
        into.unnamed += unnamed(added, &self.unknown);
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        let layout = &self.interpreter.layout;
        let build = if layout.is_free_threaded { ", free-threaded" } else { "" };
        let sentence = format!("CPython 3.{}{build}, whose frames are read in BPF", layout.minor);
        Status::of_frames(sentence)
    }
}
