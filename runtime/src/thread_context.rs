//! OpenTelemetry's thread context: a thread-local pointer to the active span's record.

use object::elf::{PT_TLS, SHT_DYNSYM, SHT_SYMTAB, STT_TLS};
use profcol_executable::Elf;

use crate::tls::Variable;

const SYMBOL: &str = "otel_thread_ctx_v1";

/// The standard asks for `.dynsym`, where a static program or one without a linker flag cannot have it.
pub(crate) fn recognize(elf: &Elf) -> Option<Variable> {
    elf.segments.iter().find(|segment| segment.kind == PT_TLS)?;
    let symbols = [SHT_DYNSYM, SHT_SYMTAB].into_iter().flat_map(|table| elf.symbols(table));
    let mut pointers = symbols.filter(|symbol| symbol.kind == STT_TLS && symbol.size == 8).take(1 << 16);
    Variable::of(&pointers.find(|symbol| elf.is_named(symbol, SYMBOL))?, elf)
}
