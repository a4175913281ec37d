use bytemuck::{Pod, Zeroable};
use profcol_abi::TlsPlace;

/// In place of a position and a check: the frames before this were run by the native frame at that address.
pub const PYTHON_ON_C_STACK: u32 = 0xffff_ffff;

/// How Python frames relate to native ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum PythonStyle {
    CallPerFrame = 1,
    CFrames,
    Shims,
}

/// How the chain of frames ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum PythonEnd {
    Whole,
    Cut,
    Cyclic,
    NoThread,
    NoFrames,
}

/// The offsets that BPF needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PythonOffsets {
    pub style: u8,
    pub thread_id: u8,
    pub current_frame: u8,
    pub through_c_frame: u8,
    pub frame_bytes: u8,
    pub previous: u8,
    pub code: u8,
    pub instruction: u8,
    pub owner: u8,
    pub copy_index: u8,
    pub code_first_line: u8,
    /// Of a number that differs between code objects: from 3.12 their version, and before that a size.
    pub code_version: u8,
    pub code_filename: u8,
    pub code_name: u8,
    pub code_lines: u8,
    pub code_start: u8,
    pub code_copies: u8,
    pub unused: u8,
    /// In an interpreter.
    pub next_interpreter: u16,
    pub first_thread: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PythonLayout {
    /// The address of the list of interpreters, once the process is known to have several.
    pub interpreters: u64,
    /// The pthread key that leads to the thread state, unless `variable` does.
    pub key: u32,
    pub variable: TlsPlace,
    pub offsets: PythonOffsets,
    pub may_use_musl: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PythonEntry {
    /// Of a code object, or on the C stack.
    pub address: u64,
    pub position: u32,
    pub check: u32,
}
