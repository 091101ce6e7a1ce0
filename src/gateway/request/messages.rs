//! Repairs what a request's messages say.
//!
//! A message is repaired the same way in every request that it is in, so that a conversation's
//! requests keep a common prefix for the provider's cache. A part that begins with a reminder tag is
//! Letta's or the crate's, since the crate escapes that tag in everything else that it sends.

use serde_json::json;

use super::{Pictures, json::Json};
use crate::letta::protocol::{
    dollars,
    mark::{self, Directive, GATEWAY_TOOL},
    note::{self, INPUT_REFUSED, PICTURES_REFUSED, SENT_AT},
    seal,
};

/// How Letta's reminders about the machine begin.
const MACHINE_REMINDERS: [&str; 4] = [
    "This is an automated message providing context about the user's environment",
    "This is an automated message providing information about you",
    "MCP servers with available tools",
    "Permission mode ",
];
pub(super) const SYSTEM_ROLES: [&str; 2] = ["system", "developer"];
/// How a transcript ends that Letta wants summarised.
pub(super) const SUMMARY_WANTED: &str = ". Generate the summary.";
const PICTURE_TYPES: [&str; 3] = ["image", "image_url", "input_image"];

pub(super) fn repair(history: &mut Vec<Json<'_>>, directive: Option<&Directive>, is_summary: bool) {
    for message in history.iter_mut() {
        if message.is("role", &SYSTEM_ROLES) {
            edit_texts(message, |prompt| plain_prompt(prompt, directive));
        } else if message.is("role", &["user"]) {
            edit_texts(message, |text| match is_summary {
                true => seal::remove_all(&plain_transcript(text)),
                false => mark::without_usage_marks(text),
            });
        } else {
            // The reasoning that `reply` took out of the text; not every provider takes the field.
            message.remove("reasoning_text");
        }
    }
    if directive.is_some_and(|directive| !directive.shows_machine) {
        drop_machine_reminders(history);
    }
    drop_copies(history);
    drop_refused_pictures(history);
    drop_refused_inputs(history);
    for parts in history
        .iter_mut()
        .filter(|message| is_sealed(message))
        .filter_map(|message| message.items_mut("content"))
    {
        parts.retain(|part| !is_seal(part));
    }
}

/// A system prompt with memory as it was written, and without the ids and the clock at its end.
pub(super) fn plain_prompt(prompt: &str, directive: Option<&Directive>) -> String {
    let hides_machine = directive.is_some_and(|directive| !directive.shows_machine);
    let before_metadata = (prompt.strip_suffix("</memory_metadata>").filter(|_| hides_machine))
        .and_then(|rest| rest.rsplit_once("\n\n<memory_metadata>\n- AGENT_ID: "));
    dollars::unescape(before_metadata.map_or(prompt, |(before, _)| before))
}

/// Whether the messages are those of a compaction: a prompt, and the transcript to summarise.
pub(super) fn asks_for_summary(history: &[Json<'_>]) -> bool {
    let mut said = history.iter().filter(|message| !message.is("role", &SYSTEM_ROLES));
    let asks = |message| texts(message).any(|text| text.ends_with(SUMMARY_WANTED));
    said.next().is_some_and(asks) && said.next().is_none()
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

pub(super) fn pictures(history: &mut [Json<'_>]) -> Pictures {
    let turn_start = history.iter().rposition(|message| sent_at(message).is_some()).unwrap_or(0);
    match history.iter_mut().rposition(|message| visit_pictures(message, &mut |_| {})) {
        Some(last) if last >= turn_start => Pictures::InThisTurn,
        Some(_) => Pictures::Earlier,
        None => Pictures::None,
    }
}

fn drop_machine_reminders(history: &mut Vec<Json<'_>>) {
    let is_dropped =
        |part: &Json<'_>| part.text("text").is_some_and(|text| is_about_machine(&text));
    let mut follows_user = false;
    let mut left = history.len();
    history.retain_mut(|message| {
        left -= 1;
        let is_user = message.is("role", &["user"]);
        let may_go = left > 0 || std::mem::replace(&mut follows_user, is_user);
        follows_user = is_user;
        let Some(parts) = message.items_mut("content").filter(|_| is_user) else { return true };
        if parts.iter().all(is_dropped) {
            // A request can't end with the assistant's message, or have an empty one.
            return !may_go;
        }
        parts.retain(|part| !is_dropped(part));
        true
    });
}

fn is_about_machine(text: &str) -> bool {
    let body = note::in_reminder(text);
    body.is_some_and(|body| MACHINE_REMINDERS.iter().any(|opening| body.starts_with(opening)))
}

/// When Letta tries a turn again after a reply broke off, it stores the user's message again.
fn drop_copies(history: &mut Vec<Json<'_>>) {
    history.dedup_by(|later, earlier| {
        let is_copy = sent_at(later).is_some_and(|time| Some(time) == sent_at(earlier));
        if is_copy {
            // The later one may carry the mark for the provider's cache.
            std::mem::swap(later, earlier);
        }
        is_copy
    });
}

/// Leaves out the pictures of each turn that the next one's note says were refused. If that turn
/// had none, the provider meant an earlier one, and there is no telling which.
fn drop_refused_pictures(history: &mut [Json<'_>]) {
    let mut replace = |picture: &mut Json<'_>| {
        let kind = if picture.is("type", &["input_image"]) { "input_text" } else { "text" };
        *picture =
            Json::New(json!({"type": kind, "text": "(a picture that the provider refused)"}));
    };
    let mut drop_from = |messages: &mut [Json<'_>]| {
        messages
            .iter_mut()
            .fold(false, |found, message| visit_pictures(message, &mut replace) | found)
    };
    let mut turn_start = 0;
    for at in 0..history.len() {
        let (before, rest) = history.split_at_mut(at);
        let Some(input) = rest.first().filter(|message| sent_at(message).is_some()) else {
            continue;
        };
        let (earlier, last_turn) = before.split_at_mut(turn_start);
        if note_in(input, PICTURES_REFUSED).is_some() && !drop_from(last_turn) {
            drop_from(earlier);
        }
        turn_start = at;
    }
}

/// Leaves out each input that the next one's note says was too long. Its own notes stay.
fn drop_refused_inputs(history: &mut [Json<'_>]) {
    let mut is_refused = false;
    for message in history.iter_mut().rev().filter(|message| !message.is("role", &SYSTEM_ROLES)) {
        if is_refused
            && is_sealed(message)
            && let Some(parts) = message.items_mut("content")
        {
            parts.retain(|part| {
                part.text("text").is_some_and(|text| note::in_reminder(&text).is_some())
            });
        }
        is_refused = note_in(message, INPUT_REFUSED).is_some();
    }
}

pub(super) fn is_sealed(message: &Json<'_>) -> bool {
    message.is("role", &["user"]) && message.items("content").iter().any(is_seal)
}

fn is_seal(part: &Json<'_>) -> bool {
    part.text("text").is_some_and(|text| seal::is_seal(&text))
}

/// Visits the pictures in a message or in its tool results, and says whether there were any.
fn visit_pictures<'a>(item: &mut Json<'a>, visit: &mut impl FnMut(&mut Json<'a>)) -> bool {
    if item.is("type", &PICTURE_TYPES) {
        visit(item);
        return true;
    }
    let list = if item.get("output").is_some() { "output" } else { "content" };
    let parts = item.items_mut(list).into_iter().flatten();
    parts.fold(false, |found, part| visit_pictures(part, visit) | found)
}

/// A compaction's transcript without Letta's reminders and the gateway's marks.
///
/// It is one text, with a tool's output and the model's words in it as they are. So a reminder counts
/// only at the start of a user's entry and within it, and lookalike text can hide nothing but itself.
fn plain_transcript(transcript: &str) -> String {
    const USER: &str = "\n[user] ";
    let mut entries = transcript.split(USER);
    let mut plain = entries.next().unwrap_or_default().to_owned();
    for mut entry in entries {
        while let Some((reminder, rest)) = entry.split_once(note::REMINDER_CLOSE)
            && is_about_machine(reminder)
            && !reminder.contains("\n[assistant] ")
            && !reminder.contains("\n[tool] ")
        {
            entry = rest.trim_start();
        }
        plain.extend([USER, entry]);
    }
    mark::without_usage_marks(&plain).replace(&format!(" {GATEWAY_TOOL}("), " refused(")
}

/// The crate's note of the time, which each of its turns begins with.
pub(super) fn sent_at(message: &Json<'_>) -> Option<String> {
    note_in(message, SENT_AT)
}

fn note_in(message: &Json<'_>, opening: &str) -> Option<String> {
    let opens =
        |text: &String| note::in_reminder(text).is_some_and(|body| body.starts_with(opening));
    message.is("role", &["user"]).then(|| texts(message).find(opens))?
}

pub(super) fn texts(message: &Json<'_>) -> impl Iterator<Item = String> {
    let parts = message.items("content").iter().filter_map(|part| part.text("text"));
    message.text("content").into_iter().chain(parts)
}

fn edit_texts(message: &mut Json<'_>, change: impl Fn(&str) -> String) {
    message.edit("content", &change);
    message.items_mut("content").into_iter().flatten().for_each(|part| part.edit("text", &change));
}
