//! OTLP's messages as tables. They drive the translation between JSON and protobuf, and the check of a request's cost.

mod common;
mod from_json;
mod inspect;
mod signals;
mod to_json;

pub use common::{RESPONSE_OF_LOGS, RESPONSE_OF_METRICS, RESPONSE_OF_PROFILES, RESPONSE_OF_TRACES, STATUS};
pub use from_json::from_json;
pub use inspect::{check_cost, with_valid_text};
pub use signals::{LOGS, METRICS, PROFILES, TRACES};
pub use to_json::to_json;

pub struct Message {
    name: &'static str,
    fields: &'static [Member],
}

impl Message {
    fn member(&self, number: u32) -> Option<&'static Member> {
        self.fields.iter().find(|member| member.number == number)
    }
}

struct Member {
    number: u32,
    /// The key in JSON.
    name: &'static str,
    kind: Kind,
    is_repeated: bool,
}

#[derive(Clone, Copy)]
enum Kind {
    Bool,
    Int32,
    Uint32,
    Sint32,
    Fixed32,
    Int64,
    Uint64,
    Fixed64,
    Sfixed64,
    Double,
    /// The last words of the names of the values, from 0.
    Enum(&'static [&'static str]),
    Text,
    Bytes,
    /// That many bytes, which JSON has in hex.
    Id(usize),
    Nested(&'static Message),
    /// Only a layout before 1.8 has this key.
    Outdated,
}

/// Defines a message. Each line has a field's number, its key in JSON and its kind, in brackets if it repeats.
macro_rules! message {
    ($visibility:vis $constant:ident $name:literal { $($number:literal $key:literal $kind:tt)* }) => {
        $visibility static $constant: $crate::schema::Message = $crate::schema::Message {
            name: $name,
            fields: &[$($crate::schema::message!(@member $number $key $kind)),*],
        };
    };
    (@member $number:literal $key:literal [$kind:expr]) => {
        $crate::schema::Member { number: $number, name: $key, kind: $kind, is_repeated: true }
    };
    (@member $number:literal $key:literal ($kind:expr)) => {
        $crate::schema::Member { number: $number, name: $key, kind: $kind, is_repeated: false }
    };
}
use message;
