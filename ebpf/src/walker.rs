//! The BPF walker's own C code, run in user space.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_long, c_void};

use bytemuck::Zeroable;
use profcol_abi::{Anchor, Cursor, End, Layout, MAX_FRAMES, MAX_LAYOUTS, RawFrame, Rule, Walk};
use profcol_sys::ProcessAddress;

/// Everything that a walk asks of the world.
pub trait Surroundings {
    /// As it was at the sample.
    fn read_stack(&mut self, address: ProcessAddress, into: &mut [u8]) -> Result<(), End>;

    /// Only steppers read other memory.
    fn read_memory(&mut self, address: ProcessAddress, into: &mut [u8]) -> Option<()>;

    fn rule_at(&mut self, address: ProcessAddress) -> Result<Rule, End>;
}

#[derive(Clone, Copy)]
pub struct Start<'a> {
    pub cursor: Cursor,
    pub anchor: Anchor,
    pub thread_pointer: u64,
    pub layouts: &'a [Layout],
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UserStack {
    /// Leaf first.
    pub frames: Vec<ProcessAddress>,
    /// The low half of each frame's, for as many as they are known.
    pub stack_pointers: Vec<u32>,
    pub raw_frames: Vec<RawFrame>,
}

impl UserStack {
    pub fn truncate(&mut self, count: usize) {
        self.frames.truncate(count);
        self.stack_pointers.truncate(count);
        self.raw_frames.retain(|raw| (raw.frame as usize) < count);
    }
}

struct Context<'a> {
    surroundings: &'a mut dyn Surroundings,
    /// Why the stack could not be read the last time. C knows only that it could not.
    stack_fault: End,
}

type Read = extern "C-unwind" fn(&mut Context<'_>, *mut u8, u32, u64) -> c_long;
type Find = extern "C-unwind" fn(&mut Context<'_>, u64, &mut Rule) -> c_int;

/// `struct host` of `bpf/platform.h`.
#[repr(C)]
struct Host {
    walk: *mut Walk,
    layouts: *const Layout,
    context: *mut c_void,
    read_stack: Read,
    read_memory: Read,
    find_rule: Find,
    address_mask: u64,
}

unsafe extern "C-unwind" {
    fn profcol_walk_x86_64(host: &Host) -> c_int;
    fn profcol_walk_aarch64(host: &Host) -> c_int;
}

/// Every machine has the walker of each, so that each can be tested anywhere. The default is this machine's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processor {
    X86_64,
    /// The bits above those of an address can hold a signature.
    Aarch64 {
        address_bits: u32,
    },
}

impl Default for Processor {
    fn default() -> Self {
        // The kernel puts a program's name at the top of its address space.
        let top = rustix::param::linux_execfn().as_ptr().addr();
        if cfg!(target_arch = "aarch64") {
            Self::Aarch64 { address_bits: top.ilog2() + 1 }
        } else {
            Self::X86_64
        }
    }
}

impl Processor {
    pub(crate) fn address_mask(self) -> u64 {
        match self {
            Self::X86_64 => u64::MAX,
            Self::Aarch64 { address_bits } => (1 << address_bits) - 1,
        }
    }
}

/// Like BPF's helper, a read that fails gives zeros.
fn fill(into: *mut u8, size: u32, read: impl FnOnce(&mut [u8]) -> Option<()>) -> c_long {
    // SAFETY: the C code passes a buffer of this size, as the verifier checks of the same code. It is
    // initialised before the slice exists.
    let into = unsafe {
        into.write_bytes(0, size as usize);
        std::slice::from_raw_parts_mut(into, size as usize)
    };
    if read(into).is_some() {
        return 0;
    }
    into.fill(0);
    -1
}

extern "C-unwind" fn read_stack(context: &mut Context<'_>, into: *mut u8, size: u32, address: u64) -> c_long {
    fill(into, size, |into| {
        context
            .surroundings
            .read_stack(ProcessAddress(address), into)
            .map_err(|end| context.stack_fault = end)
            .ok()
    })
}

extern "C-unwind" fn read_memory(
    context: &mut Context<'_>,
    into: *mut u8,
    size: u32,
    address: u64,
) -> c_long {
    fill(into, size, |into| context.surroundings.read_memory(ProcessAddress(address), into))
}

extern "C-unwind" fn find_rule(context: &mut Context<'_>, address: u64, into: &mut Rule) -> c_int {
    let found = context.surroundings.rule_at(ProcessAddress(address));
    found.map(|rule| *into = rule).map_or_else(|end| end as c_int, |()| 0)
}

#[derive(Default)]
pub struct Walker {
    processor: Processor,
    /// It is made for the first walk.
    walk: Option<Box<Walk>>,
    layouts: Vec<Layout>,
}

impl Walker {
    pub fn new(processor: Processor) -> Self {
        Self { processor, ..Self::default() }
    }

    /// Adds the frames from `start` outwards to `stack`, which holds those inside it.
    pub fn walk(
        &mut self,
        start: Start<'_>,
        surroundings: &mut dyn Surroundings,
        stack: &mut UserStack,
    ) -> End {
        self.begin(start, stack);
        let end = self.go_on(surroundings);
        self.add_frames_to(stack);
        end
    }

    pub fn begin(&mut self, start: Start<'_>, stack: &UserStack) {
        // Zeroed by the allocator, the parts that a walk does not touch take no memory.
        let walk = self.walk.get_or_insert_with(bytemuck::zeroed_box);
        (walk.cursor, walk.anchor, walk.thread_pointer) = (start.cursor, start.anchor, start.thread_pointer);
        (walk.saved_at, walk.window_len, walk.raw_frame_count, walk.loaded_layout) = Zeroable::zeroed();
        walk.word_count = stack.frames.len().min(MAX_FRAMES) as u32;
        walk.layouts.count = start.layouts.len().min(MAX_LAYOUTS) as u32;
        start.layouts.clone_into(&mut self.layouts);
    }

    /// After `End::NotLoaded`, the walk can go on in other surroundings.
    pub fn go_on(&mut self, surroundings: &mut dyn Surroundings) -> End {
        let Some(walk) = self.walk.as_deref_mut() else { return End::NoRule };
        let mut context = Context { surroundings, stack_fault: End::StackUnreadable };
        let host = Host {
            walk,
            layouts: self.layouts.as_ptr(),
            context: (&raw mut context).cast(),
            read_stack,
            read_memory,
            find_rule,
            address_mask: self.processor.address_mask(),
        };
        // SAFETY: all pointers are valid for the call, and C uses none later. It reads `layouts.count` layouts.
        let code = unsafe {
            match self.processor {
                Processor::X86_64 => profcol_walk_x86_64(&host),
                Processor::Aarch64 { .. } => profcol_walk_aarch64(&host),
            }
        };
        match End::from_code(code as u8) {
            Some(End::StackUnreadable) => context.stack_fault,
            end => end.unwrap_or(End::NoRule),
        }
    }

    /// Adds those that were found since the last call.
    pub fn add_frames_to(&mut self, stack: &mut UserStack) {
        let Some(walk) = self.walk.as_deref_mut() else { return };
        let added = stack.frames.len().min(MAX_FRAMES)..walk.word_count as usize;
        stack.stack_pointers.resize(added.start, 0);
        stack.frames.extend(walk.words[added.clone()].iter().copied().map(ProcessAddress));
        stack.stack_pointers.extend(&walk.stack_pointers[added]);
        stack
            .raw_frames
            .extend(walk.raw_frames.iter().take(std::mem::take(&mut walk.raw_frame_count) as usize));
    }
}
