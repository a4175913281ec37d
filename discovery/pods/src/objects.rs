//! Objects as the API server sends them, and as they are kept.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use kube::api::{ApiResource, GroupVersionKind, ObjectMeta};
use regex::Regex;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[default]
    Pod,
    Namespace,
    Node,
    Deployment,
    ReplicaSet,
    StatefulSet,
    DaemonSet,
    Job,
    CronJob,
}

impl Kind {
    /// In the order in which they give a service its name.
    pub(crate) const WORKLOADS: [Self; 6] =
        [Self::Deployment, Self::ReplicaSet, Self::StatefulSet, Self::DaemonSet, Self::CronJob, Self::Job];

    pub fn name(self) -> &'static str {
        ["pod", "namespace", "node", "deployment", "replicaset", "statefulset", "daemonset", "job", "cronjob"]
            [self as usize]
    }

    pub(crate) fn is_namespaced(self) -> bool {
        !matches!(self, Self::Namespace | Self::Node)
    }

    pub(crate) fn resource(self) -> ApiResource {
        let group = match self {
            Self::Pod | Self::Namespace | Self::Node => "",
            Self::Job | Self::CronJob => "batch",
            Self::Deployment | Self::ReplicaSet | Self::StatefulSet | Self::DaemonSet => "apps",
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", &format!("{self:?}")))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Label,
    Annotation,
}

/// What is watched and kept beyond a pod's own identity.
#[derive(Clone, Default)]
pub struct Kept {
    pub(crate) kinds: BTreeSet<Kind>,
    keys: BTreeMap<(Kind, Place, String), Regex>,
}

impl Kept {
    pub fn watch(&mut self, kind: Kind) {
        self.kinds.insert(kind);
    }

    pub fn keys_like(&mut self, kind: Kind, place: Place, pattern: Regex) {
        self.watch(kind);
        self.keys.insert((kind, place, pattern.to_string()), pattern);
    }

    pub fn key(&mut self, kind: Kind, place: Place, key: &str) {
        Regex::new(&format!("^{}$", regex::escape(key)))
            .into_iter()
            .for_each(|pattern| self.keys_like(kind, place, pattern));
    }

    /// Tells whether that added anything.
    pub(crate) fn extend(&mut self, more: Self) -> bool {
        let before = self.kinds.len() + self.keys.len();
        self.kinds.extend(more.kinds);
        self.keys.extend(more.keys);
        self.kinds.len() + self.keys.len() > before
    }

    fn keeps(&self, kind: Kind, place: Place, key: &str) -> bool {
        let prefixes = [
            "app.kubernetes.io/instance",
            "app.kubernetes.io/name",
            "app.kubernetes.io/version",
            "pod-template-hash",
        ];
        let is_own = match place {
            Place::Label => prefixes.contains(&key),
            Place::Annotation => {
                key.starts_with("resource.opentelemetry.io/")
                    || key == "opentelemetry.io/k8s-processor.ignore"
            }
        };
        (kind == Kind::Pod && is_own)
            || self
                .keys
                .iter()
                .any(|((of, at, _), pattern)| (*of, *at) == (kind, place) && pattern.is_match(key))
    }
}

/// Any kind of object. The fields that are not named here are never allocated.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Received {
    metadata: ObjectMeta,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Box<str>,
    hostname: Box<str>,
    host_network: bool,
    containers: Vec<Declared>,
    init_containers: Vec<Declared>,
    ephemeral_containers: Vec<Declared>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Declared {
    name: Box<str>,
    image: Box<str>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    #[serde(rename = "podIP")]
    pod_ip: String,
    container_statuses: Vec<Running>,
    init_container_statuses: Vec<Running>,
    ephemeral_container_statuses: Vec<Running>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Running {
    name: Box<str>,
    #[serde(rename = "containerID")]
    container_id: String,
    #[serde(rename = "imageID")]
    image_id: String,
    last_state: BTreeMap<String, Running>,
}

impl kube::Resource for Received {
    type DynamicType = ApiResource;
    type Scope = kube::core::DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[derive(Debug)]
pub(crate) struct Owner {
    pub kind: Kind,
    pub name: Box<str>,
    pub uid: Box<str>,
}

/// A key and its value.
type Entry = (Place, Box<str>, Box<str>);

#[derive(Debug)]
pub struct Metadata {
    pub(crate) namespace: Box<str>,
    pub(crate) name: Box<str>,
    pub(crate) uid: Box<str>,
    pub(crate) owner: Option<Owner>,
    entries: Box<[Entry]>,
}

impl Metadata {
    pub fn entries(&self, place: Place) -> impl Iterator<Item = (&str, &str)> {
        self.entries.iter().filter(move |entry| entry.0 == place).map(|(_, key, value)| (&**key, &**value))
    }

    pub fn get(&self, place: Place, key: &str) -> Option<&str> {
        self.entries(place).find(|(name, _)| *name == key).map(|(_, value)| value)
    }
}

#[derive(Debug)]
pub(crate) struct Container {
    pub name: Box<str>,
    pub image: Box<str>,
    pub repository_digest: Box<str>,
    /// The running one's first.
    pub ids: Box<[Box<str>]>,
}

#[derive(Debug)]
pub(crate) struct Pod {
    pub metadata: Metadata,
    pub created: Option<i64>,
    pub node: Box<str>,
    pub hostname: Box<str>,
    pub ip: Option<IpAddr>,
    pub uses_host_network: bool,
    pub containers: Box<[Container]>,
}

fn without_scheme(text: &str) -> &str {
    text.split_once("://").map_or(text, |(_, rest)| rest)
}

impl Received {
    pub fn to_metadata(&self, kind: Kind, kept: &Kept) -> Metadata {
        let (about, text) =
            (&self.metadata, |text: &Option<String>| text.as_deref().unwrap_or_default().into());
        let entries = [(Place::Label, &about.labels), (Place::Annotation, &about.annotations)]
            .into_iter()
            .flat_map(|(place, all)| {
                let wanted = all.iter().flatten().filter(move |(key, _)| kept.keeps(kind, place, key));
                wanted.map(move |(key, value)| (place, key.as_str().into(), value.as_str().into()))
            });
        let owner = about.owner_references.iter().flatten().find_map(|owner| {
            let kind =
                Kind::WORKLOADS.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(&owner.kind))?;
            Some(Owner { kind, name: owner.name.as_str().into(), uid: owner.uid.as_str().into() })
        });
        Metadata {
            namespace: text(&about.namespace),
            name: text(&about.name),
            uid: text(&about.uid),
            owner,
            entries: entries.collect(),
        }
    }

    pub fn to_pod(&self, kept: &Kept) -> Pod {
        let Self { metadata, spec, status } = self;
        let container = |Declared { name, image }: &Declared| {
            let mut statuses = status
                .container_statuses
                .iter()
                .chain(&status.init_container_statuses)
                .chain(&status.ephemeral_container_statuses);
            let running = statuses.find(|running| running.name == *name);
            let runs = running
                .into_iter()
                .flat_map(|running| std::iter::once(running).chain(running.last_state.values()));
            let ids = runs
                .map(|run| without_scheme(&run.container_id))
                .filter(|id| !id.is_empty())
                .map(Box::from)
                .collect();
            let digest =
                running.map(|running| without_scheme(&running.image_id)).filter(|id| id.contains('@'));
            Container {
                name: name.clone(),
                image: image.clone(),
                repository_digest: digest.unwrap_or_default().into(),
                ids,
            }
        };
        Pod {
            metadata: self.to_metadata(Kind::Pod, kept),
            created: metadata.creation_timestamp.as_ref().map(|time| time.0.as_second()),
            node: spec.node_name.clone(),
            hostname: spec.hostname.clone(),
            ip: status.pod_ip.parse().ok(),
            uses_host_network: spec.host_network,
            containers: spec
                .containers
                .iter()
                .chain(&spec.init_containers)
                .chain(&spec.ephemeral_containers)
                .map(container)
                .collect(),
        }
    }
}
