//! Turns Letta's records into the messages that the live turns showed.

use std::time::SystemTime;

use serde_json::Value;

use super::user_text;
use crate::{
    letta::protocol::{
        account, mark, note,
        record::{Body, Call, CallResult, Content, Record, StoredImage, UserBody},
        result::{self, Placeholder, StoredResult},
    },
    types::{
        message::{CallStatus, ImageRef, Message, Part, Role, ToolCall},
        sanitize::sanitize,
    },
    util::image::Image,
};

pub(super) const IMAGE_BUDGET: usize = 48 * 1024 * 1024;

/// The messages to show for `records`, both oldest first. For display only.
///
/// Each turn gives one message from the user, with text and images, and one from the assistant,
/// with text and the application's tool calls that have a result. All text is
/// [sanitised](crate::sanitize). Reasoning, memory calls, summaries, hidden notes and the copies
/// that Letta stores when it retries a turn of this crate's are left out. A parked call shows what
/// became of it, if its follow-up turn is among the records.
///
/// The newest 48 MiB of images come with their data. Older ones have none, and one that fails the
/// checks of [`Image`] has an empty hash too. Decoding them takes time: on an async runtime,
/// project a long history in a blocking task.
///
/// Text that a user typed stays text, even if it looks like one of Letta's reminder tags. The
/// model gets such a tag escaped.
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
pub(crate) fn project_text(records: &[Record]) -> Vec<Message> {
    Projector::run(records).messages
}

/// How many of the last messages stay the same whatever records come before these.
///
/// The first message from a user may be a [copy](is_copy) of one that has yet to be read. A turn
/// surely begins only at a message that differs from the one of its kind before it.
pub(super) fn whole_messages(records: &[Record]) -> usize {
    let (mut crates_id, mut others_content) = (None, None);
    let first = records.iter().position(|record| match &record.body {
        Body::User(user) if user.is_resumption() => false,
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
    /// Whether `messages` has a parked call.
    has_pending: bool,
}

enum Piece<'a> {
    Text(&'a str),
    Call(Box<Asked<'a>>),
}

struct Asked<'a> {
    call: &'a Call,
    result: Option<&'a CallResult>,
    /// What became of it, by the note with which its turn resumed.
    account: Option<ToolCall>,
    /// Whether the model may still ask for it again, which makes no second call.
    may_repeat: bool,
}

impl<'a> Piece<'a> {
    fn asked(&mut self) -> Option<&mut Asked<'a>> {
        match self {
            Self::Call(asked) => Some(asked),
            Self::Text(_) => None,
        }
    }
}

impl Asked<'_> {
    fn stored_result(&self) -> Option<StoredResult<'_>> {
        let CallResult { output, is_error, .. } = self.result?;
        Some(match note::BUILTIN_TOOLS.contains(&self.call.name.as_str()) {
            true => result::read_builtin(output, *is_error),
            false => result::read(output, *is_error),
        })
    }

    fn shown(&self) -> Option<ToolCall> {
        let result = self.stored_result();
        let call = match result.filter(|it| self.account.is_none() || it.placeholder.is_none()) {
            Some(StoredResult { status, output, changed_arguments, .. }) => {
                let Call { id, name, arguments } = self.call.clone();
                let arguments = changed_arguments.unwrap_or(arguments);
                let call = ToolCall::new(mark::provider_id(&id), name, arguments);
                ToolCall { status, output: Some(output.to_owned()), ..call }
            }
            None => self.account.clone()?,
        };
        Some(sanitize_call(call)).filter(|call| !note::is_hidden_tool(&call.name))
    }
}

impl<'a> Projector<'a> {
    fn run(records: &'a [Record]) -> Self {
        let mut projector = Self::default();
        for record in records {
            match &record.body {
                Body::User(user) => projector.user(user, record.time()),
                Body::Assistant(text) => projector.reply.push((record, Piece::Text(text))),
                Body::Calls(calls) => calls.iter().for_each(|call| projector.call(record, call)),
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
        if user.is_resumption() {
            self.resume(user);
            self.request = Some(user);
            return;
        }
        let answered = |(_, piece): &(_, Piece)| matches!(piece, Piece::Call(asked) if asked.result.is_some() || asked.account.is_some());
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
        for (call, reference) in user.own_texts().into_iter().filter_map(account::read_decision) {
            self.decide(&sanitize_call(call), reference);
        }
        if !parts.is_empty() {
            self.messages.push(Message { role: Role::User, parts, time });
        }
    }

    /// Takes back what the turn took back, and lets the note's accounts stand for Letta's.
    fn resume(&mut self, user: &UserBody) {
        for told in user.own_texts().into_iter().filter_map(account::read_call) {
            let mut calls = self.reply.iter_mut().rev().filter_map(|(_, piece)| piece.asked());
            let is_it = |asked: &&mut Asked| {
                mark::provider_id(&asked.call.id) == told.id
                    || asked.account.as_ref().is_some_and(|earlier| earlier.id == told.id)
            };
            if let Some(asked) = calls.find(is_it) {
                asked.may_repeat =
                    told.status != CallStatus::Unknown && !note::is_to_be_made_again(&told);
                asked.account = Some(told);
            }
        }
        self.reply.retain_mut(|(_, piece)| {
            piece.asked().is_none_or(|asked| {
                let has_ended = |it: StoredResult| it.placeholder != Some(Placeholder::CutOff);
                asked.account.is_some() || asked.stored_result().is_some_and(has_ended)
            })
        });
        let whole = self.reply.iter_mut().rposition(|(_, piece)| piece.asked().is_some());
        self.reply.truncate(whole.map_or(0, |last| last + 1));
    }

    /// Shows what became of a parked call, wherever the model asked for it.
    fn decide(&mut self, decided: &ToolCall, reference: Option<&str>) {
        if !self.has_pending {
            return;
        }
        self.has_pending = false;
        for part in self.messages.iter_mut().flat_map(|message| &mut message.parts) {
            let Part::ToolCall { call } = part else { continue };
            if call.status != CallStatus::Pending {
                continue;
            }
            let output = call.output.as_deref().unwrap_or_default();
            if reference.is_some_and(|reference| output.contains(reference))
                || call.fingerprint() == decided.fingerprint()
            {
                *call = ToolCall { id: std::mem::take(&mut call.id), ..decided.clone() };
            }
            self.has_pending |= call.status == CallStatus::Pending;
        }
    }

    fn call(&mut self, record: &'a Record, call: &'a Call) {
        let is_repeat = |asked: &&mut Asked| {
            let told = asked.account.iter().map(|told| &told.arguments);
            asked.may_repeat
                && asked.call.name == call.name
                && told.chain([&asked.call.arguments]).any(|earlier| *earlier == call.arguments)
        };
        match self.reply.iter_mut().filter_map(|(_, piece)| piece.asked()).find(is_repeat) {
            Some(asked) => (asked.call, asked.result, asked.may_repeat) = (call, None, false),
            None => {
                let asked = Asked { call, result: None, account: None, may_repeat: false };
                self.reply.push((record, Piece::Call(Box::new(asked))));
            }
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
        let mut calls = self.reply.iter_mut().rev().filter_map(|(_, piece)| piece.asked());
        if let Some(asked) =
            calls.find(|asked| asked.result.is_none() && asked.call.id == result.call_id)
        {
            asked.result = Some(result);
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
                Piece::Call(asked) => {
                    last_step = None;
                    if let Some(call) = asked.shown() {
                        self.has_pending |= call.status == CallStatus::Pending;
                        parts.push(Part::ToolCall { call });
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

fn sanitize_call(call: ToolCall) -> ToolCall {
    ToolCall {
        id: sanitize(&call.id),
        name: sanitize(&call.name),
        arguments: sanitize_json(&call.arguments),
        output: call.output.as_deref().map(sanitize),
        ..call
    }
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
