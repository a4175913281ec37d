use super::{DELIMITED, FIXED32, FIXED64, VARINT};

/// Methods named `always_*` also write a default value, as lists and `oneof` need.
#[derive(Default)]
pub(crate) struct Writer(pub Vec<u8>);

impl Writer {
    #[inline]
    pub fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    #[inline]
    fn tag(&mut self, field: u32, kind: u8) {
        self.varint(u64::from(field) << 3 | u64::from(kind));
    }

    #[inline]
    pub fn always_number(&mut self, field: u32, value: u64) {
        self.tag(field, VARINT);
        self.varint(value);
    }

    #[inline]
    pub fn number(&mut self, field: u32, value: impl Into<u64>) {
        let value = value.into();
        if value != 0 {
            self.always_number(field, value);
        }
    }

    #[inline]
    pub fn signed(&mut self, field: u32, value: i64) {
        self.number(field, value as u64);
    }

    pub fn always_fixed64(&mut self, field: u32, value: u64) {
        self.tag(field, FIXED64);
        self.0.extend_from_slice(&value.to_le_bytes());
    }

    pub fn always_fixed32(&mut self, field: u32, value: u32) {
        self.tag(field, FIXED32);
        self.0.extend_from_slice(&value.to_le_bytes());
    }

    #[inline]
    pub fn always_bytes(&mut self, field: u32, bytes: impl AsRef<[u8]>) {
        self.tag(field, DELIMITED);
        self.varint(bytes.as_ref().len() as u64);
        self.0.extend_from_slice(bytes.as_ref());
    }

    pub fn bytes(&mut self, field: u32, bytes: impl AsRef<[u8]>) {
        if !bytes.as_ref().is_empty() {
            self.always_bytes(field, bytes);
        }
    }

    #[inline]
    pub fn message<T>(&mut self, field: u32, write: impl FnOnce(&mut Self) -> T) -> T {
        self.tag(field, DELIMITED);
        self.0.push(0);
        let start = self.0.len();
        let result = write(self);
        match self.0.len() - start {
            len @ ..0x80 => self.0[start - 1] = len as u8,
            len => self.widen_length(start, len),
        }
        result
    }

    /// One byte was kept for the length, which is enough for most messages.
    fn widen_length(&mut self, start: usize, len: usize) {
        let extra = len.ilog2() as usize / 7;
        self.0.resize(start + len + extra, 0);
        self.0.copy_within(start..start + len, start + extra);
        for (position, byte) in self.0[start - 1..start + extra].iter_mut().enumerate() {
            *byte = (len >> (7 * position)) as u8 & 0x7f | if position < extra { 0x80 } else { 0 };
        }
    }

    #[inline]
    pub fn packed(&mut self, field: u32, values: impl ExactSizeIterator<Item = u64>) {
        if values.len() > 0 {
            self.message(field, |writer| values.for_each(|value| writer.varint(value)));
        }
    }

    #[inline]
    pub fn indices<I: Copy + Into<u64>>(&mut self, field: u32, indices: &[I]) {
        self.packed(field, indices.iter().map(|index| (*index).into()));
    }

    #[inline]
    pub fn packed_fixed64(&mut self, field: u32, values: &[u64]) {
        if !values.is_empty() {
            self.tag(field, DELIMITED);
            self.varint(size_of_val(values) as u64);
            self.0.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_written_afterwards_equals_one_written_before() {
        for len in [0, 1, 127, 128, 16_383, 16_384, 3_000_000] {
            let body: Vec<u8> = (0..len).map(|n| n as u8).collect();
            let (mut before, mut afterwards) = (Writer::default(), Writer::default());
            before.always_bytes(20, &body);
            afterwards.message(20, |writer| writer.0.extend(&body));
            assert!(before.0 == afterwards.0, "{len}");
        }
    }
}
