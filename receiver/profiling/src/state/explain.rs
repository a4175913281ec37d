//! Gathers what `profcol explain` says of a process.

use profcol_ebpf::monotonic_nanos;
use profcol_process::{CodeKind, Task};
use profcol_runtime::{Notes, Walked};
use profcol_unwind::Source;

use super::{State, jitdump};
use crate::Follow;
use crate::code::NoImage;
use crate::facts::{Facts, MappingFacts};
use crate::identity::base_name;

impl State {
    pub fn gather_facts(&mut self) {
        let (Follow::Process(pid), Some(wanted)) =
            (self.setup.options.follow, self.setup.options.facts.clone())
        else {
            return;
        };
        let tasks = [Task(pid)];
        self.processes.get(pid).runtimes.expect_context();
        self.look_for_runtimes(pid, &tasks, monotonic_nanos());
        let process = self.processes.get(pid);
        let identity = process.identity(pid, &tasks, &mut self.sideband, &[]);
        let mut facts = Facts {
            attributes: identity.attributes(),
            spans: process.runtimes.describe_spans(),
            ..Facts::default()
        };
        facts.is_target = self
            .setup
            .targets
            .admit(&facts.attributes, identity.cgroup.as_ref().map_or("", |cgroup| &cgroup.path));
        for code in process.regions.all().iter().map(|region| &region.code) {
            let image = self.opener.image(code, &tasks);
            let unwound_by = match &image {
                Ok(image) => Source::read(&image.executable, self.setup.budget.unwind_source)
                    .map_or_else(|error| format!("nothing: {error}"), |source| source.describe()),
                Err(NoImage::Generated) => "frame pointers".to_owned(),
                Err(NoImage::Unreadable) => {
                    "nothing: the file cannot be read; `profcol doctor` checks the capabilities".to_owned()
                }
            };
            let path =
                if code.mapping.kind() == CodeKind::Anonymous { &[] } else { code.mapping.file_path() };
            let name = base_name(&String::from_utf8_lossy(path)).to_owned();
            if facts.mappings.iter().all(|known| known.name != name) {
                facts.mappings.push(MappingFacts {
                    name,
                    executable: image.ok().map(|image| image.executable.clone()),
                    unwound_by,
                });
            }
        }
        let (regions, now) = (process.regions.clone(), monotonic_nanos());
        let has_generated_code =
            regions.all().iter().any(|region| region.code.mapping.kind() == CodeKind::Anonymous);
        facts.runtimes = process.runtimes.describe(&Walked {
            tasks: &tasks,
            time: now,
            started: Task(pid).start_time().unwrap_or(0),
            now: &|| now,
            notes: Notes::default(),
            addresses: &[],
            stack_pointers: &[],
            is_whole: true,
            is_generated: has_generated_code.then_some(&|_| false),
            jitdump: &|| jitdump(&regions),
            cache_bytes: self.setup.budget.processes / 2,
        });
        let _ = wanted.set(facts);
    }
}
