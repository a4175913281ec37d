use bytemuck::{Pod, Zeroable};

/// In a function's header: its module, its name and its arity.
pub const BEAM_NAME: usize = 16;
/// Of one of the three lists of modules.
pub const BEAM_RANGES_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BeamLayout {
    /// The lists of modules, and the variable that says which is in use.
    pub ranges: u64,
    pub code_index: u64,
    /// The return address at the root of each process's stack.
    pub normal_exit: u64,
    /// The pthread key of a scheduler's data.
    pub key: u32,
    pub uses_musl: u32,
    pub process_in_scheduler: u16,
    pub stack_in_process: u16,
    pub functions_in_module: u32,
}
