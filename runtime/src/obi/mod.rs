//! The active span, from the map in which OpenTelemetry's eBPF instrumentation keeps it.

use profcol_abi::PinnedMap;

use crate::{Caches, Definition, Findings, Instance, Resolved, Status, Walked, spans};

pub(crate) const DEFINITION: Definition = Definition {
    in_every_process: |options| options.obi_root.as_ref().map(|_| Box::new(Reader) as _),
    pinned_map: |options| {
        Some(PinnedMap {
            name: "traces_ctx_v1",
            entries: 16_384,
            root: options.obi_root.clone()?,
            directory: "otel",
        })
    },
    ..Definition::NONE
};

struct Reader;

impl Instance for Reader {
    fn layout(&self) -> Option<&[u8]> {
        Some(&[])
    }

    fn resolve(&mut self, _: &Walked<'_>, findings: Findings<'_>, _: &mut Caches, into: &mut Resolved) {
        spans::offer(findings, into);
    }

    fn status(&mut self, _: &Walked<'_>, _: &mut Caches) -> Status {
        Status::default()
    }
}
