//! Keeps Letta's `Bash` within its call.
//!
//! A command in the background would be recorded as finished while it runs, and its end would
//! start a turn that nobody sent.

use serde_json::Value;

use crate::message::ToolCall;

pub(crate) const BASH: &str = "Bash";

/// What the model has to mend in a call of this tool.
pub(crate) fn problem(tool: &str, arguments: &Value) -> Option<String> {
    let background = &arguments["run_in_background"];
    (tool == BASH && !matches!(background, Value::Null | Value::Bool(false))).then(|| {
        "`run_in_background` is not available. Run the command in the foreground.".to_owned()
    })
}

/// The arguments that keep a shell command from being moved to the background after 10 s.
pub(crate) fn in_foreground(call: &ToolCall) -> Option<Value> {
    let mut arguments = call.arguments.as_object().filter(|_| call.name == BASH)?.clone();
    // The longest that a JavaScript timer can wait.
    arguments.insert("foregroundYieldMs".to_owned(), i32::MAX.into());
    Some(arguments.into())
}
