//! The crate's own words on the wire, which history has to recognise again.

use super::{account, mark::GATEWAY_TOOL};
use crate::types::message::{CallStatus, ToolCall};

/// Begins what is added to the instructions of an agent that can write notes.
pub(crate) const MEMORY_IS_LASTING: &str = "\n\nYou have a lasting memory of Markdown files. ";
/// How a sentence begins in the paragraph that ends the instructions of an agent with memory tools.
pub(crate) const MEMORY_IS_SHOWN: &str = "Files at its top level are always shown to you";

/// Begins the id, which history has as `otid`, of every message that the crate sends.
pub(crate) const CLIENT_ID_PREFIX: &str = "la-";

/// Stands between the texts of two model steps.
pub(crate) const STEP_SEPARATOR: &str = "\n\n";

pub(crate) const ASK_USER: &str = "ask_user";
pub(crate) const SUBMIT_RESULT: &str = "submit_result";
pub(crate) const MEMORY_TOOLS: [&str; 6] =
    ["memory_list", "memory_read", "memory_search", "memory_write", "memory_edit", "memory_delete"];

/// Letta's tools that a definition can opt in to: those that do their work within one call.
pub(crate) const BUILTIN_TOOLS: [&str; 9] =
    ["ApplyPatch", "Bash", "Edit", "Glob", "Grep", "LS", "Read", "ViewImage", "Write"];

/// The rest start agents, turns or sessions, or change directory, beyond the journal's reach.
const OTHER_LETTA_TOOLS: [&str; 29] = [
    "Agent",
    "AskUserQuestion",
    "AskUserQuestionAsync",
    "CodeMode",
    "CodeModeWait",
    "EnterWorktree",
    "ExitWorktree",
    "Handoff",
    "ListAgents",
    "Memory",
    "Monitor",
    "ReadLSP",
    "SendAgentMessage",
    "SetWorkingDirectory",
    "Skill",
    "Task",
    "TaskCreate",
    "TaskGet",
    "TaskList",
    "TaskStop",
    "TaskUpdate",
    "UpdatePlan",
    "Wake",
    "WatchPR",
    "Workflow",
    "exec_command",
    "read_artifact_file",
    "write_artifact_file",
    "write_stdin",
];

pub(crate) const NO_TURN: &str = "No turn is running, so the call was not started.";
/// The result of a built-in's call in a turn whose tools Letta had forgotten.
pub(crate) const NOT_RUN: &str = "The call did not run. Make it again.";

/// Whether the name belongs to the crate or to Letta.
pub(crate) fn is_reserved_tool(name: &str) -> bool {
    name == ASK_USER
        || name == GATEWAY_TOOL
        || is_hidden_tool(name)
        || BUILTIN_TOOLS.contains(&name)
        || OTHER_LETTA_TOOLS.contains(&name)
}

/// Whether the model's repeat of the call is a new one, and not a request for its result.
pub(crate) fn is_to_be_made_again(call: &ToolCall) -> bool {
    call.status == CallStatus::Refused && call.output.as_deref() == Some(NOT_RUN)
}

/// Whether calls of this tool are the crate's plumbing, which no display shows.
pub(crate) fn is_hidden_tool(name: &str) -> bool {
    name == SUBMIT_RESULT || MEMORY_TOOLS.contains(&name)
}

// How the crate's notes begin.
pub(crate) const SENT_AT: &str = "Sent at ";
pub(crate) const EVENT: &str = "This turn begins with an event from the application.";
pub(crate) const FROM_HOST: &str = "A note from the application for this turn.";
pub(crate) const RECALLED: &str =
    "A search of your past found this, which may or may not matter now.";
pub(crate) const DREAM: &str = "This turn is yours alone, to look after your memory.";
pub(crate) const COMPLETION: &str = "The work of an earlier call is over:";
pub(crate) const UNTOLD: &str = "An earlier turn was cut short or taken back.";
pub(crate) const RECAP: &str =
    "This conversation was restored from the application's record of it.";
pub(crate) const RECAP_TURN: &str = "Restored:";
pub(crate) const MADE_BEFORE: &str = "You made these calls earlier in this turn:";

pub(crate) const RESULT_WANTED: &str =
    "This turn needs a structured result. Hand it in by calling the `submit_result` tool.";
pub(crate) const RESULT_MISSING: &str =
    "You have not handed in a result, and plain text can't be used. Call `submit_result` now.";
/// Goes before the calls of a turn whose input has to be sent again.
pub(crate) const BEGUN_BEFORE: &str = "You began on the following message before, and were cut \
    off. Don't repeat a call that finished, or one whose effect is unknown.";

/// What a note of the crate's is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// It is the turn's input, as a user's message is.
    Input,
    /// It brings the model a result or a decision.
    Result,
    /// It tells of earlier turns or steps.
    Past,
    /// It matters to its own turn only, or the next turn repeats it.
    Aside,
}

/// The gateway takes a reminder that begins otherwise for one of Letta's, and leaves it out.
const NOTES: [(&str, Purpose); 19] = [
    (RECALLED, Purpose::Aside),
    (DREAM, Purpose::Input),
    (SENT_AT, Purpose::Aside),
    (FROM_HOST, Purpose::Aside),
    (EVENT, Purpose::Input),
    (COMPLETION, Purpose::Result),
    (account::DECIDED, Purpose::Result),
    (account::YOUR_CALL, Purpose::Result),
    (RECAP, Purpose::Past),
    (RECAP_TURN, Purpose::Past),
    (MADE_BEFORE, Purpose::Past),
    (UNTOLD, Purpose::Aside),
    (account::RESUMED, Purpose::Aside),
    (BEGUN_BEFORE, Purpose::Aside),
    (RESULT_WANTED, Purpose::Aside),
    (RESULT_MISSING, Purpose::Aside),
    (TOOL_IMAGES, Purpose::Aside),
    // Stored histories have these two.
    ("The provider refused a picture", Purpose::Aside),
    ("The last message was too long", Purpose::Aside),
];

/// `None` unless the text within a reminder is a note of the crate's.
pub(crate) fn purpose(note: &str) -> Option<Purpose> {
    NOTES.iter().find(|(opening, _)| note.starts_with(opening)).map(|(_, purpose)| *purpose)
}

/// Marks an input whose images are a tool's, and not the user's.
pub(crate) const TOOL_IMAGES: &str = "That call's result has these images.";

const REMINDER_OPEN: &str = "<system-reminder>";
pub(crate) const REMINDER_CLOSE: &str = "</system-reminder>";

/// What follows the tag, if the text begins as a reminder does.
pub(crate) fn in_reminder(text: &str) -> Option<&str> {
    text.trim_start().strip_prefix(REMINDER_OPEN).map(str::trim_start)
}

/// Wraps a note so that the model reads it and displays hide it.
pub(crate) fn reminder(note: &str) -> String {
    debug_assert!(cfg!(test) || purpose(note).is_some(), "the gateway would drop this note");
    format!("{REMINDER_OPEN}\n{}\n{REMINDER_CLOSE}", escape_tags(note))
}

/// Disarms reminder tags in text that is not the crate's, so that it can't pose as a note.
pub(crate) fn escape_tags(text: &str) -> String {
    let mut pieces = text.split('<');
    let mut escaped = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        escaped.push_str(if names_reminder(piece) { "&lt;" } else { "<" });
        escaped.push_str(piece);
    }
    escaped
}

/// Undoes [`escape_tags`].
pub(crate) fn unescape_tags(text: &str) -> String {
    let mut pieces = text.split("&lt;");
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        plain.push_str(if names_reminder(piece) { "<" } else { "&lt;" });
        plain.push_str(piece);
    }
    plain
}

fn names_reminder(after_bracket: &str) -> bool {
    const TAG: &str = "system-reminder";
    let name = after_bracket.trim_start_matches(|c: char| c == '/' || c.is_whitespace());
    name.get(..TAG.len()).is_some_and(|name| name.eq_ignore_ascii_case(TAG))
}

/// The part of a stored text that may be anyone's words: all but the marks and the opening by which
/// the crate recognises a note or a result.
pub(crate) fn free_text(text: &str) -> std::ops::Range<usize> {
    let Some(note) = in_reminder(text) else { return super::result::header_len(text)..text.len() };
    let opening = NOTES.iter().find(|(opening, _)| note.starts_with(opening));
    let start = text.len() - note.len() + opening.map_or(0, |(opening, _)| opening.len());
    start..text.strip_suffix(REMINDER_CLOSE).unwrap_or(text).len().max(start)
}
