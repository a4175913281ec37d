//! A kernel, a `/proc` and a clock that do what a test tells them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use foldhash::{HashMap, HashSet};
use profcol_abi::{LayoutList, Page, PageId, Pages, ProcessEntry, ProgramKey};
use profcol_ebpf::{Event, Events, Tables};
use profcol_executable::Handle;
use profcol_model::Profiles;
use profcol_process::{AddressSpace, Cgroup, CodeMapping, Memory, Procfs, Task};
use profcol_sys::{Clock, ProcessAddress, Timestamp};

use crate::{Counter, Gauge, Sink};

pub const PROGRAM_SIZES: [u64; 2] = [100, 200];

#[derive(Default)]
pub struct FakeTables {
    pages: Vec<Page>,
    pub retired: HashSet<u32>,
    reserved: usize,
    pub processes: HashMap<u32, ProcessEntry>,
    pub guesses: HashMap<ProgramKey, LayoutList>,
}

impl Pages for FakeTables {
    fn get(&mut self, id: PageId) -> &Page {
        assert!(!self.retired.contains(&id.0));
        Pages::get(&mut self.pages, id)
    }

    fn replace(&mut self, id: PageId, page: &Page) {
        self.pages.replace(id, page);
    }

    fn room(&self) -> usize {
        self.pages.room()
    }

    fn add(&mut self, page: &Page) -> Option<PageId> {
        self.pages.add(page)
    }
}

impl Tables for FakeTables {
    fn capacity(&self) -> usize {
        self.pages.len() + self.room()
    }

    fn in_use(&self) -> usize {
        self.pages.len() - self.retired.len()
    }

    fn reserved(&mut self) -> &mut usize {
        &mut self.reserved
    }

    fn retire(&mut self, pages: &[PageId]) {
        pages.iter().for_each(|page| assert!(self.retired.insert(page.0), "retired twice"));
    }

    fn set_process(&mut self, pid: u32, entry: ProcessEntry) -> bool {
        self.processes.insert(pid, entry);
        true
    }

    fn remove_process(&mut self, pid: u32) {
        self.processes.remove(&pid);
    }

    fn set_guess(&mut self, program: ProgramKey, layouts: Option<LayoutList>) {
        self.guesses.remove(&program);
        self.guesses.extend(layouts.map(|layouts| (program, layouts)));
    }
}

#[derive(Default)]
pub struct FakeEvents(pub VecDeque<Event>);

impl Events for FakeEvents {
    fn read(&mut self) {}

    fn next_until(&mut self, time: Timestamp) -> Option<Event> {
        self.0.pop_front_if(|event| event.time <= time)
    }

    fn upcoming(&self) -> &VecDeque<Event> {
        &self.0
    }
}

/// Bytes by their first address.
#[derive(Clone, Default)]
pub struct FakeMemory(pub Vec<(ProcessAddress, Vec<u8>)>);

impl Memory for FakeMemory {
    fn read(&self, address: ProcessAddress, into: &mut [u8]) -> Option<()> {
        self.0
            .iter()
            .find_map(|(start, bytes)| bytes.read(ProcessAddress(address.0.checked_sub(start.0)?), into))
    }
}

#[derive(Clone, Default)]
pub struct FakeProcess {
    pub mappings: Vec<CodeMapping>,
    pub memory: FakeMemory,
}

/// The processes that are running. Their files can be opened only through them, as in a container.
#[derive(Default)]
pub struct FakeProcfs(pub HashMap<u32, FakeProcess>);

impl Procfs for FakeProcfs {
    fn code_mappings(&self, task: Task) -> Option<Vec<CodeMapping>> {
        Some(self.0.get(&task.0)?.mappings.clone())
    }

    fn file_before(&self, _: Task, _: ProcessAddress) -> Option<CodeMapping> {
        None
    }

    fn address_space(&self, task: Task) -> Option<AddressSpace> {
        Some(AddressSpace::new(task, Arc::new(self.0.get(&task.0)?.memory.clone())))
    }

    fn open_mapped(&self, task: Task, mapping: &CodeMapping, _: SystemTime) -> Option<Handle> {
        self.0.get(&task.0)?;
        File::open(std::ffi::OsStr::from_bytes(&mapping.path)).and_then(Handle::new).ok()
    }

    fn executable_path(&self, task: Task) -> Option<Vec<u8>> {
        Some(self.0.get(&task.0)?.mappings.first()?.path.clone())
    }

    fn started_as(&self, _: Task) -> Option<String> {
        None
    }

    fn program_sizes(&self, task: Task) -> Option<[u64; 2]> {
        self.exists(task).then_some(PROGRAM_SIZES)
    }

    fn exists(&self, task: Task) -> bool {
        self.0.contains_key(&task.0)
    }

    fn is_running(&self, task: Task) -> bool {
        self.exists(task)
    }

    fn find_mapping(&self, _: Task, _: &'static [&[u8]]) -> Option<ProcessAddress> {
        None
    }

    fn path_mapped_at(&self, _: Task, _: ProcessAddress) -> Option<std::path::PathBuf> {
        None
    }

    fn working_directory(&self, _: Task) -> Option<std::path::PathBuf> {
        None
    }

    fn mapped_pages(&self, _: Task) -> Option<u64> {
        None
    }

    fn perf_map(&self, _: Task, _: SystemTime) -> Option<Handle> {
        None
    }

    fn root(&self, _: Task) -> Option<OwnedFd> {
        None
    }

    fn arguments(&self, _: Task) -> Vec<String> {
        Vec::new()
    }

    fn environment(&self, _: Task, _: &[&str]) -> Vec<(String, String)> {
        Vec::new()
    }

    fn cgroup(&self, _: Task) -> Option<Cgroup> {
        None
    }

    fn parent(&self, _: Task) -> Option<u32> {
        None
    }

    fn start_time(&self, _: Task) -> Option<Timestamp> {
        None
    }

    fn is_plain_fork(&self, _: Task) -> bool {
        false
    }
}

#[derive(Default)]
pub struct FakeClock(Cell<Timestamp>);

impl FakeClock {
    pub fn advance(&self, duration: Duration) -> Timestamp {
        self.0.set(self.now() + duration);
        self.now()
    }
}

impl Clock for FakeClock {
    fn now(&self) -> Timestamp {
        self.0.get()
    }

    fn wall_time(&self, time: Timestamp) -> SystemTime {
        SystemTime::now() + Duration::from_nanos(time.0)
    }
}

#[derive(Default)]
pub struct FakeSink {
    pub reports: RefCell<Vec<Profiles>>,
    pub counts: RefCell<Vec<Counter>>,
}

impl Sink for FakeSink {
    fn send(&self, report: Profiles) {
        self.reports.borrow_mut().push(report);
    }

    fn count(&self, counter: Counter, amount: usize) {
        self.counts.borrow_mut().extend(vec![counter; amount]);
    }

    fn set(&self, _: Gauge, _: usize) {}
}
