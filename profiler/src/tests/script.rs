//! Plays events and samples to the stages, one step at a time.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use profcol_abi::{End, Generation, ProgramKey};
use profcol_ebpf::{Change, Event, Incarnation, Mapped, Record, Sample, Sections, TriggerId};
use profcol_executable::{Executable, Handle};
use profcol_process::CodeMapping;
use profcol_sys::{Clock, FileOffset, ProcessAddress, Timestamp};
use tempfile::TempDir;

use super::fakes::*;
use crate::report::KernelSymbols;
use crate::stages::Stages;
use crate::world::World;
use crate::{Counter, Follow, Selector, Settings, cpu_trigger, off_cpu_trigger};

pub const BASE: u64 = 0x10_0000;
pub const HEAP: std::ops::Range<u64> = 0x90_0000..0x90_1000;
pub const STEP: Duration = Duration::from_millis(1);

/// The toy VM, and a build of it that no runtime recognizes.
static FILES: LazyLock<TempDir> = LazyLock::new(|| {
    let directory = TempDir::new_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../runtime/src/toy/vm.c");
    for (name, flag) in [("toy", "-rdynamic"), ("plain", "-O1"), ("other", "-O2")] {
        let built =
            Command::new("cc").args([source, "-pie", flag, "-o"]).arg(directory.path().join(name)).status();
        assert!(built.unwrap().success());
    }
    directory
});

pub fn path(name: &str) -> PathBuf {
    FILES.path().join(name)
}

/// A file's code, as a loader maps it at [`BASE`].
pub fn text_of(name: &str) -> CodeMapping {
    let (path, at) = (path(name), |offset| ProcessAddress(BASE + offset));
    let (inode, path) = (path.metadata().unwrap().ino(), path.as_os_str().as_bytes().to_vec());
    CodeMapping {
        start: at(0x1000),
        end: at(0x2000),
        offset: FileOffset(0x1000),
        device: (1, 1),
        inode,
        path,
    }
}

fn exported(path: &Path, symbol: &str) -> ProcessAddress {
    let executable =
        Executable::read(std::fs::File::open(path).and_then(Handle::new).unwrap().into()).unwrap();
    ProcessAddress(BASE + executable.elf.exported(symbol).unwrap().value)
}

pub fn process_of(name: &str) -> FakeProcess {
    let mut process = FakeProcess { mappings: vec![text_of(name)], ..FakeProcess::default() };
    if name == "toy" {
        let bounds = bytemuck::bytes_of(&[HEAP.start, HEAP.end]).to_vec();
        process.memory.0.push((exported(&path(name), "toy_code_heap"), bounds));
    }
    process
}

pub struct Script {
    pub stages: Stages,
    pub host: FakeHost,
    /// Stands for the count of each process's execs, and for the reuse of its PID.
    pub exec_id: u32,
    pub code_pages: u32,
}

#[derive(Default)]
pub struct FakeHost {
    pub tables: FakeTables,
    pub events: FakeEvents,
    pub procfs: FakeProcfs,
    pub clock: FakeClock,
    pub sink: FakeSink,
}

impl FakeHost {
    pub fn world(&mut self) -> World<'_> {
        let Self { tables, events, procfs, clock, sink } = self;
        World { tables, events, procfs, clock, sink }
    }
}

impl Script {
    pub fn new(selector: Option<Rc<dyn Selector>>) -> Self {
        let settings = Settings::for_tests(vec![cpu_trigger(19), off_cpu_trigger(0.5)], Follow::Everything);
        let (mut host, kernel) = (FakeHost::default(), KernelSymbols::default());
        let stages = Stages::new(settings.into(), selector, Default::default(), kernel, &mut host.world());
        Self { stages, host, exec_id: 0, code_pages: 1 }
    }

    pub fn event(&mut self, pid: u32, change: Change) {
        let time = self.host.clock.advance(STEP);
        self.host.events.0.push_back(Event { time, pid, change });
    }

    pub fn map(&mut self, pid: u32, CodeMapping { start, end, offset, device, inode, path }: CodeMapping) {
        self.event(pid, Change::Mapped(Mapped { start, end, offset, device, inode, path }));
    }

    /// Starts a program, with the events of that.
    pub fn exec(&mut self, pid: u32, name: &str) {
        self.event(pid, Change::Exec { name: None });
        self.map(pid, text_of(name));
        self.host.procfs.0.insert(pid, process_of(name));
    }

    /// Events are lost from now until `duration` has passed. Samples that follow lie within that time.
    pub fn lose_events(&mut self, duration: Duration) {
        self.event(0, Change::Lost { until: self.host.clock.now() + duration });
    }

    pub fn sample(&mut self, pid: u32) -> End {
        self.sample_by(TriggerId(0), pid)
    }

    /// A sample in the code at [`BASE`], which BPF walks whole if it has a mapping list. Gives how it is
    /// reported to end.
    pub fn sample_by(&mut self, trigger: TriggerId, pid: u32) -> End {
        let entry = self.host.tables.processes.get(&pid).filter(|entry| entry.exec_id == self.exec_id);
        let generation = Generation(entry.map_or(0, |entry| entry.generation));
        let is_walked = generation != Generation::default();
        let frames = [ProcessAddress(BASE + 0x1100), ProcessAddress(BASE + 0x1180)];
        let sample = Sample {
            trigger,
            pid,
            tid: pid,
            cpu: 0,
            time: self.host.clock.advance(STEP),
            incarnation: Incarnation { start_time: Timestamp(1), exec_id: self.exec_id },
            generation,
            program: entry.is_none().then(|| ProgramKey::of_sizes(PROGRAM_SIZES)),
            code_pages: self.code_pages,
            thread_name: &[0; 16],
            kernel_frames: &[],
            user_frames: &frames[..if is_walked { 2 } else { 1 }],
            sections: Sections::default(),
            end: if is_walked { End::Outermost } else { End::NotLoaded },
            snapshot: None,
        };
        self.host.sink.counts.take();
        self.stages.handle(Record::Sample(&sample), &mut self.host.world());
        let incomplete =
            |counter: &Counter| if let Counter::Incomplete(end) = counter { Some(*end) } else { None };
        self.host.sink.counts.borrow().iter().find_map(incomplete).unwrap_or(End::Outermost)
    }

    /// Samples a process until BPF walks it.
    pub fn warm_up(&mut self, pid: u32) {
        assert_eq!([self.sample(pid), self.sample(pid)], [End::NotLoaded, End::Outermost]);
    }

    pub fn layouts_of(&self, pid: u32) -> u32 {
        self.host.tables.processes[&pid].layouts.count
    }

    pub fn upkeep(&mut self, after: Duration) {
        let now = self.host.clock.advance(after);
        self.stages.replay_until(now, &mut self.host.world());
        self.stages.upkeep(now, true, &mut self.host.world());
    }

    pub fn report(&mut self) -> profcol_model::Profiles {
        self.stages.end_interval(self.host.clock.now(), false, &self.host.world());
        self.host.sink.reports.borrow_mut().pop().unwrap()
    }
}
