use std::time::Duration;

use serde_json::Value;

use crate::format_duration;
use crate::types::{REDACTED, SECRET_KEY};

/// Turns serialized settings into what a user would write, with secrets masked unless `reveal` is set.
pub fn printable(settings: Value, reveal: bool) -> Value {
    let mut entries = match settings {
        Value::Object(entries) => entries,
        Value::Array(items) => return items.into_iter().map(|item| printable(item, reveal)).collect(),
        other => return other,
    };
    if let Some(secret) = entries.remove(SECRET_KEY) {
        return if reveal || secret == "" { secret } else { REDACTED.into() };
    }
    let number = |key| entries.get(key).and_then(Value::as_u64);
    if let (2, Some(seconds), Some(nanos)) = (entries.len(), number("secs"), number("nanos")) {
        return format_duration(Duration::from_secs(seconds) + Duration::from_nanos(nanos)).into();
    }
    let set = entries.into_iter().filter(|(_, value)| !value.is_null());
    set.map(|(key, value)| (key, printable(value, reveal))).collect()
}
