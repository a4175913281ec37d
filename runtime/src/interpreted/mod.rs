//! What the interpreters share whose chains of frames BPF follows: naming them, and their place among native frames.

mod names;
mod places;

use std::ops::Range;
use std::rc::Rc;

use profcol_abi::{ChainEnd, ChainEntry};
use profcol_sys::LoadBias;

pub(crate) use self::names::{Code, Key, Language, Namer, line_in, line_table};
use crate::cache::CodeCache;
use crate::{
    Caches, Findings, Frame, Function, Instance, Loaded, NotReady, Resolved, Runtime, Status, Walked,
};

/// A runtime whose frames cannot be read, with a sentence that says why.
#[derive(Clone)]
pub(crate) struct Unknown(pub String);

impl Unknown {
    pub fn because(title: &str, reason: &str) -> Rc<dyn Runtime> {
        Rc::new(Self(format!("{title}, with native frames only: {reason}")))
    }
}

impl Runtime for Unknown {
    fn attach(self: Rc<Self>, _: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        Ok(Box::new((*self).clone()))
    }
}

impl Instance for Unknown {
    fn resolve(&mut self, _: &Walked<'_>, _: Findings<'_>, _: &mut Caches, _: &mut Resolved) {}

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::problem(self.0.clone())
    }
}

/// The positions of the native frames that lie in some parts of a file.
pub(crate) fn frames_in(walked: &Walked<'_>, parts: &[Range<u64>], bias: LoadBias) -> Vec<usize> {
    let is_inside =
        |at: &usize| parts.iter().any(|part| part.contains(&bias.to_file(walked.addresses[*at]).0));
    (0..walked.addresses.len()).filter(is_inside).collect()
}

/// Shows each frame of generated code as `function`. The chain has what it stands for.
pub(crate) fn replace_generated(walked: &Walked<'_>, function: &Rc<Function>, into: &mut Resolved) {
    // Compiled code notes its position only before a call, so the innermost frame has that of the last one.
    if walked.generated().next() == Some(0)
        && let Some(innermost) = into.frames.first_mut()
    {
        innermost.line = innermost.function.start_line;
    }
    into.frames.extend(walked.generated().map(|native| Frame {
        native,
        replaces: true,
        function: function.clone(),
        line: 0,
    }));
}

impl<L: Language> Namer<L> {
    /// Adds a chain's frames. `evaluators` are the native frames of which each runs those up to a boundary.
    pub fn add_chain(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        evaluators: &[usize],
        cache: &mut CodeCache,
        into: &mut Resolved,
    ) {
        let is = |expected: ChainEnd| findings.section.is_some_and(|(end, _)| end == expected as u16);
        let Some((_, words)) = findings.section.filter(|_| !is(ChainEnd::NoThread) && !is(ChainEnd::Cyclic))
        else {
            into.is_cut |= !evaluators.is_empty() || walked.gap.is_some();
            return;
        };
        // A child of `posix_spawn` runs on a stack of its own, and sees the frames of its parent's thread.
        if walked.process.fork.is_some() && walked.is_whole && evaluators.is_empty() {
            return;
        }
        let entries: &[ChainEntry] = bytemuck::try_cast_slice(words).unwrap_or_default();
        let known_up_to = (is(ChainEnd::Cut) || !walked.is_whole).then_some(walked.addresses.len());
        let (placed, fits) = places::place(entries, evaluators, walked.gap.or(known_up_to));
        into.is_cut |= is(ChainEnd::Cut) || !fits;
        self.add(walked, &placed, cache, into);
    }
}
