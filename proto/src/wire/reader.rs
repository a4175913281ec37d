use std::borrow::Cow;

use super::{DELIMITED, FIXED32, FIXED64, VARINT};
use crate::error::{DecodeError, Result};

#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    Varint(u64),
    Fixed64(u64),
    Fixed32(u32),
    Delimited(&'a [u8]),
}

#[derive(Clone, Copy)]
pub(crate) struct Field<'a> {
    message: &'static str,
    pub number: u32,
    pub payload: Payload<'a>,
}

/// The fields of one message. `message` is its name in errors.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a> {
    message: &'static str,
    rest: &'a [u8],
}

#[inline(always)]
fn varint(rest: &mut &[u8]) -> Result<u64> {
    let mut value = 0;
    for (position, &byte) in rest.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * position);
        if byte < 0x80 {
            *rest = &rest[position + 1..];
            return Ok(value);
        }
    }
    Err(if rest.len() < 10 { DecodeError::Truncated } else { DecodeError::Malformed })
}

#[inline(always)]
fn fixed<const N: usize>(rest: &mut &[u8]) -> Result<[u8; N]> {
    let Some((bytes, after)) = rest.split_first_chunk() else { return Err(DecodeError::Truncated) };
    *rest = after;
    Ok(*bytes)
}

impl<'a> Fields<'a> {
    pub fn new(message: &'static str, bytes: &'a [u8]) -> Self {
        Self { message, rest: bytes }
    }

    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Field<'a>>> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let rest = &mut self.rest;
        let Ok(tag @ 8..) = u32::try_from(varint(rest)?) else { return Err(DecodeError::Malformed) };
        let payload = match tag as u8 & 7 {
            VARINT => Payload::Varint(varint(rest)?),
            FIXED64 => Payload::Fixed64(u64::from_le_bytes(fixed(rest)?)),
            FIXED32 => Payload::Fixed32(u32::from_le_bytes(fixed(rest)?)),
            DELIMITED => {
                let len = usize::try_from(varint(rest)?).unwrap_or(usize::MAX);
                let Some(bytes) = rest.split_off(..len) else { return Err(DecodeError::Truncated) };
                Payload::Delimited(bytes)
            }
            _ => return Err(DecodeError::Malformed),
        };
        Ok(Some(Field { message: self.message, number: tag >> 3, payload }))
    }
}

impl<'a> Field<'a> {
    #[cold]
    pub fn wrong_type(self) -> DecodeError {
        DecodeError::WireType { message: self.message, field: self.number }
    }

    #[inline(always)]
    pub fn unsigned(self) -> Result<u64> {
        if let Payload::Varint(value) = self.payload { Ok(value) } else { Err(self.wrong_type()) }
    }

    #[inline(always)]
    pub fn signed(self) -> Result<i64> {
        self.unsigned().map(|value| value as i64)
    }

    /// An `int32`. A negative one comes out beyond every table.
    #[inline(always)]
    pub fn index<I: From<u32>>(self) -> Result<I> {
        self.unsigned().map(|value| I::from(value as u32))
    }

    pub fn fixed64(self) -> Result<u64> {
        if let Payload::Fixed64(value) = self.payload { Ok(value) } else { Err(self.wrong_type()) }
    }

    pub fn fixed32(self) -> Result<u32> {
        if let Payload::Fixed32(value) = self.payload { Ok(value) } else { Err(self.wrong_type()) }
    }

    #[inline(always)]
    pub fn bytes(self) -> Result<&'a [u8]> {
        if let Payload::Delimited(bytes) = self.payload { Ok(bytes) } else { Err(self.wrong_type()) }
    }

    /// Go passes invalid UTF-8 along, so it is repaired, not refused.
    #[inline]
    pub fn text(self) -> Result<Cow<'a, str>> {
        let bytes = self.bytes()?;
        Ok(str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed))
    }

    #[inline(always)]
    pub fn message(self, name: &'static str) -> Result<Fields<'a>> {
        Ok(Fields::new(name, self.bytes()?))
    }

    /// The numbers of a repeated field, packed or not.
    #[inline(always)]
    pub fn varints(self, mut each: impl FnMut(u64)) -> Result<()> {
        let Payload::Delimited(mut rest) = self.payload else { return self.unsigned().map(each) };
        while !rest.is_empty() {
            each(varint(&mut rest)?);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn fixed64s(self, mut each: impl FnMut(u64)) -> Result<()> {
        let Payload::Delimited(mut rest) = self.payload else { return self.fixed64().map(each) };
        while !rest.is_empty() {
            each(u64::from_le_bytes(fixed(&mut rest)?));
        }
        Ok(())
    }
}
