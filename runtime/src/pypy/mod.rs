//! PyPy, whose generated code BPF steps. Its frames refer to their code by numbers, and only a search of its moving
//! heap would give their names.

use std::rc::Rc;

use profcol_executable::Executable;

use crate::interpreted::replace_generated;
use crate::{
    Caches, Definition, Findings, Function, Instance, Loaded, NotReady, Options, Resolved, Runtime, Status,
    Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

#[derive(Clone)]
struct Pypy {
    compiled: Rc<Function>,
}

fn recognize(Executable { elf, .. }: &Executable, _: &Options) -> Option<Rc<dyn Runtime>> {
    elf.exported("pypy_setup_home")?;
    Some(Rc::new(Pypy { compiled: Function::new("native", "(compiled code)", "".into(), 0) }))
}

impl Runtime for Pypy {
    fn attach(self: Rc<Self>, _: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        Ok(Box::new((*self).clone()))
    }

    fn reads_perf_maps(&self) -> bool {
        true
    }
}

impl Instance for Pypy {
    fn layout(&self) -> Option<&[u8]> {
        Some(&[])
    }

    fn claims_generated_code(&self) -> bool {
        true
    }

    fn resolve(&mut self, walked: &Walked<'_>, _: Findings<'_>, _: &mut Caches, into: &mut Resolved) {
        replace_generated(walked, &self.compiled, into);
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::problem("PyPy, with native frames only: profcol cannot name its Python functions".to_owned())
    }
}
