//! Every struct and constant that the BPF programs and Rust share.
//!
//! `ebpf/build.rs` makes the C header from these files with cbindgen. A struct `PairEnd` is `struct pair_end`
//! there, and a variant `End::TooDeep` is `END_TOO_DEEP`. Fields are plain numbers, because any bits can come
//! back from the kernel.

pub mod aarch64;
mod chain;
mod end;
mod events;
mod maps;
mod pages;
mod records;
mod walk;
pub mod x86_64;

pub use chain::*;
pub use end::End;
pub use events::*;
pub use maps::*;
pub use pages::*;
pub use records::*;
pub use walk::*;
