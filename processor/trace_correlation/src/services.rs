//! Gives a process's profiles the service of its spans, also in the intervals in which no sample has a span.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use foldhash::quality::FixedState;
use opentelemetry_proto::tonic::trace::v1::ResourceSpans;
use profcol_model::{Attributes, Resource, attributes_from_proto, keys};

const MAX_PROCESSES: usize = 4096;
const MAX_ATTRIBUTES: usize = 8;
const MAX_ATTRIBUTE_BYTES: usize = 256;
/// A profile that has come over the network does not say when its process started, and its PID can be reused.
const MEMORY_OF_A_PID: Duration = Duration::from_secs(300);
const OF_A_PROCESS: [&str; 5] =
    [keys::PROCESS_PID, keys::EXECUTABLE_PATH, keys::CONTAINER_ID, keys::POD_UID, "host.name"];

/// The attributes that say which service a resource is.
pub(crate) type Service = Arc<Attributes>;

pub(crate) fn service_of(spans: &ResourceSpans) -> Option<Service> {
    let mut service = attributes_from_proto(&spans.resource.as_ref()?.attributes);
    let is_named = service
        .get(keys::SERVICE_NAME)?
        .as_str()
        .is_some_and(|name| !name.starts_with(keys::UNKNOWN_SERVICE));
    service.retain(|key| key.starts_with("service.") || key.starts_with("deployment.environment"));
    let mut kept = Attributes::default();
    let fitting = service.iter().filter(|(key, value)| key.len() + value.heap_bytes() <= MAX_ATTRIBUTE_BYTES);
    fitting.take(MAX_ATTRIBUTES).for_each(|(key, value)| kept.set(key, value.clone()));
    is_named.then(|| Arc::new(kept))
}

/// By process, with the time at which it was last seen.
#[derive(Default)]
pub(crate) struct Services(HashMap<u64, (Service, Instant)>);

impl Services {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `linked` has the services of the spans that the process's samples are in. A process with several keeps
    /// the one that it had.
    pub fn name(&mut self, resource: &mut Resource, linked: &[Service], now: Instant) {
        let marks = OF_A_PROCESS.map(|key| resource.attributes.get(key));
        if marks[0].is_none() {
            return;
        }
        let process = FixedState::default().hash_one((marks, resource.process_start));
        let holds = |(service, seen): &(Service, Instant)| match linked {
            [] => resource.process_start.is_some() || now.duration_since(*seen) < MEMORY_OF_A_PID,
            _ => linked.contains(service),
        };
        let earlier = self.0.remove(&process).filter(holds).map(|(service, _)| service);
        let Some(service) = earlier.or_else(|| linked.first().cloned()) else { return };
        service.iter().for_each(|(key, value)| resource.attributes.set(key, value.clone()));
        if self.0.len() >= MAX_PROCESSES {
            let mut times: Vec<_> = self.0.values().map(|(_, seen)| *seen).collect();
            let median = *times.select_nth_unstable(MAX_PROCESSES / 2).1;
            self.0.retain(|_, (_, seen)| *seen > median);
        }
        self.0.insert(process, (service, now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_keeps_its_service_and_the_next_with_its_pid_does_not_get_it() {
        let (mut services, now) = (Services::default(), Instant::now());
        let mut name = |process_start, linked: &[&str], seconds| {
            let attributes = |text: &str| Attributes::from_environment(text).unwrap();
            let linked: Vec<_> =
                linked.iter().map(|it| Arc::new(attributes(&format!("service.name={it}")))).collect();
            let mut resource =
                Resource { attributes: attributes("process.pid=7"), process_start, ..Resource::default() };
            services.name(&mut resource, &linked, now + Duration::from_secs(seconds));
            resource.attributes.get(keys::SERVICE_NAME).map(ToString::to_string).unwrap_or_default()
        };
        assert_eq!(
            [name(Some(1), &["a"], 0), name(Some(1), &["b", "a"], 1), name(Some(1), &[], 9999)],
            ["a"; 3]
        );
        assert_eq!([name(Some(2), &[], 1), name(Some(1), &["b"], 1)], ["", "b"]);
        assert_eq!([name(None, &["a"], 0), name(None, &[], 299), name(None, &[], 600)], ["a", "a", ""]);
    }
}
