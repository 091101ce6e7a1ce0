//! One session with a server. Once it has broken, it stays broken.

use std::{collections::HashMap, error::Error as StdError, time::Duration};

use reqwest::{
    Client, Url,
    header::{HeaderName, HeaderValue},
    redirect::Policy,
};
use rmcp::{
    Peer, RoleClient,
    model::{ClientCapabilities, ClientConfig, Implementation, ProtocolVersion},
    service::{ClientInitializeError, ClientLifecycleMode, ClientServiceExt, RunningService},
    transport::{
        StreamableHttpClientTransport, Transport,
        async_rw::AsyncRwTransport,
        common::client_side_sse::ExponentialBackoff,
        streamable_http_client::{StreamableHttpClientTransportConfig, StreamableHttpError},
    },
};
use tokio::{sync::Mutex, time::timeout};

use super::{McpServer, child::Child, server::Way};
use crate::{
    letta::connection::{build_client, root_cause},
    tool::run::cut,
    types::{
        error::{Error, ErrorKind, Result},
        sanitize::sanitize,
    },
    util::secret::Address,
};

/// The largest message that is read. A larger result is dropped, and its call is unknown.
const MAX_MESSAGE_BYTES: usize = 64 << 20;
const MAX_REDIRECTS: usize = 5;
const CLOSE_LIMIT: Duration = Duration::from_secs(5);

type Service = RunningService<RoleClient, ClientConfig>;

pub(super) struct Connection {
    pub peer: Peer<RoleClient>,
    /// `None` for the host's own client.
    service: Option<Mutex<Service>>,
    pub child: Option<Child>,
}

/// Why a session didn't begin.
enum Failure {
    /// The server answered the handshake with an error, as one does that has only the newer kind.
    Declined(Error),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl Connection {
    /// The older handshake goes first, since some servers hang or end at a request that they don't
    /// know.
    pub(super) async fn open(server: &McpServer) -> Result<Self> {
        match Self::open_by(server, ClientLifecycleMode::Initialize).await {
            Ok(connection) => Ok(connection),
            Err(Failure::Other(error)) => Err(error),
            Err(Failure::Declined(error)) => {
                let preferred_versions = vec![ProtocolVersion::LATEST];
                let newer = ClientLifecycleMode::Discover { preferred_versions };
                Self::open_by(server, newer).await.map_err(|_| error)
            }
        }
    }

    async fn open_by(server: &McpServer, mode: ClientLifecycleMode) -> Result<Self, Failure> {
        match &server.way {
            Way::Peer(peer) => Ok(Self { peer: peer.clone(), service: None, child: None }),
            Way::Http(url) => Self::greet(server, http(server, url).await?, mode, None).await,
            Way::Stdio(program) => {
                let (child, output, input) = Child::start(server, program).await?;
                let pipes =
                    AsyncRwTransport::new(output, input).with_max_line_length(MAX_MESSAGE_BYTES);
                Self::greet(server, pipes, mode, Some(child)).await
            }
        }
    }

    async fn greet(
        server: &McpServer,
        transport: impl Transport<RoleClient> + 'static,
        mode: ClientLifecycleMode,
        child: Option<Child>,
    ) -> Result<Self, Failure> {
        let us = Implementation::new(env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"));
        let config = ClientConfig::new(ClientCapabilities::default(), us)
            .with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE);
        let greeting = Box::pin(config.serve_with_lifecycle(transport, mode));
        let error = match timeout(server.timeout, greeting).await {
            Ok(Ok(service)) => {
                let peer = service.peer().clone();
                return Ok(Self { peer, service: Some(Mutex::new(service)), child });
            }
            Ok(Err(error)) => Some(error),
            Err(_) => None,
        };
        let (kind, what) = match (&error, &server.way) {
            (None, _) => (ErrorKind::Timeout, format!("didn't answer within {:?}", server.timeout)),
            (Some(error), Way::Http(url)) if is_unauthorized(error) => {
                (ErrorKind::Unauthorized, format!("at {url} refused access; check its headers"))
            }
            (Some(error), Way::Http(url)) => (
                ErrorKind::Disconnected,
                format!(
                    "at {url} can't be used ({}); check that this is its streamable HTTP endpoint",
                    describe(error)
                ),
            ),
            (Some(error), _) => {
                (ErrorKind::StartFailed, format!("didn't start ({})", describe(error)))
            }
        };
        let last_words = match child {
            Some(child) => child.end().await,
            None => String::new(),
        };
        let failed = server.error(kind, what + &last_words);
        Err(match error {
            Some(ClientInitializeError::JsonRpcError(_)) => Failure::Declined(failed),
            _ => Failure::Other(failed),
        })
    }

    /// Ends the session and the child, and returns the child's last words.
    pub(super) async fn close(&self) -> String {
        if let Some(service) = &self.service {
            let _ = service.lock().await.close_with_timeout(CLOSE_LIMIT).await;
        }
        match &self.child {
            Some(child) => child.end().await,
            None => String::new(),
        }
    }
}

async fn http(server: &McpServer, url: &Address) -> Result<StreamableHttpClientTransport<Client>> {
    let parsed = Url::parse(url.0.trim()).ok();
    let Some(parsed) = parsed.filter(|url| matches!(url.scheme(), "http" | "https")) else {
        return Err(server.invalid(&format!("\"{url}\" is not an http:// or https:// URL")));
    };
    if parsed.scheme() == "https" && !cfg!(feature = "tls") {
        return Err(server.invalid("`https` needs the `tls` feature"));
    }
    let mut config = StreamableHttpClientTransportConfig::with_uri(parsed.as_str())
        .custom_headers(headers(server)?)
        .max_sse_event_size(MAX_MESSAGE_BYTES)
        .max_json_response_size(MAX_MESSAGE_BYTES)
        // With this on, the transport sends a request again in a new session.
        .reinit_on_expired_session(false);
    // Resuming a reply's stream only reads. By default it is tried for ever, which hides a death.
    let mut resume = ExponentialBackoff::default();
    (resume.max_times, resume.base_duration) = (Some(3), Duration::from_millis(250));
    config.retry_config = std::sync::Arc::new(resume);
    // A call that waited for others to end could pass its deadline unsent.
    config.max_concurrent_requests = 1024;

    // Many servers redirect to a trailing slash. The headers must not follow to another origin.
    let redirects = Policy::custom(|attempt| {
        let is_same_origin =
            attempt.previous().first().map(Url::origin) == Some(attempt.url().origin());
        let keeps_body = matches!(attempt.status().as_u16(), 307 | 308);
        if is_same_origin && keeps_body && attempt.previous().len() <= MAX_REDIRECTS {
            attempt.follow()
        } else {
            attempt.stop()
        }
    });
    let builder = Client::builder().redirect(redirects).retry(reqwest::retry::never());
    Ok(StreamableHttpClientTransport::with_client(build_client(builder, &parsed).await?, config))
}

fn headers(server: &McpServer) -> Result<HashMap<HeaderName, HeaderValue>> {
    let mut headers = HashMap::new();
    for (name, value) in &server.headers {
        // A no-break space from a web page would otherwise be sent, and look like a wrong key.
        let text = Some(value.expose().trim()).filter(|text| text.is_ascii());
        let value = text.and_then(|text| HeaderValue::try_from(text).ok());
        let (Ok(parsed), Some(mut value)) = (HeaderName::try_from(name.trim()), value) else {
            // The value may have been written into the name.
            let name = name.split(':').next().unwrap_or_default();
            return Err(server.invalid(&format!(
                "its header {name:?} has a character that can't be sent; retype it"
            )));
        };
        value.set_sensitive(true);
        // People copy these from `curl` lines, and the transport sets them itself.
        if !matches!(parsed.as_str(), "accept" | "content-type") {
            headers.insert(parsed, value);
        }
    }
    Ok(headers)
}

fn is_unauthorized(error: &ClientInitializeError) -> bool {
    let said = describe(error);
    error.auth_challenge().is_some() || said.contains("HTTP 401") || said.contains("HTTP 403")
}

fn describe(error: &ClientInitializeError) -> String {
    match error {
        ClientInitializeError::TransportError { error, .. } => cause(&*error.error),
        other => cause(other),
    }
}

/// What lies under an error's wrappers, in a form that is safe to show.
pub(super) fn cause(error: &(dyn StdError + 'static)) -> String {
    let text = match error.downcast_ref::<StreamableHttpError<reqwest::Error>>() {
        // rmcp doesn't name this one as a source.
        Some(StreamableHttpError::Client(error)) => root_cause(error).to_string(),
        _ => match error.source() {
            Some(source) => return cause(source),
            None => error.to_string(),
        },
    };
    sanitize(&cut(text, 500))
}
