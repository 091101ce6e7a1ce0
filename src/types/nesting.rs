//! How large JSON from a host or a model may be, and how deeply nested.

use serde::{Deserialize, Serialize};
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

/// Letta repeats a step's arguments in several frames, and drops a link that falls far behind.
pub(crate) const MAX_STEP_ARGUMENT_BYTES: usize = 4 << 20;

/// The limits on one call's arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ArgumentLimits {
    pub bytes: usize,
    pub depth: usize,
}

impl Default for ArgumentLimits {
    fn default() -> Self {
        Self { bytes: 1 << 20, depth: MAX_DEPTH }
    }
}

/// The depth of JSON that may be too deep to parse.
pub(crate) fn depth_of_text(json: &str) -> usize {
    brackets(json).map(|(_, level, _)| level).max().unwrap_or(0)
}

/// Parses JSON of any depth. What is too deep to parse becomes `null`, far enough down that
/// arguments within it are still over [`MAX_DEPTH`].
pub(crate) fn parse_pruned(json: &str) -> Option<Value> {
    const PRUNED_LEVEL: usize = MAX_DEPTH + 20;
    serde_json::from_str(json).ok().or_else(|| {
        let (mut pruned, mut from) = (String::new(), 0);
        for (at, _, opens) in brackets(json).filter(|(_, level, _)| *level == PRUNED_LEVEL) {
            if opens {
                pruned.extend([json.get(from..at)?, "null"]);
            }
            from = at + 1;
        }
        serde_json::from_str(&(pruned + json.get(from..)?)).ok()
    })
}

/// Each bracket outside strings: its position, the level that it belongs to, and whether it opens.
fn brackets(json: &str) -> impl Iterator<Item = (usize, usize, bool)> {
    let (mut level, mut in_string, mut is_escaped) = (0_usize, false, false);
    json.bytes().enumerate().filter_map(move |(at, byte)| {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = in_string,
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => {
                level += 1;
                return Some((at, level, true));
            }
            b']' | b'}' if !in_string => {
                level = level.saturating_sub(1);
                return Some((at, level + 1, false));
            }
            _ => {}
        }
        None
    })
}

#[test]
fn text_of_any_depth_is_measured_and_read() {
    let deep = format!(r#"{{"a":"[\"[\\","b":{}{},"c":1}}"#, "[".repeat(9_999), "]".repeat(9_999));
    assert_eq!(depth_of_text(&deep), 10_000);
    let read = parse_pruned(&deep).unwrap();
    assert_eq!((read["a"].as_str(), read["c"].as_u64()), (Some("[\"[\\"), Some(1)));
    assert!(depth(&read["b"]) > MAX_DEPTH);
    assert_eq!(parse_pruned(&"[".repeat(200)), None);
}
