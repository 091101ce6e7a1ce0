//! An HTTP relay between Letta and the model providers.
//!
//! Letta turns cut or malformed arguments into valid ones before any client sees them, so only
//! something in front of it can tell what the model really said. The gateway passes bytes through
//! unless a repair applies, to a request (`request/`) or to a reply (`reply/`). What a provider
//! refuses is found out by trying (`trial.rs`) and remembered (`memory/`). What a host has to know of
//! a repair travels through Letta as a mark.

mod exchange;
mod fault;
pub(crate) mod format;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod memory;
pub(crate) mod private;
mod relay;
mod reply;
mod request;
mod step;
mod summary;
mod trial;
mod upstream;
pub(crate) mod wording;

use std::{
    fmt,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use axum::{Router, serve::ListenerExt};
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::{
    memory::Memory,
    relay::Relay,
    upstream::{Clients, Upstream, found_key, found_url},
};
use crate::{
    letta::{Server, protocol::detour, provider::Provider},
    types::error::{Error, ErrorKind, Result},
    util::{secret::Secret, sync::lock, threads::blocking},
};

/// Marks a request that only serves to find out why another was refused.
pub(crate) const TRIAL_HEADER: &str = "x-letta-agent-trial";
/// Its value for one that lacks the earlier messages.
pub(crate) const WITHOUT_HISTORY: &str = "without-history";
const MIN_TOKEN_CHARS: usize = 16;

/// A [gateway](crate::guide::models#the-gateway) that runs by itself, beside a remote Letta server. Dropping
/// it stops it.
///
/// Most hosts never need this type: a runtime has a gateway of its own for a server that it starts,
/// and the command `letta-agent-gateway` runs this one. Hosts use it through
/// [`Provider::through_gateway`].
///
/// One gateway serves any number of hosts. Letta has one URL for each provider, so give all hosts
/// of a server the same one. The rest of this page holds for a runtime's own gateway too.
///
/// It reads OpenAI's chat completions and Responses, Anthropic's messages and Gemini's own format.
/// Whatever needs no repair passes byte for byte.
///
/// ```
/// # use letta_agent::{Gateway, Provider};
/// # async fn example(token: &str, key: String) -> letta_agent::Result<()> {
/// let providers = [Provider::new("anthropic").api_key(key)];
/// let gateway = Gateway::start(([127, 0, 0, 1], 4600).into(), token, providers).await?;
///
/// let for_hosts = Provider::new("anthropic").through_gateway(gateway.url(), token);
/// # Ok(()) }
/// ```
///
/// # Repairs to replies
///
/// | The provider sends | What happens |
/// |---|---|
/// | Arguments that are cut, not one JSON object, blank at the output limit, over the [limits](crate::Limits), or with an integer above 2^53 | The call is refused, and the step's other calls run. An eleventh such step fails the turn. |
/// | Gemini's `MALFORMED_FUNCTION_CALL`, or a call that ends its reply at `MAX_TOKENS` | The call is refused. |
/// | A call written as text, such as `<tool_call>…</tool_call>` | The call is refused. Text that begins like one is held back until that is known. |
/// | A reply that breaks off | None of its calls run. |
/// | A call id that is empty or used before | Letta gets a new one. [`ToolCall::id`](crate::ToolCall::id) stays the provider's. |
/// | `<think>` at the very start of a chat reply that has no reasoning field | It is reasoning up to `</think>`. A whole answer that never closes the tag is text. |
/// | `</think>` with no opening tag | All before it is reasoning. The first time, a [`Retry`](crate::Event::Retry) takes back what has streamed as text. From then on the tag is expected, until a reply lacks it. |
/// | Gemini's thought signatures, in `extra_content` too | They go back as they came. Text that follows such a call waits with it. |
/// | Gemini's blocked prompt, or a reason such as `SAFETY` | The turn fails with `ContentFilter`. |
/// | `content` as a list of parts, or a character split between two events | The text is put together. |
///
/// # Changes to requests
///
/// - Letta's own reminders are left out. An agent with built-in tools or a directory keeps those
///   about its environment, its secrets and a full disk. With instructions of a few words, a
///   one-word turn's request is under 2,600 characters, or under 600 with memory off.
/// - The top-level files of the definition's library and of the conversation's own notes end the system
///   prompt.
/// - Each turn carries the time that it was sent. A message that Letta stored twice after a broken
///   reply is sent once.
/// - A conversation's requests share their prefix, so that providers' caches hit. A change of
///   memory, instructions or tools, a typed result's tool included, starts a new prefix.
/// - A window or an output limit in the server's list of models is used, such as vLLM's
///   `max_model_len`. The output limit is lowered to fit, and history is compacted at four fifths
///   of the window.
/// - In a small window, where Letta would lower the output limit to 1 token, it stays at a fifth of
///   the window or more, up to the host's limit or else 2,048.
/// - Anthropic gets a schema's `$defs`, and `temperature` (at most 1) and `top_p` unless the model
///   thinks. Gemini and Mistral get `temperature` and `top_p`, which Letta drops. Ollama gets the
///   output limit under the name that it reads. Every chat server but Mistral is asked for usage.
///
/// # Refused requests
///
/// The [manual](crate::guide::models#when-a-provider-refuses-a-request) says how the cause is
/// found. The request's form is tried first, with none of its content.
///
/// | The provider refuses | Repair | Kept for |
/// |---|---|---|
/// | A field, such as `store` or `temperature` | It is left out where it has that value. | the model |
/// | The output limit, or its name | The highest of 16,384, 8,192, 4,096, 2,048 and 1,024 that it takes is used. | the model, from that size of prompt |
/// | A tool's schema | It gets only the commonest keywords, or else the schema as a description. Calls are still checked against the real one. | the model and that set of tools |
/// | The order of roles, the system role, lists of parts, call ids or earlier reasoning | The messages are written in a plainer form. | the model |
/// | Signed reasoning | The signatures so far are left out. | the conversation |
/// | An earlier text, result, picture or note, or the number of pictures | It is left out, with a [`Retry`](crate::Event::Retry). A call keeps its name and how it ended. | the conversation |
/// | A line or paragraph of the agent's memory | It is left out of the prompt, with a [`Retry`](crate::Event::Retry), and stays stored. | the model and the conversation |
/// | Even a bare greeting | None, and the turn fails. | |
///
/// A repair for a model lasts until the gateway stops, and one for a conversation outlasts a
/// restart. When the model or a content filter declines, the cause is most often the new message.
/// So that turn just fails, and the search begins only if the next is declined too.
///
/// # Summaries
///
/// - A summary that is blank, cut or broken off is asked for twice more, with a higher output
///   limit. After that the history stays, and the turn fails unless it already has its answer.
/// - Messages that are too long for one request are summarised in parts, in at most 64 requests. A
///   piece that the provider refuses is left out.
/// - If Letta summarises an input that the model has yet to read, its text is put back. For a
///   result, or an input with pictures, the turn sends it again after a
///   [`Retry`](crate::Event::Retry), and no call runs again. A result with pictures fails the turn
///   with `InputTooLong`. If a turn fails whose input is in the summary, the model is told not to
///   act on it.
/// - An adopted agent keeps its own prompt for summaries until its definition changes.
///
/// # The network
///
/// It forwards only requests to models and for lists of models, and follows redirects only within
/// an origin. `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` apply, except to loopback. It
/// trusts the system's roots and `NODE_EXTRA_CA_CERTS`. It takes a request of 128 MiB, a list of
/// models of 16 MiB, and a reply of 256 MiB with 1,000 calls and 16 MiB in an event or line.
///
/// Letta's history keeps the gateway's new call ids, its refused calls, a line of usage in each
/// summary and a mark before each input. They hold no secret, and a provider sees them only if the
/// gateway is later turned off.
pub struct Gateway {
    url: String,
    relay: Arc<Relay>,
    stop: DropGuard,
}

impl Gateway {
    /// Listens at `address`, and forwards to these providers and to nothing else. One that has no
    /// key gets it from its usual variable, such as `ANTHROPIC_API_KEY`.
    ///
    /// # Errors
    ///
    /// - [`InvalidConfig`](ErrorKind::InvalidConfig), for a token of under 16 characters, or a
    ///   provider that it can't serve.
    /// - [`StartFailed`](ErrorKind::StartFailed), if it can't listen there.
    pub async fn start(
        address: SocketAddr,
        token: &str,
        providers: impl IntoIterator<Item = Provider>,
    ) -> Result<Self> {
        if token.trim().chars().count() < MIN_TOKEN_CHARS {
            let message = format!(
                "the gateway's token is too short; use {MIN_TOKEN_CHARS} or more random characters"
            );
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        let providers: Vec<_> = providers.into_iter().collect();
        let upstreams = blocking(move || {
            let server = Server::local();
            let mut clients = Clients::new(&server);
            let upstream = |provider| configured_upstream(provider, &server, &mut clients);
            providers.iter().map(upstream).collect()
        });
        let upstreams = upstreams.await?;
        let gateway = Self::listen(address, detour::pass_of(token)).await?;
        *lock(&gateway.relay.upstreams) = upstreams;
        Ok(gateway)
    }

    /// Its URL, with the port that it got.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Starts a gateway that has no upstream yet.
    async fn listen(address: SocketAddr, pass: Secret) -> Result<Self> {
        let failed = |error| {
            let message =
                format!("the gateway can't listen on {address}: {error}; use a free port");
            Error::new(ErrorKind::StartFailed, message)
        };
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let url = format!("http://{}", listener.local_addr().map_err(failed)?);
        let stop = CancellationToken::new();
        let memory = Arc::new(Memory::new(stop.clone()));
        let relay = Arc::new(Relay { pass, upstreams: Mutex::default(), memory });
        let app = Router::new().fallback(relay::serve).with_state(Arc::clone(&relay));
        // Otherwise the kernel would hold a small piece of text back to wait for more.
        let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
        let server =
            axum::serve(listener, app).with_graceful_shutdown(stop.clone().cancelled_owned());
        tokio::spawn(server.into_future());
        Ok(Self { url, relay, stop: stop.drop_guard() })
    }
}

fn configured_upstream(
    provider: &Provider,
    server: &Server,
    clients: &mut Clients<'_>,
) -> Result<Arc<Upstream>> {
    provider.validate()?;
    let unserved = |why: &str| {
        let message = format!("the gateway can't serve the provider {:?}: {why}", provider.id());
        Error::new(ErrorKind::InvalidConfig, message)
    };
    let known = provider.known().ok_or_else(|| {
        unserved("it isn't one whose API it knows; connect it without the gateway")
    })?;
    let url = provider.base_url.as_ref().map(|url| url.0.clone());
    let url = url.unwrap_or_else(|| found_url(known, server));
    let key = provider.api_key.clone().or_else(|| found_key(known, server));
    if key.is_none() && known.needs_key() {
        let variable = known.key_variables.join(" or ");
        return Err(unserved(&format!("it has no key; set {variable}")));
    }
    Upstream::new(known, &url, key, clients).map(Arc::new).map_err(|why| unserved(&why))
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway").field("url", &self.url).finish_non_exhaustive()
    }
}
