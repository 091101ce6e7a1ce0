//! Sees to it that the model gets what it has yet to read.
//!
//! Letta compacts after a provider's overflow, and before a request on its own estimate. Either way
//! it may summarise the very input or results that the request is for. It also takes out pictures:
//! for a model that it takes to be blind, and when a request keeps failing. The gateway puts back
//! what it has. It never passes on a request that lacks the rest.

use serde_json::json;

use super::{
    json::Json,
    messages::{SYSTEM_ROLES, is_models, seal_of, texts},
    pieces::{self, Kind},
};
use crate::{
    gateway::{
        format::Format,
        memory::{Pictures, Ticket},
    },
    letta::protocol::{detour::picture_holder, mark::SummaryMark, note},
};

// What Letta puts in a picture's place.
const FROM_INPUT: &str = "(image omitted: model does not support images)";
const FROM_RESULT: &str = "(tool image omitted: model does not support images)";
const FROM_RETRY: &str = "[Image omitted from this provider retry";

/// Something that the model has yet to read, and that a request lacks.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Loss {
    /// Letta has summarised or dropped it, and only the host can bring it again.
    Dropped,
    /// Letta takes the model to be blind. A host may be handing over this holder's pictures.
    Picture { awaited: Option<String> },
}

/// Where the messages begin that the request is for: the turn's input, or the last calls' results.
pub(super) fn start(history: &[Json<'_>]) -> usize {
    let after_reply = history.iter().rposition(is_models).map_or(0, |last| last + 1);
    let seals = || {
        history.iter().enumerate().skip(after_reply).filter_map(|(at, it)| Some((at, seal_of(it)?)))
    };
    let Some((_, last)) = seals().next_back() else { return after_reply };
    seals().find(|(_, seal)| seal.turn == last.turn).map_or(after_reply, |(at, _)| at)
}

/// Where the calls begin that the unread messages answer. If those are an input, where it does.
pub(super) fn step_start(history: &[Json<'_>], unread: usize) -> usize {
    let (read, unread_messages) = history.split_at(unread.min(history.len()));
    match unread_messages.first().and_then(seal_of) {
        Some(_) => read.len(),
        None => read.iter().rposition(|message| !is_models(message)).map_or(0, |last| last + 1),
    }
}

/// If nothing but a summary is left, puts back the input that it took the place of. Returns an
/// estimate of the tokens that were added.
pub(super) fn restore_input(
    history: &mut Vec<Json<'_>>,
    format: Format,
    ticket: &Ticket,
) -> Result<u64, Loss> {
    let mut said = history.iter().filter(|message| !message.is("role", &SYSTEM_ROLES));
    let only = said.next().filter(|only| said.next().is_none() && seal_of(only).is_none());
    let Some(mark) = only.and_then(|only| texts(only).find_map(|text| SummaryMark::within(&text)))
    else {
        return Ok(0);
    };
    let input = mark.last_input.and_then(|turn| ticket.input(&turn)).ok_or(Loss::Dropped)?;

    let (mut parts, mut rest) = (Vec::new(), input.expose());
    while note::in_reminder(rest).is_some()
        && let Some(reminder) = rest.split_inclusive(note::REMINDER_CLOSE).next()
    {
        parts.push(pieces::text_part(format, reminder));
        rest = rest.get(reminder.len()..).unwrap_or_default().trim_start();
    }
    parts.extend((!rest.is_empty()).then(|| pieces::text_part(format, rest)));
    let mut message = pieces::said("user", "");
    message.put("content", Json::Array(parts));
    let tokens = pieces::tokens(&message);
    history.push(message);
    Ok(tokens)
}

/// Puts the pictures that hosts have handed over in their places in a chat. Returns the holder of the
/// last that is missing.
pub(super) fn restore_pictures(
    history: &mut Vec<Json<'_>>,
    ticket: &str,
    store: &Pictures,
) -> Option<String> {
    let picture = |url: &String| Json::of(json!({"type": "image_url", "image_url": {"url": url}}));
    let (mut ticket, mut missing, mut of_results) = (ticket.to_owned(), None, Vec::new());
    let mut find =
        |holder: String| store.get(&holder).or_else(|| missing.replace(holder).and(None));
    let mut messages = std::mem::take(history).into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let is_gap = |part: &Json<'_>| part.is("text", &[FROM_INPUT]);
        if let Some(seal) = seal_of(&message) {
            if let Some(parts) = message.items_mut("content").filter(|it| it.iter().any(is_gap))
                && let Some(runs) = find(picture_holder(&seal.ticket, &seal.digest))
            {
                let mut runs = runs.iter();
                for part in std::mem::take(parts) {
                    match is_gap(&part).then(|| runs.next()).flatten() {
                        Some(run) => parts.extend(run.iter().map(picture)),
                        None => parts.push(part),
                    }
                }
            }
            ticket = seal.ticket;
        } else if let Some(id) = message.text("tool_call_id")
            && let Some(text) = message.text("content")
            && let Some(text) = text.strip_suffix(FROM_RESULT)
            && let Some(runs) = find(picture_holder(&ticket, &id))
        {
            message.set("content", format!("{text}(See the pictures below.)"));
            of_results.extend(runs.iter().flatten().map(picture));
        }
        history.push(message);
        // In a chat, only a user's message can hold pictures.
        if !of_results.is_empty() && !messages.peek().is_some_and(pieces::is_result) {
            let opening = pieces::text_part(Format::Chat, "The results above have these pictures:");
            let mut message = pieces::said("user", "");
            message.put(
                "content",
                Json::Array([opening].into_iter().chain(of_results.drain(..)).collect()),
            );
            history.push(message);
        }
    }
    missing
}

/// Whether Letta has taken a picture out of the unread messages.
pub(super) fn lost_picture(
    history: &mut [Json<'_>],
    unread: usize,
    awaited: Option<String>,
) -> Option<Loss> {
    let mut loss = None;
    for message in history.iter_mut().skip(unread) {
        pieces::visit(message, &mut |place| {
            let text = place.text();
            let last_line = text.lines().next_back().unwrap_or_default();
            if text == FROM_INPUT || place.kind == Kind::Result && last_line == FROM_RESULT {
                loss = Some(Loss::Picture { awaited: awaited.clone() });
            } else if last_line.starts_with(FROM_RETRY) {
                loss = Some(Loss::Dropped);
            }
        });
    }
    loss
}
