use serde_json::{Map, Value, json};

use super::protocol::{
    catalog::KnownProvider,
    detour::{self, Detour, STAND_IN_KEY},
};
use crate::{
    types::error::{Error, ErrorKind, Result},
    util::secret::{Address, Secret},
};

/// A source of models, which the runtime connects in Letta when it starts.
///
/// Hosted providers need none of this: a started server sees API keys in the environment, such as
/// `ANTHROPIC_API_KEY`. A key stays in the host if the provider passes the
/// [gateway](crate::guide::models#the-gateway), and otherwise Letta stores it in its own home.
///
/// ```
/// # use letta_agent::{Provider, Runtime};
/// # async fn example(key: String) -> letta_agent::Result<()> {
/// let builder = Runtime::builder("my-app")
///     .provider(Provider::new("anthropic").api_key(key))
///     .provider(Provider::openai_compatible("http://127.0.0.1:8000/v1"));
/// # Ok(()) }
/// ```
///
/// # Providers that the gateway serves
///
/// `openai-compatible`, `llama-cpp`, `lmstudio`, `ollama`, `ollama-cloud`, `ant-ling`, `anthropic`,
/// `azure-openai-responses` (or `azure`), `baseten`, `cerebras`, `cloudflare-ai-gateway`,
/// `cloudflare-workers-ai`, `deepseek`, `fireworks`, `github-copilot`, `google`, `google-vertex`,
/// `groq`, `huggingface`, `kimi-coding`, `meta`, `minimax`, `minimax-cn`, `mistral`, `moonshotai`,
/// `moonshotai-cn`, `nvidia`, `openai`, `opencode`, `opencode-go`, `openrouter`, `qwen-token-plan`
/// and its variants, `together`, `vercel-ai-gateway`, `xai`, `xiaomi` and its token plans, `zai`,
/// `zai-coding` and `zai-coding-cn`.
///
/// Each has Letta's variables for its key and URL. A key comes from [`api_key`](Self::api_key),
/// else from what Letta has stored, else from [`Server::env`](crate::Server::env) or the host's
/// environment. One that only Letta has stays there, and its provider is still guarded.
///
/// | Provider | Note |
/// |---|---|
/// | `anthropic` | Each request holds the whole conversation. Without a gateway, Letta 0.34.98 has Anthropic keep it. |
/// | Azure | It needs a URL, or `AZURE_OPENAI_RESOURCE_NAME`. Its models are `azure-openai-responses/…` on Letta 0.34.12, and `azure/…` on 0.34.98. |
/// | Cloudflare | Letta and the gateway both need `CLOUDFLARE_ACCOUNT_ID`, and for the AI Gateway `CLOUDFLARE_GATEWAY_ID`. |
/// | `cloudflare-ai-gateway`, `opencode`, `opencode-go` | These have a path for each format. It is added to a URL that ends in `/v1/<account>/<gateway>`, `/inference` and `/inference/go` respectively. |
/// | `opencode`, `qwen-token-plan` and their variants | The default URLs are those of Letta 0.34.98, on either version. |
/// | `zai` | It goes to the coding plan's URL, unless `zai-coding` has a key too. |
/// | `github-copilot`, `kimi-coding`, `meta`, `xai` | These are guarded only on a private server, since Letta takes no key for them over its socket. |
#[derive(Clone, Debug)]
#[must_use]
pub struct Provider {
    id: String,
    pub(crate) base_url: Option<Address>,
    pub(crate) api_key: Option<Secret>,
    /// The URL and the pass of a gateway that runs by itself.
    pub(crate) gateway: Option<(Address, Secret)>,
}

impl Provider {
    /// Any of Letta's providers by its id, such as `anthropic` or `openrouter`.
    pub fn new(id: impl Into<String>) -> Self {
        Self { id: id.into(), base_url: None, api_key: None, gateway: None }
    }

    /// A server with OpenAI's API, such as `http://127.0.0.1:8000/v1`. Its models are named
    /// `openai-compatible/<id>`.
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
    ///
    /// This wins over Letta's variable for it. The URL is taken as it is if it ends in a version,
    /// such as `/api/paas/v4` or `/v1beta/openai`, or in `/chat/completions`. Otherwise a server of
    /// your own gets `/v1` added.
    pub fn base_url(self, url: impl Into<String>) -> Self {
        Self { base_url: Some(Address(url.into())), ..self }
    }

    /// The provider's API key.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(Secret::new(key)), ..self }
    }

    /// Has a remote server reach the provider through a [`Gateway`](crate::Gateway) that runs beside
    /// it. `url` is the gateway's, as that server sees it. The key is for the gateway to have, so
    /// give none here.
    pub fn through_gateway(self, url: impl Into<String>, token: impl AsRef<str>) -> Self {
        Self { gateway: Some((Address(url.into()), detour::pass_of(token.as_ref()))), ..self }
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    pub(crate) fn serves(&self, model: &str) -> bool {
        match self.known() {
            Some(known) => KnownProvider::of_model(model).is_some_and(|its| its.id == known.id),
            None => model.split('/').next() == Some(&self.id),
        }
    }

    /// `None` if no gateway can serve it.
    pub(crate) fn known(&self) -> Option<&'static KnownProvider> {
        KnownProvider::find(&self.id)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let is_http = |url: &Address| {
            reqwest::Url::parse(&url.0).is_ok_and(|url| matches!(url.scheme(), "http" | "https"))
        };
        let mut urls = self.base_url.iter().chain(self.gateway.iter().map(|(url, _)| url));
        let id = &self.id;
        let message = match urls.find(|url| !is_http(url)) {
            _ if id.trim().is_empty() => "a provider's id is blank; name one of Letta's".into(),
            Some(url) => {
                format!(
                    "the provider URL \"{url}\" is invalid; use one like http://127.0.0.1:8000/v1"
                )
            }
            None if self.gateway.is_none() => return Ok(()),
            None if self.detour().is_none_or(|detour| detour.upstream.is_empty()) => {
                format!(
                    "no gateway can serve the provider {id:?} as it is; check its id and its URL"
                )
            }
            None if self.api_key.is_some() => {
                format!("the provider {id:?} has a key and a gateway; give the key to the gateway")
            }
            None => return Ok(()),
        };
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }

    fn detour(&self) -> Option<Detour> {
        let ((gateway, pass), known) = (self.gateway.as_ref()?, self.known()?);
        Some(Detour {
            gateway: gateway.0.trim().to_owned(),
            pass: pass.clone(),
            provider: known.id.to_owned(),
            upstream: self.base_url.as_ref().map_or(known.url, |url| url.0.trim()).to_owned(),
            is_given: self.base_url.is_some(),
        })
    }

    pub(crate) fn connect_command(&self, id: &str) -> Value {
        let (url, key) = match self.detour() {
            Some(detour) => (Some(detour.url()), Some(STAND_IN_KEY)),
            None => {
                (self.base_url.clone().map(|url| url.0), self.api_key.as_ref().map(Secret::expose))
            }
        };
        let mut fields = Map::new();
        fields.extend(url.map(|url| ("baseUrl".to_owned(), json!(url))));
        fields.extend(key.map(|key| ("apiKey".to_owned(), json!(key))));
        json!({"type": "connect_provider", "target": "local", "provider_id": id, "fields": fields})
    }
}
