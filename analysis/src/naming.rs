//! How many frames have names, and why others have none.

use std::collections::BTreeSet;

use profcol_model::{Frame, Profiles, keys};

use crate::Selection;

/// The name under which a frame that has only `FILE+0xADDRESS` is shown. Each address would be a function of its own.
pub(crate) fn file_standing_for(frame: &Frame<'_>) -> Option<String> {
    let (path, address) = frame.name.rsplit_once("+0x")?;
    let file = path.rsplit('/').next()?.trim_matches(['[', ']']);
    (frame.file.is_empty() && u64::from_str_radix(address, 16).is_ok()).then(|| format!("[{file}]"))
}

/// Weights of frames.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Naming {
    named: f64,
    all: f64,
}

impl Naming {
    pub(crate) fn add(&mut self, is_named: bool, weight: i64) {
        let weight = weight.unsigned_abs() as f64;
        *self = self.plus(Self { named: if is_named { weight } else { 0.0 }, all: weight });
    }

    pub fn plus(self, other: Self) -> Self {
        Self { named: self.named + other.named, all: self.all + other.all }
    }

    /// Rounded down to a tenth, so that 100 means all. Without frames there is none.
    pub fn percent(self) -> Option<f64> {
        (self.all > 0.0).then(|| (1000.0 * (self.named / self.all)).floor() / 10.0)
    }
}

/// A sentence for each runtime of the selected processes that cannot be read, with the cure.
pub fn runtime_problems(batches: &[Profiles], selection: &Selection) -> BTreeSet<String> {
    let has_problems = |batch: &&Profiles| {
        batch.resources.iter().any(|owner| owner.resource.attributes.get(keys::RUNTIME_PROBLEM).is_some())
    };
    let mut problems = BTreeSet::new();
    for batch in batches.iter().filter(has_problems) {
        selection.visit(batch, |row, _| {
            let problem = row.attribute(keys::RUNTIME_PROBLEM);
            let program = || row.attribute(keys::EXECUTABLE_NAME).unwrap_or_default();
            problems.extend(problem.map(|problem| format!("{}: {problem}", program())));
        });
    }
    problems
}
