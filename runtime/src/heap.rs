//! How a runtime's allocations are seen.

use std::rc::Rc;

use profcol_abi::{ListLayout, UserProbe};
use profcol_executable::Executable;
use profcol_process::AddressSpace;
use profcol_sys::ProcessAddress;

use crate::Frame;

pub enum HeapSource {
    /// In the runtime's executable. Their arguments are a weight in bytes, a size, an address and a class.
    Probes(Rc<[UserProbe]>),
    Reader(Box<dyn HeapReader>),
}

/// Each amount is bytes and objects.
pub struct AllocationSite {
    /// Innermost first.
    pub frames: Vec<Frame>,
    pub is_whole: bool,
    /// Since the sites were last taken.
    pub allocated: [f64; 2],
    pub in_use: [f64; 2],
}

/// For a runtime that samples its own allocations, and keeps the counts in a list.
pub trait HeapReader {
    fn list(&self) -> ListLayout;

    /// Reads the whole list. An error says why there is no profile, and the cure.
    fn read(&mut self, memory: &AddressSpace) -> Result<(), &'static str>;

    /// Takes in a part that BPF has copied.
    fn add_node(&mut self, address: ProcessAddress, bytes: &[u8]) -> Result<(), &'static str>;

    /// `with_garbage` counts what no collection has looked at yet as in use.
    fn take_sites(&mut self, executable: &Executable, with_garbage: bool) -> Vec<AllocationSite>;
}
