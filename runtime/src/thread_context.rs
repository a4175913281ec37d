//! OpenTelemetry's thread context: a thread-local pointer to the active span's record.

use std::rc::Rc;

use object::elf::{PT_TLS, SHT_SYMTAB, STT_TLS};
use profcol_executable::Executable;

use crate::tls::Variable;
use crate::{Hooks, Loaded, Runtime};

const SYMBOL: &str = "otel_thread_ctx_v1";

struct ThreadContext(Variable);

/// The standard asks for `.dynsym`, where a static program or one without a linker flag cannot have it.
pub(crate) fn recognize(Executable { elf, .. }: &Executable) -> Option<Rc<dyn Runtime>> {
    elf.segments.iter().find(|segment| segment.kind == PT_TLS)?;
    let symbols = elf.exported(SYMBOL).into_iter().chain(elf.symbols(SHT_SYMTAB));
    let mut pointers = symbols.filter(|symbol| symbol.kind == STT_TLS && symbol.size == 8).take(1 << 16);
    Some(Rc::new(ThreadContext(Variable::of(&pointers.find(|symbol| elf.is_named(symbol, SYMBOL))?, elf)?)))
}

impl Runtime for ThreadContext {
    fn attach(&self, loaded: &Loaded<'_>, hooks: &mut Hooks) -> Option<()> {
        let place = self.0.place(loaded)?;
        // Two libraries can each have a variable of their own.
        if !hooks.thread_context.contains(&place) {
            hooks.thread_context[usize::from(hooks.reads_thread_context())] = place;
        }
        Some(())
    }
}
