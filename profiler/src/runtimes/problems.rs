//! Tells of runtimes whose frames cannot be read: in the process's resource, and once in the log.

use std::time::Duration;

use super::Runtimes;
use crate::identity::Identity;
use crate::process::{Process, Subject};
use crate::world::World;

/// A perf map can appear at any time. Only a problem that lasts this long is logged.
const INTERVAL: Duration = Duration::from_secs(2);
const MAX_LOGGED: usize = 256;

impl Runtimes {
    pub fn note_problems(
        &mut self,
        process: &mut Process,
        identity: &Identity,
        subject: &Subject,
        world: &World<'_>,
    ) {
        let (attached, has_generated_code) = (&mut process.runtimes, process.runs_generated_code);
        let state = (attached.entries.len(), has_generated_code);
        let is_due = subject.time >= attached.problems_noted.0 + INTERVAL;
        if state == (0, false) || (!is_due && state == attached.problems_noted.1) {
            return;
        }
        attached.problems_noted = (subject.time, state);
        let statuses = self.statuses(process, has_generated_code, subject, world).into_iter();
        let mut problems: Vec<_> =
            statuses.filter(|it| it.is_problem).filter_map(|it| it.of_frames).collect();
        problems.dedup();
        let problem = (!problems.is_empty()).then(|| problems.join(". "));
        let has_lasted = identity.runtime_problem.replace(problem.clone()) == problem && is_due;
        // A recording says so in its summary.
        if let Some(problem) = problem.filter(|_| has_lasted && self.settings.recording_ring_bytes.is_none())
            && self.logged_problems.len() < MAX_LOGGED
            && self.logged_problems.insert(identity.program() + &problem)
        {
            tracing::warn!(pid = process.pid, program = ?identity.program(), "a runtime's frames cannot all be read: {problem}");
        }
    }
}
