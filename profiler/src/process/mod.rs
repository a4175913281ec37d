//! One process as it was at the time of the sample in hand, from a replay of the kernel's events.

mod in_bpf;
mod maps;

use std::rc::Rc;

use profcol_abi::{ProgramKey, Rule};
use profcol_ebpf::{Change, Incarnation, Tables};
use profcol_process::Task;
use profcol_runtime::Fork;
use profcol_sys::Timestamp;

pub(crate) use self::in_bpf::{InBpf, LayoutPage};
use self::maps::Knowledge;
use crate::identity::{Identity, SDK_VARIABLES};
use crate::regions::Regions;
use crate::runtimes::Attached;
use crate::world::World;

const BYTES_PER_PROCESS: usize = 1536;
const BYTES_PER_REGION: usize = 216;

/// The thread through which a process is looked at, and the moment that matters.
pub(crate) struct Subject {
    tasks: [Task; 2],
    pub time: Timestamp,
}

impl Subject {
    pub fn new(pid: u32, tid: u32, time: Timestamp) -> Self {
        Self { tasks: [Task(pid), Task(tid)], time }
    }

    /// The process, and the thread if that is another.
    pub fn tasks(&self) -> &[Task] {
        &self.tasks[..if self.tasks[0] == self.tasks[1] { 1 } else { 2 }]
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Life {
    #[default]
    Running,
    MainThreadEnded,
    /// It is forgotten at the next sweep, by when its last samples have been read.
    Gone,
}

/// How a process came by its address space.
#[derive(Clone, Copy, Default)]
pub(crate) enum Birth {
    #[default]
    Unseen,
    Fork(Fork),
    Exec(Timestamp),
}

#[derive(Default)]
pub(crate) struct Process {
    pub pid: u32,
    pub life: Life,
    pub birth: Birth,
    pub parent: Option<u32>,
    /// Whether it descends from this process, if that is known.
    pub is_descendant: Option<bool>,
    /// Whether the selector admits it, once that has been asked.
    pub is_target: Option<bool>,

    pub regions: Rc<Regions>,
    pub maps: Knowledge,
    /// Whether a walk has passed through code that it wrote itself.
    pub runs_generated_code: bool,
    /// Its generated code has been seen without frame pointers. Until this time, BPF hands walks through any over.
    pub follows_code_until: Option<Timestamp>,
    pub followed_calls: Vec<(u64, Rule)>,
    pub runtimes: Attached,
    pub in_bpf: InBpf,
    pub is_outdated_in_bpf: bool,

    // These come from its samples.
    pub incarnation: Option<Incarnation>,
    pub program: Option<ProgramKey>,
    pub code_pages: u32,
    pub first_sampled: Timestamp,
    pub last_sampled: Timestamp,

    executable_path: Option<Vec<u8>>,
    /// The name in the path that it gave to exec, if the kernel has told all of it.
    started_as: Option<String>,
    /// The first file that is mapped after an exec is the program.
    awaits_executable: bool,
    pub identity: Option<Rc<Identity>>,
}

impl Process {
    /// Events may be missing until `missed_until`.
    pub fn unseen(pid: u32, missed_until: Timestamp) -> Self {
        Self { pid, maps: Knowledge::none(missed_until), ..Self::default() }
    }

    pub fn forked(&self, pid: u32, time: Timestamp) -> Self {
        Self {
            pid,
            birth: Birth::Fork(Fork { parent: Task(self.pid), time }),
            parent: Some(self.pid),
            is_descendant: self.is_descendant,
            regions: self.regions.clone(),
            maps: self.maps.inherited(time),
            runs_generated_code: self.runs_generated_code,
            executable_path: self.executable_path.clone(),
            started_as: self.started_as.clone(),
            ..Self::default()
        }
    }

    pub fn exec(&mut self, time: Timestamp, name: Option<String>, tables: &mut dyn Tables) {
        self.forget(tables);
        (self.birth, self.awaits_executable, self.started_as) = (Birth::Exec(time), true, name);
        self.maps.begin_empty(time);
    }

    /// Keeps only what holds whichever program it runs.
    pub fn forget(&mut self, tables: &mut dyn Tables) {
        self.withdraw(tables);
        let blank = Self::unseen(self.pid, self.maps.missed_until());
        *self = Self { is_descendant: self.is_descendant, parent: self.parent, ..blank };
    }

    pub fn fork(&self) -> Option<Fork> {
        match self.birth {
            Birth::Fork(fork) => Some(fork),
            Birth::Unseen | Birth::Exec(_) => None,
        }
    }

    /// Whether it had the address space then that it has now.
    pub fn is_older_than(&self, time: Timestamp) -> bool {
        match self.birth {
            Birth::Unseen => true,
            Birth::Fork(Fork { time: born, .. }) | Birth::Exec(born) => born <= time,
        }
    }

    /// `/proc` shows the present, and a sample lies in the past. This tells whether what has just been read
    /// there is of another program or process.
    pub fn is_replaced(&self, subject: &Subject, world: &mut World<'_>) -> bool {
        world.events.read();
        let mut may_have_missed_it = subject.time < self.maps.missed_until();
        for event in world.events.upcoming() {
            match event.change {
                Change::Exec { .. } | Change::Forked { .. } if event.pid == self.pid => return true,
                Change::Lost { .. } => may_have_missed_it = true,
                _ => {}
            }
        }
        let present_program = || {
            let sizes = subject.tasks().iter().rev().find_map(|task| world.procfs.program_sizes(*task));
            sizes.map(ProgramKey::of_sizes)
        };
        may_have_missed_it && self.program.is_none_or(|program| present_program() != Some(program))
    }

    /// Mappings that it shares with its forks count in full.
    pub fn heap_bytes(&self) -> usize {
        let paths = self.regions.all().iter().map(|region| region.code.mapping.path.len());
        let identity = self.identity.as_ref().map_or(0, |identity| identity.heap_bytes());
        self.rough_bytes() + paths.sum::<usize>() + identity
    }

    /// The part of its size that is quick to tell.
    pub fn rough_bytes(&self) -> usize {
        BYTES_PER_PROCESS + BYTES_PER_REGION * self.regions.len() + self.runtimes.heap_bytes()
    }

    pub fn identify(
        &mut self,
        subject: &Subject,
        exported: &[String],
        world: &mut World<'_>,
    ) -> Rc<Identity> {
        if let Some(identity) = &self.identity {
            return identity.clone();
        }
        let (procfs, tasks, mut environment) = (world.procfs, subject.tasks(), Vec::new());
        if !self.awaits_executable {
            let names: Vec<_> =
                SDK_VARIABLES.into_iter().chain(exported.iter().map(String::as_str)).collect();
            let read =
                |task: &Task| Some((procfs.executable_path(*task)?, procfs.environment(*task, &names)));
            if let Some((path, variables)) =
                tasks.iter().find_map(read).filter(|_| !self.is_replaced(subject, world))
            {
                self.executable_path.get_or_insert(path);
                self.started_as =
                    self.started_as.take().or_else(|| tasks.iter().find_map(|task| procfs.started_as(*task)));
                environment = variables;
            } else if let Some(Fork { parent, .. }) = self.fork()
                && let Some((path, variables)) = read(&parent)
                && self.executable_path.as_ref() == Some(&path)
            {
                // A fork that has ended had its parent's environment.
                environment = variables;
            }
        }
        // A process that has ended was in its parent's container, unless that is outside any.
        let of_parent = || procfs.cgroup(Task(self.parent?)).filter(|cgroup| cgroup.container_id.is_some());
        let cgroup = tasks.iter().find_map(|task| procfs.cgroup(*task)).or_else(of_parent);
        let mut identity =
            Identity::new(self.pid, self.executable_path.as_deref(), cgroup, &environment, exported);
        (identity.started_as, identity.start_time) =
            (self.started_as.clone(), self.incarnation.map(|it| it.start_time.0));
        self.identity.insert(Rc::new(identity)).clone()
    }
}
