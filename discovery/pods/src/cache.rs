//! Pods by each of the ways in which data can name one.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashSet;
use foldhash::quality::FixedState;

use crate::Found;
use crate::objects::{Kind, Metadata, Pod};

#[derive(Clone, Copy, Debug, Hash)]
pub enum Key<'a> {
    Uid(&'a str),
    Container(&'a str),
    Address(IpAddr),
    Name { namespace: &'a str, name: &'a str },
}

/// Keys are kept as hashes of 128 bits, which are smaller than their text and as good as unique.
type Digest = [u64; 2];

fn digest(key: impl std::hash::Hash) -> Digest {
    [1, 2].map(|seed| FixedState::with_seed(seed).hash_one(&key))
}

fn keys_of(pod: &Pod) -> impl Iterator<Item = Digest> {
    let Metadata { uid, namespace, name, .. } = &pod.metadata;
    let containers = pod.containers.iter().flat_map(|container| &container.ids).map(|id| Key::Container(id));
    let address = pod.ip.filter(|_| !pod.uses_host_network).map(Key::Address);
    [Key::Uid(uid), Key::Name { namespace, name }].into_iter().chain(address).chain(containers).map(digest)
}

/// Trees, unlike hash tables, give their memory back.
#[derive(Default)]
pub struct Cache {
    by_key: BTreeMap<Digest, Arc<Pod>>,
    /// The pods that exist, by UID.
    live: BTreeMap<Digest, Arc<Pod>>,
    /// Versions of pods that some keys still lead to, with the time at which each was outdated.
    leaving: VecDeque<(Instant, Arc<Pod>)>,
    others: BTreeMap<(Kind, Digest), Metadata>,
}

impl Cache {
    /// Deleted pods count until they are forgotten.
    pub fn size(&self) -> usize {
        self.live.len() + self.leaving.len()
    }

    pub fn find<'a>(&'a self, key: Key<'_>) -> Option<Found<'a>> {
        let indexed = self.by_key.get(&digest(key))?;
        let pod = self.live.get(&digest(&indexed.metadata.uid)).unwrap_or(indexed);
        let found = Found::new(self, pod);
        let Key::Container(id) = key else { return Some(found) };
        // After a restart, only an earlier version of the pod has the id.
        let container =
            indexed.containers.iter().find(|container| container.ids.iter().any(|known| **known == *id))?;
        Some(found.in_container(&container.name))
    }

    pub(crate) fn other(&self, kind: Kind, namespace: &str, name: &str) -> Option<&Metadata> {
        self.others.get(&(kind, digest((namespace, name))))
    }

    pub(crate) fn put_other(&mut self, kind: Kind, metadata: Metadata, exists: bool) -> Digest {
        let key = digest((&*metadata.namespace, &*metadata.name));
        if exists {
            self.others.insert((kind, key), metadata)
        } else {
            self.others.remove(&(kind, key))
        };
        key
    }

    pub(crate) fn put_pod(&mut self, pod: Pod, exists: bool, now: Instant) -> Digest {
        let (uid, pod) = (digest(&pod.metadata.uid), Arc::new(pod));
        for key in keys_of(&pod) {
            // A pod that has ended can still show an address or a name that a younger one has by now.
            let yields = |other: &Arc<Pod>| {
                let other_uid = digest(&other.metadata.uid);
                other_uid == uid
                    || !self.live.contains_key(&other_uid)
                    || (exists && other.created <= pod.created)
            };
            if self.by_key.get(&key).is_none_or(yields) {
                self.by_key.insert(key, pod.clone());
            }
        }
        let earlier = if exists { self.live.insert(uid, pod.clone()) } else { self.live.remove(&uid) };
        let outdated = earlier
            .filter(|earlier| Arc::strong_count(earlier) > 1)
            .into_iter()
            .chain((!exists).then_some(pod));
        self.leaving.extend(outdated.map(|pod| (now, pod)));
        uid
    }

    /// After a new listing, what it lacks was deleted while the watch was broken.
    pub(crate) fn keep_only(&mut self, kind: Kind, listed: &HashSet<Digest>, now: Instant) {
        if kind == Kind::Pod {
            self.leaving
                .extend(self.live.extract_if(.., |uid, _| !listed.contains(uid)).map(|(_, pod)| (now, pod)));
        } else {
            self.others.retain(|(of, key), _| *of != kind || listed.contains(key));
        }
    }

    pub(crate) fn forget_before(&mut self, time: Instant) {
        while let Some((_, pod)) = self.leaving.pop_front_if(|(outdated, _)| *outdated <= time) {
            for key in keys_of(&pod) {
                if self.by_key.get(&key).is_some_and(|indexed| Arc::ptr_eq(indexed, &pod)) {
                    self.by_key.remove(&key);
                }
            }
        }
        self.leaving.shrink_to(self.leaving.len() * 2);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;
    use crate::Kept;
    use crate::objects::Received;

    fn pod(name: &str, container_id: &str) -> Pod {
        let object = json!({
            "metadata": {"name": name, "namespace": "shop", "uid": name, "labels": {"pod-template-hash": "5d4f"},
                "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "cart-5d4f", "uid": "r"}]},
            "spec": {"containers": [{"name": "app", "image": "host:5000/cart:1.2"}]},
            "status": {"podIP": "10.0.0.1", "containerStatuses": [{"name": "app", "containerID": format!("containerd://{container_id}")}]},
        });
        serde_json::from_value::<Received>(object).unwrap().to_pod(&Kept::default())
    }

    #[test]
    fn old_containers_and_pods_stay_for_the_grace_period_and_then_nothing_does() {
        let (mut cache, start) = (Cache::default(), Instant::now());
        let (later, address) = (start + Duration::from_secs(1), Key::Address([10, 0, 0, 1].into()));
        let value = |cache: &Cache, key, name| cache.find(key).and_then(|found| found.value(name));
        cache.put_pod(pod("a", "first"), true, start);
        cache.put_pod(pod("a", "second"), true, start);
        for (name, expected) in [
            ("k8s.deployment.name", "cart"),
            ("container.image.name", "host:5000/cart"),
            ("service.name", "cart"),
            ("service.version", "1.2"),
        ] {
            assert_eq!(value(&cache, Key::Container("first"), name).unwrap(), expected);
        }
        cache.put_pod(pod("b", "third"), true, later);
        cache.put_pod(pod("a", "second"), false, later);
        cache.forget_before(start);
        let pods =
            [Key::Container("first"), Key::Container("second")].map(|key| value(&cache, key, "k8s.pod.name"));
        assert_eq!(pods, [None, Some("a".to_owned())]);
        cache.forget_before(later);
        assert_eq!(value(&cache, address, "k8s.pod.name").unwrap(), "b");
        cache.keep_only(Kind::Pod, &HashSet::default(), later);
        cache.forget_before(later);
        assert_eq!((cache.size(), cache.by_key.len()), (0, 0));
    }
}
