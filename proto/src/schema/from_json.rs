//! OTLP/JSON to protobuf, without a tree in between.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use serde::Deserializer;
use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::{Kind, Member, Message};
use crate::error::DecodeError;
use crate::wire::Writer;

/// Profiles come out in the layout of 1.10, since JSON has names where protobuf has numbers.
pub fn from_json(message: &'static Message, json: &[u8]) -> Result<Vec<u8>, DecodeError> {
    let text = String::from_utf8_lossy(json);
    let mut reader = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    let mut writer = Writer::default();
    let read = reader.deserialize_map(Object { message, writer: &mut writer }).and_then(|()| reader.end());
    read.map_err(|error| DecodeError::Invalid(format!("invalid OTLP/JSON: {error}")))?;
    Ok(writer.0)
}

struct Object<'a> {
    message: &'static Message,
    writer: &'a mut Writer,
}

impl<'de> Visitor<'de> for Object<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an object for {}", self.message.name)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(member) = entries.next_key_seed(Key(self.message))? {
            match member {
                Some(Member { kind: Kind::Outdated, .. }) => {
                    return Err(Error::custom(DecodeError::OldLayout));
                }
                Some(member) => entries.next_value_seed(Item {
                    member,
                    is_list: member.is_repeated,
                    writer: self.writer,
                })?,
                None => drop(entries.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}

struct Key(&'static Message);

impl<'de> DeserializeSeed<'de> for Key {
    type Value = Option<&'static Member>;

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<Self::Value, D::Error> {
        reader.deserialize_str(self)
    }
}

impl Visitor<'_> for Key {
    type Value = Option<&'static Member>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<Self::Value, E> {
        let find = |same: &dyn Fn(&str) -> bool| self.0.fields.iter().find(|member| same(member.name));
        let in_snake_case = || {
            let joined = key.contains('_').then(|| key.replace('_', ""))?;
            find(&|name| name.eq_ignore_ascii_case(&joined))
        };
        Ok(find(&|name| name == key).or_else(in_snake_case))
    }
}

struct Item<'a> {
    member: &'static Member,
    is_list: bool,
    writer: &'a mut Writer,
}

impl<'de> DeserializeSeed<'de> for Item<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_any(self)
    }
}

impl Item<'_> {
    fn refuse<E: Error>(&self, found: impl fmt::Display) -> E {
        let found: String = found.to_string().chars().take(60).collect();
        E::custom(format_args!("expected {}, found {found}", self as &dyn serde::de::Expected))
    }

    fn integer<E: Error>(self, value: i128) -> Result<(), E> {
        let range = match self.member.kind {
            _ if self.is_list => return Err(self.refuse(value)),
            Kind::Int32 | Kind::Sint32 | Kind::Enum(_) => i32::MIN.into()..=i32::MAX.into(),
            Kind::Uint32 | Kind::Fixed32 => 0..=u32::MAX.into(),
            Kind::Int64 | Kind::Sfixed64 => i64::MIN.into()..=i64::MAX.into(),
            Kind::Uint64 | Kind::Fixed64 => 0..=u64::MAX.into(),
            Kind::Double => return self.visit_f64(value as f64),
            _ => return Err(self.refuse(value)),
        };
        if !range.contains(&value) {
            return Err(self.refuse(value));
        }
        let number = self.member.number;
        match self.member.kind {
            Kind::Fixed32 => self.writer.always_fixed32(number, value as u32),
            Kind::Fixed64 | Kind::Sfixed64 => self.writer.always_fixed64(number, value as u64),
            Kind::Sint32 => self.writer.always_number(number, (value << 1 ^ value >> 127) as u64),
            _ => self.writer.always_number(number, value as u64),
        }
        Ok(())
    }
}

fn from_base64(text: &str) -> Option<Vec<u8>> {
    let text = text.trim_end_matches('=');
    STANDARD_NO_PAD.decode(text).or_else(|_| URL_SAFE_NO_PAD.decode(text)).ok()
}

impl<'de> Visitor<'de> for Item<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.member.kind {
            _ if self.is_list => f.write_str("a list"),
            Kind::Bool => f.write_str("true or false"),
            Kind::Double => f.write_str("a number"),
            Kind::Text => f.write_str("a string"),
            Kind::Bytes => f.write_str("base64"),
            Kind::Id(len) => write!(f, "{} hex digits", 2 * len),
            Kind::Nested(_) => f.write_str("an object"),
            _ => f.write_str("a whole number in the field's range"),
        }?;
        write!(f, " for `{}`", self.member.name)
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<(), E> {
        let Kind::Bool = self.member.kind else { return Err(self.refuse(flag)) };
        self.writer.always_number(self.member.number, flag.into());
        Ok(())
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.integer(value.into())
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.integer(value.into())
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        match self.member.kind {
            Kind::Double if !self.is_list => self.writer.always_fixed64(self.member.number, value.to_bits()),
            _ if value.fract() == 0.0 => return self.integer(value as i128),
            _ => return Err(self.refuse(value)),
        }
        Ok(())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        let refusal = || self.refuse(format_args!("{text:?}"));
        let bytes = match self.member.kind {
            _ if self.is_list => return Err(refusal()),
            Kind::Text => {
                self.writer.always_bytes(self.member.number, text);
                return Ok(());
            }
            Kind::Bytes => from_base64(text),
            Kind::Id(len) if text.len() == 2 * len => hex::decode(text).ok(),
            // Protobuf's own JSON mapping has ids in base64.
            Kind::Id(len) => from_base64(text).filter(|id| id.is_empty() || id.len() == len),
            Kind::Double => return text.parse().map_err(|_| refusal()).and_then(|x| self.visit_f64(x)),
            Kind::Enum(names) if text.contains('_') => {
                let position = names.iter().position(|name| text.rsplit('_').next() == Some(name));
                return position.ok_or_else(refusal).and_then(|value| self.integer(value as i128));
            }
            _ => return text.parse().map_err(|_| refusal()).and_then(|value| self.integer(value)),
        };
        let bytes = bytes.ok_or_else(refusal)?;
        self.writer.always_bytes(self.member.number, bytes);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        match (self.is_list, self.member.name) {
            (true, _) => {}
            (false, "sampleType") => return Err(Error::custom(DecodeError::OldLayout)),
            (false, _) => return Err(self.refuse("a list")),
        }
        while items
            .next_element_seed(Item { member: self.member, is_list: false, writer: self.writer })?
            .is_some()
        {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<(), A::Error> {
        match self.member.kind {
            Kind::Nested(message) if !self.is_list => self
                .writer
                .message(self.member.number, |writer| Object { message, writer }.visit_map(entries)),
            _ => Err(self.refuse("an object")),
        }
    }
}
