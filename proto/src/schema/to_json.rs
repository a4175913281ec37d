//! Protobuf to OTLP/JSON.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::{Kind, Member, Message};
use crate::error::Result;
use crate::wire::{Field, Fields};

/// Takes what our own encoders wrote, in which the items of a list follow each other.
pub fn to_json(message: &'static Message, protobuf: &[u8]) -> Result<Vec<u8>> {
    let mut json = Vec::with_capacity(protobuf.len() * 3);
    object(message, protobuf, &mut json)?;
    Ok(json)
}

fn object(message: &'static Message, protobuf: &[u8], json: &mut Vec<u8>) -> Result<()> {
    let close = |json: &mut Vec<u8>, bracket| {
        json.pop_if(|last| *last == b',');
        json.push(bracket);
    };
    json.push(b'{');
    let mut open_list = None;
    let mut fields = Fields::new(message.name, protobuf);
    while let Some(field) = fields.next()? {
        let Some(member) = message.member(field.number) else { continue };
        if open_list.take_if(|number| *number != field.number).is_some() {
            close(json, b']');
            json.push(b',');
        }
        if open_list.is_none() {
            let _ = write!(json, "\"{}\":{}", member.name, if member.is_repeated { "[" } else { "" });
            open_list = member.is_repeated.then_some(field.number);
        }
        values(member, field, json)?;
    }
    if open_list.is_some() {
        close(json, b']');
    }
    close(json, b'}');
    Ok(())
}

/// Writes a comma after each value.
fn values(member: &Member, field: Field<'_>, json: &mut Vec<u8>) -> Result<()> {
    let kind = member.kind;
    // Writing to memory cannot fail.
    let _ = match kind {
        Kind::Nested(message) => Ok(object(message, field.bytes()?, json)?),
        Kind::Text => serde_json::to_writer(&mut *json, &field.text()?).map_err(Into::into),
        Kind::Bytes => write!(json, "\"{}\"", STANDARD.encode(field.bytes()?)),
        Kind::Id(_) => write!(json, "\"{}\"", hex::encode(field.bytes()?)),
        Kind::Fixed32 => write!(json, "{}", field.fixed32()?),
        Kind::Fixed64 | Kind::Sfixed64 | Kind::Double => {
            return field.fixed64s(|bits| number(kind, bits, json));
        }
        _ => return field.varints(|bits| number(kind, bits, json)),
    };
    json.push(b',');
    Ok(())
}

fn number(kind: Kind, bits: u64, json: &mut Vec<u8>) {
    let _ = match (kind, f64::from_bits(bits)) {
        (Kind::Double, double) if double.is_finite() => write!(json, "{double:?},"),
        (Kind::Double, double) if double.is_nan() => write!(json, "\"NaN\","),
        (Kind::Double, double) => write!(json, "\"{}Infinity\",", if double < 0.0 { "-" } else { "" }),
        (Kind::Bool, _) => write!(json, "{},", bits != 0),
        (Kind::Int64 | Kind::Sfixed64, _) => write!(json, "\"{}\",", bits as i64),
        (Kind::Uint64 | Kind::Fixed64, _) => write!(json, "\"{bits}\","),
        (Kind::Uint32, _) => write!(json, "{},", bits as u32),
        (Kind::Sint32, _) => write!(json, "{},", (bits >> 1) as i32 ^ -((bits & 1) as i32)),
        _ => write!(json, "{},", bits as i32),
    };
}
