//! What a report says about a process.

use std::cell::{Cell, RefCell};

use profcol_model::{Attributes, Resource, keys};
use profcol_process::Cgroup;

use crate::Selector;

/// The variables from which an SDK makes its resource.
pub(crate) const SDK_VARIABLES: [&str; 2] = ["OTEL_RESOURCE_ATTRIBUTES", "OTEL_SERVICE_NAME"];
/// SDKs declare these unasked, and passwords are often among them.
const ARGUMENTS: [&str; 2] = ["process.command_line", "process.command_args"];
const MAX_DECLARED_ATTRIBUTES: usize = 128;
const MAX_DECLARED_VALUE_BYTES: usize = 4096;

pub(crate) struct Identity {
    /// What profcol has found out itself, which a process cannot overrule.
    observed: Attributes,
    from_environment: Attributes,
    cgroup: Option<Cgroup>,
    /// It can differ from the executable's, which is the target of any link and the interpreter of a script.
    pub started_as: Option<String>,
    pub start_time: Option<u64>,
    /// Such as a JVM's properties, which its SDK prefers to the environment.
    pub from_runtime: RefCell<Attributes>,
    /// A context that appears or changes counts for the whole report that is being collected.
    pub from_context: RefCell<Option<Attributes>>,
    /// Why the frames of its runtimes lack names or callers, and the cure.
    pub runtime_problem: RefCell<Option<String>>,
    pub is_oom_killed: Cell<bool>,
    /// The number of the last report that used it, and its position there.
    pub in_report: Cell<(u64, usize)>,
}

pub(crate) fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl Identity {
    /// `environment` has the SDK's variables and those that are `exported`.
    pub fn new(
        pid: u32,
        executable_path: Option<&[u8]>,
        cgroup: Option<Cgroup>,
        environment: &[(String, String)],
        exported: &[String],
    ) -> Self {
        let mut observed = Attributes::default();
        observed.set(keys::PROCESS_PID, i64::from(pid));
        if let Some(path) = executable_path.map(String::from_utf8_lossy) {
            observed.set(keys::EXECUTABLE_PATH, &*path);
            observed.set(keys::EXECUTABLE_NAME, base_name(&path));
        }
        if let Some(Cgroup { container_id, pod_uid, systemd_unit, .. }) = &cgroup {
            let found = [
                (keys::CONTAINER_ID, container_id),
                (keys::POD_UID, pod_uid),
                (keys::SYSTEMD_UNIT, systemd_unit),
            ];
            found
                .into_iter()
                .filter_map(|(key, value)| Some((key, value.as_deref()?)))
                .for_each(|(key, value)| observed.set(key, value));
        }
        for (name, value) in environment.iter().filter(|(name, _)| exported.contains(name)) {
            observed.set(&format!("process.environment_variable.{name}"), &**value);
        }
        let [listed, service] = SDK_VARIABLES.map(|wanted| {
            let value = environment.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.trim());
            value.filter(|value| (1..64 << 10).contains(&value.len()))
        });
        let mut from_environment = listed.and_then(Attributes::from_environment).unwrap_or_default();
        service.into_iter().for_each(|name| from_environment.set(keys::SERVICE_NAME, name));
        Self {
            observed,
            from_environment,
            cgroup,
            started_as: None,
            start_time: None,
            from_runtime: RefCell::default(),
            from_context: RefCell::default(),
            runtime_problem: RefCell::default(),
            is_oom_killed: Cell::default(),
            in_report: Cell::default(),
        }
    }

    pub fn heap_bytes(&self) -> usize {
        let context = self.from_context.borrow().as_ref().map_or(0, Attributes::heap_bytes);
        self.observed.heap_bytes()
            + self.from_environment.heap_bytes()
            + self.from_runtime.borrow().heap_bytes()
            + context
    }

    /// Processors must see that a service has no name, so the fallback stays beside the attributes.
    pub fn resource(&self) -> Resource {
        let mut attributes = self.stated();
        self.runtime_problem
            .borrow()
            .iter()
            .for_each(|problem| attributes.set(keys::RUNTIME_PROBLEM, &**problem));
        if self.is_oom_killed.get() {
            attributes.set(keys::OOM_KILLED, true);
        }
        // A program that runs itself again, or runs an open file, has only a name in `/proc`.
        let is_telling = |name: &String| name != "exe" && !name.bytes().all(|byte| byte.is_ascii_digit());
        let program = self.started_as.clone().filter(is_telling).unwrap_or_else(|| self.program());
        let fallback_name =
            Some(format!("{}:{program}", keys::UNKNOWN_SERVICE).trim_end_matches(':').to_owned());
        Resource { attributes, fallback_name, process_start: self.start_time, ..Resource::default() }
    }

    pub fn program(&self) -> String {
        self.observed.get(keys::EXECUTABLE_NAME).map(ToString::to_string).unwrap_or_default()
    }

    /// As an exporter would get them.
    pub fn attributes(&self) -> Attributes {
        let Resource { mut attributes, fallback_name, .. } = self.resource();
        if let (None, Some(name)) = (attributes.get(keys::SERVICE_NAME), fallback_name) {
            attributes.set(keys::SERVICE_NAME, name);
        }
        attributes
    }

    pub fn is_admitted_by(&self, selector: &dyn Selector) -> bool {
        selector.admits(&self.attributes(), self.cgroup.as_ref().map_or("", |cgroup| &cgroup.path))
    }

    fn stated(&self) -> Attributes {
        let (mut all, context) = (self.observed.clone(), self.from_context.borrow());
        let from_runtime = self.from_runtime.borrow();
        let declared = match context.as_ref().filter(|context| !context.0.is_empty()) {
            Some(context) => vec![context],
            None => vec![&*from_runtime, &self.from_environment],
        };
        let is_fit = |(key, value): &(&str, &profcol_model::Value)| {
            !key.is_empty()
                && key.len() + value.heap_bytes() <= MAX_DECLARED_VALUE_BYTES
                && !key.starts_with("process.executable.")
                && !ARGUMENTS.contains(key)
        };
        for (key, value) in
            declared.into_iter().flat_map(Attributes::iter).filter(is_fit).take(MAX_DECLARED_ATTRIBUTES)
        {
            if all.get(key).is_none() {
                all.set(key, value.clone());
            }
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn described(identity: &Identity) -> String {
        identity.attributes().iter().skip(3).map(|(key, value)| format!("{key}={value} ")).collect()
    }

    #[test]
    fn the_context_wins_over_the_environment_and_that_over_the_executable() {
        let new = |variables: &[(&str, &str)]| {
            let environment: Vec<_> =
                variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
            Identity::new(7, Some(b"/bin/app"), None, &environment, &[])
        };
        assert_eq!(described(&new(&[("OTEL_SERVICE_NAME", "")])), "service.name=unknown_service:app ");
        let identity = new(&[
            ("OTEL_RESOURCE_ATTRIBUTES", "service.name=a, team=x%20y,process.pid=1"),
            ("OTEL_SERVICE_NAME", "b"),
        ]);
        assert_eq!(described(&identity), "service.name=b team=x y ");
        assert_eq!(identity.attributes().get("process.pid"), Some(&7.into()));
        identity.from_context.replace(Attributes::from_environment(
            "service.name=c,process.command_line=-psecret,process.command_args=x",
        ));
        assert_eq!(described(&identity), "service.name=c ");
    }
}
