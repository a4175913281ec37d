//! The command that `record` runs.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::process::{Command, ExitCode};
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions, getrlimit, kill_process, setrlimit};
use tokio::sync::watch;

use crate::signals::StopSignals;
use crate::terminal::say;

const RAISED_BY_THE_PROFILER: [Resource; 2] = [Resource::Nofile, Resource::Memlock];
const TIME_TO_END: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Limits([Rlimit; 2]);

impl Limits {
    pub fn current() -> Self {
        Self(RAISED_BY_THE_PROFILER.map(getrlimit))
    }

    /// Hard limits stay, since raising one again takes a capability.
    fn apply(self) {
        for (resource, limit) in RAISED_BY_THE_PROFILER.into_iter().zip(self.0) {
            let _ = setrlimit(resource, Rlimit { current: limit.current, ..getrlimit(resource) });
        }
    }
}

pub struct Child {
    pid: Pid,
    /// As a shell gives it: 128 plus the number of a fatal signal.
    status: watch::Receiver<Option<u8>>,
}

impl Child {
    /// The command runs under `limits`. A failure comes with the status that a shell would give.
    pub fn spawn(
        program: &OsStr,
        arguments: &[OsString],
        limits: Limits,
        variables: Vec<(&str, OsString)>,
    ) -> Result<Self, (String, ExitCode)> {
        // Orphans then stay our descendants, and stay in the profile.
        let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
        let ours = Limits::current();
        limits.apply();
        let spawned = Command::new(program).args(arguments).envs(variables).spawn();
        ours.apply();
        let pid = Pid::from_child(&spawned.map_err(|error| {
            let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
            (format!("cannot run {}: {error}", program.display()), ExitCode::from(status))
        })?);

        let (report, status) = watch::channel(None);
        std::thread::spawn(move || {
            while let Ok(Some((ended, how))) =
                rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()))
            {
                if ended == pid {
                    let signalled = how.terminating_signal().map(|signal| 128 + signal);
                    report.send_replace(how.exit_status().or(signalled).map(|status| status as u8));
                }
            }
        });
        Ok(Self { pid, status })
    }

    pub fn has_ended(&self) -> bool {
        self.status.borrow().is_some()
    }

    /// Whether a process that it has started is still running.
    pub async fn has_survivors(&mut self) -> bool {
        let all_ended = self.status.wait_for(|_| false);
        tokio::time::timeout(Duration::from_millis(100), all_ended).await.is_err()
    }

    async fn wait(&mut self) -> u8 {
        self.status.wait_for(Option::is_some).await.ok().and_then(|status| *status).unwrap_or(1)
    }

    /// Ends the command if it still runs. One that is ended because the time is up has not failed.
    pub async fn finish(&mut self, is_interrupted: bool, signals: &mut StopSignals) -> ExitCode {
        if let Some(status) = *self.status.borrow() {
            return status.into();
        }
        say("Ending the command with SIGTERM.");
        let (pid, _) = (self.pid, kill_process(self.pid, Signal::TERM));
        let within_grace = async {
            let _ = tokio::time::timeout(TIME_TO_END, signals.next()).await;
            let _ = kill_process(pid, Signal::KILL);
            std::future::pending().await
        };
        let status = tokio::select! {
            status = self.wait() => status,
            status = within_grace => status,
        };
        if is_interrupted { status.into() } else { ExitCode::SUCCESS }
    }
}

/// Never ends if there is no command.
pub async fn ended(child: &mut Option<Child>) {
    match child {
        Some(child) => drop(child.wait().await),
        None => std::future::pending().await,
    }
}
