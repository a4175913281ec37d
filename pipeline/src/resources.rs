//! One way to read and edit resource attributes, whatever the signal.

use std::sync::Arc;

use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue, KeyValueList, any_value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use profcol_model::{Attributes, Value};

use crate::Data;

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

fn value_to_proto(value: Value) -> AnyValue {
    let value = match value {
        Value::Empty => return AnyValue::default(),
        Value::Str(text) => any_value::Value::StringValue(text),
        Value::Bool(flag) => any_value::Value::BoolValue(flag),
        Value::Int(number) => any_value::Value::IntValue(number),
        Value::Double(number) => any_value::Value::DoubleValue(number),
        Value::Array(items) => any_value::Value::ArrayValue(ArrayValue {
            values: items.into_iter().map(value_to_proto).collect(),
        }),
        Value::Map(entries) => {
            any_value::Value::KvlistValue(KeyValueList { values: attributes_to_proto(entries) })
        }
        Value::Bytes(bytes) => any_value::Value::BytesValue(bytes),
    };
    AnyValue { value: Some(value) }
}

pub fn attributes_to_proto(attributes: Attributes) -> Vec<KeyValue> {
    let entry = |(key, value)| KeyValue { key, value: Some(value_to_proto(value)), key_strindex: 0 };
    attributes.0.into_iter().map(entry).collect()
}

impl Data {
    /// Calls `edit` with the attributes of each resource.
    pub fn edit_resources(&mut self, mut edit: impl FnMut(&mut Attributes)) {
        let mut convert = |resource: &mut Option<Resource>| {
            let stored = &mut resource.get_or_insert_default().attributes;
            let mut attributes = attributes_from_proto(stored);
            edit(&mut attributes);
            *stored = attributes_to_proto(attributes);
        };
        match self {
            Self::Traces(all) => {
                Arc::make_mut(all).resource_spans.iter_mut().for_each(|r| convert(&mut r.resource))
            }
            Self::Metrics(all) => {
                Arc::make_mut(all).resource_metrics.iter_mut().for_each(|r| convert(&mut r.resource))
            }
            Self::Logs(all) => {
                Arc::make_mut(all).resource_logs.iter_mut().for_each(|r| convert(&mut r.resource))
            }
            Self::Profiles(all) => {
                Arc::make_mut(all).resources.iter_mut().for_each(|r| edit(&mut r.resource.attributes))
            }
        }
    }
}
