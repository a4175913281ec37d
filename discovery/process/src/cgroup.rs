//! Which container, pod or systemd unit a process belongs to.

use std::fs;

use crate::Task;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cgroup {
    /// Seen from a private cgroup namespace, it may start with `/..`.
    pub path: String,
    pub container_id: Option<String>,
    pub pod_uid: Option<String>,
    pub systemd_unit: Option<String>,
}

fn container_id(part: &str) -> Option<&str> {
    let name = part.strip_suffix(".scope").unwrap_or(part);
    let (runtime, id) = name.split_at_checked(name.len().checked_sub(64)?)?;
    // A container's monitor has a cgroup with the same id, and runs outside it.
    let is_container = (runtime.is_empty() || runtime.ends_with(['-', ':'])) && !runtime.contains("conmon");
    (is_container && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
}

/// The systemd driver writes the UID's dashes as underscores. A static pod's has none.
fn pod_uid(part: &str) -> Option<String> {
    let name = part.split_once(".slice").map_or(part, |(name, _)| name);
    let uid = name.strip_prefix("pod").or_else(|| Some(name.rsplit_once("-pod")?.1))?.replace('_', "-");
    (matches!(uid.len(), 32 | 36) && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-'))
        .then_some(uid)
}

impl Cgroup {
    /// Where containers are nested, as in kind, the innermost counts.
    fn at(path: &str) -> Self {
        let container_id = path.rsplit('/').find_map(container_id).map(str::to_owned);
        let unit = path.rsplit('/').find(|part| part.ends_with(".service") || part.ends_with(".scope"));
        Self {
            path: path.to_owned(),
            pod_uid: path.rsplit('/').find_map(pod_uid),
            systemd_unit: unit.filter(|_| container_id.is_none()).map(str::to_owned),
            container_id,
        }
    }

    /// Under cgroup v1 each controller has a line, and not all of them need lead anywhere.
    fn parse(text: &str) -> Option<Self> {
        let all = text.lines().filter_map(|line| Some(Self::at(line.splitn(3, ':').nth(2)?)));
        all.max_by_key(|it| {
            (it.container_id.is_some(), it.pod_uid.is_some(), it.systemd_unit.is_some(), it.path != "/")
        })
    }
}

impl Task {
    pub fn cgroup(self) -> Option<Cgroup> {
        // What has ended shows the root cgroup under v1.
        Cgroup::parse(&String::from_utf8_lossy(&fs::read(self.path("cgroup")).ok()?))
            .filter(|it| it.path != "/" || self.is_running())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_runtime_and_driver() {
        let (id, uid) = ("0123456789abcdef".repeat(4), "9f2c1e4a-7b3d-4c5e-8f60-1a2b3c4d5e6f");
        let found = |text: &str| {
            let text = text
                .replace("OTHER", &"f".repeat(64))
                .replace("U_ID", &uid.replace('-', "_"))
                .replace("UID", uid)
                .replace("ID", &id);
            let Cgroup { container_id, pod_uid, systemd_unit, .. } = Cgroup::parse(&text).unwrap();
            [container_id, pod_uid, systemd_unit]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" ")
                .replace(uid, "UID")
                .replace(&id, "ID")
        };
        for (text, expected) in [
            (
                "0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_ID.slice/cri-containerd-ID.scope",
                "ID UID",
            ),
            ("0::/kubepods.slice/kubepods-podU_ID.slice/crio-ID.scope/container", "ID UID"),
            ("0::/kubepods.slice/kubepods-podU_ID.slice/crio-conmon-ID.scope", "UID crio-conmon-ID.scope"),
            (
                "4:memory:/kubepods/besteffort/podUID/ID\n1:name=systemd:/\n0::/system.slice/k3s.service",
                "ID UID",
            ),
            (
                "3:cpu,cpuacct:/system.slice/containerd.service/kubepods-burstable-podU_ID.slice:cri-containerd:ID",
                "ID UID",
            ),
            ("0::/kubepods/podUID/crio-ID", "ID UID"),
            (
                "0::/system.slice/docker-OTHER.scope/kubelet.slice/kubelet-kubepods-podU_ID.slice/cri-containerd-ID.scope",
                "ID UID",
            ),
            ("0::/system.slice/docker-ID.scope", "ID"),
            ("5:pids:/docker/ID/init", "ID"),
            ("0::/user.slice/user@1000.service/user.slice/libpod-ID.scope/container", "ID"),
            ("0::/libpod_parent/libpod-ID", "ID"),
            ("0::/../ID", "ID"),
            ("0::/../../podUID/ID", "ID UID"),
            ("0::/../cri-containerd-ID.scope", "ID"),
            ("1:name=systemd:/system.slice/nginx.service\n2:cpu:/", "nginx.service"),
            ("0::/", ""),
        ] {
            assert_eq!(found(text), expected, "{text}");
        }
    }
}
