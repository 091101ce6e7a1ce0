//! What a turn is asked to do, as plain data.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    store::state::{cause::Cause, journal::Queued, records::Decided, v1, waiting::Asked},
    tool::{
        parking,
        schema::ResultSchema,
        set::{RegisteredTool, Toolset},
    },
    types::{
        budget::Bounds,
        error::{Error, ErrorKind, Result},
        ids::json_hash,
        limits::Limits,
        message::{Message, Part, Role},
    },
    util::image::Image,
};

/// All that it takes to run a turn, apart from its agent's definition.
///
/// It is stored, so that a process other than the one that accepted it can run it. Two
/// things live only in this process and are left behind: a budget in memory, and the check that a
/// typed result fits its Rust type as well as its schema.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TurnRequest {
    pub cause: Cause,
    pub key: Option<String>,
    pub context: Value,
    pub bounds: Bounds,
    pub content: Content,
}

/// What the model is given, and what it has to hand in. A follow-up has none of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Content {
    pub pieces: Vec<Piece>,
    /// Whether the pieces are the application's words, and not the user's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_event: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<ResultSchema>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ends_at_result: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Piece {
    Text(String),
    Image(#[serde(with = "crate::util::image::as_base64")] Image),
}

impl Content {
    pub(crate) fn text(text: String) -> Self {
        Self { pieces: vec![Piece::Text(text)], ..Self::default() }
    }

    /// The pieces without blank text, which providers refuse.
    pub(crate) fn visible(&self) -> impl Iterator<Item = &Piece> {
        self.pieces
            .iter()
            .filter(|piece| !matches!(piece, Piece::Text(text) if text.trim().is_empty()))
    }

    pub(crate) fn joined_text(&self) -> String {
        let texts = self.visible().filter_map(|piece| match piece {
            Piece::Text(text) => Some(text.as_str()),
            Piece::Image(_) => None,
        });
        texts.collect::<Vec<_>>().join("\n\n")
    }

    /// Its text, if it is an event.
    pub(crate) fn event(&self) -> Option<String> {
        self.is_event.then(|| self.joined_text())
    }

    /// A turn that can't resume has no use for its pictures, and its journal may be left for long.
    pub(crate) fn to_stored(&self, keeps_pictures: bool) -> Result<String> {
        let mut stored = self.clone();
        stored.pieces.retain(|piece| keeps_pictures || matches!(piece, Piece::Text(_)));
        to_json(&stored)
    }
}

/// What a turn is asked, for its hook and its delivery. `message` is what the user said.
pub(crate) fn asked(cause: &Cause, message: &Message, event: Option<String>) -> Asked {
    let (merged, cause) = (cause.merged().to_vec(), cause.describe(event.is_some()));
    let parts = event.map_or_else(|| message.parts.clone(), |text| vec![Part::text(text)]);
    let input =
        (!parts.is_empty()).then_some(Message { parts, role: Role::User, time: message.time });
    Asked { cause, input, merged }
}

impl Queued {
    pub(crate) fn asked(&self) -> Asked {
        // Only an input with no message can be an event, which spares decoding a user's pictures.
        let content =
            self.message.parts.is_empty().then(|| serde_json::from_str(&self.content).ok());
        asked(&self.cause, &self.message, content.flatten().as_ref().and_then(Content::event))
    }
}

fn to_json(stored: &impl Serialize) -> Result<String> {
    serde_json::to_string(stored)
        .map_err(|error| Error::invalid_input(format!("the input can't be stored: {error}")))
}

impl TurnRequest {
    /// The turn that follows a decision. It may do no more than the turn that parked the call.
    pub(crate) fn follow_up(decided: Decided) -> Self {
        let parked = &decided.parked;
        Self {
            key: Some(parking::follow_up_key(&parked.id)),
            context: parked.origin.context.clone(),
            bounds: parked.bounds.clone(),
            cause: Cause::Decision(Box::new(decided)),
            content: Content::default(),
        }
    }

    /// A round of the run that this request began. Later rounds have a `message` of their own.
    pub(crate) fn round(&self, key: String, message: Option<&str>) -> Self {
        let mut round = Self { cause: Cause::Round, key: Some(key), ..self.clone() };
        round.content.is_event = false;
        if let Some(message) = message {
            round.content.pieces = vec![Piece::Text(message.to_owned())];
        }
        round
    }

    /// The request with which a journal begins.
    pub(crate) fn from_journal(queued: &Queued) -> serde_json::Result<Self> {
        Ok(Self {
            cause: queued.cause.clone(),
            key: Some(queued.key.to_string()),
            context: queued.context.clone(),
            bounds: queued.bounds.clone(),
            content: serde_json::from_str(&queued.content)?,
        })
    }

    /// The request as an inbox stores it. The store has to count its budget by now.
    pub(crate) fn to_stored(&self) -> Result<String> {
        to_json(self)
    }

    pub(crate) fn from_stored(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
            .or_else(|why| serde_json::from_value(v1::waiting_request(text).ok_or(why)?))
    }

    /// The tools of this turn, out of its agent's. A follow-up goes on without a tool that has been
    /// removed since its call was parked, but a host that names an unknown tool has made a mistake.
    pub(crate) fn tools(&self, all: &Toolset) -> Result<Toolset> {
        let is_inherited =
            matches!(self.cause, Cause::Reminder | Cause::Completion(_) | Cause::Decision(_));
        let mut named = self.bounds.only_tools.iter().flatten().filter(|_| !is_inherited);
        if let Some(name) = named.find(|name| !all.knows(name)) {
            let message =
                format!("the agent has no tool {name:?} to allow; name only its own tools");
            return Err(Error::invalid_input(message));
        }
        Ok(self.remaining_tools(all))
    }

    /// The same for a turn that was accepted before, and goes on with the tools that are left.
    pub(crate) fn remaining_tools(&self, all: &Toolset) -> Toolset {
        if self.cause == Cause::Dream {
            return all.for_dream();
        }
        let tools =
            self.bounds.only_tools.as_ref().map_or_else(|| all.clone(), |only| all.only(only));
        match &self.content.result {
            Some(result) => tools.with([RegisteredTool::submit_result(result.clone())]),
            None => tools,
        }
    }

    pub(crate) fn validate(&self, limits: &Limits) -> Result<()> {
        let (mut chars, mut images) = (0, Vec::new());
        for piece in &self.content.pieces {
            match piece {
                Piece::Text(text) => chars += text.chars().count(),
                Piece::Image(image) => images.push(image),
            }
        }
        if self.content.is_event && !images.is_empty() {
            return Err(Error::invalid_input("an event can't have images; send them in a message"));
        }
        if self.content.visible().next().is_none()
            && !matches!(self.cause, Cause::Completion(_) | Cause::Decision(_))
        {
            return Err(Error::invalid_input("the input is empty; give it text or an image"));
        }
        if chars > limits.input_chars {
            return Err(Error::invalid_input(format!(
                "the input is too long: {chars} characters, over the limit of {}; shorten it",
                limits.input_chars
            )));
        }
        if self.bounds.max_steps == Some(0) || self.bounds.max_tokens == Some(0) {
            return Err(Error::invalid_input(
                "a cap of zero allows no turn; give it a positive value",
            ));
        }
        if self.content.ends_at_result && self.content.result.is_none() {
            return Err(Error::invalid_input(
                "the turn has no typed result to end at; ask for one with `Input::returning`",
            ));
        }
        Image::check_turn(images.into_iter(), limits)
    }

    /// The message as it is journalled and displayed: the text as typed, and images as references.
    pub(crate) fn message(&self) -> Message {
        let parts =
            self.content.visible().filter(|_| !self.content.is_event).map(|piece| match piece {
                Piece::Text(text) => Part::text(text),
                Piece::Image(image) => Part::Image { image: image.reference() },
            });
        let mut parts: Vec<_> = parts.collect();
        // It is kept for as long as its turn is queued.
        parts.shrink_to_fit();
        Message { parts, ..Message::new(Role::User) }
    }

    /// Tells two pieces of work apart. It is stored, so it must never change for the same input.
    ///
    /// Context and caps are left out, as they say who asks and what it may cost. So is the result's
    /// schema, since a new doc comment or release of schemars would change it.
    pub(crate) fn digest(&self, message: &Message) -> String {
        let parts = message.parts.iter().map(|part| match part {
            Part::Image { image } => json!({"image": image.sha256}),
            Part::Text { text } => json!(text),
            Part::ToolCall { .. } => Value::Null,
        });
        let parts = parts.chain(self.content.event().map(|text| json!({"event": text})));
        let fields = self.content.result.as_ref().map(|result| {
            let fields = result.schema.json["properties"].as_object().into_iter().flatten();
            fields.map(|(name, _)| name).collect::<std::collections::BTreeSet<_>>()
        });
        // The follow-up of a decision is told apart by its key alone.
        let only_tools = self.bounds.only_tools.as_ref().filter(|_| self.cause.decided().is_none());
        json_hash(json!([parts.collect::<Vec<_>>(), only_tools, fields]))
    }
}

/// Fails unless a key comes with the input that it came with before.
pub(crate) fn check_digest(key: &str, recorded: &str, digest: &str) -> Result<()> {
    if recorded == digest {
        return Ok(());
    }
    let message = format!("the turn key {key:?} was already used with other input; use a new key");
    Err(Error::new(ErrorKind::KeyConflict, message))
}

#[test]
fn a_request_means_the_same_after_it_was_serialised() {
    let picture = Image::from_bytes(include_bytes!("../../docs/console.png").to_vec()).unwrap();
    let input = crate::definition::input::Input::text("Count them").with_image(picture).key("k");
    let input = input.context("ticket-7").only_tools(["look"]).max_steps(3).returning::<Vec<u8>>();
    let request = input.into_request(&Limits::default()).unwrap();

    let stored = serde_json::to_string(&request).unwrap();
    let read: TurnRequest = TurnRequest::from_stored(&stored).unwrap();
    assert_eq!(serde_json::to_string(&read).unwrap(), stored);
    assert_eq!(read.digest(&read.message()), request.digest(&request.message()));
    let parts = |it: &TurnRequest| {
        super::notes::render(&Vec::from_iter(it.content.visible().map(super::notes::Note::Said)))
    };
    assert_eq!((parts(&read), read.bounds.max_steps), (parts(&request), Some(3)));
    let result = read.content.result.unwrap();
    assert_eq!(result.read(&json!({"value": [1]})), Ok(json!([1])));
    assert!(result.read(&json!({"value": "many"})).is_err());
}

#[test]
fn a_request_of_format_1_keeps_its_meaning_and_its_digest() {
    let stored = r#"{"kind":"event","key":"k","pieces":[{"text":"It came."}],"context":7,
        "only_tools":["look"],"result":null,"caps":{"steps":3,"tokens":null}}"#;
    let read = TurnRequest::from_stored(stored).unwrap();
    let input = crate::definition::input::Input::event("It came.").key("k").context(7);
    let mut request =
        input.only_tools(["look"]).max_steps(3).into_request(&Limits::default()).unwrap();
    request.cause = Cause::Inbox { merged: Vec::new() };
    assert_eq!(read.to_stored(), request.to_stored());
    let digest = json_hash(json!([[{"event": "It came."}], ["look"], null]));
    assert_eq!(read.digest(&read.message()), digest);
    assert!(TurnRequest::from_stored("{}").is_err());
}
