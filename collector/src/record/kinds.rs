//! What a recording measures.

use profcol_analysis::{TICKS, WAITS, types};
use profcol_model::{Profiles, keys};
use serde_json::{Value, json};

use crate::cli::Record;

/// A recording is short and asked for, so it may cost more than an agent.
const SAMPLES_PER_SECOND: u32 = 10_000;
const IN_USE: &str = "inuse_space";
const ALLOCATED: &str = "alloc_space";

pub struct Kinds<'a>(pub &'a Record);

impl Kinds<'_> {
    fn others(&self) -> Vec<&'static str> {
        let Record { off_cpu, memory, network, event, .. } = self.0;
        let all = [
            (off_cpu.is_some(), "waits"),
            (*memory, "memory"),
            (*network, "traffic"),
            (!event.is_empty(), "events"),
        ];
        all.into_iter().filter_map(|(is_asked, name)| is_asked.then_some(name)).collect()
    }

    fn has_cpu(&self) -> bool {
        self.0.cpu || self.others().is_empty()
    }

    pub fn configure(&self, receiver: &mut Value) {
        let Record { off_cpu, memory, network, event, .. } = self.0;
        receiver["off_cpu_threshold"] = off_cpu.unwrap_or(0.0).into();
        receiver["memory"] =
            json!({"enabled": memory, "interval": "1s", "max_samples_per_second": SAMPLES_PER_SECOND});
        receiver["network"] = json!({"enabled": network, "max_samples_per_second": SAMPLES_PER_SECOND});
        receiver["probes"] = event.clone().into();
    }

    pub fn title(&self, subject: &str) -> String {
        let (frequency, others) = (self.0.frequency, self.others().join(" and "));
        match (self.has_cpu(), others.is_empty()) {
            (true, true) => format!("{subject} at {frequency} Hz"),
            (true, false) => format!("{subject} at {frequency} Hz, with {others}"),
            (false, _) => format!("the {others} of {subject}"),
        }
    }

    /// Unless they were asked for, ticks are taken only so that a process's runtimes are known in time.
    pub fn keep_asked(&self, mut profiles: Profiles) -> Profiles {
        if self.has_cpu() {
            return profiles;
        }
        let known = types(std::slice::from_ref(&profiles));
        let first = [IN_USE, ALLOCATED].into_iter().find(|kind| known.iter().any(|it| it.starts_with(kind)));
        for owner in &mut profiles.resources {
            for scoped in &mut owner.scopes {
                scoped.profiles.retain(|it| profiles.dictionary.string(it.sample_type.kind) != "samples");
                first
                    .into_iter()
                    .for_each(|kind| scoped.scope.attributes.set(keys::DEFAULT_SAMPLE_TYPE, kind));
            }
            owner.scopes.retain(|scoped| !scoped.profiles.is_empty());
        }
        profiles.resources.retain(|owner| !owner.scopes.is_empty());
        profiles.compacted()
    }

    /// Those that the summary shows. Objects would only repeat the functions of the bytes.
    pub fn types(&self, profiles: &Profiles) -> Vec<String> {
        let fixed = [(self.has_cpu(), TICKS), (self.0.off_cpu.is_some(), WAITS)];
        let mut others = types(std::slice::from_ref(profiles));
        others.retain(|it| it != TICKS && !it.contains("cpu/") && !it.ends_with("_objects/count"));
        others.sort();
        fixed
            .into_iter()
            .filter(|(is_asked, _)| *is_asked)
            .map(|(_, name)| name.to_owned())
            .chain(others)
            .collect()
    }

    /// Why there may be less than the user expects.
    pub fn advice(&self, profiles: &Profiles) -> Option<&'static str> {
        let has_allocations = types(std::slice::from_ref(profiles))
            .iter()
            .any(|it| it.starts_with(ALLOCATED) || it.starts_with(IN_USE));
        Some(match profiles.sample_count() {
            _ if self.0.memory && !has_allocations && self.0.command.is_empty() => {
                "No allocation was seen. Those of malloc need the sampler from the process's start: record a command, or see \
                 `profcol preload`. `--event uprobe:LIBC:malloc,weight=arg0` needs none, and costs each call about 1 µs."
            }
            _ if self.0.memory && !has_allocations => {
                "No allocation was seen. About one is sampled in each 512 KiB, and none where the allocator is linked statically."
            }
            1.. => return None,
            0 if self.has_cpu() => {
                "Only time on a CPU is sampled: record for longer, or at a higher --frequency."
            }
            0 if self.0.off_cpu.is_some() => "Only the waits that begin during the recording are seen.",
            0 => "No event came from the recorded processes.",
        })
    }
}
