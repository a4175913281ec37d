//! Which processes `record` follows.

use profcol_model::keys;
use profcol_process::Task;
use profcol_profiling_receiver::Follow;
use serde_json::{Value, json};

use crate::cli::Record;
use crate::terminal::as_text;

/// The process that has the id, or a thread of that id.
pub fn running_process(id: u32) -> Result<u32, String> {
    Task(id)
        .process()
        .filter(|process| Task(*process).is_running())
        .ok_or(format!("there is no process {id} in this PID namespace"))
}

pub struct Subject<'a> {
    options: &'a Record,
    pids: Vec<u32>,
}

impl<'a> Subject<'a> {
    pub fn new(options: &'a Record) -> Result<Self, String> {
        Ok(Self {
            options,
            pids: options.pid.iter().copied().map(running_process).collect::<Result<_, _>>()?,
        })
    }

    pub fn follow(&self) -> Follow {
        match (self.pids.clone(), self.options) {
            (_, Record { command, .. }) if !command.is_empty() => Follow::Descendants,
            (pids, _) if pids.is_empty() => Follow::Everything,
            (pids, Record { children: true, .. }) => Follow::Families(pids),
            (pids, _) => Follow::Processes(pids),
        }
    }

    /// The receiver's `targets`. A service is known by the names that `top` and the viewer give it.
    pub fn targets(&self) -> Value {
        let rules = self.options.service.iter().flat_map(|name| {
            let unnamed = format!("{}:{name}", keys::UNKNOWN_SERVICE);
            [json!({keys::SERVICE_NAME: name}), json!({keys::SERVICE_NAME: unnamed})]
        });
        json!({"include": rules.collect::<Vec<_>>()})
    }

    /// Children can outlive their parent.
    pub fn has_ended(&self) -> bool {
        !self.pids.is_empty()
            && !self.options.children
            && self.pids.iter().all(|pid| !Task(*pid).is_running())
    }

    /// What is left out that the user may have meant.
    pub fn advice(&self, has_samples: bool) -> Option<String> {
        let parents = self.pids.iter().filter(|_| !self.options.children);
        let left_out = parents.flat_map(|pid| Task(*pid).children());
        match left_out.filter(|child| !self.pids.contains(child) && *child != std::process::id()).count() {
            0 if has_samples || self.options.service.is_empty() => None,
            0 => Some("No process of that service has run. `profcol top` shows the names. One that is set only in code needs --pid.".to_owned()),
            1 => Some("A child process was left out. Add --children to record it too.".to_owned()),
            count => Some(format!("{count} child processes were left out. Add --children to record them too.")),
        }
    }

    pub fn name(&self) -> String {
        let pids = self.pids.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
        as_text(&match (self.options.command.first(), self.pids.len(), self.options.children) {
            _ if !self.options.service.is_empty() => format!("service {}", self.options.service.join(", ")),
            (Some(program), ..) => program.to_string_lossy().into_owned(),
            (_, 0, _) => "every process".to_owned(),
            (_, 1, false) => format!("process {pids}"),
            (_, 1, true) => format!("process {pids} and its children"),
            (.., false) => format!("processes {pids}"),
            (.., true) => format!("processes {pids} and their children"),
        })
    }
}
