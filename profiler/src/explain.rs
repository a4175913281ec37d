//! What `profcol explain` learns of a process without waiting for its samples.

use std::sync::Arc;

use profcol_executable::Executable;
use profcol_model::Attributes;
use profcol_process::CodeKind;
use profcol_unwind::Source;

use crate::Selector;
use crate::code::NoImage;
use crate::identity::base_name;
use crate::process::Subject;
use crate::stages::Stages;
use crate::world::World;

#[derive(Default)]
pub struct Facts {
    pub is_target: bool,
    pub attributes: Attributes,
    /// A sentence about each way in which it publishes spans, or fails to.
    pub spans: Vec<&'static str>,
    /// One about each runtime.
    pub runtimes: Vec<String>,
    /// Empty if the mappings cannot be read.
    pub mappings: Vec<MappingFacts>,
}

pub struct MappingFacts {
    /// As in a profile. It is empty for generated code.
    pub name: String,
    pub executable: Option<Arc<Executable>>,
    pub unwound_by: String,
}

pub(crate) fn explain(
    stages: &mut Stages,
    pid: u32,
    selector: &dyn Selector,
    world: &mut World<'_>,
) -> Facts {
    let (subject, process) = (&Subject::new(pid, pid, world.clock.now()), stages.tracker.get(pid));
    process.runtimes.expect_context();
    stages.runtimes.look(process, subject, &mut stages.opener, world);
    let identity = process.identify(subject, &stages.settings.exported_variables, world);
    let mut mappings = Vec::<MappingFacts>::new();
    for code in process.regions.all().iter().map(|region| &region.code) {
        let path = if code.mapping.kind() == CodeKind::Anonymous { &[] } else { code.mapping.file_path() };
        let name = base_name(&String::from_utf8_lossy(path)).to_owned();
        if mappings.iter().any(|known| known.name == name) {
            continue;
        }
        let image = stages.opener.image(code, subject.tasks(), world);
        let unwound_by = match &image {
            Ok(image) => Source::read(&image.executable, stages.settings.budget.unwind_source)
                .map_or_else(|error| format!("nothing: {error}"), |source| source.describe()),
            Err(NoImage::Generated) => "frame pointers".to_owned(),
            Err(NoImage::Invalid) => "nothing: the file is damaged, or for another machine".to_owned(),
            Err(NoImage::Unreadable) => {
                "nothing: the file cannot be read; `profcol doctor` checks the capabilities".to_owned()
            }
        };
        mappings.push(MappingFacts {
            name,
            executable: image.ok().map(|image| image.executable.clone()),
            unwound_by,
        });
    }
    let (runtimes, spans) =
        stages.runtimes.describe(process, &Subject::new(pid, pid, world.clock.now()), world);
    Facts {
        is_target: identity.is_admitted_by(selector),
        attributes: identity.attributes(),
        spans,
        runtimes,
        mappings,
    }
}
