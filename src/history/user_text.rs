//! What a person typed, out of a text part of a user record.

use serde_json::Value;

use crate::{letta::protocol::note, types::sanitize::sanitize};

const OPEN: &str = "<system-reminder>";
const CLOSE: &str = "</system-reminder>";
const HIDDEN_ENVELOPES: [&str; 4] =
    ["heartbeat", "system_message", "system_alert", "memory_warning"];

/// `None` if there is nothing to show.
pub(super) fn visible(stored: &str, sent_by_crate: bool) -> Option<String> {
    let text = without_reminders(stored);
    // The crate sends no envelopes, so in its messages one is just what the person typed.
    let text = if sent_by_crate { note::unescape_tags(&text) } else { open_envelope(text)? };
    Some(sanitize(&text)).filter(|text| !text.trim().is_empty())
}

fn without_reminders(text: &str) -> String {
    if !text.contains(OPEN) {
        return text.to_owned();
    }
    let mut kept = String::new();
    let mut rest = text;
    while let Some((before, block)) = rest.split_once(OPEN) {
        kept.push_str(before);
        rest = block.split_once(CLOSE).map_or("", |(_, after)| after);
    }
    (kept + rest).trim().to_owned()
}

fn open_envelope(text: String) -> Option<String> {
    let Ok(envelope) = serde_json::from_str::<Value>(&text) else { return Some(text) };
    let field = |name| envelope.get(name).and_then(Value::as_str);
    match (field("type"), field("message")) {
        (Some(kind), _) if HIDDEN_ENVELOPES.contains(&kind) => None,
        (Some("user_message"), Some(message)) => Some(without_reminders(message)),
        _ => Some(text),
    }
}
