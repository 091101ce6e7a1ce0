//! Keeps Letta from answering a summary of a long input in place of the input.
//!
//! Letta compacts after a provider's overflow, and before a request on its own estimate. Either way
//! it may summarise the input that the model has yet to see. The gateway then puts that input back,
//! so that it is the provider who says whether it fits.

use axum::body::Bytes;
use serde_json::json;

use super::{
    Repaired,
    json::Json,
    messages::{SUMMARY_WANTED, SYSTEM_ROLES, is_sealed, sent_at, texts},
    open, settings, write,
};
use crate::{
    gateway::format::Format,
    letta::protocol::{
        note,
        seal::{self, Sealed},
    },
};

/// From the prompt of a compaction that keeps the newest messages.
const KEEPS_NEWEST: &str = "are being evicted from the BEGINNING";

/// What a request has of its turn's input, if that is long and not answered yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LongInput {
    None,
    AfterHistory,
    /// With at most a summary before it, so that no compaction could make room.
    Alone,
    /// There is only a summary, which may have taken its place.
    Summarised,
}

pub(super) fn list_name(format: Format) -> &'static str {
    if format == Format::Responses { "input" } else { "messages" }
}

pub(super) fn find(history: &[Json<'_>]) -> LongInput {
    let said = || history.iter().filter(|message| !message.is("role", &SYSTEM_ROLES));
    let mut unanswered = said().rev().take_while(|message| message.is("role", &["user"]));
    let is_alone = said().nth(1).is_none();
    match unanswered.find(|message| sent_at(message).is_some()) {
        Some(input) if !is_sealed(input) => LongInput::None,
        Some(_) if is_alone => LongInput::Alone,
        Some(_) => LongInput::AfterHistory,
        None if is_alone => LongInput::Summarised,
        None => LongInput::None,
    }
}

/// The last sealed input of a request for a summary that is to replace all messages.
pub(super) fn in_transcript(request: &Json<'_>, history: &[Json<'_>]) -> Option<Sealed> {
    let system = history.iter().filter(|message| message.is("role", &SYSTEM_ROLES));
    let blocks = request.items("system").iter().filter_map(|block| block.text("text"));
    if system.flat_map(texts).chain(blocks).any(|prompt| prompt.contains(KEEPS_NEWEST)) {
        return None;
    }
    history
        .iter()
        .flat_map(texts)
        .find_map(|text| seal::last_in(text.strip_suffix(SUMMARY_WANTED)?))
}

/// The note of when a turn was sent, out of an input or a part of one. No other turn has the same.
pub(super) fn turn_of(input: &str) -> Option<String> {
    input.get(input.find(note::SENT_AT)?..)?.lines().next().map(|line| line.trim().to_owned())
}

/// The request with no history before its input.
pub(crate) fn without_history(format: Format, body: &[u8]) -> Option<Bytes> {
    let mut request = open(format, body)?;
    let history = request.items_mut(list_name(format))?;
    let prompt = history.iter().take_while(|message| message.is("role", &SYSTEM_ROLES)).count();
    let input = history.iter().rposition(|message| sent_at(message).is_some())?;
    history.drain(prompt.min(input)..input);
    write(format, request)
}

impl Repaired {
    /// Puts the input back after the summary that took its place.
    pub(crate) fn restore_input(&mut self, format: Format, input: &str) -> Option<()> {
        let kind = if format == Format::Responses { "input_text" } else { "text" };
        let (mut parts, mut said) = (Vec::new(), input);
        while note::in_reminder(said).is_some()
            && let Some(reminder) = said.split_inclusive(note::REMINDER_CLOSE).next()
        {
            parts.push(json!({"type": kind, "text": reminder}));
            said = said.get(reminder.len()..)?.trim_start();
        }
        parts.push(json!({"type": kind, "text": said}));

        let mut request = open(format, &self.body)?;
        let message = Json::New(json!({"role": "user", "content": parts}));
        request.items_mut(list_name(format))?.push(message);
        if format == Format::Chat {
            self.expected.output_limit = settings::make_room(
                &mut request,
                self.body.len(),
                input.len(),
                self.context_window,
            );
        }
        self.body = write(format, request)?;
        self.turn = turn_of(input);
        (self.long_input, self.expected.must_answer) = (LongInput::Alone, true);
        Some(())
    }
}
