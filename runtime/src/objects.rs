//! Reading a runtime's objects out of a process, which may be changing or corrupt.

use std::cell::Cell;
use std::time::Duration;

use bytemuck::Pod;
use profcol_process::{AddressSpace, Buffered, Memory};
use profcol_sys::{ProcessAddress, Timestamp};

use crate::Walked;

/// How long a process whose memory cannot be opened is left alone.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// What may be read for one sample. A read counts as at least `BYTES_PER_READ`, which limits their number too.
const BUDGET_BYTES: usize = 96 << 20;
const BYTES_PER_READ: usize = 2048;

/// Of a name or a path.
pub(crate) const MAX_NAME_BYTES: u64 = 4096;

/// `mix` in `checks.h`.
#[allow(unexpected_cfgs, reason = "cargo fuzz sets it")]
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    let hash = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    // A fuzzer would never get past a check.
    if cfg!(fuzzing) { 0 } else { hash ^ hash >> 32 }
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

pub(crate) fn read_text(memory: &dyn Memory, address: ProcessAddress, bytes: u64) -> Option<String> {
    read_array(memory, address, bytes, MAX_NAME_BYTES)
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// Gives nothing if there is no zero within about `most` bytes.
pub(crate) fn read_until_zero(
    memory: &dyn Memory,
    mut address: ProcessAddress,
    most: usize,
) -> Option<Vec<u8>> {
    const STEP: u64 = 256;
    let mut text = Vec::new();
    while text.len() < most {
        // An aligned read does not reach into the next page.
        let part: Vec<u8> = read_array(memory, address, STEP - address.0 % STEP, STEP)?;
        let end = memchr::memchr(0, &part);
        text.extend(&part[..end.unwrap_or(part.len())]);
        if end.is_some() {
            return Some(text);
        }
        address = address + part.len() as u64;
    }
    None
}

/// How many of `count` sorted entries hold, as for a slice. A read can fail.
pub(crate) fn partition_point(count: u64, holds: impl Fn(u64) -> Option<bool>) -> Option<u64> {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if holds(middle)? { (middle + 1, high) } else { (low, middle) };
    }
    Some(low)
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
    is_buffered: bool,
}

impl Reader {
    /// A [`Buffered`] one suits many small reads, if none checks an earlier one.
    pub fn new(is_buffered: bool) -> Self {
        Self { is_buffered, ..Self::default() }
    }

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
        let found = walked
            .process
            .own_memory()
            .and_then(|memory| within_budget(memory, self.is_buffered, keys, read))
            .unwrap_or_default();
        if found.is_empty() {
            self.next_read = walked.time + RETRY_INTERVAL;
        }
        found
    }

    /// The same for what has a check. What a fork no longer has, its parent may.
    pub fn read_inherited<K: Clone + Send + 'static, V: Send + 'static>(
        &mut self,
        walked: &Walked<'_>,
        mut keys: Vec<K>,
        read: impl Fn(&dyn Memory, &K) -> Option<V> + Clone + Send + 'static,
    ) -> Vec<(K, Option<V>)> {
        if keys.is_empty() || walked.time < self.next_read {
            return Vec::new();
        }
        let (mut all, mut memories, mut has_answer) = (Vec::new(), walked.process.memories(), false);
        while let Some(memory) = (!keys.is_empty()).then(|| memories.next()).flatten() {
            let Some(found) = within_budget(memory, self.is_buffered, keys.clone(), read.clone()) else {
                continue;
            };
            let (known, absent): (Vec<_>, Vec<_>) = found.into_iter().partition(|(_, value)| value.is_some());
            (keys, has_answer) = (absent.into_iter().map(|(key, _)| key).collect(), true);
            all.extend(known);
        }
        if !has_answer {
            self.next_read = walked.time + RETRY_INTERVAL;
        }
        all.extend(keys.into_iter().map(|key| (key, None)));
        all
    }
}

fn within_budget<K: Send + 'static, V: Send + 'static>(
    memory: &AddressSpace,
    is_buffered: bool,
    keys: Vec<K>,
    read: impl Fn(&dyn Memory, &K) -> V + Send + 'static,
) -> Option<Vec<(K, V)>> {
    memory.inspect(move |memory| {
        let buffered = Buffered::new(memory);
        let memory =
            Budgeted { memory: if is_buffered { &buffered } else { memory }, left: Cell::new(BUDGET_BYTES) };
        let read_one = |key| Some(read(&memory, &key)).filter(|_| memory.left.get() > 0).map(|it| (key, it));
        keys.into_iter().map_while(read_one).collect()
    })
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
