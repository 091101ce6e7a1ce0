//! What a host sends.

use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};

use super::request::{Piece, TurnRequest};
use crate::{
    tool::schema::ResultSchema,
    types::{
        budget::{Bounds, Budget},
        error::{Error, Result},
        limits::Limits,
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
    request: TurnRequest,
    /// An option that couldn't be taken, which `send` reports.
    problem: Option<Error>,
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

    /// Word from the application, such as a parcel's arrival. The model is told that the user didn't
    /// write it, and history and transcripts show only the reply. It can't have images.
    pub fn event(text: impl Into<String>) -> Self {
        let mut event = Self::text(text);
        event.request.content.is_event = true;
        event
    }

    /// Adds text. The order of texts and images is kept.
    pub fn with_text(mut self, text: impl Into<String>) -> Self {
        self.request.content.pieces.push(Piece::Text(text.into()));
        self
    }

    /// Adds an image: by default up to 4 a turn, and 10 MiB in all.
    ///
    /// ```
    /// # use letta_agent::{Image, Input};
    /// # async fn example() -> letta_agent::Result<()> {
    /// let input = Input::text("What is the total?").with_image(Image::from_file("bill.png").await?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Which models see it
    ///
    /// | Provider | Passes images |
    /// |---|---|
    /// | `openai_compatible` | always, and the server decides |
    /// | `lm_studio` | if the model's type is `vlm` |
    /// | `llama_cpp` | if the model's input modalities include `image` |
    /// | `ollama` | if the model's capabilities include `vision` |
    /// | a hosted one | if Letta's catalogue says that the model can see |
    ///
    /// Letta stores GIF and WebP as PNG, and scales down anything over 2000 by 2000 pixels. A
    /// picture that begins well but is damaged fails its turn.
    ///
    /// Letta passes no pictures to `openai_compatible`, so the host hands them to the gateway: new
    /// ones as they are, and earlier ones from Letta's history before each turn.
    pub fn with_image(mut self, image: Image) -> Self {
        self.request.content.pieces.push(Piece::Image(image));
        self
    }

    /// Names this piece of work within its conversation, in 1 to 256 bytes.
    ///
    /// Sending the key again joins the running turn or returns the recorded outcome, **whatever
    /// that was**, so a deliberate retry needs a new key. The same key with other text, images,
    /// tools or fields of a typed result is an error. Keys are kept for 30 days.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.request.key = Some(key.into());
        self
    }

    /// Carries the host's own data, such as who is asking, to tools, prompts and recovery. It is
    /// stored with the turn, and the model never sees it.
    pub fn context(mut self, context: impl Serialize) -> Self {
        match serde_json::to_value(context) {
            Ok(context) if depth(&context) <= MAX_DEPTH => {
                self.request.context = context;
                self
            }
            Ok(_) => {
                self.refuse(format!("the context is nested over {MAX_DEPTH} deep; flatten it"))
            }
            Err(error) => {
                self.refuse(format!("the context is not JSON ({error}); change its type"))
            }
        }
    }

    /// Shows the model only these of the definition's tools in this turn. Memory tools stay.
    pub fn only_tools(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut names: Vec<String> = names.into_iter().map(Into::into).collect();
        names.sort_unstable();
        self.request.bounds.only_tools = Some(names);
        self
    }

    /// Asks for a typed result, to be read with [`Turn::value`](crate::Turn::value).
    ///
    /// The model must hand in a value that fits the schema of `T`, and gets two chances to mend
    /// it. The value is journalled, so the same key returns it again.
    ///
    /// An invalid value or a plain-text answer uses up a try. Fields are checked as a
    /// [tool's](crate::Tool::new) are. Where the schema refuses a string, JSON within that string
    /// is accepted.
    ///
    /// ```
    /// # use letta_agent::Input;
    /// #[derive(serde::Deserialize, schemars::JsonSchema)]
    /// struct Triage { urgent: bool, team: String }
    ///
    /// let input = Input::text("The site is down.").returning::<Triage>();
    /// ```
    pub fn returning<T: JsonSchema + DeserializeOwned>(mut self) -> Self {
        match ResultSchema::of::<T>() {
            Ok(result) => {
                self.request.content.result = Some(result);
                self
            }
            Err(why) => self.refuse(format!("the result type can't be used: {why}")),
        }
    }

    /// Ends the turn as soon as the model hands in a valid [result](Self::returning), which saves
    /// the request in which it would close with some text.
    ///
    /// If the model makes other calls in the same step, they run, and the turn goes on as usual.
    ///
    /// Otherwise the turn is `Completed` with no closing text. Letta treats the stop as a cancel,
    /// so a later turn's model sees that call as interrupted, and Letta keeps the conversation in
    /// memory until then. On a busy remote server that later turn
    /// [can be slow](crate::guide::deployment#lettas-own-limits). So use this where each piece of
    /// work has its own conversation.
    ///
    /// ```
    /// # use letta_agent::Input;
    /// let input = Input::text("List the cities in this letter.").returning::<Vec<String>>();
    /// let input = input.end_at_result();
    /// ```
    pub fn end_at_result(mut self) -> Self {
        self.request.content.ends_at_result = true;
        self
    }

    /// Stops the turn if it needs more than this many requests to the model.
    pub fn max_steps(mut self, steps: u64) -> Self {
        self.request.bounds.max_steps = Some(steps);
        self
    }

    /// Stops the turn at the end of the step in which it reaches this many tokens.
    pub fn max_tokens(mut self, tokens: u64) -> Self {
        self.request.bounds.max_tokens = Some(tokens);
        self
    }

    /// Draws the turn's tokens from a shared budget.
    pub fn budget(mut self, budget: &Budget) -> Self {
        self.request.bounds.budget = Some(budget.clone());
        self
    }

    pub(crate) fn with_bounds(mut self, bounds: Bounds) -> Self {
        self.request.bounds = bounds;
        self
    }

    #[cfg(feature = "ai-sdk")]
    pub(crate) fn with_pieces(mut self, pieces: Vec<Piece>) -> Self {
        self.request.content.pieces = pieces;
        self
    }

    fn refuse(self, problem: String) -> Self {
        Self { problem: Some(Error::invalid_input(problem)), ..self }
    }

    /// The request for a turn with this input, if the input is within the limits.
    pub(crate) fn into_request(self, limits: &Limits) -> Result<TurnRequest> {
        match self.problem {
            Some(problem) => Err(problem),
            None => self.request.validate(limits).map(|()| self.request),
        }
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
