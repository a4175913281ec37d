use bytemuck::{Pod, Zeroable};
use profcol_abi::TlsPlace;

// The offsets that no version has changed.
pub const RUBY_BODY: usize = 16;
pub const RUBY_BYTECODE: usize = 8;
pub const RUBY_PATH: usize = 64;
pub const RUBY_LABEL: usize = 80;
pub const RUBY_FIRST_LINE: usize = 88;
pub const RUBY_CALLED_ID: usize = 24;
pub const RUBY_OWNER: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RubyLayout {
    /// The VM's own code, to which generated code returns.
    pub text_start: u64,
    pub text_end: u64,
    /// Of the byte that tells whether garbage is being collected, or 0.
    pub collector_flags: u64,
    pub context: TlsPlace,
    pub frame_bytes: u16,
    pub collecting_mask: u16,
}
