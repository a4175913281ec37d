//! The first stage: whose sample is this, and is it wanted?

use std::rc::Rc;

use foldhash::HashMap;
use profcol_abi::End;
use profcol_ebpf::{Change, Event, Sample, Tables};
use profcol_process::{Procfs, Task};
use profcol_sys::Timestamp;

use crate::process::{InBpf, Life, Process, Subject};
use crate::tables::Rules;
use crate::world::World;
use crate::{Follow, Selector, Settings};

const MAX_ANCESTORS: usize = 1024;

pub(crate) struct ProcessTracker {
    settings: Rc<Settings>,
    selector: Option<Rc<dyn Selector>>,
    /// They are boxed because the table has up to twice the places.
    processes: HashMap<u32, Box<Process>>,
    /// Events may be missing up to this time.
    missed_until: Timestamp,
}

/// During an exec a task has no user stack, and the kernel has not counted the exec yet.
pub(crate) fn has_user_stack(sample: &Sample<'_>) -> bool {
    sample.end != End::Outermost || !sample.user_frames.is_empty()
}

impl ProcessTracker {
    pub fn new(settings: Rc<Settings>, selector: Option<Rc<dyn Selector>>) -> Self {
        Self { settings, selector, processes: HashMap::default(), missed_until: Timestamp::default() }
    }

    pub fn len(&self) -> usize {
        self.processes.len()
    }

    pub fn get(&mut self, pid: u32) -> &mut Process {
        self.processes.entry(pid).or_insert_with(|| Process::unseen(pid, self.missed_until).into())
    }

    pub fn find(&self, pid: u32) -> Option<&Process> {
        self.processes.get(&pid).map(|process| &**process)
    }

    pub fn living(&mut self) -> impl Iterator<Item = &mut Process> {
        self.processes.values_mut().map(|process| &mut **process).filter(|process| process.life != Life::Gone)
    }

    pub fn apply(&mut self, Event { time, pid, change }: Event, world: &mut World<'_>) {
        match change {
            Change::Forked { parent } => {
                let mut child = match self.processes.get(&parent) {
                    Some(parent) => parent.forked(pid, time),
                    None => Process::unseen(parent, self.missed_until).forked(pid, time),
                };
                if self.settings.follow.covers_children_of(parent) {
                    child.is_descendant = Some(true);
                }
                if let Some(mut earlier) = self.processes.insert(pid, child.into()) {
                    earlier.withdraw(world.tables);
                }
            }
            Change::Exec { name } => self.get(pid).exec(time, name, world.tables),
            Change::Mapped(mapped) => self.get(pid).map(mapped, time, world),
            Change::Exited => self.get(pid).life = Life::MainThreadEnded,
            Change::Lost { until } => {
                self.missed_until = self.missed_until.max(until);
                self.processes.values_mut().for_each(|process| process.maps.note_loss(until));
            }
            Change::KernelSymbol { .. } => {}
        }
    }

    /// Gives the sample's process, unless it is not wanted. The events before the sample have been applied.
    pub fn track(
        &mut self,
        sample: &Sample<'_>,
        subject: &Subject,
        world: &mut World<'_>,
    ) -> Option<&mut Process> {
        let (settings, process) = (self.settings.clone(), self.get(sample.pid));
        let is_followed = match &settings.follow {
            Follow::Everything => true,
            Follow::Processes(pids) | Follow::Families(pids) if pids.contains(&sample.pid) => true,
            Follow::Processes(_) => false,
            follow => {
                *process.is_descendant.get_or_insert_with(|| descends(sample.pid, follow, world.procfs))
            }
        };
        if !is_followed {
            process.exclude(sample.incarnation, world.tables);
            return None;
        }
        if has_user_stack(sample) {
            if process.incarnation != Some(sample.incarnation) {
                self.meet(sample, subject, world);
            }
            let process = self.get(sample.pid);
            process.program = process.program.or(sample.program);
            process.confirm_mappings(sample, subject, world);
            process.code_pages = sample.code_pages;
        }
        let process = &mut **self.processes.get_mut(&sample.pid)?;
        process.last_sampled = sample.time;
        let Some(selector) = self.selector.as_deref() else { return Some(process) };
        if process.is_target.is_none() {
            let identity = process.identify(subject, &self.settings.exported_variables, world);
            // A kernel thread has no run of a program, for which BPF could keep a verdict.
            if process.incarnation.is_none() {
                return selector.admits(&identity.attributes(), "").then_some(process);
            }
            select(process, selector, world.tables);
        } else if process.is_target == Some(false) && matches!(process.in_bpf, InBpf::Unknown) {
            process.exclude(sample.incarnation, world.tables);
        }
        (process.is_target == Some(true)).then_some(process)
    }

    /// Takes in the first sample of one run of a program.
    fn meet(&mut self, sample: &Sample<'_>, subject: &Subject, world: &mut World<'_>) {
        let process = self.get(sample.pid);
        // Its fork or exec was missed.
        if process.incarnation.is_some() {
            process.forget(world.tables);
        }
        process.program = sample.program;
        if let Some(fork) = process.fork().filter(|_| !process.maps.is_whole_and_confirmed())
            && fork.parent.0 != sample.pid
            && self.get(fork.parent.0).is_older_than(fork.time)
        {
            self.get(fork.parent.0).read_for_forks(sample.time, world);
            if let [Some(child), Some(parent)] =
                self.processes.get_disjoint_mut([&sample.pid, &fork.parent.0])
            {
                child.inherit_old_mappings(parent);
            }
        }
        let process = self.get(sample.pid);
        process.confirm_mappings(sample, subject, world);
        (process.incarnation, process.first_sampled) = (Some(sample.incarnation), sample.time);
    }

    pub fn select_anew(&mut self, tables: &mut dyn Tables) {
        let Some(selector) = self.selector.clone() else { return };
        self.living()
            .filter(|it| it.is_target.is_some())
            .for_each(|process| select(process, &*selector, tables));
    }

    /// Forgets the processes that have ended. Only a `thorough` sweep also looks at those that gave no sign.
    pub fn sweep(&mut self, thorough: bool, world: &mut World<'_>) {
        self.processes.retain(|pid, process| {
            let is_gone = match process.life {
                Life::Gone => {
                    process.withdraw(world.tables);
                    return false;
                }
                Life::MainThreadEnded => !world.procfs.is_running(Task(*pid)),
                Life::Running => thorough && !world.procfs.exists(Task(*pid)),
            };
            process.life = if is_gone { Life::Gone } else { process.life };
            true
        });
    }

    /// Forgets a huge one, and then those sampled longest ago, until the rest fit. Gives their number, and the
    /// bytes left.
    pub fn shrink_to(&mut self, limit: usize, tables: &mut dyn Tables) -> (usize, usize) {
        let mut bytes: usize = self.processes.values().map(|process| process.heap_bytes()).sum();
        if bytes <= limit {
            return (0, bytes);
        }
        let before = self.len();
        let rank = |it: &Process| (it.heap_bytes() <= limit / 4 * 3, it.last_sampled, it.pid);
        let mut by_age: Vec<_> = self.processes.values().map(|process| rank(process)).collect();
        by_age.sort_unstable();
        for (.., pid) in by_age {
            if bytes > limit / 8 * 7
                && let Some(mut process) = self.processes.remove(&pid)
            {
                bytes -= process.heap_bytes();
                process.withdraw(tables);
            }
        }
        self.processes.shrink_to_fit();
        (before - self.len(), bytes)
    }

    /// Makes regions whose rules are `unwanted` ask for rules again.
    pub fn reset_rules(&mut self, unwanted: impl Fn(&Rules) -> bool, tables: &mut dyn Tables) {
        for process in self.processes.values_mut() {
            if process.regions.all().iter().any(|region| unwanted(&region.rules)) {
                process.suspend(tables);
                let regions = Rc::make_mut(&mut process.regions).all_mut().iter_mut();
                regions
                    .filter(|region| unwanted(&region.rules))
                    .for_each(|region| region.rules = Rules::Pending);
            }
        }
    }
}

/// Asks the selector, and makes BPF drop or take the process's samples accordingly.
fn select(process: &mut Process, selector: &dyn Selector, tables: &mut dyn Tables) {
    let (Some(identity), Some(incarnation)) = (&process.identity, process.incarnation) else { return };
    let is_target = identity.is_admitted_by(selector);
    match (process.is_target.replace(is_target), is_target) {
        (Some(false), true) => process.withdraw(tables),
        (None | Some(true), false) => process.exclude(incarnation, tables),
        _ => {}
    }
}

/// For a process whose fork was not seen.
fn descends(pid: u32, follow: &Follow, procfs: &dyn Procfs) -> bool {
    let ancestors =
        std::iter::successors(procfs.parent(Task(pid)), |ancestor| procfs.parent(Task(*ancestor)));
    ancestors.take(MAX_ANCESTORS).any(|ancestor| follow.covers_children_of(ancestor))
}
