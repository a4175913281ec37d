//! Perl, whose contexts BPF follows after the native walk.

mod abi;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod fuzz;
mod names;

use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use profcol_executable::{ElfAddress, Executable};

use self::abi::PerlLayout;
use self::names::Perl;
use crate::interpreted::{Namer, Unknown, frames_in};
use crate::machine_code::{extent_of, value_of, whole_function};
use crate::objects::read_value;
use crate::{
    Caches, Definition, Findings, Instance, Loaded, NotReady, Options, Resolved, Runtime, Status, Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };
const VERSIONS: RangeInclusive<u8> = 28..=44;

struct Program {
    perl: Perl,
    /// Of `PL_thr_key`, or without threads of `PL_curcop`, `PL_curstackinfo` and `PL_op`.
    variables: Vec<ElfAddress>,
    evaluator: Vec<Range<u64>>,
    /// `perl_run`, which starts the main program.
    starter: [Range<u64>; 1],
}

fn recognize(Executable { elf, .. }: &Executable, _: &Options) -> Option<Rc<dyn Runtime>> {
    let evaluator = whole_function(elf, extent_of(&elf.exported("Perl_runops_standard")?));
    let starter = [extent_of(&elf.exported("perl_run")?)];
    let minor: u8 = value_of(elf, "PL_version").unwrap_or(0);
    if !VERSIONS.contains(&minor) {
        return Some(Unknown::because("Perl", &format!("profcol reads 5.28 to 5.44, and this is 5.{minor}")));
    }
    let addresses =
        |names: &[&str]| names.iter().map(|it| Some(ElfAddress(elf.exported(it)?.value))).collect();
    let without_threads: Option<Vec<_>> = addresses(&["PL_curcop", "PL_curstackinfo", "PL_op"]);
    let perl = Perl { minor, has_threads: without_threads.is_none() };
    Some(match without_threads.or_else(|| addresses(&["PL_thr_key"])) {
        Some(variables) => Rc::new(Program { perl, variables, evaluator, starter }),
        None => Unknown::because("Perl", "it has several interpreters, and no threads"),
    })
}

fn layout_of(Perl { minor, has_threads }: Perl) -> PerlLayout {
    let statement = if minor >= 34 { 208 } else { 224 };
    let (context_bytes, code_in_context) = if minor >= 32 { (104, 72) } else { (96, 64) };
    let has_threads = has_threads.into();
    PerlLayout {
        statement,
        stack_info: statement + 16,
        op: 8,
        has_threads,
        context_bytes,
        code_in_context,
        ..PerlLayout::default()
    }
}

/// For the test that compares them with a version's headers.
pub(crate) fn offsets(minor: u8) -> String {
    use abi::*;
    let fixed = [
        PERL_COP_LINE,
        PERL_COP_FILE,
        PERL_CV_STASH,
        PERL_CV_NAME,
        PERL_CV_FLAGS,
        PERL_GV_NAME,
        PERL_GV_STASH,
    ];
    format!("{:?} {fixed:?}", layout_of(Perl { minor, has_threads: true }))
}

impl Runtime for Program {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let layout = PerlLayout { uses_musl: loaded.uses_musl.into(), ..layout_of(self.perl) };
        let mut process =
            Process { namer: Namer::new(self.perl), program: self, bias: loaded.bias, layout, looks: 0 };
        process.refresh(loaded);
        Ok(Box::new(process))
    }
}

struct Process {
    program: Rc<Program>,
    bias: profcol_sys::LoadBias,
    layout: PerlLayout,
    namer: Namer<Perl>,
    looks: u8,
}

impl Instance for Process {
    fn layout(&self) -> Option<&[u8]> {
        Some(bytemuck::bytes_of(&self.layout))
    }

    /// The key is 0 until it is made, and mostly afterwards too.
    fn is_settled(&self) -> bool {
        self.layout.key != 0 || self.looks >= 6
    }

    fn refresh(&mut self, loaded: &Loaded<'_>) {
        self.looks = self.looks.saturating_add(1);
        match self.program.variables.iter().map(|it| loaded.bias.to_process(*it)).collect::<Vec<_>>()[..] {
            [statement, stack_info, op] => {
                (self.layout.statement, self.layout.stack_info, self.layout.op) =
                    (statement.0, stack_info.0, op.0)
            }
            [key] => self.layout.key = read_value(loaded.process, key).unwrap_or(self.layout.key),
            _ => {}
        }
    }

    fn resolve(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        caches: &mut Caches,
        into: &mut Resolved,
    ) {
        let all = frames_in(walked, &self.program.evaluator, self.bias);
        // To catch an exception, the loop calls itself through one function, and goes on with the same frames.
        let mut evaluators: Vec<_> =
            all.chunk_by(|inner, outer| outer - inner <= 2).map(|same| same[same.len() - 1]).collect();
        // In a thread, a `BEGIN` block or an embedded interpreter, nothing runs the main program.
        if walked.is_whole && frames_in(walked, &self.program.starter, self.bias).is_empty() {
            evaluators.extend(evaluators.last().map(|outermost| outermost + 1));
        }
        // It is compiling or ending, and its statement is none of the main program's.
        if !evaluators.is_empty() || !walked.is_whole {
            self.namer.add_chain(walked, findings, &evaluators, &mut caches.code, into);
        }
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::of_frames(format!("Perl 5.{}, whose frames are read in BPF", self.program.perl.minor))
    }
}
