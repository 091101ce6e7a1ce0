//! Keeps Letta's built-ins within the calls that were approved.
//!
//! A shell command in the background would be recorded as finished while it runs, and its end would
//! start a turn that nobody sent.

use serde_json::Value;

use crate::types::message::ToolCall;

pub(crate) const BASH: &str = "Bash";

/// What the model has to mend in a call of a built-in.
pub(crate) fn problem(call: &ToolCall) -> Option<String> {
    let in_background =
        !matches!(call.arguments["run_in_background"], Value::Null | Value::Bool(false));
    if !call.arguments.is_object() {
        // Letta would run the call with what it has, which is not what a prompt would show.
        Some("they must be a JSON object, and not deeply nested".to_owned())
    } else if call.name == BASH && in_background {
        Some("`run_in_background` is not available; run the command in the foreground".to_owned())
    } else {
        None
    }
}

/// The arguments that keep a shell command from being moved to the background after 10 s.
pub(crate) fn in_foreground(call: &ToolCall) -> Option<Value> {
    let mut arguments = call.arguments.as_object().filter(|_| call.name == BASH)?.clone();
    // The longest that a JavaScript timer can wait.
    arguments.insert("foregroundYieldMs".to_owned(), i32::MAX.into());
    Some(arguments.into())
}
