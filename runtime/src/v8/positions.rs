//! V8's tables of source positions.

/// A place in a script, and the inlined call that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SourcePosition(pub u64);

impl SourcePosition {
    /// In UTF-16 units. Some positions are in V8's own sources, or not known.
    pub fn offset(self) -> Option<u32> {
        (self.0 as u32 >> 1 & ((1 << 30) - 1)).checked_sub(1).filter(|_| self.0 & 1 == 0)
    }

    pub fn inlining(self) -> Option<usize> {
        usize::from((self.0 >> 31) as u16).checked_sub(1)
    }
}

fn signed(bytes: &mut &[u8]) -> Option<i64> {
    let zigzag = prost::encoding::decode_varint(bytes).ok()?;
    Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

/// Offsets in the code or the bytecode, each with the position from there on. The function's entry is at 0.
pub(super) fn decode(mut table: &[u8], major_version: u32) -> impl Iterator<Item = (u32, SourcePosition)> {
    let (mut offset, mut position) = (-1i64, 0u64);
    std::iter::from_fn(move || {
        // Newer versions have flags in the low bits, and older ones one in the sign.
        let step = match major_version {
            14.. => prost::encoding::decode_varint(&mut table).ok()? as i64 >> 2,
            _ => signed(&mut table).map(|step| if step < 0 { !step } else { step })?,
        };
        offset = offset.saturating_add(step);
        position = position.wrapping_add_signed(signed(&mut table)?);
        Some((offset.max(0).try_into().ok()?, SourcePosition(position)))
    })
}
