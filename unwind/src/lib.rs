//! An executable in, unwind tables out. The walker that reads them is C, in `ebpf/`.

pub mod aarch64;
mod architecture;
mod code;
mod dwarf;
mod functions;
mod gaps;
mod index;
mod leaves;
mod row;
mod rows;
mod sframe;
mod source;
mod table;
pub mod tree;
pub mod x86_64;

pub use source::Source;
pub use table::{NoTable, Table};
