//! Turns Letta's records into the messages that the live turns showed.

use std::time::SystemTime;

use serde_json::Value;

use super::user_text;
use crate::{
    letta::protocol::{
        mark, note,
        record::{Body, Call, CallResult, Content, Record, StoredImage, UserBody},
    },
    types::{
        message::{CallStatus, ImageRef, Message, Part, Role, ToolCall},
        sanitize::sanitize,
    },
    util::image::Image,
};

pub(super) const IMAGE_BUDGET: usize = 48 * 1024 * 1024;
/// What Letta stores in place of the result of a call that was cut off, whatever its effect.
const CUT_OFF: [&str; 2] = ["Interrupted by user", "Turn did not complete"];
const CLOSED_AS_STALE: &str = "The agent harness automatically closed this stale pending tool call";

/// The messages to show for `records`, both oldest first. For display only.
///
/// Each turn gives one message from the user, with text and images, and one from the assistant,
/// with text and the application's tool calls that have a result. All text is
/// [sanitised](crate::sanitize). Reasoning, memory calls, summaries, hidden notes and the copies
/// that Letta stores when it retries a turn of this crate's are left out.
///
/// The newest 48 MiB of images come with their data. Older ones have none, and one that fails the
/// checks of [`Image`] has an empty hash too. Decoding them takes time: on an async runtime,
/// project a long history in a blocking task.
pub fn project(records: &[Record]) -> Vec<Message> {
    project_within(records, IMAGE_BUDGET)
}

/// Like [`project`], with data for this many bytes of the newest images.
pub fn project_within(records: &[Record], max_image_bytes: usize) -> Vec<Message> {
    project_last(records, usize::MAX, max_image_bytes)
}

pub(super) fn project_last(
    records: &[Record],
    count: usize,
    max_image_bytes: usize,
) -> Vec<Message> {
    let Projector { mut messages, mut images, .. } = Projector::run(records);
    let mut messages = messages.split_off(messages.len().saturating_sub(count));
    let mut used = 0;
    for part in messages.iter_mut().flat_map(|message| &mut message.parts).rev() {
        if let Part::Image { image: shown } = part
            && let Some(image) = images.pop().and_then(recheck)
        {
            *shown = image.reference();
            used += shown.size;
            shown.data = (used <= max_image_bytes as u64).then(|| image.to_base64());
        }
    }
    messages
}

/// The projection with a placeholder for every image, which decodes nothing.
pub(super) fn project_text(records: &[Record]) -> Vec<Message> {
    Projector::run(records).messages
}

/// How many of the last messages stay the same whatever records come before these.
///
/// The first message from a user may be a [copy](is_copy) of one that has yet to be read. A turn
/// surely begins only at a message that differs from the one of its kind before it.
pub(super) fn whole_messages(records: &[Record]) -> usize {
    let (mut crates_id, mut others_content) = (None, None);
    let first = records.iter().position(|record| match &record.body {
        Body::User(user) if user.sent_by_crate() => {
            others_content = None;
            crates_id.replace(&user.otid).is_some_and(|earlier| *earlier != user.otid)
        }
        Body::User(user) if shows(user) => {
            others_content.replace(&user.content).is_some_and(|earlier| *earlier != user.content)
        }
        _ => false,
    });
    first.and_then(|first| records.get(first..)).map_or(0, |turns| project_text(turns).len())
}

fn shows(user: &UserBody) -> bool {
    user.content.iter().any(|content| Projector::default().part(content, user).is_some())
}

fn has_tool_images(user: &UserBody) -> bool {
    let mark = Content::Text(note::reminder(note::TOOL_IMAGES));
    user.sent_by_crate() && user.content.contains(&mark)
}

fn recheck(stored: &StoredImage) -> Option<Image> {
    Image::from_base64(&stored.base64).ok()?.check_type(&stored.media_type).ok()
}

#[derive(Default)]
struct Projector<'a> {
    messages: Vec<Message>,
    /// The sources of the image parts of `messages`, in order.
    images: Vec<&'a StoredImage>,
    /// The message that began the current turn, and the reply so far.
    request: Option<&'a UserBody>,
    reply: Vec<(&'a Record, Piece<'a>)>,
}

enum Piece<'a> {
    Text(&'a str),
    Call(&'a Call, Option<&'a CallResult>),
}

impl<'a> Projector<'a> {
    fn run(records: &'a [Record]) -> Self {
        let mut projector = Self::default();
        for record in records {
            match &record.body {
                Body::User(user) => projector.user(user, record.time()),
                Body::Assistant(text) => projector.reply.push((record, Piece::Text(text))),
                Body::Calls(calls) => {
                    projector
                        .reply
                        .extend(calls.iter().map(|call| (record, Piece::Call(call, None))));
                }
                Body::Results(results) => {
                    results.iter().for_each(|result| projector.result(result))
                }
                Body::Reasoning(_) | Body::Summary(_) | Body::Other => {}
            }
        }
        projector.end_turn();
        projector
    }

    fn user(&mut self, user: &'a UserBody, time: Option<SystemTime>) {
        let answered = |(_, piece): &(_, Piece)| matches!(piece, Piece::Call(_, Some(_)));
        let settled = self.reply.iter().rposition(answered).map_or(0, |last| last + 1);
        if self.request.is_some_and(|request| is_copy(user, request, settled > 0)) {
            self.reply.truncate(settled);
            return;
        }
        let parts: Vec<_> = user.content.iter().filter_map(|part| self.part(part, user)).collect();
        // Letta's own notes can arrive in the middle of a turn.
        if parts.is_empty() && !user.sent_by_crate() {
            return;
        }
        self.end_turn();
        self.request = Some(user);
        if !parts.is_empty() {
            self.messages.push(Message { role: Role::User, parts, time });
        }
    }

    fn part(&mut self, content: &'a Content, user: &UserBody) -> Option<Part> {
        match content {
            Content::Text(text) => user_text::visible(text, user.sent_by_crate()).map(Part::text),
            Content::Image(_) if has_tool_images(user) => None,
            Content::Image(stored) => {
                self.images.push(stored);
                let media_type = sanitize(&stored.media_type);
                let image = ImageRef { media_type, sha256: String::new(), size: 0, data: None };
                Some(Part::Image { image })
            }
        }
    }

    /// Providers reuse ids, so a result belongs to the latest open call with its id.
    fn result(&mut self, result: &'a CallResult) {
        for (_, piece) in self.reply.iter_mut().rev() {
            if let Piece::Call(call, open @ None) = piece
                && call.id == result.call_id
            {
                *open = Some(result);
                return;
            }
        }
    }

    fn end_turn(&mut self) {
        let time = self.reply.first().and_then(|(record, _)| record.time());
        let mut parts = Vec::new();
        let mut last_step = None;
        for (record, piece) in self.reply.drain(..) {
            match piece {
                Piece::Text(text) => {
                    // The records of one model step have ids that differ only after a colon.
                    let step = record.id().split(':').next();
                    if push_text(&mut parts, &sanitize(text), step == last_step) {
                        last_step = step;
                    }
                }
                Piece::Call(call, result) => {
                    last_step = None;
                    if let Some(result) = result.filter(|_| !note::is_hidden_tool(&call.name)) {
                        parts.push(Part::ToolCall { call: finished_call(call, result) });
                    }
                }
            }
        }
        if !parts.is_empty() {
            self.messages.push(Message { role: Role::Assistant, parts, time });
        }
    }
}

/// Letta retries a first model step by storing the message again under a random id. Only the
/// crate's ids tell that from a person who says the same twice, so other clients' repeats stay.
fn is_copy(user: &UserBody, request: &UserBody, tools_ran: bool) -> bool {
    let retried = !user.sent_by_crate() && !tools_ran && user.content == request.content;
    request.sent_by_crate() && (retried || user.otid == request.otid)
}

/// Says whether the text showed.
fn push_text(parts: &mut Vec<Part>, new: &str, same_step: bool) -> bool {
    match (parts.last_mut(), new.trim_start()) {
        (Some(Part::Text { text }), _) if same_step => text.push_str(new),
        (_, "") => return false,
        (Some(Part::Text { text }), new) => text.extend([note::STEP_SEPARATOR, new]),
        (_, new) => parts.push(Part::text(new)),
    }
    true
}

fn finished_call(call: &Call, result: &CallResult) -> ToolCall {
    let (status, output) = note::unmark_output(&result.output).unwrap_or_else(|| {
        let status = match result.output.trim() {
            text if CUT_OFF.contains(&text) || text.starts_with(CLOSED_AS_STALE) => {
                CallStatus::Unknown
            }
            _ if result.is_error => CallStatus::Failed,
            _ => CallStatus::Succeeded,
        };
        (status, &result.output)
    });
    let call = ToolCall::new(
        sanitize(&mark::provider_id(&call.id)),
        sanitize(&call.name),
        sanitize_json(&call.arguments),
    );
    ToolCall { status, output: Some(sanitize(output)), ..call }
}

// serde_json's parser bounds the depth.
fn sanitize_json(value: &Value) -> Value {
    match value {
        Value::String(text) => sanitize(text).into(),
        Value::Array(items) => items.iter().map(sanitize_json).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(name, value)| (sanitize(name), sanitize_json(value))).collect()
        }
        other => other.clone(),
    }
}
