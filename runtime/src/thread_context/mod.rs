//! OpenTelemetry's thread context: a thread-local pointer to the active span's record.

mod abi;

use std::rc::Rc;

use object::elf::{PT_TLS, SHT_SYMTAB, STT_TLS};
use profcol_executable::Executable;

use self::abi::ThreadContextLayout;
use crate::tls::Variable;
use crate::{
    Caches, ContextState, Definition, Findings, Instance, Loaded, NotReady, Options, Resolved, Runtime,
    Status, Walked, spans,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };
const SYMBOL: &str = "otel_thread_ctx_v1";
const OF_ELASTIC: &str = "elastic_apm_profiling_correlation_tls_v1";

#[derive(Clone, Copy)]
struct ThreadContext {
    variable: Variable,
    is_elastic: bool,
}

/// The standard asks for `.dynsym`, where a static program or one without a linker flag cannot have it.
fn recognize(Executable { elf, .. }: &Executable, _: &Options) -> Option<Rc<dyn Runtime>> {
    elf.segments.iter().find(|segment| segment.kind == PT_TLS)?;
    let symbols = elf.exported(SYMBOL).into_iter().chain(elf.symbols(SHT_SYMTAB));
    let mut pointers = symbols.filter(|symbol| symbol.kind == STT_TLS && symbol.size == 8).take(1 << 16);
    let standard = pointers.find(|symbol| elf.is_named(symbol, SYMBOL));
    let symbol = standard.or_else(|| elf.exported(OF_ELASTIC).filter(|symbol| symbol.kind == STT_TLS))?;
    Some(Rc::new(ThreadContext { variable: Variable::of(&symbol, elf)?, is_elastic: standard.is_none() }))
}

impl Runtime for ThreadContext {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let variable = self.variable.place(loaded).ok_or(NotReady)?;
        let layout = ThreadContextLayout { variable, is_elastic: self.is_elastic.into() };
        Ok(Box::new(Reader { context: *self, layout, is_settled: true }))
    }
}

struct Reader {
    context: ThreadContext,
    layout: ThreadContextLayout,
    is_settled: bool,
}

/// A fork starts with a copy of its parent's record, which is wrong until it publishes for itself.
fn is_trusted(Walked { process, time, .. }: &Walked<'_>) -> bool {
    match process.context {
        ContextState::Absent => !process.is_plain_fork,
        ContextState::Unusable => false,
        ContextState::Known { since } => !process.is_plain_fork || *time >= since,
    }
}

impl Instance for Reader {
    fn layout(&self) -> Option<&[u8]> {
        Some(bytemuck::bytes_of(&self.layout))
    }

    fn is_settled(&self) -> bool {
        self.is_settled
    }

    fn refresh(&mut self, loaded: &Loaded<'_>) {
        let place = self.context.variable.place(loaded);
        (self.layout.variable, self.is_settled) = (place.unwrap_or(self.layout.variable), place.is_some());
    }

    fn needs_process_context(&self) -> bool {
        true
    }

    fn resolve(&mut self, walked: &Walked<'_>, findings: Findings<'_>, _: &mut Caches, into: &mut Resolved) {
        if is_trusted(walked) {
            spans::offer(findings, into);
        }
    }

    fn status(&mut self, walked: &Walked<'_>, _: &mut Caches) -> Status {
        Status::of_spans(match walked.process.context {
            _ if is_trusted(walked) && self.context.is_elastic => "it publishes them in Elastic's protocol",
            _ if is_trusted(walked) => "it publishes them in its thread context",
            ContextState::Absent => {
                "its thread context is not read, because it is a fork without a process context of its own"
            }
            _ => {
                "its thread context is not read, because its process context is invalid or names an unknown schema"
            }
        })
    }
}
