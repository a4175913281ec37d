//! `/proc` as a trait, so that tests can play any order of events.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::SystemTime;

use profcol_executable::Handle;
use profcol_sys::{ProcessAddress, Timestamp};

use crate::{AddressSpace, Cgroup, CodeMapping, Task};

pub struct SystemProcfs;

macro_rules! questions {
    ($(fn $name:ident($($parameter:ident: $kind:ty),*) -> $answer:ty;)*) => {
        /// Each method answers as that of [`Task`] does.
        pub trait Procfs {
            $(fn $name(&self, task: Task, $($parameter: $kind),*) -> $answer;)*
        }

        impl Procfs for SystemProcfs {
            $(fn $name(&self, task: Task, $($parameter: $kind),*) -> $answer {
                task.$name($($parameter),*)
            })*
        }
    };
}

questions! {
    fn code_mappings() -> Option<Vec<CodeMapping>>;
    fn find_mapping(prefixes: &'static [&[u8]]) -> Option<ProcessAddress>;
    fn path_mapped_at(address: ProcessAddress) -> Option<PathBuf>;
    fn file_before(address: ProcessAddress) -> Option<CodeMapping>;
    fn mapped_pages() -> Option<u64>;
    fn address_space() -> Option<AddressSpace>;
    fn open_mapped(mapping: &CodeMapping, mapped_at: SystemTime) -> Option<Handle>;
    fn perf_map(started: SystemTime) -> Option<Handle>;
    fn root() -> Option<OwnedFd>;
    fn working_directory() -> Option<PathBuf>;
    fn executable_path() -> Option<Vec<u8>>;
    fn started_as() -> Option<String>;
    fn program_sizes() -> Option<[u64; 2]>;
    fn arguments() -> Vec<String>;
    fn environment(names: &[&str]) -> Vec<(String, String)>;
    fn cgroup() -> Option<Cgroup>;
    fn parent() -> Option<u32>;
    fn start_time() -> Option<Timestamp>;
    fn is_plain_fork() -> bool;
    fn exists() -> bool;
    fn is_running() -> bool;
}
