//! Repairs what a request's messages say.
//!
//! A message is repaired the same way in every request that it is in, so that a conversation's
//! requests keep a common prefix for the provider's cache. A part that begins with a reminder tag is
//! Letta's or the crate's, since the crate escapes that tag in everything else that it sends.

use std::collections::HashSet;

use super::json::Json;
use crate::letta::protocol::{
    dollars,
    mark::{self, Directive},
    note::{self, Purpose, SENT_AT},
    seal::Seal,
};

/// How those of Letta's reminders begin that an agent which works on the machine has a use for.
const ABOUT_MACHINE: [&str; 4] = [
    "This is an automated message providing context about the user's environment",
    "The following secrets are set",
    "The agent secrets were updated",
    "LOW DISK SPACE",
];
pub(super) const SYSTEM_ROLES: [&str; 2] = ["system", "developer"];

pub(super) fn repair(
    history: &mut Vec<Json<'_>>,
    directive: Option<&Directive>,
    left_out: &HashSet<String>,
) {
    for message in history.iter_mut() {
        if message.is("role", &SYSTEM_ROLES) {
            edit_texts(message, |prompt| plain_prompt(prompt, directive));
        } else if message.is("role", &["user"]) {
            edit_texts(message, |text| unmark_summaries(text, left_out));
        } else if message.is("role", &["assistant"]) {
            // The reasoning that `reply` took out of the text; not every provider takes the field.
            message.remove("reasoning_text");
            edit_texts(message, |text| mark::answer_in(text).to_owned());
        }
    }
    if let Some(directive) = directive {
        drop_lettas_reminders(history, directive.shows_machine);
    }
    drop_copies(history);
    if !left_out.is_empty() {
        drop_failed_inputs(history, left_out);
    }
}

/// A text without the marks of the summaries that it quotes. A summary may have taken in an input
/// whose turn then failed, and the model must not act on that.
pub(super) fn unmark_summaries(text: &str, left_out: &HashSet<String>) -> String {
    const HAS_FAILED: &str = " (The user's last request in this summary failed before you could \
        answer it, and they were told so. Don't act on it unless they ask again.)";
    mark::replace_summary_marks(text, |mark| match mark.last_input {
        Some(turn) if left_out.contains(&turn) => HAS_FAILED,
        _ => "",
    })
}

/// A system prompt with memory as it was written, and without the ids and the clock at its end.
pub(super) fn plain_prompt(prompt: &str, directive: Option<&Directive>) -> String {
    let hides_machine = directive.is_some_and(|directive| !directive.shows_machine);
    let before_metadata = (prompt.strip_suffix("</memory_metadata>").filter(|_| hides_machine))
        .and_then(|rest| rest.rsplit_once("\n\n<memory_metadata>\n- AGENT_ID: "));
    dollars::unescape(before_metadata.map_or(prompt, |(before, _)| before))
}

/// Whether the request is for the first step of a turn in which a user said something.
pub(super) fn awaits_answer(history: &[Json<'_>]) -> bool {
    let is_said =
        |part: &Json<'_>| part.text("text").is_none_or(|text| note::in_reminder(&text).is_none());
    let since_reply = history.iter().rev().filter(|message| !message.is("role", &SYSTEM_ROLES));
    let mut unanswered = since_reply.take_while(|message| message.is("role", &["user"]));
    let input = unanswered.find(|message| sent_at(message).is_some());
    input.is_some_and(|input| input.items("content").iter().any(is_said))
}

fn drop_lettas_reminders(history: &mut Vec<Json<'_>>, shows_machine: bool) {
    let is_wanted = |text: &str| {
        note::in_reminder(text).is_none_or(|body| {
            note::purpose(body).is_some()
                || Seal::read(text).is_some()
                || shows_machine && ABOUT_MACHINE.iter().any(|opening| body.starts_with(opening))
        })
    };
    let is_dropped = |part: &Json<'_>| part.text("text").is_some_and(|text| !is_wanted(&text));
    let mut follows_model = false;
    let mut left = history.len();
    history.retain_mut(|message| {
        left -= 1;
        // A request can't end with the model's message, or have an empty one.
        let may_go = !std::mem::replace(&mut follows_model, is_models(message)) || left > 0;
        let is_user = message.is("role", &["user"]);
        let Some(parts) = message.items_mut("content").filter(|_| is_user) else { return true };
        if parts.iter().all(is_dropped) {
            return !may_go;
        }
        parts.retain(|part| !is_dropped(part));
        true
    });
}

/// When Letta tries a turn again after a reply broke off, it stores the user's message again.
fn drop_copies(history: &mut Vec<Json<'_>>) {
    let name = |message: &Json<'_>| sent_at(message).or_else(|| Some(seal_of(message)?.digest));
    history.dedup_by(|later, earlier| {
        let is_copy = name(later).is_some_and(|later| Some(later) == name(earlier));
        if is_copy {
            // The later one may carry the mark for the provider's cache.
            std::mem::swap(later, earlier);
        }
        is_copy
    });
}

/// Leaves out the inputs of turns that failed before the model answered. What they told of calls
/// and of the past stays.
fn drop_failed_inputs(history: &mut Vec<Json<'_>>, left_out: &HashSet<String>) {
    let is_told = |part: &Json<'_>| {
        let purpose = part.text("text").and_then(|text| note::purpose(note::in_reminder(&text)?));
        matches!(purpose, Some(Purpose::Result | Purpose::Past))
    };
    let mut messages = std::mem::take(history).into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let has_failed = seal_of(&message).is_some_and(|seal| left_out.contains(&seal.turn))
            && messages.peek().is_some_and(|next| !is_models(next));
        if let Some(parts) = message.items_mut("content").filter(|_| has_failed) {
            if !parts.iter().any(is_told) {
                continue;
            }
            parts.retain(|part| is_told(part) || as_seal(part).is_some());
        }
        history.push(message);
    }
}

/// Whether it is a reply of the model's or, in Responses, a part of one.
pub(super) fn is_models(message: &Json<'_>) -> bool {
    message.is("role", &["assistant"]) || message.is("type", &["function_call", "reasoning"])
}

pub(super) fn seal_of(message: &Json<'_>) -> Option<Seal> {
    message.is("role", &["user"]).then(|| message.items("content").iter().find_map(as_seal))?
}

fn as_seal(part: &Json<'_>) -> Option<Seal> {
    Some(Seal::read(&part.text("text")?)?.0)
}

pub(super) fn remove_seals(history: &mut [Json<'_>]) {
    let inputs = history.iter_mut().filter(|message| message.is("role", &["user"]));
    for parts in inputs.filter_map(|message| message.items_mut("content")) {
        parts.retain(|part| as_seal(part).is_none());
    }
}

/// The crate's note of the time, which each of its turns begins with.
fn sent_at(message: &Json<'_>) -> Option<String> {
    let opens =
        |text: &String| note::in_reminder(text).is_some_and(|body| body.starts_with(SENT_AT));
    message.is("role", &["user"]).then(|| texts(message).find(opens))?
}

pub(super) fn texts(message: &Json<'_>) -> impl Iterator<Item = String> {
    let parts = message.items("content").iter().filter_map(|part| part.text("text"));
    message.text("content").into_iter().chain(parts)
}

pub(super) fn edit_texts(message: &mut Json<'_>, mut change: impl FnMut(&str) -> String) {
    message.edit("content", &mut change);
    let parts = message.items_mut("content").into_iter().flatten();
    parts.for_each(|part| part.edit("text", &mut change));
}
