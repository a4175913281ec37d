//! Looks at a request of traces, metrics or logs before prost does.

use super::{Kind, Message};
use crate::error::{DecodeError, Result};
use crate::limits::{Budget, MAX_VALUE_DEPTH};
use crate::wire::{Fields, Payload, Writer};

/// A map in a value takes three messages, and an exemplar's attribute starts eight deep.
const MAX_DEPTH: usize = 3 * MAX_VALUE_DEPTH + 8;
/// About what a field adds to one of prost's structs.
const FIELD_BYTES: usize = 20;

/// Refuses a request that nests too deep, or whose structs would be out of all proportion to its bytes.
pub fn check_cost(message: &'static Message, protobuf: &[u8]) -> Result<()> {
    cost(message, protobuf, &mut Budget::for_message(protobuf), 0)
}

fn cost(message: &'static Message, protobuf: &[u8], budget: &mut Budget, depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(DecodeError::Nesting(MAX_VALUE_DEPTH));
    }
    let mut fields = Fields::new(message.name, protobuf);
    while let Some(field) = fields.next()? {
        let Some(member) = message.member(field.number) else { continue };
        match member.kind {
            Kind::Nested(inner) => {
                if member.is_repeated {
                    budget.spend(inner.fields.len() * FIELD_BYTES)?;
                }
                cost(inner, field.bytes()?, budget, depth + 1)?;
            }
            Kind::Id(expected) if ![0, expected].contains(&field.bytes()?.len()) => {
                return Err(DecodeError::Length { what: member.name, found: field.bytes()?.len(), expected });
            }
            _ => {}
        }
    }
    Ok(())
}

/// A copy in which every string is valid UTF-8. The request must have passed [`check_cost`].
pub fn with_valid_text(message: &'static Message, protobuf: &[u8]) -> Result<Vec<u8>> {
    let mut writer = Writer::default();
    repair(message, protobuf, &mut writer)?;
    Ok(writer.0)
}

fn repair(message: &'static Message, protobuf: &[u8], writer: &mut Writer) -> Result<()> {
    let mut fields = Fields::new(message.name, protobuf);
    while let Some(field) = fields.next()? {
        let number = field.number;
        match (field.payload, message.member(number).map(|member| member.kind)) {
            (Payload::Delimited(bytes), Some(Kind::Nested(inner))) => {
                writer.message(number, |writer| repair(inner, bytes, writer))?
            }
            (Payload::Delimited(_), Some(Kind::Text)) => writer.always_bytes(number, &*field.text()?),
            (Payload::Delimited(bytes), _) => writer.always_bytes(number, bytes),
            (Payload::Varint(value), _) => writer.always_number(number, value),
            (Payload::Fixed64(value), _) => writer.always_fixed64(number, value),
            (Payload::Fixed32(value), _) => writer.always_fixed32(number, value),
        }
    }
    Ok(())
}
