//! From the structs that are generated from OpenTelemetry's protobuf.

use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};

use opentelemetry_proto::tonic::trace::v1::Span;

use crate::{Attributes, Link, Value};

pub fn value_from_proto(value: &AnyValue) -> Value {
    match &value.value {
        Some(any_value::Value::StringValue(text)) => Value::Str(text.clone()),
        Some(any_value::Value::BoolValue(flag)) => Value::Bool(*flag),
        Some(any_value::Value::IntValue(number)) => Value::Int(*number),
        Some(any_value::Value::DoubleValue(number)) => Value::Double(*number),
        Some(any_value::Value::ArrayValue(list)) => {
            Value::Array(list.values.iter().map(value_from_proto).collect())
        }
        Some(any_value::Value::KvlistValue(map)) => Value::Map(attributes_from_proto(&map.values)),
        Some(any_value::Value::BytesValue(bytes)) => Value::Bytes(bytes.clone()),
        // Only profiles have a string table.
        Some(any_value::Value::StringValueStrindex(_)) | None => Value::Empty,
    }
}

pub fn attributes_from_proto(entries: &[KeyValue]) -> Attributes {
    let entry = |entry: &KeyValue| {
        (entry.key.clone(), entry.value.as_ref().map(value_from_proto).unwrap_or_default())
    };
    Attributes(entries.iter().map(entry).collect())
}

/// Gives nothing if an id has the wrong length.
pub fn link_from_proto(span: &Span) -> Option<Link> {
    Some(Link { trace_id: span.trace_id[..].try_into().ok()?, span_id: span.span_id[..].try_into().ok()? })
}
