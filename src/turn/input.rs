//! What a host sends.

use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    letta::protocol::{command, note},
    tool::schema::ResultSchema,
    types::{
        budget::{Budget, Caps},
        error::{Error, Result},
        ids::json_hash,
        limits::Limits,
        message::{Message, Part, Role},
        nesting::{MAX_DEPTH, depth},
    },
    util::image::Image,
};

/// A user's message, with the options of its turn. A plain string converts into one.
///
/// It is checked when it is sent: it needs some text or an image.
///
/// ```
/// use letta_agent::Input;
///
/// let input = Input::text("Refund order A-17")
///     .key("ticket-981")
///     .context(serde_json::json!({"user": "customer-42"}))
///     .max_steps(8);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Input {
    pub(crate) pieces: Vec<Piece>,
    pub(crate) key: Option<String>,
    pub(crate) context: Value,
    pub(crate) only_tools: Option<Vec<String>>,
    pub(crate) result: Option<ResultSchema>,
    pub(crate) caps: Caps,
    /// An option that couldn't be taken, which `send` reports.
    problem: Option<Error>,
}

#[derive(Clone, Debug)]
pub(crate) enum Piece {
    Text(String),
    Image(Image),
}

impl Input {
    /// A message that starts with text.
    pub fn text(text: impl Into<String>) -> Self {
        Self::default().with_text(text)
    }

    /// A message that starts with an image.
    pub fn image(image: Image) -> Self {
        Self::default().with_image(image)
    }

    /// Adds text. The order of texts and images is kept.
    pub fn with_text(mut self, text: impl Into<String>) -> Self {
        self.pieces.push(Piece::Text(text.into()));
        self
    }

    /// Adds an image: by default up to 4 a turn, and 10 MiB in all.
    pub fn with_image(mut self, image: Image) -> Self {
        self.pieces.push(Piece::Image(image));
        self
    }

    /// Names this piece of work within its conversation, in 1 to 256 bytes.
    ///
    /// Sending the key again joins the running turn or returns the recorded outcome, **whatever
    /// that was**, so a deliberate retry needs a new key. The same key with other text, images,
    /// tools or fields of a typed result is an error. Keys are kept for 30 days.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Carries the host's own data, such as who is asking, to tools, prompts and recovery. It is
    /// stored with the turn, and the model never sees it.
    pub fn context(self, context: impl Serialize) -> Self {
        match serde_json::to_value(context) {
            Ok(context) if depth(&context) <= MAX_DEPTH => Self { context, ..self },
            Ok(_) => {
                self.refuse(format!("the context is nested over {MAX_DEPTH} deep; flatten it"))
            }
            Err(error) => {
                self.refuse(format!("the context is not JSON ({error}); change its type"))
            }
        }
    }

    /// Shows the model only these of the definition's tools in this turn. Memory tools stay.
    pub fn only_tools(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut names: Vec<String> = names.into_iter().map(Into::into).collect();
        names.sort_unstable();
        Self { only_tools: Some(names), ..self }
    }

    /// Asks for a typed result, to be read with [`Turn::value`](crate::Turn::value).
    ///
    /// The model must hand in a value that fits the schema of `T`, and gets two chances to mend
    /// it. The value is journalled, so the same key returns it again.
    pub fn returning<T: JsonSchema + DeserializeOwned>(self) -> Self {
        match ResultSchema::of::<T>() {
            Ok(result) => Self { result: Some(result), ..self },
            Err(why) => self.refuse(format!("the result type can't be used: {why}")),
        }
    }

    /// Stops the turn if it needs more than this many requests to the model.
    pub fn max_steps(mut self, steps: u64) -> Self {
        self.caps.steps = Some(steps);
        self
    }

    /// Stops the turn at the end of the step in which it reaches this many tokens.
    pub fn max_tokens(mut self, tokens: u64) -> Self {
        self.caps.tokens = Some(tokens);
        self
    }

    /// Draws the turn's tokens from a shared budget.
    pub fn budget(mut self, budget: &Budget) -> Self {
        self.caps.budget = Some(budget.clone());
        self
    }

    fn refuse(self, problem: String) -> Self {
        Self { problem: Some(Error::invalid_input(problem)), ..self }
    }

    pub(crate) fn validate(&self, limits: &Limits) -> Result<()> {
        if let Some(problem) = &self.problem {
            return Err(problem.clone());
        }
        let (mut chars, mut images) = (0, Vec::new());
        for piece in &self.pieces {
            match piece {
                Piece::Text(text) => chars += text.chars().count(),
                Piece::Image(image) => images.push(image),
            }
        }
        if self.visible().next().is_none() {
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
        Image::check_turn(images.into_iter(), limits)
    }

    /// Providers refuse blank text parts.
    fn visible(&self) -> impl Iterator<Item = &Piece> {
        self.pieces
            .iter()
            .filter(|piece| !matches!(piece, Piece::Text(text) if text.trim().is_empty()))
    }

    /// As it is journalled and displayed: the text as typed, and images as references.
    pub(crate) fn message(&self) -> Message {
        let parts = self.visible().map(|piece| match piece {
            Piece::Text(text) => Part::text(text),
            Piece::Image(image) => Part::Image { image: image.reference() },
        });
        Message { parts: parts.collect(), ..Message::new(Role::User) }
    }

    /// As it goes to Letta.
    pub(crate) fn content(&self) -> Vec<Value> {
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
        let fields = self.result.as_ref().map(|result| {
            let fields = result.schema.json["properties"].as_object().into_iter().flatten();
            fields.map(|(name, _)| name).collect::<std::collections::BTreeSet<_>>()
        });
        json_hash(json!([parts.collect::<Vec<_>>(), self.only_tools, fields]))
    }
}

impl From<&str> for Input {
    fn from(text: &str) -> Self {
        Self::text(text)
    }
}

impl From<String> for Input {
    fn from(text: String) -> Self {
        Self::text(text)
    }
}

impl From<&String> for Input {
    fn from(text: &String) -> Self {
        Self::text(text)
    }
}

impl From<Image> for Input {
    fn from(image: Image) -> Self {
        Self::image(image)
    }
}
