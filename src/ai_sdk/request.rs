//! A client's POST, and the little of it that is believed.

use std::fmt;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Refusal, ids};
use crate::{
    definition::request::Piece,
    types::error::{Error, ErrorKind},
    util::image::Image,
};

/// The body of a POST from the SDK's `DefaultChatTransport`.
///
/// ```
/// use letta_agent::ai_sdk::ChatRequest;
///
/// let body = r#"{"id": "chat-1", "trigger": "submit-message", "messages": [
///     {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Hello"}]}]}"#;
/// assert_eq!(ChatRequest::parse(body.as_bytes())?.id(), "chat-1");
/// # Ok::<_, letta_agent::ai_sdk::Refusal>(())
/// ```
pub struct ChatRequest {
    id: String,
    pub(super) action: Action,
}

pub(super) enum Action {
    /// `before` are the parts of the reply that the client shows above the message.
    Say {
        said: Said,
        before: Vec<ClientPart>,
    },
    Edit(Said),
    /// `reply_of` is the turn whose reply is to go, if the client names one.
    Regenerate {
        said: Said,
        reply_of: Option<String>,
    },
    /// The client has these parts of the turn's reply, perhaps with an answer, and wants the rest.
    Continue {
        turn: String,
        parts: Vec<ClientPart>,
    },
}

/// A user's message.
pub(super) struct Said {
    pub id: String,
    pub pieces: Vec<Piece>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Body<'a> {
    id: String,
    #[serde(borrow)]
    messages: Vec<ClientMessage<'a>>,
    #[serde(default)]
    trigger: Trigger,
    message_id: Option<String>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
enum Trigger {
    #[default]
    SubmitMessage,
    RegenerateMessage,
}

/// Its parts are left as text, since those of most messages are never looked at.
#[derive(Deserialize)]
struct ClientMessage<'a> {
    id: String,
    role: String,
    #[serde(borrow)]
    parts: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ClientPart {
    #[serde(rename = "type")]
    pub kind: String,
    pub text: Option<String>,
    url: Option<String>,
    pub tool_call_id: Option<String>,
    pub state: Option<String>,
    pub provider_executed: Option<bool>,
    pub approval: Option<ClientApproval>,
    pub output: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
pub(super) struct ClientApproval {
    pub id: String,
    pub approved: Option<bool>,
    pub reason: Option<String>,
}

impl ChatRequest {
    /// The largest body, 32 MiB. Stop reading one at this size.
    pub const MAX_BYTES: usize = 32 * 1024 * 1024;

    /// Reads a body, and checks the newest message's images. That takes time for a large one, so on
    /// an async runtime call it in a blocking task.
    ///
    /// # Errors
    ///
    /// A refusal with the status 413 if it is too large, and 400 if it is invalid.
    pub fn parse(body: &[u8]) -> Result<Self, Refusal> {
        if body.len() > Self::MAX_BYTES {
            return Err(too_large());
        }
        let Body { id, messages, trigger, message_id } =
            serde_json::from_slice(body).map_err(malformed)?;
        let (last, earlier) = messages.split_last().ok_or_else(|| invalid("it has no message"))?;
        let named = messages.iter().rfind(|message| Some(&message.id) == message_id.as_ref());
        let action = match (trigger, named.unwrap_or(last)) {
            (Trigger::RegenerateMessage, _) => {
                let reply_of = message_id.as_deref().and_then(ids::turn_of_reply);
                Action::Regenerate { said: last.said()?, reply_of: reply_of.map(str::to_owned) }
            }
            (_, reply) if reply.role == "assistant" => {
                let turn = ids::turn_of_reply(&reply.id)
                    .ok_or_else(|| invalid("it goes on with a reply that isn't this server's"))?;
                Action::Continue { turn: turn.to_owned(), parts: reply.parts()? }
            }
            _ if message_id.as_ref() == Some(&last.id) => Action::Edit(last.said()?),
            _ => {
                let before = earlier.last().and_then(|reply| reply.parts().ok());
                Action::Say { said: last.said()?, before: before.unwrap_or_default() }
            }
        };
        Ok(Self { id, action })
    }

    /// The chat's id, which the client chose.
    pub fn id(&self) -> &str {
        &self.id
    }
}

impl ClientMessage<'_> {
    fn parts(&self) -> Result<Vec<ClientPart>, Refusal> {
        serde_json::from_str(self.parts.get()).map_err(malformed)
    }

    fn said(&self) -> Result<Said, Refusal> {
        if self.role != "user" {
            return Err(invalid("its last message is not the user's"));
        }
        if !ids::is_free_form(&self.id) {
            return Err(invalid("its message's id is empty, too long or of a reserved form"));
        }
        let mut pieces = Vec::new();
        for ClientPart { kind, text, url, .. } in self.parts()? {
            pieces.push(match (kind.as_str(), text, url) {
                ("text", Some(text), _) => Piece::Text(text),
                ("file", _, Some(url)) => Piece::Image(Image::from_data_url(&url)?),
                ("data-image", ..) => {
                    let words = "That message's image is no longer kept. Please attach it again.";
                    return Err(Refusal::new(400, words));
                }
                // The page's own data, which the SDK doesn't show a model either.
                _ if kind.starts_with("data-") => continue,
                _ => return Err(invalid("a user's message can have only text and images")),
            });
        }
        Ok(Said { id: self.id.clone(), pieces })
    }
}

impl fmt::Debug for ChatRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatRequest").field("id", &self.id).finish_non_exhaustive()
    }
}

pub(super) fn too_large() -> Refusal {
    Refusal::new(413, "That is too much to send at once.")
}

fn invalid(why: &str) -> Refusal {
    Error::new(ErrorKind::InvalidInput, format!("the request is invalid: {why}")).into()
}

/// The parser's own message can quote any amount of the body.
fn malformed(error: serde_json::Error) -> Refusal {
    invalid(&format!("it is not a chat's JSON, at line {} column {}", error.line(), error.column()))
}
