//! Which span each sample is in, and what it learns from that span.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use foldhash::{HashMap, HashSet};
use profcol_model::keys::{ROOT_SPAN_NAME, SPAN_NAME};
use profcol_model::{
    AttributeIndex, Dictionary, DictionaryBuilder, Link, LinkIndex, Profiles, Sample, Samples, keys,
};
use profcol_pipeline::lock;

use crate::LinkTarget;
use crate::services::{Service, Services};
use crate::spans::Spans;

/// A process has more only if it makes a resource for each request.
const MAX_SERVICES_OF_A_PROCESS: usize = 16;

/// What a label says of the span.
#[derive(Clone, Copy)]
enum Label {
    Trace([u8; 16]),
    Span([u8; 8]),
    /// Vendors' older keys, which count where `span_id` is missing.
    OtherSpan([u8; 8]),
    Other,
}

fn from_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    let mut id = [0; N];
    hex::decode_to_slice(text, &mut id).ok().map(|()| id).filter(|id| *id != [0; N])
}

/// By attribute index.
fn labels(dictionary: &Dictionary) -> Vec<Label> {
    let read =
        |key: &str, value: &profcol_model::Value| match key.strip_prefix(keys::LABEL_PREFIX).unwrap_or(key) {
            "trace_id" => from_hex(value.as_str()?).map(Label::Trace),
            keys::SPAN_ID => from_hex(value.as_str()?).map(Label::Span),
            "profile_id" => from_hex(value.as_str()?).map(Label::OtherSpan),
            "span id" => {
                let number =
                    value.as_int().map(|number| number as u64).or_else(|| value.as_str()?.parse().ok());
                number.filter(|number| *number != 0).map(|number| Label::OtherSpan(number.to_be_bytes()))
            }
            _ => None,
        };
    dictionary
        .attributes
        .iter()
        .map(|it| read(dictionary.string(it.key), &it.value).unwrap_or(Label::Other))
        .collect()
}

/// The trace id is all zeros where the labels have none.
fn span_of(sample: Sample<'_>, labels: &[Label], dictionary: &Dictionary) -> Option<Link> {
    if sample.link.is_set() {
        return Some(*dictionary.link(sample.link)).filter(|link| link.span_id != [0; 8]);
    }
    let (mut trace_id, mut span_id) = ([0; 16], None);
    for index in sample.attributes {
        match labels[index.position()] {
            Label::Trace(id) => trace_id = id,
            Label::Span(id) => span_id = Some(id),
            Label::OtherSpan(id) => span_id = span_id.or(Some(id)),
            Label::Other => {}
        }
    }
    Some(Link { trace_id, span_id: span_id? })
}

/// The distinct spans of a batch.
pub(crate) fn spans_in(batch: &Profiles) -> Vec<Link> {
    let labels = labels(&batch.dictionary);
    let samples = batch.iter().flat_map(|(_, _, profile)| profile.samples.iter());
    samples
        .filter_map(|sample| span_of(sample, &labels, &batch.dictionary))
        .collect::<HashSet<_>>()
        .into_iter()
        .collect()
}

/// What has become known of a span. It is noted as it comes, since the table forgets.
#[derive(Default)]
pub(crate) struct Learned {
    link: Option<Link>,
    name: Option<Box<str>>,
    root: Option<(Link, Box<str>)>,
    service: Option<Service>,
}

impl Learned {
    /// Tells whether there is nothing more to learn.
    pub fn update(&mut self, span: Link, spans: &Spans) -> bool {
        if self.root.is_none()
            && let Some(link) = spans.completed(span).or(self.link)
        {
            self.link = Some(link);
            self.name = self.name.take().or_else(|| spans.name(link).map(Box::from));
            self.service = self.service.take().or_else(|| spans.service(link));
            self.root = spans.local_root(link).and_then(|root| Some((root, spans.name(root)?.into())));
        }
        self.root.is_some()
    }

    fn applied(
        &self,
        target: LinkTarget,
        dictionary: &mut DictionaryBuilder,
    ) -> Option<(LinkIndex, Vec<AttributeIndex>)> {
        let root = self.root.as_ref();
        let link = root.filter(|_| target == LinkTarget::LocalRoot).map(|(link, _)| *link).or(self.link)?;
        let names = [(SPAN_NAME, self.name.as_deref()), (ROOT_SPAN_NAME, root.map(|(_, name)| &**name))];
        Some((
            dictionary.link(link),
            names.into_iter().filter_map(|(key, name)| Some(dictionary.attribute(key, name?))).collect(),
        ))
    }
}

/// Gives the numbers of samples in a span that got its name, and that did not.
pub(crate) fn annotate(
    batch: &mut Profiles,
    learned: &HashMap<Link, Learned>,
    target: LinkTarget,
    services: &Mutex<Services>,
) -> [usize; 2] {
    let (labels, mut applied, mut counts) = (labels(&batch.dictionary), HashMap::default(), [0; 2]);
    name_services(batch, &labels, learned, &mut lock(services));
    if learned.is_empty() {
        return counts;
    }
    batch.edit_profiles(|_, _, profile, dictionary| {
        let (mut samples, mut attributes) = (Samples::default(), Vec::new());
        for sample in profile.samples.iter() {
            let span = span_of(sample, &labels, dictionary.dictionary());
            let found = span.and_then(|span| {
                applied
                    .entry(span)
                    .or_insert_with(|| learned.get(&span)?.applied(target, dictionary))
                    .as_ref()
            });
            if span.is_some() {
                counts[usize::from(found.is_none_or(|(_, names)| names.is_empty()))] +=
                    sample.timestamps.len().max(1);
            }
            let Some((link, names)) = found else {
                samples.push(sample);
                continue;
            };
            let key = |index: &AttributeIndex| dictionary.dictionary().attribute(*index).key;
            let stays = |index: &&AttributeIndex| {
                matches!(labels[index.position()], Label::Other)
                    && names.iter().all(|name| key(name) != key(index))
            };
            attributes.clear();
            attributes.extend(sample.attributes.iter().filter(stays).chain(names));
            samples.push(Sample { link: *link, attributes: &attributes, ..sample });
        }
        profile.samples = Arc::new(samples);
    });
    counts
}

fn name_services(
    batch: &mut Profiles,
    labels: &[Label],
    learned: &HashMap<Link, Learned>,
    services: &mut Services,
) {
    let now = Instant::now();
    for owner in &mut batch.resources {
        let samples =
            owner.scopes.iter().flat_map(|scoped| &scoped.profiles).flat_map(|it| it.samples.iter());
        let mut linked = Vec::new();
        for service in
            samples.filter_map(|it| learned.get(&span_of(it, labels, &batch.dictionary)?)?.service.as_ref())
        {
            if linked.len() < MAX_SERVICES_OF_A_PROCESS && !linked.contains(service) {
                linked.push(service.clone());
            }
        }
        services.name(&mut owner.resource, &linked, now);
    }
}
