//! Reading a running process's memory.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use profcol_sys::ProcessAddress;

use crate::Task;

pub trait Memory {
    fn read(&self, address: ProcessAddress, into: &mut [u8]) -> Option<()>;

    fn word(&self, address: ProcessAddress) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    fn pointer(&self, address: ProcessAddress) -> Option<ProcessAddress> {
        self.word(address).map(ProcessAddress)
    }
}

impl Memory for File {
    fn read(&self, address: ProcessAddress, into: &mut [u8]) -> Option<()> {
        self.read_exact_at(into, address.0).ok()
    }
}

/// Memory that starts at address 0.
impl Memory for Vec<u8> {
    fn read(&self, address: ProcessAddress, into: &mut [u8]) -> Option<()> {
        self.get(address.0 as usize..)?.get(..into.len()).map(|bytes| into.copy_from_slice(bytes))
    }
}

/// Memory whose reads have a deadline. It holds a descriptor, so it is not to be kept.
pub struct AddressSpace {
    task: Task,
    /// Opening it can stall too. The first job does that, since a job of its own would cost two more wake-ups.
    memory: Arc<OnceLock<Option<Arc<dyn Memory + Send + Sync>>>>,
}

impl AddressSpace {
    pub fn new(task: Task, memory: Arc<dyn Memory + Send + Sync>) -> Self {
        Self { task, memory: Arc::new(Some(memory).into()) }
    }

    /// Runs `work`, which may read many times, under one deadline. Gives nothing if the memory cannot be opened.
    pub fn inspect<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Memory) -> T + Send + 'static,
    ) -> Option<T> {
        let (task, memory) = (self.task, self.memory.clone());
        let open = move || Some(Arc::new(File::open(task.path("mem")).ok()?) as _);
        task.in_time(move || Some(work(memory.get_or_init(open).as_deref()?)))
    }
}

impl Memory for AddressSpace {
    fn read(&self, address: ProcessAddress, into: &mut [u8]) -> Option<()> {
        let mut bytes = vec![0; into.len()];
        into.copy_from_slice(&self.inspect(move |memory| memory.read(address, &mut bytes).map(|()| bytes))??);
        Some(())
    }
}

impl Task {
    /// From its first read it stays tied to that address space, through exec and reuse of the PID.
    pub fn address_space(self) -> Option<AddressSpace> {
        self.exists().then(|| AddressSpace { task: self, memory: Arc::default() })
    }
}
