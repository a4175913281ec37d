//! `pod_association`: from a resource to its pod.

use std::net::IpAddr;

use profcol_model::{Attributes, keys};
use profcol_pipeline::Invalid;
use profcol_pods::{ATTRIBUTE_NAMES, Cache, Found, Key};
use serde::{Deserialize, Serialize};

const POD_IP: &str = "k8s.pod.ip";
const POD_NAME: &str = "k8s.pod.name";
const NAMESPACE: &str = "k8s.namespace.name";
const CONTAINER_NAME: &str = "k8s.container.name";
const ADDRESSES: [&str; 3] = [POD_IP, "ip", "host.name"];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Rule {
    sources: Vec<Source>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Source {
    from: Origin,
    #[serde(default)]
    name: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Origin {
    Connection,
    ResourceAttribute,
}

fn text<'a>(attributes: &'a Attributes, key: &str) -> Option<&'a str> {
    attributes.get(key)?.as_str().filter(|text| !text.is_empty())
}

pub(crate) fn note_address(attributes: &mut Attributes, address: Option<IpAddr>) {
    if let Some(address) = address.filter(|_| text(attributes, POD_IP).is_none()) {
        attributes.set(POD_IP, address.to_canonical().to_string());
    }
}

impl Rule {
    fn has(&self, name: &str) -> bool {
        self.sources.iter().any(|source| source.from == Origin::ResourceAttribute && source.name == name)
    }

    fn uses_connection(&self) -> bool {
        self.sources.iter().any(|source| source.from == Origin::Connection)
    }

    fn check(&self) -> Result<(), Invalid> {
        let names_a_pod =
            [keys::CONTAINER_ID, keys::POD_UID].into_iter().chain(ADDRESSES).any(|name| self.has(name));
        let message = "needs the connection, `container.id`, `k8s.pod.uid`, `k8s.pod.ip`, or `k8s.pod.name` with `k8s.namespace.name`";
        Invalid::unless(
            names_a_pod || self.uses_connection() || (self.has(POD_NAME) && self.has(NAMESPACE)),
            "sources",
            message,
        )?;
        let is_known =
            |name: &str| ADDRESSES.contains(&name) || ATTRIBUTE_NAMES.iter().any(|(known, _)| *known == name);
        match self
            .sources
            .iter()
            .find(|source| source.from == Origin::ResourceAttribute && !is_known(&source.name))
        {
            Some(source) => {
                Err(Invalid::new("sources", format!("`{}` is no attribute of a pod", source.name)))
            }
            None => Ok(()),
        }
    }

    fn applies(&self, attributes: &Attributes, address: Option<IpAddr>) -> bool {
        self.sources.iter().all(|source| match source.from {
            Origin::Connection => address.is_some(),
            Origin::ResourceAttribute => text(attributes, &source.name).is_some(),
        })
    }

    fn find<'a>(
        &self,
        attributes: &Attributes,
        address: Option<IpAddr>,
        cache: &'a Cache,
    ) -> Option<Found<'a>> {
        let value = |name| text(attributes, name).filter(|_| self.has(name));
        let given_address = || ADDRESSES.into_iter().find_map(|name| value(name)?.parse().ok());
        let key = (value(keys::CONTAINER_ID).map(Key::Container))
            .or_else(|| value(keys::POD_UID).map(Key::Uid))
            .or_else(|| given_address().or(address.filter(|_| self.uses_connection())).map(Key::Address))
            .or_else(|| Some(Key::Name { namespace: value(NAMESPACE)?, name: value(POD_NAME)? }))?;
        let found = narrowed(cache.find(key)?, attributes, cache);
        let others = self.sources.iter().filter(|it| {
            it.from == Origin::ResourceAttribute
                && it.name != keys::CONTAINER_ID
                && !ADDRESSES.contains(&&*it.name)
        });
        { others }
            .all(|source| found.value(&source.name).as_deref() == text(attributes, &source.name))
            .then_some(found)
    }
}

/// Adds the container that the resource names.
fn narrowed<'a>(found: Found<'a>, attributes: &Attributes, cache: &'a Cache) -> Found<'a> {
    let in_same_pod = |other: &Found<'_>| other.value(keys::POD_UID) == found.value(keys::POD_UID);
    match (text(attributes, keys::CONTAINER_ID), text(attributes, CONTAINER_NAME)) {
        (Some(id), name) => cache
            .find(Key::Container(id))
            .filter(in_same_pod)
            .unwrap_or(found.in_container(name.unwrap_or_default())),
        (None, Some(name)) => found.in_container(name),
        (None, None) => found.in_only_container(),
    }
}

pub(crate) struct Association {
    rules: Vec<Rule>,
    trusts_connection: bool,
}

impl Association {
    /// A node agent sends the profiles of other pods and of its host, so by default its address is not used.
    pub fn new(rules: &[Rule], is_for_profiles: bool) -> Result<Self, Invalid> {
        for (position, rule) in rules.iter().enumerate() {
            rule.check().map_err(|error| error.under(&format!("pod_association.{position}")))?;
        }
        Ok(Self { rules: rules.to_vec(), trusts_connection: !is_for_profiles })
    }

    /// The first rule whose sources all have values decides, as in the Go processor.
    pub fn find<'a>(
        &self,
        attributes: &mut Attributes,
        address: Option<IpAddr>,
        cache: &'a Cache,
    ) -> Option<Found<'a>> {
        let address = address.map(|address| address.to_canonical());
        if !self.rules.is_empty() {
            let rule = self.rules.iter().find(|rule| rule.applies(attributes, address))?;
            note_address(attributes, address.filter(|_| rule.uses_connection()));
            return rule.find(attributes, address, cache);
        }
        let (container, pod) = (
            text(attributes, keys::CONTAINER_ID).map(Key::Container),
            text(attributes, keys::POD_UID).map(Key::Uid),
        );
        if let Some(found) = container.into_iter().chain(pod).find_map(|key| cache.find(key)) {
            return Some(narrowed(found, attributes, cache));
        }
        let given = |name| text(attributes, name)?.parse().ok();
        let address = given(POD_IP)
            .or(given("ip"))
            .or(address.filter(|_| self.trusts_connection))
            .or(given("host.name"))?;
        note_address(attributes, Some(address));
        Some(narrowed(cache.find(Key::Address(address))?, attributes, cache))
    }
}
