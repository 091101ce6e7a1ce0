//! The form in which a call's result is stored in Letta's history.
//!
//! Letta keeps only a result's text, and reports nearly all of them as successes. So the text has a
//! header for what history must know: `[status] `, then [`LITERAL`] or the arguments that a person
//! changed. A tool's output is never read as a header: [`write`] puts `LITERAL` before any output
//! that [`read`] would otherwise take for more than it is.

use serde_json::Value;

use super::{account::leading_json, frame::TOOLS_FORGOTTEN};
use crate::types::message::CallStatus;

/// Success has no mark.
const STATUS_MARKS: [(CallStatus, &str); 5] = [
    (CallStatus::Failed, "[tool failed] "),
    (CallStatus::Denied, "[call denied] "),
    (CallStatus::Refused, "[call refused] "),
    (CallStatus::Pending, "[call pending] "),
    (CallStatus::Unknown, "[effect unknown] "),
];
/// Ends the header. All that follows is output.
const LITERAL: &str = "[literal output] ";
const CHANGED: &str = "A person changed the arguments to ";

/// What Letta stores in place of the result of a call that was cut off, whatever its effect.
const CUT_OFF: [&str; 2] = [ABORTED, "Turn did not complete"];
const ABORTED: &str = "Interrupted by user";
const CLOSED_AS_STALE: &str = "The agent harness automatically closed this stale pending tool call";

/// What a stored result says.
#[derive(Debug, PartialEq)]
pub(crate) struct StoredResult<'a> {
    pub status: CallStatus,
    pub output: &'a str,
    /// The arguments that the call ran with, if a person changed them.
    pub changed_arguments: Option<Value>,
    /// Set if Letta wrote it, for want of a real result.
    pub placeholder: Option<Placeholder>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Placeholder {
    CutOff,
    /// The call never ran, since Letta had dropped the turn's tools.
    ToolsForgotten,
}

/// The output of a call whose arguments a person changed.
pub(crate) fn with_changed_arguments(arguments: &str, output: &str) -> String {
    format!("{CHANGED}{arguments}\n{output}")
}

/// A result as Letta and the model get it. `is_changed` if `output` is from
/// [`with_changed_arguments`].
pub(crate) fn write(status: CallStatus, output: &str, is_changed: bool) -> String {
    let mark = STATUS_MARKS.iter().find(|(marked, _)| *marked == status);
    let mark = mark.map_or("", |(_, mark)| mark);
    let reads_back = |output: &str| {
        let plain = StoredResult { status, output, changed_arguments: None, placeholder: None };
        read(&format!("{mark}{output}"), false) == plain
    };
    // A backend may trim what it stores.
    let is_plain = is_changed || reads_back(output) && reads_back(output.trim());
    format!("{mark}{}{output}", if is_plain { "" } else { LITERAL })
}

/// How many bytes of a stored result are its marks.
pub(super) fn header_len(text: &str) -> usize {
    let rest = STATUS_MARKS.iter().find_map(|(_, mark)| text.strip_prefix(mark)).unwrap_or(text);
    text.len() - rest.strip_prefix(LITERAL).or(rest.strip_prefix(CHANGED)).unwrap_or(rest).len()
}

/// Reads the result of a host's tool. `is_error` is what Letta says of it.
pub(crate) fn read(text: &str, is_error: bool) -> StoredResult<'_> {
    let marked =
        STATUS_MARKS.iter().find_map(|(status, mark)| Some((*status, text.strip_prefix(mark)?)));
    let result = match marked {
        Some((status, output)) => {
            StoredResult { status, output, changed_arguments: None, placeholder: None }
        }
        None => read_unmarked(text, is_error),
    };
    if let Some(output) = result.output.strip_prefix(LITERAL) {
        return StoredResult { output, ..result };
    }
    let changed = result.output.strip_prefix(CHANGED).and_then(leading_json);
    StoredResult { changed_arguments: changed.map(|(arguments, _)| arguments), ..result }
}

/// Reads the result of one of Letta's own tools. The crate writes only the refusals of those, which
/// Letta stores as errors. Any other is the tool's bare output, or what Letta says in its place of
/// an aborted command or a forgotten tool.
pub(crate) fn read_builtin(text: &str, is_error: bool) -> StoredResult<'_> {
    let (status, output) = (CallStatus::Succeeded, text);
    match is_error {
        true => read(text, true),
        false if text.trim() == ABORTED || text.starts_with(TOOLS_FORGOTTEN) => {
            read_unmarked(text, false)
        }
        false => StoredResult { status, output, changed_arguments: None, placeholder: None },
    }
}

fn read_unmarked(output: &str, is_error: bool) -> StoredResult<'_> {
    let trimmed = output.trim();
    let placeholder = match CUT_OFF.contains(&trimmed) || trimmed.starts_with(CLOSED_AS_STALE) {
        true => Some(Placeholder::CutOff),
        false => output.starts_with(TOOLS_FORGOTTEN).then_some(Placeholder::ToolsForgotten),
    };
    let status = match (placeholder, is_error) {
        (Some(Placeholder::CutOff), _) => CallStatus::Unknown,
        (Some(Placeholder::ToolsForgotten), true) => CallStatus::Refused,
        (None, true) => CallStatus::Failed,
        (_, false) => CallStatus::Succeeded,
    };
    StoredResult { status, output, changed_arguments: None, placeholder }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};
    use serde_json::json;

    use super::*;

    fn any_output() -> impl Strategy<Value = String> {
        let marks = STATUS_MARKS.map(|(_, mark)| mark);
        let others =
            [LITERAL, CHANGED, CLOSED_AS_STALE, TOOLS_FORGOTTEN, "{\"a\":1}", " ", "\n", "x"];
        let pieces = select([&marks[..], &CUT_OFF, &others].concat());
        prop::collection::vec(pieces, 0..4).prop_map(|pieces| pieces.concat())
    }

    #[test]
    fn a_builtins_output_is_not_taken_for_a_placeholder() {
        for output in ["Turn did not complete", CLOSED_AS_STALE] {
            assert_eq!(read_builtin(output, false).status, CallStatus::Succeeded);
            assert_eq!(read_builtin(output, true).status, CallStatus::Unknown);
        }
    }

    fn any_status() -> impl Strategy<Value = CallStatus> {
        select([&STATUS_MARKS.map(|(status, _)| status)[..], &[CallStatus::Succeeded]].concat())
    }

    proptest! {
        #![proptest_config(crate::types::seeded::config())]

        #[test]
        fn no_output_changes_what_a_result_says(status in any_status(), output in any_output()) {
            let plain = StoredResult { status, output: &output, changed_arguments: None, placeholder: None };
            let text = write(status, &output, false);
            prop_assert_eq!(read(&text, false), plain);

            let output = with_changed_arguments("{\"b\":2}", &output);
            let changed_arguments = Some(json!({"b": 2}));
            let text = write(status, &output, true);
            let changed = StoredResult { status, output: &output, changed_arguments, placeholder: None };
            prop_assert_eq!(read(&text, false), changed);
        }
    }

    #[test]
    fn ordinary_results_are_written_as_every_release_wrote_them() {
        assert_eq!(write(CallStatus::Succeeded, "[1, 2]", false), "[1, 2]");
        assert_eq!(write(CallStatus::Denied, "No.", false), "[call denied] No.");
        let changed = write(CallStatus::Failed, &with_changed_arguments("{}", "No."), true);
        assert_eq!(changed, "[tool failed] A person changed the arguments to {}\nNo.");
    }
}
