//! Reading a runtime's objects out of a process, which may be changing or corrupt.

use std::cell::Cell;
use std::time::Duration;

use bytemuck::Pod;
use profcol_process::Memory;
use profcol_sys::{ProcessAddress, Timestamp};

use crate::Walked;

/// How long a process whose memory cannot be opened is left alone.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// What may be read for one sample. A read counts as at least `BYTES_PER_READ`, which limits their number too.
const BUDGET_BYTES: usize = 96 << 20;
const BYTES_PER_READ: usize = 2048;

/// `mix` in `checks.h`.
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    let hash = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    hash ^ hash >> 32
}

pub(crate) fn read_value<T: Pod>(memory: &dyn Memory, address: ProcessAddress) -> Option<T> {
    let mut value = T::zeroed();
    memory.read(address, bytemuck::bytes_of_mut(&mut value)).map(|()| value)
}

/// Gives nothing if `count` is over `most`.
pub(crate) fn read_array<T: Pod>(
    memory: &dyn Memory,
    address: ProcessAddress,
    count: u64,
    most: u64,
) -> Option<Vec<T>> {
    let mut values = vec![T::zeroed(); (count <= most).then_some(count)? as usize];
    memory.read(address, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
}

/// The text before the first zero byte, of which at most 64 bytes are read.
pub(crate) fn read_c_string(memory: &dyn Memory, address: ProcessAddress) -> Option<String> {
    let bytes: [u8; 64] = read_value(memory, address)?;
    Some(String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next()?).into_owned())
}

/// A copy of an object's first bytes.
pub(crate) struct Object(pub Vec<u8>);

impl Object {
    pub fn read(memory: &dyn Memory, address: ProcessAddress, bytes: u16) -> Option<Self> {
        read_array(memory, address, bytes.into(), u64::MAX).map(Self)
    }

    pub fn field<T: Pod>(&self, offset: u16) -> Option<T> {
        self.0.get(offset.into()..)?.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    pub fn pointer(&self, offset: u16) -> Option<ProcessAddress> {
        self.field(offset)
    }
}

struct Budgeted<'a> {
    memory: &'a dyn Memory,
    left: Cell<usize>,
}

impl Memory for Budgeted<'_> {
    fn read(&self, address: ProcessAddress, into: &mut [u8]) -> Option<()> {
        self.left.set(self.left.get().saturating_sub(into.len().max(BYTES_PER_READ)));
        (self.left.get() > 0).then(|| self.memory.read(address, into))?
    }
}

/// Reads for one instance.
#[derive(Default)]
pub(crate) struct Reader {
    next_read: Timestamp,
}

impl Reader {
    /// Gives each key with what `read` makes of it. Those past the budget are left out, and all are if the
    /// process cannot be read.
    pub fn read_each<K: Send + 'static, V: Send + 'static>(
        &mut self,
        walked: &Walked<'_>,
        keys: Vec<K>,
        read: impl Fn(&dyn Memory, &K) -> V + Send + 'static,
    ) -> Vec<(K, V)> {
        if keys.is_empty() || walked.time < self.next_read {
            return Vec::new();
        }
        let found = walked.process.own_memory().and_then(|memory| {
            memory.inspect(move |memory| {
                let memory = Budgeted { memory, left: Cell::new(BUDGET_BYTES) };
                let within_budget =
                    |key| Some(read(&memory, &key)).filter(|_| memory.left.get() > 0).map(|it| (key, it));
                keys.into_iter().map_while(within_budget).collect::<Vec<_>>()
            })
        });
        let found = found.unwrap_or_default();
        if found.is_empty() {
            self.next_read = walked.time + RETRY_INTERVAL;
        }
        found
    }
}

/// Memory that has a little of everything at each address: small numbers, pointers into itself, and noise.
#[cfg(test)]
pub(crate) struct Noise {
    seed: u64,
    /// It is in the upper half of most words, where V8's maps have their type.
    likely: &'static [u16],
    bytes_read: Cell<usize>,
}

#[cfg(test)]
impl Noise {
    pub fn new(seed: u64, likely: &'static [u16]) -> Self {
        Self { seed, likely, bytes_read: Cell::new(0) }
    }
}

#[cfg(test)]
impl Memory for Noise {
    fn read(&self, ProcessAddress(address): ProcessAddress, into: &mut [u8]) -> Option<()> {
        self.bytes_read.set(self.bytes_read.get() + into.len().max(BYTES_PER_READ));
        (self.bytes_read.get() < BUDGET_BYTES / 256).then_some(())?;
        let word = |at: u64| {
            let mut random = fastrand::Rng::with_seed(mix(self.seed, at));
            let (pointer, small) = (random.u64(1 << 13..1 << 17) * 8, random.u64(..64));
            let kind = u64::from(self.likely[random.usize(..self.likely.len())]) << 32;
            [
                pointer,
                pointer + 1,
                pointer + 1,
                small,
                small << 32,
                kind,
                kind,
                kind + pointer + 1,
                !0,
                random.u64(..),
            ][random.usize(..10)]
        };
        let words = (address / 8..).take(into.len() / 8 + 2).flat_map(|at| word(at).to_le_bytes());
        into.iter_mut().zip(words.skip(address as usize % 8)).for_each(|(to, from)| *to = from);
        Some(())
    }
}
