//! The thread context's schema `nodejs_v1_dev`, in which the record follows an `AsyncLocalStorage`.

use std::rc::Rc;

use object::elf::STT_TLS;
use profcol_abi::TlsPlace;
use profcol_executable::Executable;

use crate::tls::Variable;
use crate::{
    Caches, Definition, Findings, Instance, Loaded, NotReady, Options, Resolved, Runtime, Status, Walked,
    spans,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };

struct Addon(Variable);

fn recognize(Executable { elf, .. }: &Executable, options: &Options) -> Option<Rc<dyn Runtime>> {
    options.disabled.iter().all(|name| name != "thread_context").then_some(())?;
    let symbol =
        elf.exported("otel_thread_ctx_nodejs_v1").filter(|it| it.kind == STT_TLS && it.size >= 32)?;
    Some(Rc::new(Addon(Variable::of(&symbol, elf)?)))
}

impl Runtime for Addon {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        Ok(Box::new(Reader(self.0.place(loaded).ok_or(NotReady)?)))
    }
}

struct Reader(TlsPlace);

impl Instance for Reader {
    fn layout(&self) -> Option<&[u8]> {
        Some(bytemuck::bytes_of(&self.0))
    }

    fn resolve(&mut self, _: &Walked<'_>, findings: Findings<'_>, _: &mut Caches, into: &mut Resolved) {
        spans::offer(findings, into);
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::of_spans("it publishes them in the thread context for Node.js")
    }
}
