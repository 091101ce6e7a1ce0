//! What the crate tells the model beside a user's message. Displays hide all of it.

use std::time::SystemTime;

use crate::{
    letta::protocol::note::{INPUT_REFUSED, PICTURES_REFUSED, SENT_AT},
    store::state::records::Decided,
    tool::run::cut,
    types::message::{CallStatus, ToolCall},
};

const BRIEF: usize = 2_000;

pub(super) const RESULT_WANTED: &str =
    "This turn needs a structured result. Hand it in by calling the `submit_result` tool.";

pub(super) const RESULT_MISSING: &str =
    "You have not handed in a result, and plain text can't be used. Call `submit_result` now.";

/// Tells the model the time, since the time that Letta shows it goes stale. The gateway also uses
/// this note to tell turns apart, which is why it has milliseconds.
pub(super) fn time(now: SystemTime) -> String {
    let now = jiff::Timestamp::try_from(now).unwrap_or_default();
    format!("{SENT_AT}{}.", now.strftime("%Y-%m-%dT%H:%M:%S%.3fZ, a %A"))
}

/// Tells the model that the provider refused a picture. The gateway leaves that picture out of the
/// requests that contain this note.
pub(super) fn pictures_refused() -> String {
    format!("{PICTURES_REFUSED} in this conversation, so you can't see it.")
}

/// From this note on, the gateway leaves that message out.
pub(super) fn input_refused() -> String {
    format!("{INPUT_REFUSED} for you to read, and the user was told so. Don't act on it.")
}

/// What became of the calls of turns that didn't complete. Letta's own account may be wrong.
pub(super) fn untold(calls: &[ToolCall]) -> String {
    let lines: String = calls.iter().map(|call| format!("\n- {}", describe(call, BRIEF))).collect();
    format!(
        "An earlier turn was cut short or taken back. This is what really became of its tool \
         calls, whatever the conversation says. Don't repeat one that finished, or one whose \
         effect is unknown, unless the user asks for that.{lines}"
    )
}

/// Shortens a call to what [`untold`] needs. It is kept in the conversation's record, which is read
/// before every turn and so should stay small.
pub(super) fn abridge(call: &ToolCall) -> ToolCall {
    ToolCall {
        output: call.output.clone().map(|output| cut(output, BRIEF)),
        error: None,
        ..call.clone()
    }
}

/// Tells the model of the decision on a parked call. `call` is that call with its final status and
/// output.
pub(super) fn decision(decided: &Decided, call: &ToolCall) -> String {
    let verdict = match (&decided.by, decided.approved) {
        (Some(by), true) => format!("was approved by {by}"),
        (Some(by), false) => format!("was denied by {by}"),
        (None, _) => "expired with no decision, and so was denied".to_owned(),
    };
    let reason =
        decided.reason.as_ref().map(|reason| format!(" Reason: {reason}")).unwrap_or_default();
    format!(
        "A tool call that awaited a decision {verdict}.{reason}\n{}\nTell the user, and don't make \
         the call again.",
        describe(call, usize::MAX)
    )
}

pub(super) fn describe(call: &ToolCall, limit: usize) -> String {
    let output = cut(call.output.clone().unwrap_or_default(), limit);
    let fate = match call.status {
        CallStatus::Succeeded => format!("finished with the result: {output}"),
        CallStatus::Failed => format!("finished with the error: {output}"),
        CallStatus::Unknown => "started, and its effect is unknown".to_owned(),
        CallStatus::Pending => "has not run, and awaits a decision".to_owned(),
        CallStatus::NotStarted | CallStatus::Denied | CallStatus::Refused => {
            format!("did not run. {output}")
        }
    };
    format!("{} {} {}", call.name, cut(call.arguments.to_string(), limit), fate.trim_end())
}
