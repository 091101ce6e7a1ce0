//! Decides whether each of a step's calls is what the model meant to say.

use std::borrow::Cow;

use serde_json::Value;

use super::Expected;
use crate::{
    letta::protocol::{
        mark::{self, BrokenCall, Flaw, GATEWAY_TOOL},
        note::SUBMIT_RESULT,
    },
    types::nesting::ArgumentLimits,
};

/// How the ids begin that stand for those which Letta left out of a request.
pub(crate) const UNSENT_ID: &str = "id-not-sent-";

/// A call, as far as it has come.
#[derive(Debug, Default)]
pub(super) struct Call {
    /// The provider's number for it within the reply.
    pub index: Option<u64>,
    pub id: String,
    /// Whether it has no id in a format that needs none, so that Letta makes one up.
    pub needs_no_id: bool,
    pub name: String,
    pub arguments: String,
    /// Whether the provider has said that its arguments are at an end.
    pub is_closed: bool,
    /// Whether the model wrote it out in its text.
    pub is_in_text: bool,
    /// What came with it: the item in Responses, the input in Anthropic's messages, and
    /// `extra_content` in chat.
    pub item: Value,
}

impl Call {
    pub(super) fn is_blank(&self) -> bool {
        matches!(self.arguments.trim(), "" | "null")
    }

    pub(super) fn is_whole(&self) -> bool {
        self.arguments.trim_end().ends_with('}')
            && serde_json::from_str::<serde::de::IgnoredAny>(&escape_controls(&self.arguments))
                .is_ok()
    }

    /// The arguments that Letta is to get.
    fn checked_arguments(
        &self,
        step_finished: bool,
        limits: ArgumentLimits,
        step_bytes: &mut usize,
    ) -> Result<Cow<'_, str>, Flaw> {
        if self.name == GATEWAY_TOOL {
            return Err(Flaw::Reserved);
        }
        if self.is_in_text {
            return Err(Flaw::InText);
        }
        if self.is_blank() {
            return if step_finished && self.is_closed { Ok("{}".into()) } else { Err(Flaw::Cut) };
        }
        if let Some(flaw) = Flaw::of_size(&self.arguments, limits, step_bytes) {
            return Err(flaw);
        }
        // Models often write a line break in a string as it is, and it can only mean itself.
        let mut text = escape_controls(&self.arguments);
        let mut parsed = serde_json::from_str::<Value>(&text);
        if let (SUBMIT_RESULT, Ok(Value::String(inner))) = (self.name.as_str(), &parsed) {
            if let Some(flaw) = Flaw::of_size(inner, limits, &mut 0) {
                return Err(flaw);
            }
            text = inner.clone().into();
            parsed = serde_json::from_str(&text);
        }
        match parsed {
            Ok(value) if !value.is_object() => Err(Flaw::Malformed),
            Ok(_) if would_be_rounded(&text) => Err(Flaw::Rounded),
            Ok(_) => Ok(text),
            Err(error) if error.is_eof() => Err(Flaw::Cut),
            Err(_) => Err(Flaw::Malformed),
        }
    }
}

/// Puts a mark in place of each broken call and each unusable id, and says whether any call changed.
pub(super) fn repair(calls: &mut [Call], step_finished: bool, expected: &mut Expected) -> bool {
    let (used, mut changed, mut step_bytes) = (&mut expected.used_ids, false, 0);
    let any_may_be_used = used.iter().any(|id| id.starts_with(UNSENT_ID));
    for call in calls {
        let looks_marked = mark::unique_part(&call.id).is_some();
        // Mistral writes a missing id as "null".
        let is_unusable = matches!(call.id.trim(), "" | "null") || looks_marked || any_may_be_used;
        if !call.needs_no_id && (is_unusable || !used.insert(comparable_id(&call.id))) {
            call.id = mark::new_call_id(&call.id);
            changed = true;
        }
        match call.checked_arguments(step_finished, expected.arguments, &mut step_bytes) {
            // Letta too reads no arguments as `{}`.
            Ok(arguments) if arguments == call.arguments || call.arguments.is_empty() => continue,
            Ok(arguments) => call.arguments = arguments.into_owned(),
            Err(flaw) => {
                let tool = std::mem::replace(&mut call.name, GATEWAY_TOOL.to_owned());
                let broken = BrokenCall::new(tool, flaw, &call.arguments);
                call.arguments = serde_json::json!(broken).to_string();
            }
        }
        changed = true;
    }
    changed
}

/// An id as Letta rewrites it when a conversation changes its model, so that ids compare across that.
pub(crate) fn comparable_id(id: &str) -> String {
    id.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect()
}

/// Whether an integer in valid JSON would come out of JavaScript as another. It reads the text,
/// since parsing would itself round one that is too large for 64 bits.
fn would_be_rounded(json: &str) -> bool {
    let without_escapes = json.replace("\\\\", "").replace("\\\"", "");
    let outside_strings = without_escapes.split('"').step_by(2);
    outside_strings
        .flat_map(|part| part.split(|c: char| !c.is_ascii_alphanumeric() && !"+-.".contains(c)))
        .filter(|token| token.len() > 15 && token.bytes().all(|b| b.is_ascii_digit() || b == b'-'))
        .any(|integer| !integer.parse::<f64>().is_ok_and(|float| float.to_string() == integer))
}

/// Escapes the control characters that stand as they are within JSON strings.
pub(super) fn escape_controls(json: &str) -> Cow<'_, str> {
    if !json.bytes().any(|byte| byte < b' ') {
        return json.into();
    }
    let (mut escaped, mut in_string, mut after_backslash) = (String::new(), false, false);
    for c in json.chars() {
        if in_string && !after_backslash && c < ' ' {
            escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            escaped.push(c);
        }
        in_string ^= c == '"' && !after_backslash;
        after_backslash = in_string && c == '\\' && !after_backslash;
    }
    escaped.into()
}

/// Arguments that came as text or, against the format, as JSON.
pub(super) fn as_text(arguments: &Value) -> Cow<'_, str> {
    match arguments {
        Value::String(text) => text.into(),
        Value::Null => "".into(),
        other => other.to_string().into(),
    }
}
