use serde_json::{Map, Value, json};

use crate::{
    error::{Error, ErrorKind, Result},
    secret::{Address, Secret},
};

/// A source of models, which the runtime connects in Letta when it starts.
///
/// Hosted providers need none of this: a started server sees API keys in the environment, such as
/// `ANTHROPIC_API_KEY`. Letta stores a key given here in its own home.
#[derive(Clone, Debug)]
#[must_use]
pub struct Provider {
    id: String,
    pub(crate) base_url: Option<Address>,
    pub(crate) api_key: Option<Secret>,
}

impl Provider {
    /// Any of Letta's providers by its id, such as `anthropic` or `openrouter`.
    pub fn new(id: impl Into<String>) -> Self {
        Self { id: id.into(), base_url: None, api_key: None }
    }

    /// A server with OpenAI's API, such as `http://127.0.0.1:8000/v1`. Its models are named
    /// `openai-compatible/<id>`. Letta passes no images to them.
    pub fn openai_compatible(base_url: impl Into<String>) -> Self {
        Self::new("openai-compatible").base_url(base_url)
    }

    /// LM Studio. Its models are named `lmstudio/<id>`.
    pub fn lm_studio(base_url: impl Into<String>) -> Self {
        Self::new("lmstudio").base_url(base_url)
    }

    /// A llama.cpp server. Its models are named `llama.cpp/<id>`.
    pub fn llama_cpp(base_url: impl Into<String>) -> Self {
        Self::new("llama-cpp").base_url(base_url)
    }

    /// Ollama. Its models are named `ollama/<id>`.
    pub fn ollama(base_url: impl Into<String>) -> Self {
        Self::new("ollama").base_url(base_url)
    }

    /// Where the provider listens.
    pub fn base_url(self, url: impl Into<String>) -> Self {
        Self { base_url: Some(Address(url.into())), ..self }
    }

    /// The key that Letta sends to the provider.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(Secret::new(key)), ..self }
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    pub(crate) fn serves(&self, model: &str) -> bool {
        model.split_once('/').is_some_and(|(prefix, _)| prefix.replace('.', "-") == self.id)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let is_http = |url: &Address| {
            reqwest::Url::parse(&url.0).is_ok_and(|url| matches!(url.scheme(), "http" | "https"))
        };
        let message = match &self.base_url {
            _ if self.id.trim().is_empty() => {
                "a provider's id is blank; name one of Letta's".into()
            }
            Some(url) if !is_http(url) => {
                format!(
                    "the provider URL \"{url}\" is invalid; use one like http://127.0.0.1:8000/v1"
                )
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }

    pub(crate) fn connect_command(&self) -> Value {
        let mut fields = Map::new();
        fields.extend(self.base_url.iter().map(|url| ("baseUrl".to_owned(), json!(url.0))));
        fields.extend(self.api_key.iter().map(|key| ("apiKey".to_owned(), json!(key.expose()))));
        json!({"type": "connect_provider", "target": "local", "provider_id": self.id, "fields": fields})
    }
}
