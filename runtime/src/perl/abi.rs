use bytemuck::{Pod, Zeroable};

// The offsets that no version has changed.
pub const PERL_COP_LINE: usize = 36;
pub const PERL_COP_FILE: usize = 48;
pub const PERL_CV_STASH: usize = 32;
pub const PERL_CV_NAME: usize = 56;
pub const PERL_CV_FLAGS: usize = 92;
pub const PERL_CV_IS_NAMED: u32 = 0x8000;
pub const PERL_GV_NAME: usize = 32;
pub const PERL_GV_STASH: usize = 40;
/// So many bytes of a file's name count for a check.
pub const PERL_FILE_BYTES: usize = 256;

/// The object of a frame that is no subroutine. Others have a glob, or a subroutine plus 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum PerlCode {
    Main = 2,
    Eval = 4,
    Sort = 6,
    Format = 8,
    Pattern = 10,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PerlLayout {
    /// Of `PL_curcop`, `PL_curstackinfo` and `PL_op`: offsets in a thread's interpreter, or without threads addresses.
    pub statement: u64,
    pub stack_info: u64,
    pub op: u64,
    pub key: u32,
    pub has_threads: u8,
    pub uses_musl: u8,
    pub context_bytes: u8,
    pub code_in_context: u8,
}
