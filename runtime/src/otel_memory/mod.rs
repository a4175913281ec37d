//! A sampler of allocations inside the process, which reports through the USDTs of OpenTelemetry's design.

use std::rc::Rc;

use profcol_abi::{Action, Argument, UserProbe};
use profcol_executable::{Executable, FileId};

use crate::{
    Caches, Definition, Findings, HeapSource, Instance, Loaded, NotReady, Options, Resolved, Runtime, Status,
    Usdt, Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

#[derive(Clone)]
struct Sampler {
    probes: Result<Rc<[UserProbe]>, &'static str>,
    /// If it is our own library, which has none of the program's code.
    library: Option<FileId>,
}

fn probes_in(usdts: &[Usdt]) -> Option<Rc<[UserProbe]>> {
    let none = Argument::default();
    let named = |name: &'static str| usdts.iter().filter(move |usdt| usdt.name == name);
    let frees =
        named("otel_memory:free").map(|it| Some(it.probe(Action::Free, [it.argument(0)?, none, none, none])));
    // Without frees, everything would seem to stay in use.
    let has_frees = named("otel_memory:free").next().is_some();
    let allocations = named("otel_memory:alloc").map(|it| {
        let address = if has_frees { it.argument(0)? } else { none };
        Some(it.probe(Action::Sample, [it.argument(2)?, it.argument(1)?, address, none]))
    });
    // They are attached in this order, so that no block is seen whose free is not.
    frees.chain(allocations).collect()
}

fn recognize(Executable { elf, id, .. }: &Executable, options: &Options) -> Option<Rc<dyn Runtime>> {
    let usdts = options.profiles_memory.then(|| Usdt::all_in(elf))?;
    usdts.iter().find(|usdt| usdt.name == "otel_memory:alloc")?;
    let probes = probes_in(&usdts)
        .ok_or("an argument of its `otel_memory` USDTs cannot be read; pass each in a register");
    Some(Rc::new(Sampler { probes, library: elf.exported("profcol_malloc_sampler").map(|_| *id) }))
}

/// For a library that is probed before any process has loaded it.
pub fn probes_of_sampler(executable: &Executable) -> Option<Rc<[UserProbe]>> {
    probes_in(&Usdt::all_in(&executable.elf))
}

impl Runtime for Sampler {
    fn attach(self: Rc<Self>, _: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        Ok(Box::new((*self).clone()))
    }
}

impl Instance for Sampler {
    fn heap_source(&self) -> Option<HeapSource> {
        self.probes.clone().ok().map(HeapSource::Probes)
    }

    fn resolve(&mut self, walked: &Walked<'_>, _: Findings<'_>, _: &mut Caches, into: &mut Resolved) {
        if let Some(library) = self.library {
            // What it costs itself stays in sight.
            let own = if walked.allocated.is_some() { 0 } else { walked.innermost_in(library).end };
            into.hidden.extend(walked.all_in(library).filter(|at| *at >= own));
        }
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        match self.probes {
            Ok(_) => Status::of_frames("a sampler of allocations".to_owned()),
            Err(problem) => Status::problem(problem.to_owned()),
        }
    }
}
