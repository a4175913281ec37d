//! Which IL each part of a compiled method came from.

use profcol_process::Memory;
use profcol_sys::ProcessAddress;

use crate::objects::{read_array, read_value};

const HAS_PATCHPOINTS: u8 = 1;
const HAS_INLINING: u8 = 2;
/// The offsets below it stand for a prologue, an epilogue and no IL.
const FIRST_IL_OFFSET: u32 = 3;
const MAX_BYTES: u64 = 1 << 20;

/// Numbers in groups of three bits, the highest first.
struct Nibbles<'a> {
    bytes: &'a [u8],
    taken: usize,
}

impl Nibbles<'_> {
    fn number(&mut self) -> Option<u32> {
        let mut number = 0u32;
        loop {
            let nibble = self.bytes.get(self.taken / 2)? >> (self.taken % 2 * 4);
            (number, self.taken) = (number.checked_mul(8)? + u32::from(nibble & 7), self.taken + 1);
            if nibble & 8 == 0 {
                return Some(number);
            }
        }
    }

    fn bytes_taken(&self) -> usize {
        self.taken.div_ceil(2)
    }
}

/// Whether the method can go on in optimized code, in the middle of a loop.
pub(super) fn has_patchpoints(memory: &dyn Memory, debug_info: ProcessAddress) -> bool {
    read_value::<u8>(memory, debug_info).is_some_and(|flags| flags & HAS_PATCHPOINTS != 0)
}

fn encoded(memory: &dyn Memory, debug_info: ProcessAddress, major: u8) -> Option<Vec<u8>> {
    let (flags, mut next) = (read_value::<u8>(memory, debug_info)?, debug_info + 1);
    if flags & HAS_PATCHPOINTS != 0 {
        let (bytes, count_at) = match major {
            6 => (20, 0),
            7..10 => (32, 8),
            _ => (40, 16),
        };
        next = next + bytes + 4 * u64::from(read_value::<u32>(memory, next + count_at)?);
    }
    if flags & HAS_INLINING != 0 {
        next = next + 4 + read_value::<u32>(memory, next)?.into();
    }
    let mut header = Nibbles { bytes: &read_value::<[u8; 12]>(memory, next)?, taken: 0 };
    let (bytes, _of_variables) = (header.number()?, header.number()?);
    read_array(memory, next + header.bytes_taken() as u64, bytes.into(), MAX_BYTES)
}

/// Rising offsets in the machine code, each with its offset in the IL.
pub(super) fn read(memory: &dyn Memory, debug_info: ProcessAddress, major: u8) -> Option<Vec<[u32; 2]>> {
    let bytes = encoded(memory, debug_info, major)?;
    let mut nibbles = Nibbles { bytes: &bytes, taken: 0 };
    let count = nibbles.number()? as usize;
    let steps: Vec<[u32; 2]> = if major < 10 {
        (0..count)
            .map(|_| Some([nibbles.number()?, nibbles.number()?]).zip(nibbles.number()).map(|it| it.0))
            .collect::<Option<_>>()?
    } else {
        let [step_bits, il_bits] = [nibbles.number()?, nibbles.number()?].map(|it| it.min(31) as usize + 1);
        let (packed, entry_bits) = (bytes.get(nibbles.bytes_taken()..)?, 2 + step_bits + il_bits);
        let field = |start: usize, bits: usize| {
            (start..start + bits)
                .rev()
                .try_fold(0, |sum, at| Some(sum << 1 | u32::from(packed.get(at / 8)? >> (at % 8) & 1)))
        };
        let entry =
            |start: usize| Some([field(start + 2, step_bits)?, field(start + 2 + step_bits, il_bits)?]);
        (0..count).map(|index| entry(index * entry_bits)).collect::<Option<_>>()?
    };
    let mut native = 0u32;
    let bound = |[step, il]: [u32; 2]| {
        native = native.saturating_add(step);
        Some([native, il.checked_sub(FIRST_IL_OFFSET)?])
    };
    Some(steps.into_iter().filter_map(bound).collect())
}
