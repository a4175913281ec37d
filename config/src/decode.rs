//! A serde deserializer over the tree. A scalar gets its type from the setting that reads it.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::time::Duration;

use serde::de::value::{SeqDeserializer, StrDeserializer};
use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

use crate::node::{Kind, Node, child_path};
use crate::placed::Placed;
use crate::types::{JOINED, TEXT_OR_MAP};
use crate::{Error, parse_duration, placed, suggestion};

/// Each error costs a pass over the section.
const MAX_ERRORS: usize = 100;

#[derive(Default)]
struct Run {
    warnings: RefCell<Vec<Error>>,
    /// The paths that are passed over: keys without a value, whose default then stays, and what was found wrong.
    left_out: RefCell<HashSet<String>>,
    start_over: Cell<bool>,
}

pub(crate) struct Decoded<T> {
    /// Without the keys that have errors, if it can do without them.
    pub value: Option<T>,
    pub warnings: Vec<Error>,
    pub errors: Vec<Error>,
}

pub(crate) fn decode<T: DeserializeOwned>(node: &Node, path: String) -> Decoded<T> {
    let (run, mut errors) = (Run::default(), Vec::<Error>::new());
    loop {
        let result = T::deserialize(Decoder { node, path: path.clone(), run: &run, joined_keys: None });
        let warnings = run.warnings.take();
        // Serde only reveals a key's type once it has been handed the key, which is too late to leave it out.
        if run.start_over.take() {
            continue;
        }
        let error = match result {
            Ok(value) => return Decoded { value: Some(value), warnings, errors },
            Err(error) => error.at(&node.origin, &path),
        };
        let key = error.key().unwrap_or_default().to_owned();
        let is_below = |earlier: &Error| earlier.key().is_some_and(|it| it.starts_with(&format!("{key}.")));
        // A required key that was left out for being wrong is not missing.
        let is_consequence = error.is_missing_key() && errors.iter().any(is_below);
        if !is_consequence && !errors.contains(&error) {
            errors.push(error);
        }
        if key == path || errors.len() == MAX_ERRORS || !run.left_out.borrow_mut().insert(key) {
            return Decoded { value: None, warnings: Vec::new(), errors };
        }
    }
}

#[derive(Clone)]
pub(crate) struct Decoder<'a> {
    node: &'a Node,
    path: String,
    run: &'a Run,
    /// Inside a `Joined`, collects the keys that its parts know.
    joined_keys: Option<&'a RefCell<Vec<&'static str>>>,
}

impl Placed for Decoder<'_> {
    fn place(&self, error: Error) -> Error {
        error.at(&self.node.origin, &self.path)
    }
}

impl<'a> Decoder<'a> {
    fn child<'n>(&'n self, key: &str, node: &'n Node) -> Decoder<'n> {
        Decoder { node, path: child_path(&self.path, key), run: self.run, joined_keys: None }
    }

    fn is_wanted(&self) -> bool {
        !self.run.left_out.borrow().contains(&self.path)
    }

    fn error(&self, message: impl Into<String>) -> Error {
        self.place(Error::new(message))
    }

    fn mismatch(&self, expected: &str) -> Error {
        let is_item = self.path.rsplit('.').next().is_some_and(|last| last.parse::<usize>().is_ok());
        if matches!(self.node.kind, Kind::Null)
            && !is_item
            && self.run.left_out.borrow_mut().insert(self.path.clone())
        {
            self.run.start_over.set(true);
        }
        self.error(format!("expected {expected}, found {}", self.node.describe()))
    }

    fn scalar<T>(&self, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, Error> {
        let Kind::Scalar { text, .. } = &self.node.kind else { return Err(self.mismatch(expected)) };
        parse(text.trim()).ok_or_else(|| self.error(format!("expected {expected}, found `{text}`")))
    }

    fn text(&self) -> Result<&'a str, Error> {
        match (&self.node.raw, &self.node.kind) {
            (Some(text), _) | (None, Kind::Scalar { text, .. }) => Ok(text),
            _ => Err(self.mismatch("text")),
        }
    }

    fn entries(&self) -> Result<&'a [(String, Node)], Error> {
        match &self.node.kind {
            Kind::Map(entries) => Ok(entries),
            Kind::Null => Ok(&[]),
            _ => Err(self.mismatch("a map")),
        }
    }

    fn refuse_unknown_keys(&self, known: &[&str]) -> Result<(), Error> {
        let is_unknown = |(key, node): &&(String, Node)| {
            !known.contains(&key.as_str()) && self.child(key, node).is_wanted()
        };
        match self.entries()?.iter().find(is_unknown) {
            None => Ok(()),
            Some((key, node)) => Err(self
                .child(key, node)
                .error(format!("unknown key; {}", suggestion(key, known.iter().copied())))),
        }
    }

    fn visit_entries<'de, V: Visitor<'de>>(
        &self,
        wanted: impl Fn(&str) -> bool,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let entries = self.entries()?.iter().map(|(key, node)| (key.as_str(), self.child(key, node)));
        let entries = entries.filter(|(key, value)| wanted(key) && value.is_wanted());
        visitor.visit_map(placed::Entries::new(entries)).map_err(|error| self.place(error))
    }

    fn visit_items<'de, V: Visitor<'de>>(&self, items: &[Node], visitor: V) -> Result<V::Value, Error> {
        let items = items.iter().enumerate().map(|(n, item)| self.child(&n.to_string(), item));
        visitor.visit_seq(placed::Items(items.filter(Decoder::is_wanted))).map_err(|error| self.place(error))
    }

    fn duration(&self) -> Result<Duration, Error> {
        let Kind::Scalar { text, quoted } = &self.node.kind else { return Err(self.mismatch("a duration")) };
        match text.parse() {
            Ok(nanos @ 1..) if !quoted => {
                let warning = self.error(format!("{nanos} has no unit and counts as nanoseconds"));
                self.run.warnings.borrow_mut().push(warning);
                Ok(Duration::from_nanos(nanos))
            }
            _ => parse_duration(text.trim()).map_err(|message| self.error(message)),
        }
    }
}

fn parse_bool(text: &str) -> Option<bool> {
    text.to_ascii_lowercase().parse().ok()
}

fn parse_integer(text: &str) -> Option<i128> {
    let digits = text
        .strip_prefix(|c: char| c.is_ascii_digit() || c == '-' || c == '+')
        .map(|_| text.replace('_', ""))?;
    let radix =
        |prefix, radix| digits.strip_prefix(prefix).map(|rest| i128::from_str_radix(rest, radix).ok());
    radix("0x", 16).or_else(|| radix("0o", 8)).unwrap_or_else(|| digits.parse().ok())
}

fn parse_float(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}

fn is_off(node: &Node) -> bool {
    match &node.kind {
        Kind::Null => true,
        Kind::Scalar { text, .. } => {
            matches!(&**text, "" | "0" | "0.0" | "0s") || parse_bool(text) == Some(false)
        }
        Kind::List(items) => items.is_empty(),
        Kind::Map(entries) => {
            let disabled = entries.iter().any(|(key, value)| key == "enabled" && is_off(value));
            disabled || entries.iter().all(|(_, value)| is_off(value))
        }
    }
}

macro_rules! integers {
    ($($method:ident $visit:ident $kind:ty),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            let expected = if <$kind>::MIN == 0 { "a whole number, 0 or more" } else { "a whole number" };
            let number = self.scalar(expected, |text| parse_integer(text).filter(|n| *n >= <$kind>::MIN as i128))?;
            visitor.$visit(number.try_into().map_err(|_| self.error(format!("{number} is over {}", <$kind>::MAX)))?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Decoder<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.node.kind {
            Kind::Null => visitor.visit_unit(),
            Kind::List(items) => self.visit_items(items, visitor),
            Kind::Map(_) => self.visit_entries(|_| true, visitor),
            Kind::Scalar { text, quoted: true } => visitor.visit_str(text),
            Kind::Scalar { text, quoted: false } => {
                match (
                    parse_bool(text),
                    parse_integer(text).and_then(|n| n.try_into().ok()),
                    parse_float(text),
                ) {
                    (Some(flag), _, _) => visitor.visit_bool(flag),
                    (_, Some(number), _) => visitor.visit_i64(number),
                    (_, _, Some(number)) => visitor.visit_f64(number),
                    _ => visitor.visit_str(text),
                }
            }
        }
    }

    integers!(
        deserialize_u8 visit_u8 u8, deserialize_u16 visit_u16 u16, deserialize_u32 visit_u32 u32,
        deserialize_u64 visit_u64 u64, deserialize_i8 visit_i8 i8, deserialize_i16 visit_i16 i16,
        deserialize_i32 visit_i32 i32, deserialize_i64 visit_i64 i64
    );

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.scalar("true or false", parse_bool)?)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_f64(self.scalar("a number", parse_float)?)
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str(self.text()?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if matches!(self.node.kind, Kind::Null) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match name {
            "$Ignored" => {
                let warning = self
                    .error("has no effect: it tunes a part of the Go collector that profcol does not have");
                self.run.warnings.borrow_mut().push(warning);
            }
            "$Unsupported" | "$Skipped" if is_off(self.node) => {}
            "$Skipped" => {
                let warning = self.error("has no effect: profcol does not have this feature");
                self.run.warnings.borrow_mut().push(warning);
            }
            "$Unsupported" => return Err(self.error("profcol does not have this feature; remove the key")),
            _ => self.refuse_unknown_keys(&[])?,
        }
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let is_text = name == TEXT_OR_MAP && !matches!(self.node.kind, Kind::Map(_));
        if is_text { visitor.visit_some(self) } else { visitor.visit_newtype_struct(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.node.kind {
            Kind::List(items) => self.visit_items(items, visitor),
            Kind::Scalar { text, .. } => {
                let parts = text.split(',').map(str::trim).filter(|part| !part.is_empty());
                self.visit_items(
                    &parts.map(|part| Node::text(part, &self.node.origin)).collect::<Vec<_>>(),
                    visitor,
                )
            }
            Kind::Null | Kind::Map(_) => Err(self.mismatch("a list")),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit_entries(|_| true, visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name != JOINED {
            return self.deserialize_seq(visitor);
        }
        let keys = RefCell::default();
        let part = Decoder { joined_keys: self.joined_keys.or(Some(&keys)), ..self.clone() };
        let value = visitor.visit_seq(placed::Items([part.clone(), part].into_iter()))?;
        if self.joined_keys.is_none() {
            self.refuse_unknown_keys(&keys.borrow())?;
        }
        Ok(value)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name == "Duration" && keys == ["secs", "nanos"] {
            let duration = self.duration()?;
            return visitor.visit_seq(SeqDeserializer::new(
                [duration.as_secs(), duration.subsec_nanos().into()].into_iter(),
            ));
        }
        match self.joined_keys {
            Some(joined) => joined.borrow_mut().extend(keys),
            None => self.refuse_unknown_keys(keys)?,
        }
        self.visit_entries(|key| keys.contains(&key), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let text = self.text()?.trim();
        let variant = variants.iter().copied().find(|variant| variant.eq_ignore_ascii_case(text));
        visitor.visit_enum(StrDeserializer::new(variant.unwrap_or(text)))
    }

    forward_to_deserialize_any!(char bytes byte_buf unit tuple identifier ignored_any);
}
