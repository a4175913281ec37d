use bytemuck::{Pod, Zeroable};

/// A prototype, which its bytecode follows.
pub const LUA_PROTOTYPE_BYTES: usize = 104;
pub const LUA_BYTECODE_COUNT: usize = 12;
pub const LUA_CHUNK_NAME: usize = 64;
pub const LUA_FIRST_LINE: usize = 72;
/// In a string. Its length follows, and then its text.
pub const LUA_HASH: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct LuajitLayout {
    /// All of the file's code, and the interpreter in it.
    pub text_start: u64,
    pub text_end: u64,
    pub interpreter_start: u64,
    pub interpreter_end: u64,
    /// In the global state: the frame and the number of the trace that runs, and all traces.
    pub trace_base: u16,
    pub trace_number: u16,
    pub traces: u32,
}
