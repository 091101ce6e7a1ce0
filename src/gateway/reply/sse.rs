//! Splits a stream into server-sent events, each with the bytes that it came as.

use std::{borrow::Cow, num::NonZeroUsize};

use axum::body::Bytes;
use serde_json::Value;
use sse_core::{SseDecoder, SseEvent};

use super::{calls::escape_controls, gemini};
use crate::{
    gateway::{fault::Fault, format::Format},
    letta::protocol::replace_lone_surrogates,
};

const MAX_EVENT_BYTES: usize = 16 << 20;
/// The data of the event that closes a chat stream.
pub(super) const DONE: &str = "[DONE]";

pub(super) struct Event {
    pub name: Cow<'static, str>,
    /// `null` if it is blank, and a string for [`DONE`].
    pub data: Value,
    /// With any comments that came before it.
    pub bytes: Vec<u8>,
}

pub(super) struct Decoder {
    parser: SseDecoder,
    bytes: Vec<u8>,
    /// Whether the last event was passed on with a line feed that had yet to come.
    owes_line_feed: bool,
    /// The escape of a character's first half, which ended a string in an earlier event.
    half: Option<String>,
    /// Its events hold arguments as JSON, which may be too deep to parse.
    is_gemini: bool,
}

impl Decoder {
    pub(super) fn new(format: Format) -> Self {
        let limit = NonZeroUsize::new(MAX_EVENT_BYTES).unwrap_or(NonZeroUsize::MAX);
        let parser = SseDecoder::with_limit(limit);
        let is_gemini = format == Format::Gemini;
        Self { parser, bytes: Vec::new(), owes_line_feed: false, half: None, is_gemini }
    }

    /// Takes bytes from `chunk` up to the end of the next event. `None` once they are used up.
    pub(super) fn next(&mut self, chunk: &mut Bytes) -> Result<Option<Event>, Fault> {
        let too_large = || Fault::too_large("an event of the reply", MAX_EVENT_BYTES);
        while !chunk.is_empty() {
            let before = chunk.clone();
            let parsed = self.parser.next(chunk).transpose().map_err(|_| too_large())?;
            let mut taken = before.get(..before.len() - chunk.len()).unwrap_or_default();
            if std::mem::take(&mut self.owes_line_feed) {
                taken = taken.strip_prefix(b"\n").unwrap_or(taken);
            }
            self.bytes.extend_from_slice(taken);
            if self.bytes.len() > MAX_EVENT_BYTES {
                return Err(too_large());
            }
            if let Some(SseEvent::Message(message)) = parsed {
                return self.event(message.event, &message.data).map(Some);
            }
        }
        Ok(None)
    }

    /// An error that came as plain JSON after the last event, as Gemini's do in a stream.
    pub(super) fn bare_error(&self) -> Option<String> {
        let rest: Value = serde_json::from_slice(&self.bytes).ok()?;
        rest.get("error").map(|_| rest.to_string())
    }

    fn event(&mut self, name: Cow<'static, str>, data: &str) -> Result<Event, Fault> {
        let mut bytes = std::mem::take(&mut self.bytes);
        // The parser ends an event at the last carriage return, but Letta waits for the line feed.
        self.owes_line_feed = bytes.ends_with(b"\n\r");
        bytes.extend(self.owes_line_feed.then_some(b'\n'));
        let data = match serde_json::from_str(data) {
            Ok(data) => data,
            Err(_) if data.trim().is_empty() => Value::Null,
            Err(_) if data.starts_with(DONE) => DONE.into(),
            Err(_) if name == "error" => data.into(),
            Err(_) => {
                // Letta might read a call out of what can't be read here, so it is never passed on.
                let mended = self.rejoin_halves(&escape_controls(data));
                match serde_json::from_str(&mended) {
                    Ok(data) => {
                        bytes = write(&name, &data);
                        data
                    }
                    Err(_) if self.is_gemini => gemini::outline(data).ok_or_else(unreadable)?,
                    Err(_) => return Err(unreadable()),
                }
            }
        };
        Ok(Event { name, data, bytes })
    }

    /// Moves the first half of a character that is split between two events to the second.
    fn rejoin_halves(&mut self, json: &str) -> String {
        replace_lone_surrogates(json, |escape, is_first_half, after| match is_first_half {
            true if after.starts_with('"') => {
                self.half = Some(escape.to_owned());
                Some(String::new())
            }
            true => None,
            false => self.half.take().map(|half| half + escape),
        })
    }
}

pub(super) fn unreadable() -> Fault {
    Fault::passing("the provider sent an event that is not JSON")
}

/// An event's bytes. Chat's events have no name.
pub(super) fn write(name: &str, data: &Value) -> Vec<u8> {
    match name {
        "" | "message" => format!("data: {data}\n\n").into_bytes(),
        name => format!("event: {name}\ndata: {data}\n\n").into_bytes(),
    }
}

/// The bytes of an event that is named after its `type`.
pub(super) fn write_typed(data: &Value) -> Vec<u8> {
    write(data["type"].as_str().unwrap_or_default(), data)
}
