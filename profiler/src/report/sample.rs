//! What a row of a report is made from.

use std::rc::Rc;

use profcol_abi::End;
use profcol_ebpf::TriggerId;
use profcol_runtime::{Frame, Span};
use profcol_sys::ProcessAddress;

use crate::identity::Identity;
use crate::regions::Regions;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Thread {
    pub tid: u32,
    pub cpu: u16,
    pub name: [u8; 16],
}

/// A sample with everything found out about it. One that begins a pair outlives reports.
pub(crate) struct ResolvedSample {
    pub trigger: TriggerId,
    pub identity: Rc<Identity>,
    /// A reading of the heap has none.
    pub thread: Option<Thread>,
    /// Each leaf first.
    pub kernel_frames: Vec<u64>,
    pub user_frames: Vec<ProcessAddress>,
    pub runtime_frames: Vec<Frame>,
    pub regions: Rc<Regions>,
    /// The last user frame stays a bare address, because another file may have been there.
    pub ends_in_unknown_code: bool,
    pub end: End,
    pub span: Option<Span>,
    pub labels: Vec<(String, String)>,
}

impl ResolvedSample {
    /// For a stack that a runtime has walked itself.
    pub fn of_frames(
        trigger: TriggerId,
        identity: Rc<Identity>,
        runtime_frames: Vec<Frame>,
        end: End,
    ) -> Self {
        Self {
            trigger,
            identity,
            thread: None,
            kernel_frames: Vec::new(),
            user_frames: Vec::new(),
            runtime_frames,
            regions: Rc::default(),
            ends_in_unknown_code: false,
            end,
            span: None,
            labels: Vec::new(),
        }
    }
}

/// Bytes and objects, in the order of the types of memory.
pub(crate) struct Amounts {
    pub span: Option<Span>,
    pub allocated: [f64; 2],
    pub in_use: [f64; 2],
}

impl Amounts {
    pub fn bytes_and_objects(weight: u64, size: u64) -> [f64; 2] {
        [weight as f64, weight as f64 / size.max(1) as f64]
    }
}
