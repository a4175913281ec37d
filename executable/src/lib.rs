//! Executables that belong to other people: read with `pread`, within limits, and never trusted.

pub mod aarch64;
mod blocks;
mod dynamic;
mod elf;
mod file;
mod gaps;
mod go;
mod handle;
mod kernel;
mod store;

pub use blocks::Blocks;
pub use dynamic::{Relocation, Symbol};
pub use elf::{BuildIds, Elf, Section, Segment};
pub use file::{Contents, FileIdentity};
pub use go::{GoFrame, GoFunction, GoLiveness, GoProgram, GoTable};
pub use handle::{Growth, Handle};
pub use kernel::{KERNEL_IMAGE_NAME, KernelLayout, KernelModule};
pub use profcol_sys::{ElfAddress, FileOffset};
pub use store::{Executable, FileId, Origin, Store};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the file: {0}")]
    Io(#[from] std::io::Error),
    #[error("not a 64-bit little-endian ELF file")]
    NotElf,
    #[error("not an ELF file, but an assembly of .NET")]
    ReadyToRun,
    #[error("it is for another kind of processor, with the ELF machine number {0}")]
    ForeignMachine(u16),
    #[error("corrupt ELF file: {0}")]
    Corrupt(&'static str),
    #[error("a part of {size} bytes is over the limit of {limit}")]
    TooLarge { size: u64, limit: u64 },
    #[error("{0} executables are open, which is the limit")]
    TooManyFiles(usize),
}
