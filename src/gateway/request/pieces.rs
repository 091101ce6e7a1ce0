//! The pieces that a conversation's messages are made of: texts, pictures, arguments and results.
//!
//! A piece is known by a digest of what it holds. It can be replaced with the messages keeping their
//! shape, which is how a trial finds one that a provider refuses, and how that one is then withheld.

use std::collections::HashSet;

use serde_json::json;

use super::{
    json::Json,
    messages::{SYSTEM_ROLES, seal_of},
};
use crate::{
    gateway::{fault::floor_char_boundary, format::Format},
    letta::protocol::{
        note::{self, Purpose},
        result::{self, StoredResult},
        seal::Seal,
    },
    types::{ids::sha256_hex, message::CallStatus},
};

/// Stands for any text in a trial.
pub(super) const FILLER: &str = "Hello.";
const PICTURE_TYPES: [&str; 3] = ["image", "image_url", "input_image"];
pub(super) const CALL_TYPES: [&str; 3] = ["function", "tool_use", "function_call"];
/// Letta's own figure.
const PICTURE_TOKENS: u64 = 1_200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A user's, the model's or a summary's.
    Text,
    Note(Purpose),
    Arguments,
    Result,
    Picture,
}

#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub name: String,
    pub kind: Kind,
    /// Whether it is what the request is for, so that the turn can't go on without it.
    pub is_unread: bool,
    pub bytes: usize,
}

/// Which pieces a request has. The others are fillers.
#[derive(Clone, Debug, Default)]
pub(crate) enum Shown {
    #[default]
    All,
    Only(HashSet<String>),
    /// The first three fifths of each of these texts.
    Starts(HashSet<String>),
    /// The last three fifths.
    Ends(HashSet<String>),
}

/// A piece where it is.
pub(super) struct Place<'a, 'b> {
    holder: &'b mut Json<'a>,
    field: &'static str,
    pub kind: Kind,
}

impl Place<'_, '_> {
    pub(super) fn text(&self) -> String {
        self.holder.text(self.field).unwrap_or_default()
    }

    fn is_unread(&self, in_unread_message: bool) -> bool {
        in_unread_message && !matches!(self.kind, Kind::Note(Purpose::Past | Purpose::Aside))
    }

    fn replace(&mut self, format: Format, text: &str) {
        match (self.kind, self.field) {
            (Kind::Picture, _) => *self.holder = text_part(format, text),
            (Kind::Arguments, "input") => self.holder.set("input", json!({})),
            (Kind::Arguments, field) => self.holder.set(field, "{}"),
            (_, field) => self.holder.set(field, text),
        }
    }
}

/// Visits the pieces of a message, unless it is a system prompt.
pub(super) fn visit<'a>(message: &mut Json<'a>, each: &mut impl FnMut(Place<'a, '_>)) {
    if !message.is("role", &SYSTEM_ROLES) {
        let is_users = message.is("role", &["user"]);
        visit_item(message, Kind::Text, is_users, each);
    }
}

fn visit_item<'a>(
    item: &mut Json<'a>,
    outer: Kind,
    is_users: bool,
    each: &mut impl FnMut(Place<'a, '_>),
) {
    if item.is("type", &PICTURE_TYPES) {
        let field = if item.get("source").is_some() { "source" } else { "image_url" };
        return each(Place { holder: item, field, kind: Kind::Picture });
    }
    if item.is("type", &CALL_TYPES) {
        let holder = item.inner_or_self("function");
        let field = if holder.get("input").is_some() { "input" } else { "arguments" };
        return each(Place { holder, field, kind: Kind::Arguments });
    }
    if item.is("type", &["reasoning"]) {
        return;
    }
    let kind = if is_result(item) { Kind::Result } else { outer };
    for field in ["text", "reasoning", "reasoning_content", "content", "output", "tool_calls"] {
        if let Some(items) = item.items_mut(field) {
            items.iter_mut().for_each(|inner| visit_item(inner, kind, is_users, each));
        } else if let Some(text) = item.text(field) {
            let note = note::in_reminder(&text).filter(|_| is_users && kind == Kind::Text);
            if note.is_none() || Seal::read(&text).is_none() {
                let kind = note.and_then(note::purpose).map_or(kind, Kind::Note);
                each(Place { holder: item, field, kind });
            }
        }
    }
}

pub(super) fn is_result(item: &Json<'_>) -> bool {
    item.is("role", &["tool"]) || item.is("type", &["tool_result", "function_call_output"])
}

pub(super) fn list(history: &mut [Json<'_>], unread: usize) -> Vec<Piece> {
    let (mut pieces, mut input) = (Vec::new(), (String::new(), 0));
    for (at, message) in history.iter_mut().enumerate() {
        if let Some(seal) = seal_of(message) {
            input = (seal.digest, pieces.len());
        }
        visit(message, &mut |place| {
            let (kind, is_unread) = (place.kind, place.is_unread(at >= unread));
            let value = place.holder.get(place.field);
            let (mut name, bytes) = value.map(|it| (name_of(it), it.bytes())).unwrap_or_default();
            // A picture may be refused for how many there are, and so says nothing of its copies.
            if kind == Kind::Picture {
                name = name_of(&Json::New(json!([name, input.0, pieces.len() - input.1])));
            }
            pieces.push(Piece { name, kind, is_unread, bytes });
        });
    }
    pieces
}

/// Tells the model that a piece is missing, in place of each that the provider refuses.
pub(super) fn withhold(
    history: &mut [Json<'_>],
    format: Format,
    unread: usize,
    refused: &HashSet<String>,
) {
    if refused.is_empty() {
        return;
    }
    let pieces = list(history, unread);
    let is_last = |it: &Piece| !it.is_unread && refused.contains(&up_to(&it.name));
    let pictures_end = pieces.iter().rposition(is_last).map_or(0, |last| last + 1);
    let mut pieces = pieces.iter().enumerate();
    for message in history {
        let calls = seal_of(message).map(|seal| seal.calls).unwrap_or_default();
        visit(message, &mut |mut place| {
            let is_refused = |(at, piece): (usize, &Piece)| {
                let is_early_picture = piece.kind == Kind::Picture && at < pictures_end;
                !piece.is_unread && (is_early_picture || refused.contains(&piece.name))
            };
            if pieces.next().is_some_and(is_refused) {
                let stand_in = stand_in(&place, &calls);
                place.replace(format, &stand_in);
            }
        });
    }
}

/// It never hides that a call ran, or how it ended.
fn stand_in(place: &Place<'_, '_>, calls: &str) -> String {
    const REFUSED: &str = "is left out, since the provider refuses it";
    match place.kind {
        Kind::Picture => format!("(A picture {REFUSED}.)"),
        Kind::Result => match result::read(&place.text(), false) {
            StoredResult { status, placeholder: None, .. } if status != CallStatus::Succeeded => {
                result::write(status, &format!("The rest {REFUSED}."), false)
            }
            _ => format!("(The call ran. Its result {REFUSED}.)"),
        },
        Kind::Note(_) => {
            format!("<system-reminder>A note {REFUSED}. {}</system-reminder>", of_calls(calls))
        }
        Kind::Text | Kind::Arguments => format!("(A text {REFUSED}.)"),
    }
}

/// Tells of the calls that a seal lists.
pub(super) fn of_calls(calls: &str) -> String {
    match calls {
        "" => String::new(),
        _ => format!(
            "What became of the calls that were told of: {calls}. Don't repeat one that ran."
        ),
    }
}

pub(super) fn show(history: &mut [Json<'_>], format: Format, shown: &Shown) {
    if matches!(shown, Shown::All) {
        return;
    }
    let mut names = list(history, 0).into_iter().map(|piece| piece.name);
    for message in history {
        visit(message, &mut |mut place| {
            if let Some(text) =
                shown.replacement(&names.next().unwrap_or_default(), || place.text())
            {
                place.replace(format, if text.trim().is_empty() { FILLER } else { &text });
            }
        });
    }
}

impl Shown {
    /// What takes the place of a piece, unless it stays as it is.
    pub(super) fn replacement(&self, name: &str, text: impl FnOnce() -> String) -> Option<String> {
        let cut = |text: &str, fifths| floor_char_boundary(text, text.len() * fifths / 5);
        match self {
            Self::All => None,
            Self::Only(names) if names.contains(name) => None,
            Self::Starts(names) if names.contains(name) => {
                let mut text = text();
                text.truncate(cut(&text, 3));
                Some(text)
            }
            Self::Ends(names) if names.contains(name) => {
                let mut text = text();
                Some(text.split_off(cut(&text, 2)))
            }
            _ => Some(FILLER.to_owned()),
        }
    }
}

pub(super) fn name_of(value: &Json<'_>) -> String {
    let mut name = sha256_hex(serde_json::to_vec(value).unwrap_or_default());
    name.truncate(16);
    name
}

pub(super) fn name_of_text(text: &str) -> String {
    name_of(&Json::New(text.into()))
}

/// Names a picture, or a message's signatures, with all of that kind before it.
pub(crate) fn up_to(name: &str) -> String {
    format!("..{name}")
}

pub(super) fn pictures_in(item: &Json<'_>) -> usize {
    let inner = ["content", "output"].into_iter().flat_map(|list| item.items(list));
    usize::from(item.is("type", &PICTURE_TYPES)) + inner.map(pictures_in).sum::<usize>()
}

/// An estimate, at four bytes a token.
pub(super) fn tokens(json: &Json<'_>) -> u64 {
    fn bytes(json: &Json<'_>) -> usize {
        match json {
            Json::Object(_) if json.is("type", &PICTURE_TYPES) => PICTURE_TOKENS as usize * 4,
            Json::Object(fields) => {
                fields.iter().map(|(name, it)| name.len() + 4 + bytes(it)).sum()
            }
            Json::Array(items) => items.iter().map(bytes).sum(),
            _ => json.bytes(),
        }
    }
    bytes(json) as u64 / 4
}

/// A part of a user's message.
pub(super) fn text_part<'a>(format: Format, text: &str) -> Json<'a> {
    let kind = if format == Format::Responses { "input_text" } else { "text" };
    Json::of(json!({"type": kind, "text": text}))
}

pub(super) fn said<'a>(role: &str, text: &str) -> Json<'a> {
    Json::of(json!({"role": role, "content": text}))
}
