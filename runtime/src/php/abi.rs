use bytemuck::{Pod, Zeroable};

// The offsets that no version has changed.
pub const PHP_BAILOUT: usize = 416;
pub const PHP_NAME: usize = 8;
pub const PHP_SCOPE: usize = 16;
pub const PHP_HASH: usize = 8;
pub const PHP_INTERNAL: u8 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PhpOffsets {
    /// In the executor's globals.
    pub current_frame: u16,
    /// In a function. Its first and last line follow.
    pub filename: u8,
    /// In a generator.
    pub frame: u8,
    pub delegate: u8,
    pub placeholder: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PhpLayout {
    pub globals: u64,
    /// The JIT's buffer, and an address in `execute_ex` whose native frame is like that of the code there.
    pub compiled_start: u64,
    pub compiled_end: u64,
    pub in_evaluator: u64,
    pub offsets: PhpOffsets,
    pub uses_musl: u16,
}
