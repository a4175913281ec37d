//! The columns that hold JSON. A dictionary stores each such text once, which columns of their own would not.

use std::borrow::Cow;

use profcol_model::{Attributes, Value};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What repeats comes first, since that compresses better.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Frame<'a> {
    #[serde(rename = "type", skip_serializing_if = "is_default")]
    pub kind: Cow<'a, str>,
    #[serde(skip_serializing_if = "is_default")]
    pub module: Cow<'a, str>,
    #[serde(skip_serializing_if = "is_default")]
    pub build_id: Cow<'a, str>,
    #[serde(skip_serializing_if = "is_default")]
    pub build_id_kind: Cow<'a, str>,
    /// Its start, its limit and its offset in the file.
    #[serde(skip_serializing_if = "is_default")]
    pub mapping: [u64; 3],
    #[serde(skip_serializing_if = "is_default")]
    pub file: Cow<'a, str>,
    pub function: Cow<'a, str>,
    /// `function` is made from the address.
    #[serde(skip_serializing_if = "is_default")]
    pub unnamed: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub system_name: Cow<'a, str>,
    #[serde(skip_serializing_if = "is_default")]
    pub start_line: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub line: i64,
    /// Into the next frame, which has the address and the module.
    #[serde(skip_serializing_if = "is_default")]
    pub inlined: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub address: u64,
}

/// What is needed to make the profile again that a sample came in.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Origin {
    pub scope: String,
    pub scope_version: String,
    #[serde(skip_serializing_if = "is_default")]
    pub scope_attributes: Map<String, Json>,
    pub period_type: [String; 2],
    pub period: i64,
    /// The value was a count of clock ticks, and has been multiplied by the period.
    #[serde(skip_serializing_if = "is_default")]
    pub ticks: bool,
    /// The sample stands for its whole profile, and has the time of its middle.
    #[serde(skip_serializing_if = "is_default")]
    pub untimed: bool,
    /// For a wait, the start of its profile in microseconds. Its value can be longer than the time since then.
    #[serde(skip_serializing_if = "is_default")]
    pub waits_since: i64,
}

pub(crate) fn to_text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every key is text")
}

pub(crate) fn object_of<'a>(entries: impl Iterator<Item = (&'a str, &'a Value)>) -> Map<String, Json> {
    entries.map(|(key, value)| (key.to_owned(), json_of(value))).collect()
}

fn json_of(value: &Value) -> Json {
    match value {
        Value::Empty => Json::Null,
        Value::Str(_) | Value::Bytes(_) => value.to_string().into(),
        Value::Bool(flag) => (*flag).into(),
        Value::Int(number) => (*number).into(),
        Value::Double(number) => (*number).into(),
        Value::Array(items) => items.iter().map(json_of).collect(),
        Value::Map(entries) => object_of(entries.iter()).into(),
    }
}

pub(crate) fn attributes_of(object: Map<String, Json>) -> Attributes {
    Attributes(object.into_iter().map(|(key, json)| (key, value_of(json))).collect())
}

fn value_of(json: Json) -> Value {
    match json {
        Json::Null => Value::Empty,
        Json::String(text) => Value::Str(text),
        Json::Bool(flag) => Value::Bool(flag),
        Json::Number(number) => {
            number.as_i64().map_or(Value::Double(number.as_f64().unwrap_or_default()), Value::Int)
        }
        Json::Array(items) => Value::Array(items.into_iter().map(value_of).collect()),
        Json::Object(object) => Value::Map(attributes_of(object)),
    }
}
