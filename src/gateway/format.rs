//! The APIs that the gateway understands.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    /// OpenAI's chat completions, which most other servers speak too.
    Chat,
    /// Anthropic's messages.
    Messages,
    /// OpenAI's Responses.
    Responses,
    /// Google's `streamGenerateContent`.
    Gemini,
}

impl Format {
    /// The format of requests to this path below a provider's base URL.
    pub(crate) fn of_path(path: &str) -> Option<Self> {
        match path.strip_prefix("v1/").unwrap_or(path) {
            "chat/completions" => Some(Self::Chat),
            "messages" => Some(Self::Messages),
            "responses" => Some(Self::Responses),
            path => {
                // Vertex AI has the same models under their publisher.
                let path = path.strip_prefix("publishers/google/").unwrap_or(path);
                let model = path.strip_prefix("models/")?.strip_suffix(":streamGenerateContent")?;
                let is_name = model.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
                is_name.then_some(Self::Gemini)
            }
        }
    }
}
