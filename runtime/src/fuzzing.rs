//! Runs each reader of a process's memory on arbitrary bytes. A runtime's `fuzz.rs` says what is read.

use std::cell::Cell;

use bytemuck::{Pod, Zeroable};
use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use crate::cache::{CodeCache, Owner};
use crate::interpreted::{Code, Key, Language};
use crate::{
    Function, beam, dotnet, go_heap, go_spans, hotspot, java_spans, luajit, perl, php, python, ruby, v8,
};

const MAX_READS: usize = 500;

pub(crate) type Reader = fn(&Case<'_>) -> Option<()>;

const READERS: [(&str, Reader); 13] = [
    ("beam", beam::fuzz::read),
    ("dotnet", dotnet::fuzz::read),
    ("go_heap", go_heap::fuzz::read),
    ("go_spans", go_spans::fuzz::read),
    ("hotspot", hotspot::fuzz::read),
    ("java_spans", java_spans::fuzz::read),
    ("luajit", luajit::fuzz::read),
    ("perl", perl::fuzz::read),
    ("php", php::fuzz::read),
    ("portable_pdb", dotnet::fuzz::read_pdb),
    ("python", python::fuzz::read),
    ("ruby", ruby::fuzz::read),
    ("v8", v8::fuzz::read),
];

/// The first bytes of an input. They stand for what BPF has found.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Head {
    pub object: ProcessAddress,
    pub owner: ProcessAddress,
    pub position: u32,
    /// It chooses the runtime's version.
    pub variant: u32,
}

/// The rest is the memory. It repeats, so that every pointer but null leads somewhere.
pub(crate) struct Case<'a> {
    pub head: Head,
    pub bytes: &'a [u8],
    reads: Cell<usize>,
}

impl Memory for Case<'_> {
    fn read(&self, ProcessAddress(address): ProcessAddress, into: &mut [u8]) -> Option<()> {
        self.reads.update(|reads| reads + 1);
        (address != 0 && self.reads.get() <= MAX_READS).then_some(())?;
        let from = self.bytes.get(address as usize % self.bytes.len().next_power_of_two()..)?;
        let (filled, rest) = into.split_at_mut(from.len().min(into.len()));
        filled.copy_from_slice(&from[..filled.len()]);
        rest.fill(0);
        Some(())
    }
}

impl Case<'_> {
    pub fn choose<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.head.variant as usize % choices.len()]
    }

    /// Reads a function, and finds a line in it.
    pub fn name<L: Language>(&self, language: &L) -> Option<()> {
        let Head { object, owner, position, .. } = self.head;
        let Code { name, file, first_line, lines } =
            language.read(self, Key { object: object.0, owner: owner.0, check: 0 })?;
        let (mut cache, owner) = (CodeCache::default(), Owner::default());
        cache.insert(&owner, 0, 0, Function::new(L::KIND, &name, file.into(), first_line), lines);
        language.line(cache.get(&owner, 0, 0)?, position);
        Some(())
    }
}

/// Gives nothing if the reader of that name finds nothing, or if there is none.
pub fn read_memory(reader: &str, input: &[u8]) -> Option<()> {
    let (head, bytes) = input.split_at_checked(size_of::<Head>())?;
    let (_, read) = READERS.into_iter().find(|(name, _)| *name == reader)?;
    read(&Case { head: bytemuck::pod_read_unaligned(head), bytes, reads: Cell::new(0) })
}

pub fn memory_readers() -> impl Iterator<Item = &'static str> {
    READERS.into_iter().map(|(name, _)| name)
}
