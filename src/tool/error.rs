use std::fmt::Display;

/// Why a tool failed. The turn goes on, and the model sees only what is marked for it.
///
/// `?` makes one from any error, boxed and `anyhow` ones too. That text goes to the host alone, in
/// [`ToolCall::error`](crate::ToolCall::error), and the model is told just that the tool failed.
///
/// ```
/// use letta_agent::ToolError;
///
/// fn order_number(text: &str) -> Result<u32, ToolError> {
///     text.parse().map_err(|error| ToolError::from(error).tell_model("Orders are numbers."))
/// }
/// ```
// It is neither `Error` nor `Display`, which is what leaves room for the blanket `From`.
#[derive(Clone, Debug)]
pub struct ToolError {
    pub(crate) detail: String,
    pub(crate) for_model: Option<String>,
    pub(crate) effect_unknown: bool,
}

impl ToolError {
    /// An error whose text the model sees, so that it can do better or explain.
    pub fn for_model(text: impl Into<String>) -> Self {
        let text = text.into();
        Self::from(&text).tell_model(text)
    }

    /// Sets what the model is told, and keeps the detail for the host.
    #[must_use]
    pub fn tell_model(self, text: impl Into<String>) -> Self {
        Self { for_model: Some(text.into()), ..self }
    }

    /// Says that the tool can't tell whether it had its effect, as after a payment API's timeout.
    /// The call counts as [unknown](crate::CallStatus::Unknown), so repeating it needs approval.
    #[must_use]
    pub fn effect_unknown(self) -> Self {
        Self { effect_unknown: true, ..self }
    }

    /// The text for the host.
    pub fn detail(&self) -> &str {
        &self.detail
    }
}

impl<E: Display> From<E> for ToolError {
    fn from(error: E) -> Self {
        Self { detail: format!("{error:#}"), for_model: None, effect_unknown: false }
    }
}
