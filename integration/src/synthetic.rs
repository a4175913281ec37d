//! A profiles request that uses every field, built without profcol's code.

use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest as Request;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{
    AnyValue, ArrayValue, InstrumentationScope, KeyValue, KeyValueList,
};
use opentelemetry_proto::tonic::profiles::v1development::{
    Function, KeyValueAndUnit, Line, Link, Location, Mapping, Profile, ProfilesDictionary, ResourceProfiles,
    Sample, ScopeProfiles, Stack, ValueType,
};
use opentelemetry_proto::tonic::resource::v1::Resource;

const START: u64 = 1_700_000_000_123_456_789;
const FIXED_STRINGS: [&str; 8] = ["", "samples", "count", "cpu", "nanoseconds", "app", "main.c", "bytes"];
const FUNCTIONS: i32 = 20;

fn any(value: Value) -> Option<AnyValue> {
    Some(AnyValue { value: Some(value) })
}

fn entry(key: &str, value: Value) -> KeyValue {
    KeyValue { key: key.to_owned(), value: any(value), key_strindex: 0 }
}

fn values() -> Vec<Value> {
    vec![
        Value::StringValue("\"é\"\n\\ </script>".to_owned()),
        Value::IntValue(i64::MIN),
        Value::BoolValue(true),
        Value::DoubleValue(0.1),
        Value::BytesValue(vec![0, 255]),
        Value::ArrayValue(ArrayValue {
            values: [Value::IntValue(0), Value::BoolValue(false)].into_iter().filter_map(any).collect(),
        }),
        Value::KvlistValue(KeyValueList { values: vec![entry("inner", Value::IntValue(1 << 60))] }),
    ]
}

fn table<T: Default>(entries: impl IntoIterator<Item = T>) -> Vec<T> {
    std::iter::once(T::default()).chain(entries).collect()
}

fn dictionary(stacks: i32) -> ProfilesDictionary {
    let mut string_table: Vec<_> = FIXED_STRINGS.map(str::to_owned).into();
    let mut string = |text: String| (string_table.len() as i32, string_table.push(text)).0;
    let attribute_table = table(values().into_iter().enumerate().map(|(n, value)| KeyValueAndUnit {
        key_strindex: string(format!("key.{n}")),
        value: any(value),
        unit_strindex: if n == 1 { 7 } else { 0 },
    }));
    let function_table = table((1..=FUNCTIONS).map(|n| Function {
        name_strindex: string(format!("f{n}")),
        filename_strindex: 6,
        start_line: n.into(),
        ..Function::default()
    }));
    let line = |function_index: i32| Line { function_index, line: i64::from(function_index) * 10, column: 3 };
    let location = |n: i32| Location {
        mapping_index: 1,
        address: u64::MAX - n as u64,
        lines: (0..n % 3).map(|inlined| line((n + inlined) % FUNCTIONS + 1)).collect(),
        attribute_indices: vec![3],
    };
    ProfilesDictionary {
        mapping_table: table([Mapping {
            memory_start: 1,
            memory_limit: u64::MAX,
            file_offset: 9,
            filename_strindex: 5,
            attribute_indices: vec![1],
        }]),
        location_table: table((1..=stacks).map(location)),
        stack_table: table(
            (1..=stacks).map(|n| Stack { location_indices: ((n - 30).max(1)..=n).rev().collect() }),
        ),
        link_table: table((1..=3).map(|n| Link { trace_id: vec![n; 16], span_id: vec![n + 100; 8] })),
        attribute_table,
        function_table,
        string_table,
    }
}

/// Three services, `s0` to `s2`, each with a profile of `stacks` samples. They have values, timestamps, and both.
pub fn request(stacks: i32) -> Request {
    let profile = |shape: i32| Profile {
        sample_type: Some(ValueType { type_strindex: 1, unit_strindex: 2 }),
        period_type: Some(ValueType { type_strindex: 3, unit_strindex: 4 }),
        period: 10_000_000,
        time_unix_nano: START,
        duration_nano: 1 << 32,
        profile_id: vec![shape as u8 + 1; 16],
        attribute_indices: vec![4],
        samples: (1..=stacks)
            .map(|n| {
                let ticks = if shape == 0 { 1 } else { 1 + n % 3 };
                Sample {
                    stack_index: n,
                    link_index: n % 4,
                    attribute_indices: (1..=n % 8).collect(),
                    values: (0..ticks)
                        .filter(|_| shape != 1)
                        .map(|tick| i64::from(n - 5 + tick) << 33)
                        .collect(),
                    timestamps_unix_nano: (0..ticks)
                        .filter(|_| shape != 0)
                        .map(|tick| START + (n * 3 + tick) as u64)
                        .collect(),
                }
            })
            .collect(),
        ..Profile::default()
    };
    let service = |shape: i32| {
        let others = values().into_iter().enumerate().map(|(n, value)| entry(&format!("r.{n}"), value));
        let attributes =
            others.chain([entry("service.name", Value::StringValue(format!("s{shape}")))]).collect();
        let scope = InstrumentationScope { name: "synthetic".to_owned(), ..InstrumentationScope::default() };
        ResourceProfiles {
            resource: Some(Resource { attributes, ..Resource::default() }),
            scope_profiles: vec![ScopeProfiles {
                scope: Some(scope),
                profiles: vec![profile(shape)],
                schema_url: String::new(),
            }],
            schema_url: String::new(),
        }
    };
    Request { resource_profiles: (0..3).map(service).collect(), dictionary: Some(dictionary(stacks)) }
}
