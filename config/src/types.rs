//! Types of settings that the decoder or the printer treats specially.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, SeqAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A key that only tunes the Go collector's internals. Setting it gives a warning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "$Ignored")]
pub struct Ignored;

/// A key for a feature that profcol lacks. It is refused, unless its value is empty, zero or false.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "$Unsupported")]
pub struct Unsupported;

/// A key for a feature that profcol lacks, and without which the data is still right. Using it gives a warning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "$Skipped")]
pub struct Skipped;

/// Text that stays out of logs and of `print-config`.
#[derive(Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

pub(crate) const SECRET_KEY: &str = "$secret";
pub(crate) const REDACTED: &str = "[REDACTED]";

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REDACTED)
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(1))?;
        map.serialize_entry(SECRET_KEY, &self.0)?;
        map.end()
    }
}

/// Two structs whose keys stand in one map. Unlike serde's `flatten`, it keeps lines and refuses unknown keys.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Joined<A, B>(pub A, pub B);

pub(crate) const JOINED: &str = "$Joined";

impl<'de, A: Deserialize<'de>, B: Deserialize<'de>> Deserialize<'de> for Joined<A, B> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Parts<A, B>(PhantomData<(A, B)>);
        impl<'de, A: Deserialize<'de>, B: Deserialize<'de>> Visitor<'de> for Parts<A, B> {
            type Value = Joined<A, B>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a map")
            }

            fn visit_seq<S: SeqAccess<'de>>(self, mut parts: S) -> Result<Self::Value, S::Error> {
                let both = parts.next_element()?.zip(parts.next_element()?);
                both.map(|(a, b)| Joined(a, b)).ok_or_else(|| Error::invalid_length(0, &self))
            }
        }
        deserializer.deserialize_tuple_struct(JOINED, 2, Parts(PhantomData))
    }
}

impl<A: Serialize, B: Serialize> Serialize for Joined<A, B> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Flat<'a, A, B> {
            #[serde(flatten)]
            first: &'a A,
            #[serde(flatten)]
            second: &'a B,
        }
        Flat { first: &self.0, second: &self.1 }.serialize(serializer)
    }
}

/// A section that its key alone switches on, and `enabled: false` off. By default it is off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Optional<T>(pub Option<T>);

impl<T> Default for Optional<T> {
    fn default() -> Self {
        Self(None)
    }
}

#[derive(Serialize, Deserialize)]
struct Switch {
    enabled: Option<bool>,
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Optional<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Joined(Switch { enabled }, section) = Joined::deserialize(deserializer)?;
        Ok(Self(enabled.unwrap_or(true).then_some(section)))
    }
}

impl<T: Serialize> Serialize for Optional<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(section) => section.serialize(serializer),
            None => Switch { enabled: Some(false) }.serialize(serializer),
        }
    }
}

/// A setting that is written as one text, or as a map.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum TextOrMap<T, M> {
    Text(T),
    Map(M),
}

pub(crate) const TEXT_OR_MAP: &str = "$TextOrMap";

/// serde's `untagged` would lose the line and the name of a wrong key.
impl<'de, T: Deserialize<'de>, M: Deserialize<'de>> Deserialize<'de> for TextOrMap<T, M> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T, M>(PhantomData<(T, M)>);
        impl<'de, T: Deserialize<'de>, M: Deserialize<'de>> Visitor<'de> for Either<T, M> {
            type Value = TextOrMap<T, M>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a text or a map")
            }

            fn visit_some<D: Deserializer<'de>>(self, text: D) -> Result<Self::Value, D::Error> {
                T::deserialize(text).map(TextOrMap::Text)
            }

            fn visit_newtype_struct<D: Deserializer<'de>>(self, map: D) -> Result<Self::Value, D::Error> {
                M::deserialize(map).map(TextOrMap::Map)
            }
        }
        deserializer.deserialize_newtype_struct(TEXT_OR_MAP, Either(PhantomData))
    }
}

/// Permissions of a file, in octal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mode(pub u32);

impl TryFrom<String> for Mode {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bits = u32::from_str_radix(text.trim_start_matches("0o"), 8).ok().filter(|bits| *bits <= 0o777);
        bits.map(Self).ok_or("expected permissions in octal, such as 0750")
    }
}

impl From<Mode> for String {
    fn from(mode: Mode) -> Self {
        format!("{:04o}", mode.0)
    }
}
