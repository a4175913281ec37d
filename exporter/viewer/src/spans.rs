//! The times of the spans that have come, bounded in age and in bytes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use profcol_analysis::{SpanLabel, TimedSpan};
use profcol_model::{attributes_from_proto, keys, link_from_proto};
use profcol_pipeline::Traces;

const MAX_NAME_BYTES: usize = 256;
const BYTES_PER_LABEL: usize = 128;
const BYTES_PER_REQUEST: usize = 64;

/// Those of one request.
struct Arrival {
    time: Instant,
    bytes: usize,
    spans: Arc<[TimedSpan]>,
}

#[derive(Default)]
pub struct Spans {
    arrivals: VecDeque<Arrival>,
    bytes: usize,
}

fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

impl Spans {
    /// Gives the number of spans that had to go before their time.
    pub fn add(&mut self, traces: &Traces, now: Instant, max_bytes: usize) -> usize {
        let (mut spans, mut bytes) = (Vec::new(), BYTES_PER_REQUEST);
        for owner in &traces.resource_spans {
            let resource =
                owner.resource.as_ref().map(|it| attributes_from_proto(&it.attributes)).unwrap_or_default();
            let service = shortened(
                resource.get(keys::SERVICE_NAME).and_then(|name| name.as_str()).unwrap_or_default(),
            );
            let mut labels = HashMap::default();
            spans.extend(owner.scope_spans.iter().flat_map(|scoped| &scoped.spans).filter_map(|span| {
                let label = labels.entry(shortened(&span.name)).or_insert_with_key(|name| {
                    bytes += BYTES_PER_LABEL + service.len() + name.len();
                    Arc::new(SpanLabel { service: service.to_owned(), name: (*name).to_owned() })
                });
                Some(TimedSpan {
                    link: link_from_proto(span)?,
                    parent_id: span.parent_span_id[..].try_into().unwrap_or_default(),
                    times: span.start_time_unix_nano..span.end_time_unix_nano,
                    label: label.clone(),
                })
            }));
        }
        bytes += size_of_val(&*spans);
        if bytes > max_bytes {
            return spans.len();
        }
        self.bytes += bytes;
        self.arrivals.push_back(Arrival { time: now, bytes, spans: spans.into() });
        self.drop_while(|_, bytes| bytes > max_bytes)
    }

    pub fn expire(&mut self, now: Instant, age: Duration) {
        self.drop_while(|oldest, _| now.saturating_duration_since(oldest) > age);
    }

    fn drop_while(&mut self, must_go: impl Fn(Instant, usize) -> bool) -> usize {
        let mut dropped = 0;
        while let Some(oldest) = self.arrivals.pop_front_if(|oldest| must_go(oldest.time, self.bytes)) {
            self.bytes -= oldest.bytes;
            dropped += oldest.spans.len();
        }
        dropped
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn all(&self) -> Vec<Arc<[TimedSpan]>> {
        self.arrivals.iter().map(|arrival| arrival.spans.clone()).collect()
    }
}
