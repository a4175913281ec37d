//! The spans that have passed lately.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::time::Instant;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use opentelemetry_proto::tonic::trace::v1::{Span, SpanFlags, span::SpanKind};
use profcol_model::{Link, link_from_proto};
use profcol_pipeline::Traces;
use prost::Message;

use crate::services::{Service, service_of};

/// With its places in both maps and the queue, which may each be half empty.
const BYTES_PER_SPAN: usize = 320;
const MAX_NAME_BYTES: usize = 1024;
const MAX_DEPTH: usize = 1024;

struct Known {
    name: Box<str>,
    parent: [u8; 8],
    /// By its flags or for lack of a parent. Without either, the parent's resource tells.
    is_root: Option<bool>,
    seems_root: bool,
    resource: u64,
    service: Option<Service>,
    /// The first span of a resource also pays for the service.
    bytes: u32,
}

#[derive(Default)]
pub(crate) struct Spans {
    by_link: HashMap<Link, Known>,
    /// The trace of each span id, unless two traces have it.
    traces: HashMap<[u8; 8], Option<[u8; 16]>>,
    by_age: VecDeque<(Instant, Link)>,
    bytes: usize,
}

fn is_local_root(span: &Span) -> Option<bool> {
    let has = |flag: SpanFlags| span.flags & flag as u32 != 0;
    if span.parent_span_id.iter().all(|byte| *byte == 0) {
        return Some(true);
    }
    has(SpanFlags::ContextHasIsRemoteMask).then(|| has(SpanFlags::ContextIsRemoteMask))
}

/// For when the parent is not at hand.
pub(crate) fn seems_local_root(span: &Span) -> bool {
    is_local_root(span).unwrap_or(matches!(span.kind(), SpanKind::Server | SpanKind::Consumer))
}

impl Spans {
    /// Gives the number of spans that had to go before their time.
    pub fn add(&mut self, traces: &Traces, expiry: Instant, max_bytes: usize) -> usize {
        let (now, mut evicted) = (Instant::now(), 0);
        while self.by_age.front().is_some_and(|(expiry, _)| *expiry < now) {
            self.remove_oldest();
        }
        for owner in &traces.resource_spans {
            let resource =
                FixedState::default().hash_one(owner.resource.as_ref().map(Message::encode_to_vec));
            let service = service_of(owner);
            let mut unpaid = service.as_ref().map_or(0, |it| it.heap_bytes());
            for span in owner.scope_spans.iter().flat_map(|scoped| &scoped.spans) {
                self.insert(span, (resource, service.clone()), &mut unpaid, expiry);
                while self.bytes > max_bytes {
                    self.remove_oldest();
                    evicted += 1;
                }
            }
        }
        evicted
    }

    fn insert(
        &mut self,
        span: &Span,
        (resource, service): (u64, Option<Service>),
        unpaid: &mut usize,
        expiry: Instant,
    ) -> Option<()> {
        let link = link_from_proto(span)?;
        let mut known = Known {
            name: span.name[..span.name.floor_char_boundary(MAX_NAME_BYTES)].into(),
            parent: span.parent_span_id[..].try_into().unwrap_or_default(),
            is_root: is_local_root(span),
            seems_root: seems_local_root(span),
            resource,
            service,
            bytes: 0,
        };
        if let std::collections::hash_map::Entry::Vacant(free) = self.by_link.entry(link) {
            known.bytes = (BYTES_PER_SPAN + known.name.len() + std::mem::take(unpaid)) as u32;
            self.bytes += free.insert(known).bytes as usize;
            self.by_age.push_back((expiry, link));
            self.traces.entry(link.span_id).and_modify(|trace| *trace = None).or_insert(Some(link.trace_id));
        }
        Some(())
    }

    fn remove_oldest(&mut self) {
        if let Some((link, known)) =
            self.by_age.pop_front().and_then(|(_, link)| self.by_link.remove_entry(&link))
        {
            self.bytes -= known.bytes as usize;
            self.traces.remove(&link.span_id);
        }
    }

    /// Fills in a trace id of all zeros, if the span is known.
    pub fn completed(&self, link: Link) -> Option<Link> {
        if link.trace_id != [0; 16] {
            Some(link)
        } else {
            Some(Link { trace_id: (*self.traces.get(&link.span_id)?)?, ..link })
        }
    }

    pub fn name(&self, link: Link) -> Option<&str> {
        self.by_link.get(&link).map(|known| &*known.name)
    }

    pub fn service(&self, link: Link) -> Option<Service> {
        self.by_link.get(&link)?.service.clone()
    }

    /// The first span of the trace in the same process, once all spans up to it have come.
    pub fn local_root(&self, mut link: Link) -> Option<Link> {
        for _ in 0..MAX_DEPTH {
            let known = self.by_link.get(&link)?;
            let parent = Link { span_id: known.parent, ..link };
            let by_parent = || self.by_link.get(&parent).map(|parent| parent.resource != known.resource);
            if known.is_root.or_else(by_parent).unwrap_or(known.seems_root) {
                return Some(link);
            }
            link = parent;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry_proto::tonic::resource::v1::Resource;
    use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans};

    use super::*;

    fn add(table: &mut Spans, process: u32, [id, parent]: [u8; 2], flags: u32) -> usize {
        let span = Span {
            trace_id: vec![1; 16],
            span_id: vec![id; 8],
            parent_span_id: vec![parent; 8],
            flags,
            ..Span::default()
        };
        let resource = Some(Resource { dropped_attributes_count: process, ..Resource::default() });
        let owner = ResourceSpans {
            resource,
            scope_spans: vec![ScopeSpans { spans: vec![span], ..Default::default() }],
            ..Default::default()
        };
        table.add(
            &Traces { resource_spans: vec![owner] },
            Instant::now() + std::time::Duration::from_secs(3600),
            6 * BYTES_PER_SPAN,
        )
    }

    #[test]
    fn the_local_root_is_found_by_flags_or_by_resource_and_memory_is_bounded() {
        let mut table = Spans::default();
        let root = |table: &Spans, id| {
            table.local_root(Link { trace_id: [1; 16], span_id: [id; 8] }).map(|link| link.span_id[0])
        };
        add(&mut table, 0, [3, 2], 0x100);
        assert_eq!(root(&table, 3), None);
        add(&mut table, 0, [2, 1], 0x300);
        add(&mut table, 1, [5, 4], 0);
        add(&mut table, 1, [4, 3], 0);
        add(&mut table, 0, [6, 7], 0x100);
        assert_eq!(add(&mut table, 0, [7, 6], 0x100), 0);
        assert_eq!([3, 5, 6].map(|id| root(&table, id)), [Some(2), Some(4), None]);
        assert_eq!((add(&mut table, 0, [8, 0], 0), root(&table, 3)), (1, None));
    }
}
