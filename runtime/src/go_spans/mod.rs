//! The active span of OpenTelemetry's SDK for Go. Go has no current span, but a goroutine's frames hold it.

mod abi;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod fuzz;
mod live;
mod types;

use std::ops::Range;
use std::rc::Rc;

use iced_x86::Mnemonic;
use profcol_executable::{ElfAddress, Executable, GoFunction, GoLiveness, GoTable};
use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use self::abi::GoSpansLayout;
use self::live::Stack;
use self::types::Types;
use crate::cache::{CodeCache, Owner};
use crate::go::WayToGoroutine;
use crate::machine_code::aarch64::Listing;
use crate::machine_code::instructions_in;
use crate::{
    Caches, Definition, Findings, Instance, Loaded, NotReady, Options, Resolved, Runtime, Span, Status,
    Walked,
};

pub(crate) const DEFINITION: Definition = Definition { recognize, ..Definition::NONE };
const MAKERS_OF_SPANS: &str = "go.opentelemetry.io/otel/sdk/trace.(*tracer).new";
/// `WithoutCancel` is inlined, and the second knows its type too.
const USERS_OF_CONTEXTS: [&str; 2] = ["context.With", "context.value"];
const MAX_NAMED_ADDRESSES: usize = 256;

struct Program {
    way: WayToGoroutine,
    minor_version: u32,
    /// The addresses that these functions name. Among them are the types of what they make.
    of_spans: Vec<ElfAddress>,
    of_contexts: Vec<ElfAddress>,
    /// While this function moves a stack, the pointers in it still lead into the old one.
    mover: Range<u64>,
    owner: Owner,
}

fn recognize(executable: &Executable, options: &Options) -> Option<Rc<dyn Runtime>> {
    let (elf, program) = (&executable.elf, executable.go.as_ref().filter(|_| options.reads_sdk_of("go"))?);
    let table = GoTable::new(program, elf);
    let named_in = |function: &GoFunction| {
        if elf.is_aarch64() {
            return Listing::read(elf, function.addresses.clone())
                .map(|it| it.addresses())
                .unwrap_or_default();
        }
        let all = instructions_in(elf, function.addresses.clone()).into_iter().flatten();
        let loads = all.filter(|it| it.mnemonic() == Mnemonic::Lea && it.is_ip_rel_memory_operand());
        loads.map(|load| ElfAddress(load.ip_rel_memory_address())).collect()
    };
    let (mut of_spans, mut of_contexts, mut mover) = (Vec::new(), Vec::new(), 0..0);
    for function in table.functions() {
        let found = match function {
            _ if table.name_starts_with(&function, MAKERS_OF_SPANS) => &mut of_spans,
            _ if USERS_OF_CONTEXTS.iter().any(|start| table.name_starts_with(&function, start)) => {
                &mut of_contexts
            }
            _ if mover.is_empty() && table.name_starts_with(&function, "runtime.copystack") => {
                mover = function.addresses;
                continue;
            }
            _ => continue,
        };
        found.extend(named_in(&function).into_iter().take(MAX_NAMED_ADDRESSES - found.len()));
    }
    let way = (!of_spans.is_empty()).then(|| WayToGoroutine::of(executable))??;
    Some(Rc::new(Program {
        way,
        minor_version: program.minor_version?,
        of_spans,
        of_contexts,
        mover,
        owner: Owner::default(),
    }))
}

impl Runtime for Program {
    fn attach(self: Rc<Self>, loaded: &Loaded<'_>) -> Result<Box<dyn Instance>, NotReady> {
        let place = |address| loaded.bias.to_process(ElfAddress(address));
        let mover = place(self.mover.start)..place(self.mover.end);
        let mut reader = Reader { program: self, mover, layout: None, attempts_left: 16 };
        reader.refresh(loaded);
        Ok(Box::new(reader))
    }
}

struct Reader {
    program: Rc<Program>,
    mover: Range<ProcessAddress>,
    layout: Option<GoSpansLayout>,
    /// The types are whole only once the loader has relocated them.
    attempts_left: u8,
}

impl Program {
    fn layout(&self, loaded: &Loaded<'_>) -> Option<GoSpansLayout> {
        let in_process = |addresses: &[ElfAddress]| {
            addresses.iter().map(|it| loaded.bias.to_process(*it)).collect::<Vec<_>>()
        };
        let (of_spans, of_contexts, minor_version) =
            (in_process(&self.of_spans), in_process(&self.of_contexts), self.minor_version);
        let layout = loaded.process.own_memory()?.inspect(move |memory: &dyn Memory| {
            let types = Types { memory, minor_version };
            let mut layout = of_spans.iter().find_map(|address| types.layout_of_span(*address))?;
            layout.unsampled_type =
                of_spans.iter().find(|it| types.is_unsampled_span(**it)).map_or(0, |it| it.0);
            for address in of_contexts {
                types.kind_of_context(address).into_iter().for_each(|kind| layout.contexts[kind] = address.0);
            }
            layout.context_type = memory.word(ProcessAddress(layout.contexts[0])).unwrap_or(0);
            Some(layout)
        })??;
        Some(GoSpansLayout {
            g: self.way.offset_of_g(loaded)?,
            current_g_in_m: self.way.current_g_in_m.into(),
            ..layout
        })
    }

    /// A frame that is not at a call, or whose callee has interrupted it, has no exact list of live words.
    fn liveness(&self, walked: &Walked<'_>, frame: usize, cache: &mut CodeCache) -> Option<Rc<GoLiveness>> {
        let mut at = |frame: usize, is_at_call: bool| {
            let (executable, address) = (walked.file_at)(*walked.addresses.get(frame)?)?;
            let program = executable.go.as_ref()?;
            cache.table(&self.owner, address.0, is_at_call.into()).or_else(|| {
                let liveness =
                    GoTable::new(program, &executable.elf).liveness(address, is_at_call).unwrap_or_default();
                let bytes = 2 * size_of_val(&*liveness.live) + size_of_val(&*liveness.objects);
                cache.insert_table(&self.owner, address.0, is_at_call.into(), liveness, bytes);
                cache.table(&self.owner, address.0, is_at_call.into())
            })
        };
        let is_at_call =
            frame > 0 && at(frame - 1, true).is_some_and(|callee: Rc<GoLiveness>| !callee.interrupts_caller);
        at(frame, is_at_call)
    }
}

impl Instance for Reader {
    fn layout(&self) -> Option<&[u8]> {
        self.layout.as_ref().map(bytemuck::bytes_of)
    }

    fn is_settled(&self) -> bool {
        self.layout.is_some() || self.attempts_left == 0
    }

    fn refresh(&mut self, loaded: &Loaded<'_>) {
        if !self.is_settled() {
            (self.layout, self.attempts_left) = (self.program.layout(loaded), self.attempts_left - 1);
        }
    }

    fn resolve(
        &mut self,
        walked: &Walked<'_>,
        findings: Findings<'_>,
        caches: &mut Caches,
        into: &mut Resolved,
    ) {
        let Some((_, words)) = findings.section.filter(|_| !matches!(into.span, Some(Ok(_)))) else { return };
        if walked.addresses.iter().any(|address| self.mover.contains(address)) {
            return;
        }
        let mut liveness = |frame| self.program.liveness(walked, frame, &mut caches.code);
        let stack = Stack::new(words, walked.stack_pointers, &mut liveness);
        // A span that is being made has no ids yet, and one that is not sampled has none.
        if let Some(span @ Ok(_)) = stack.and_then(Stack::active_span).map(|span| Span::from_words(&span.ids))
        {
            into.offer_span(span);
        }
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::of_spans(match self.layout {
            Some(_) => "they are read from the frames of its goroutines",
            None => "this version of the SDK needs the provider in sdk/go",
        })
    }
}
