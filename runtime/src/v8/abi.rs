use bytemuck::{Pod, Zeroable};

/// Generated code is told from other code at its address by the first word of each block of this size.
pub const V8_BLOCK_BYTES: u64 = 64;

/// It is set in the object of a raw frame unless the code is a builtin.
pub const V8_GENERATED: u64 = 4;

/// What the object of a raw frame is. It is in the low bits of its address.
///
/// The position is a bytecode offset for a builtin, and the first word of the block, folded, for generated code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum V8Object {
    /// The `SharedFunctionInfo` of the frame that bp points to, or 0 if it cannot be known.
    Function,
    /// The same, where it may be another's, as for code that has no frame at the moment.
    Likely,
    /// The frame is no function's. There is no object.
    Stub,
    /// The instance of a WebAssembly module. The check is 1 if the code has no frame, and that is its caller's.
    Wasm,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct V8Layout {
    pub function_shared: u16,
    pub shared_name: u16,
    pub shared_script: u16,
    /// Of the function's number in its script.
    pub shared_literal_id: u16,
    pub script_id: u16,
    pub bytecode_type: u16,
    /// Where baseline code has its bytecode.
    pub baseline_bytecode: u16,
    pub wasm_frame: u16,
}

/// The function of a frame that BPF has not stepped itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct V8Noted {
    pub shared: u64,
    /// The low half of its caller's.
    pub stack_pointer: u32,
    pub check: u32,
}
