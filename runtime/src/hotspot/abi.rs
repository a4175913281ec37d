use bytemuck::{Pod, Zeroable};

pub const HOTSPOT_HEAPS: usize = 4;

/// What the object of a raw frame is. It is in the low bits of its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum HotspotObject {
    /// An `nmethod`. The position is an offset from it, and the check its compile id.
    Compiled,
    /// A `Method`, or 0 between two methods. The position is a bytecode index.
    Interpreted,
    /// Any other `CodeBlob`. The position is an offset from it, and the check is of its name and size.
    Stub,
    /// It stands for the frames of a virtual thread that are in the heap.
    Unmounted,
    /// An `nmethod` that has no frame yet, or is looking for a handler, so that nothing inlined runs.
    Entered,
}

/// A part of the code cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct HotspotHeap {
    pub start: u64,
    /// It has a byte for each segment: how many to go back towards the start of the block.
    pub segment_map: u64,
    pub bytes: u32,
    pub segment_shift: u32,
}

/// The offsets and sizes that BPF needs, named after the VM's classes and fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct HotspotOffsets {
    pub heap_block_bytes: u16,
    pub blob_name: u16,
    pub blob_size: u16,
    pub blob_header_size: u16,
    pub blob_frame_size: u16,
    pub blob_frame_complete: u16,
    /// Of an offset from the blob, or of an address.
    pub blob_code: u16,
    pub code_is_address: u16,
    pub nmethod_bytes: u16,
    pub nmethod_compile_id: u16,
    pub nmethod_stubs: u16,
    pub nmethod_exception_handler: u16,
    pub nmethod_original_pc: u16,
    pub method_const: u16,
    pub const_method_bytes: u16,
    pub const_method_pool: u16,
    pub const_method_code_size: u16,
    pub const_method_name: u16,
    pub pool_holder: u16,
    /// It is followed by the number of times that the class has been redefined.
    pub pool_length: u16,
    pub klass_name: u16,
    pub symbol_hash: u16,
    /// How far below an interpreted frame's bp its bytecode pointer is.
    pub bytecode_pointer: u16,
    pub call_wrapper_anchor: u16,
    pub thread_anchor: u16,
    pub thread_stack_base: u16,
    /// On arm64, the one in which the interpreter is given its caller's sp.
    pub sender_register: u16,
    pub unused: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct HotspotLayout {
    pub heaps: [HotspotHeap; HOTSPOT_HEAPS],
    pub interpreter_start: u64,
    pub interpreter_end: u64,
    /// Where the outermost Java method returns to.
    pub call_stub_return: u64,
    pub offsets: HotspotOffsets,
}
