//! How deeply JSON from a host or a model may be nested.

use serde_json::Value;

/// serde_json reads 128 levels, and what is journalled must be readable inside its record.
pub(crate) const MAX_DEPTH: usize = 100;

pub(crate) fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
