//! What a turn is asked to do, as plain data.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::notes;
use crate::{
    letta::protocol::{command, note},
    store::state::records::{Bounds, Decided},
    tool::{
        parking,
        schema::ResultSchema,
        set::{RegisteredTool, Toolset},
    },
    types::{
        budget::Caps,
        error::{Error, ErrorKind, Result},
        ids::json_hash,
        limits::Limits,
        message::{Message, Part, Role, ToolCall},
    },
    util::image::Image,
};

/// All that it takes to run a turn, apart from its agent's definition.
///
/// It is stored, so that a process other than the one that accepted it can run it. Two
/// things live only in this process and are left behind: a shared budget, and the check that a
/// typed result fits its Rust type as well as its schema.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TurnRequest {
    pub kind: Kind,
    pub key: Option<String>,
    pub pieces: Vec<Piece>,
    pub context: Value,
    pub only_tools: Option<Vec<String>>,
    pub result: Option<ResultSchema>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ends_at_result: bool,
    pub caps: Caps,
    /// Whether it comes from an inbox, which keeps it until it has an outcome.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_posted: bool,
    /// The keys of the inputs that were merged into it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub merged: Vec<String>,
    /// For another agent's task: how many more levels of agents can work below it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub levels_left: Option<u32>,
    /// For such a task: whether the turn that handed it over was started by the scheduler.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unattended: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    /// A message that the host sent.
    #[default]
    Message,
    /// Tells the model of a decision on a parked call, after running the call if it was approved.
    FollowUp(Box<Decided>),
    /// One round of a `run_until`.
    Round,
    /// Word from the application, and not from the user.
    Event,
    /// An event that the model arranged for itself.
    Reminder,
    /// Tells the model how a long call ended.
    Completion(Box<ToolCall>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Piece {
    Text(String),
    Image(#[serde(with = "crate::util::image::as_base64")] Image),
}

impl TurnRequest {
    /// The turn that follows a decision. It may do no more than the turn that parked the call.
    pub(crate) fn follow_up(decided: Decided) -> Self {
        let parked = &decided.parked;
        Self {
            key: Some(parking::follow_up_key(&parked.id)),
            context: parked.origin.context.clone(),
            caps: Caps { steps: parked.max_steps, tokens: parked.max_tokens, budget: None },
            levels_left: parked.levels_left,
            kind: Kind::FollowUp(Box::new(decided)),
            ..Self::default()
        }
    }

    /// A round of the run that this request began. Later rounds have a `message` of their own.
    pub(crate) fn round(&self, key: String, message: Option<&str>) -> Self {
        let mut round = Self { kind: Kind::Round, key: Some(key), ..self.clone() };
        if let Some(message) = message {
            round.pieces = vec![Piece::Text(message.to_owned())];
        }
        round
    }

    /// A request with no input, for a later turn that may do no more than this one.
    pub(crate) fn heir(&self) -> Self {
        Self {
            context: self.context.clone(),
            only_tools: self.allowed_tools().map(<[_]>::to_vec),
            caps: self.caps.clone(),
            levels_left: self.levels_left,
            ..Self::default()
        }
    }

    /// Whether another agent's turn waits for this one. None waits for a task's later turns.
    pub(crate) fn is_task(&self) -> bool {
        self.levels_left.is_some() && matches!(self.kind, Kind::Message)
    }

    pub(crate) fn is_event(&self) -> bool {
        matches!(self.kind, Kind::Event | Kind::Reminder)
    }

    pub(crate) fn text(&self) -> String {
        let texts = self.visible().filter_map(|piece| match piece {
            Piece::Text(text) => Some(text.as_str()),
            Piece::Image(_) => None,
        });
        texts.collect::<Vec<_>>().join("\n\n")
    }

    pub(crate) fn decided(&self) -> Option<&Decided> {
        match &self.kind {
            Kind::FollowUp(decided) => Some(decided),
            _ => None,
        }
    }

    /// The subset of tools that the turn is limited to, which a follow-up inherits.
    pub(crate) fn allowed_tools(&self) -> Option<&[String]> {
        self.only_tools.as_deref().or_else(|| self.decided()?.parked.only_tools.as_deref())
    }

    /// The tools of this turn, out of its agent's. A follow-up goes on without a tool that has been
    /// removed since its call was parked, but a host that names an unknown tool has made a mistake.
    pub(crate) fn tools(&self, all: &Toolset) -> Result<Toolset> {
        let is_inherited = matches!(self.kind, Kind::Reminder | Kind::Completion(_));
        let mut named = self.only_tools.iter().flatten().filter(|_| !is_inherited);
        if let Some(name) = named.find(|name| !all.knows(name)) {
            let message =
                format!("the agent has no tool {name:?} to allow; name only its own tools");
            return Err(Error::invalid_input(message));
        }
        Ok(self.remaining_tools(all))
    }

    /// The same for a turn that was accepted before, and goes on with the tools that are left.
    pub(crate) fn remaining_tools(&self, all: &Toolset) -> Toolset {
        let tools = self.allowed_tools().map_or_else(|| all.clone(), |only| all.only(only));
        match &self.result {
            Some(result) => tools.with([RegisteredTool::submit_result(result.clone())]),
            None => tools,
        }
    }

    /// The request as it is stored, with what is left of its budget as a cap.
    pub(crate) fn to_stored(&self) -> Result<String> {
        let caps = Caps { tokens: self.caps.tokens_without_budget(0), ..self.caps.clone() };
        serde_json::to_string(&Self { caps, ..self.clone() })
            .map_err(|error| Error::invalid_input(format!("the input can't be stored: {error}")))
    }

    /// `None` unless the message's text, key and context are all else that there is to it.
    pub(crate) fn bounds(&self) -> Option<Bounds> {
        let is_plain = matches!(self.kind, Kind::Message)
            && self.result.is_none()
            && self.pieces.iter().all(|piece| matches!(piece, Piece::Text(_)));
        is_plain.then(|| Bounds {
            only_tools: self.only_tools.clone(),
            max_steps: self.caps.steps,
            max_tokens: self.caps.tokens_without_budget(0),
        })
    }

    pub(crate) fn validate(&self, limits: &Limits) -> Result<()> {
        let (mut chars, mut images) = (0, Vec::new());
        for piece in &self.pieces {
            match piece {
                Piece::Text(text) => chars += text.chars().count(),
                Piece::Image(image) => images.push(image),
            }
        }
        if self.is_event() && !images.is_empty() {
            return Err(Error::invalid_input("an event can't have images; send them in a message"));
        }
        if self.visible().next().is_none() && !matches!(self.kind, Kind::Completion(_)) {
            return Err(Error::invalid_input("the input is empty; give it text or an image"));
        }
        if chars > limits.input_chars {
            return Err(Error::invalid_input(format!(
                "the input is too long: {chars} characters, over the limit of {}; shorten it",
                limits.input_chars
            )));
        }
        if self.caps.steps == Some(0) || self.caps.tokens == Some(0) {
            return Err(Error::invalid_input(
                "a cap of zero allows no turn; give it a positive value",
            ));
        }
        if self.ends_at_result && self.result.is_none() {
            return Err(Error::invalid_input(
                "the turn has no typed result to end at; ask for one with `Input::returning`",
            ));
        }
        Image::check_turn(images.into_iter(), limits)
    }

    /// The pieces without blank text, which providers refuse.
    fn visible(&self) -> impl Iterator<Item = &Piece> {
        self.pieces
            .iter()
            .filter(|piece| !matches!(piece, Piece::Text(text) if text.trim().is_empty()))
    }

    /// The message as it is journalled and displayed: the text as typed, and images as references.
    pub(crate) fn message(&self) -> Message {
        let parts = self.visible().filter(|_| !self.is_event()).map(|piece| match piece {
            Piece::Text(text) => Part::text(text),
            Piece::Image(image) => Part::Image { image: image.reference() },
        });
        let mut parts: Vec<_> = parts.collect();
        // It is kept for as long as its turn is queued.
        parts.shrink_to_fit();
        Message { parts, ..Message::new(Role::User) }
    }

    /// The message's content in the form that is sent to Letta.
    pub(crate) fn content(&self) -> Vec<Value> {
        let told = match &self.kind {
            Kind::Completion(call) => Some(notes::completion(call)),
            _ => self.is_event().then(|| notes::event(&self.text())),
        };
        if let Some(told) = told {
            return vec![command::text_part(&note::reminder(&told))];
        }
        let encode = |piece: &Piece| match piece {
            Piece::Text(text) => command::text_part(&note::escape_tags(text)),
            Piece::Image(image) => command::image_part(image.media_type(), &image.to_base64()),
        };
        self.visible().map(encode).collect()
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
        let parts = parts.chain(self.is_event().then(|| json!({"event": self.text()})));
        let fields = self.result.as_ref().map(|result| {
            let fields = result.schema.json["properties"].as_object().into_iter().flatten();
            fields.map(|(name, _)| name).collect::<std::collections::BTreeSet<_>>()
        });
        json_hash(json!([parts.collect::<Vec<_>>(), self.only_tools, fields]))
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
    let picture = Image::from_bytes(include_bytes!("../../docs/web.png").to_vec()).unwrap();
    let input = crate::definition::input::Input::text("Count them").with_image(picture).key("k");
    let input = input.context("ticket-7").only_tools(["look"]).max_steps(3).returning::<Vec<u8>>();
    let request = input.into_request(&Limits::default()).unwrap();

    let stored = serde_json::to_string(&request).unwrap();
    let read: TurnRequest = serde_json::from_str(&stored).unwrap();
    assert_eq!(serde_json::to_string(&read).unwrap(), stored);
    assert_eq!(read.digest(&read.message()), request.digest(&request.message()));
    assert_eq!((read.content(), read.caps.steps), (request.content(), Some(3)));
    let result = read.result.unwrap();
    assert_eq!(result.read(&json!({"value": [1]})), Ok(json!([1])));
    assert!(result.read(&json!({"value": "many"})).is_err());
}
