//! The preflight and the WebSocket upgrade.

use std::{net::IpAddr, sync::Arc, time::Duration};

use reqwest::{Client, ClientBuilder, RequestBuilder, Response, StatusCode, Url, header};
use serde::Deserialize;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        handshake::{client::generate_key, derive_accept_key},
        protocol::{Role, WebSocketConfig},
    },
};

use super::{Connection, Peer, Timeouts};
use crate::{
    letta::protocol::{LETTA_VERSION, version::Version},
    types::error::{Error, ErrorKind, Result},
    util::{
        secret::{Address, Secret},
        threads::blocking,
    },
};

const PROTOCOL_VERSION: u64 = 1;
const MAX_FRAME_BYTES: usize = 256 << 20;
const MAX_INFO_BYTES: usize = 64 << 10;

/// Where a server listens, and how to get in.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    address: Address,
    token: Option<Secret>,
}

#[derive(Deserialize)]
struct Info {
    backend: String,
    letta_code_version: String,
    protocol_version: u64,
}

impl Endpoint {
    pub(crate) fn new(address: Address, token: Option<Secret>) -> Result<Self> {
        // A token read from a file often ends with a line break.
        let token = token.map(|token| Secret::new(token.expose().trim()));
        if token
            .as_ref()
            .is_some_and(|token| header::HeaderValue::from_str(token.expose()).is_err())
        {
            let message = "the token has characters that a header can't hold; check it";
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        let endpoint = Self { address, token };
        endpoint.http_url().map(|_| endpoint)
    }

    /// The socket's URL, in the form that an HTTP upgrade takes.
    fn http_url(&self) -> Result<Url> {
        let invalid = |why: &str| {
            Error::new(
                ErrorKind::InvalidConfig,
                format!("the server URL \"{}\" {why}", self.address),
            )
        };
        let malformed = || invalid("is invalid; use one like ws://127.0.0.1:4500");
        let mut url = Url::parse(self.address.0.trim()).map_err(|_| malformed())?;
        let scheme = match url.scheme() {
            "ws" | "http" => "http",
            "wss" | "https" if cfg!(feature = "tls") => "https",
            "wss" | "https" => return Err(invalid("needs TLS; turn on the `tls` feature")),
            _ => return Err(malformed()),
        };
        url.set_scheme(scheme).map_err(|()| malformed())?;
        if url.path() == "/" {
            url.set_path("/ws");
        }
        Ok(url)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let request = match &self.token {
            Some(token) => request.bearer_auth(token.expose()),
            None => request,
        };
        let response = request.send().await.map_err(|error| self.transport_error(error))?;
        if matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            let message = format!(
                "{} refused the token; give `Server::token` the one that it was started with",
                self.address
            );
            return Err(Error::new(ErrorKind::Unauthorized, message));
        }
        if response.status().is_server_error() {
            return Err(self.unreachable(&format!("it answered {}", response.status())));
        }
        Ok(response)
    }

    fn transport_error(&self, error: reqwest::Error) -> Error {
        let error = error.without_url();
        self.unreachable(&root_cause(&error)).with_source(error)
    }

    fn unreachable(&self, cause: &str) -> Error {
        let message = format!(
            "can't reach Letta at {} ({cause}); check the URL and that the server is running",
            self.address
        );
        Error::new(ErrorKind::Disconnected, message)
    }

    fn not_letta(&self, why: &str) -> Error {
        let message = format!(
            "{} is not a Letta App Server ({why}); use the URL that `letta server --listen` prints",
            self.address
        );
        Error::new(ErrorKind::NotLetta, message)
    }

    async fn preflight(&self, client: &Client, socket: &Url) -> Result<Peer> {
        let mut url = socket.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().pop().push("app-server-info");
        }
        let mut response = self.send(client.get(url)).await?;
        if !response.status().is_success() {
            return Err(self.not_letta(&format!("/app-server-info answered {}", response.status())));
        }
        let mut body = Vec::new();
        while body.len() < MAX_INFO_BYTES
            && let Some(chunk) =
                response.chunk().await.map_err(|error| self.transport_error(error))?
        {
            body.extend_from_slice(&chunk);
        }
        let info: Info = serde_json::from_slice(&body)
            .map_err(|_| self.not_letta("/app-server-info gave no Letta version"))?;
        Ok(Peer { version: info.version()?, backend: info.backend, is_local: is_loopback(socket) })
    }

    async fn upgrade(&self, client: &Client, url: Url) -> Result<reqwest::Upgraded> {
        let key = generate_key();
        let request = client
            .get(url)
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, &key);
        let response = self.send(request).await?;
        let accepted = response.headers().get(header::SEC_WEBSOCKET_ACCEPT);
        if accepted.is_none_or(|accept| *accept != derive_accept_key(key.as_bytes())) {
            return Err(self.not_letta(&format!("the WebSocket upgrade got {}", response.status())));
        }
        response.upgrade().await.map_err(|error| self.transport_error(error))
    }
}

impl Info {
    fn version(&self) -> Result<Version> {
        let version = Version::parse(&self.letta_code_version).filter(Version::is_supported);
        version.filter(|_| self.protocol_version == PROTOCOL_VERSION).ok_or_else(|| {
            let message = format!(
                "Letta {} with protocol {} is not supported; use Letta Code {LETTA_VERSION} or \
                 later with protocol {PROTOCOL_VERSION}, such as {}",
                self.letta_code_version,
                self.protocol_version,
                Version::tested(),
            );
            Error::new(ErrorKind::UnsupportedVersion, message)
        })
    }
}

/// The innermost cause, which is the one that says what happened.
pub(crate) fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |e| e.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost"
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
}

/// A client for `url`. It follows no redirects, and uses no proxy for loopback.
pub(crate) async fn http_client(url: &Url, connect_timeout: Duration) -> Result<Client> {
    let builder = Client::builder().redirect(reqwest::redirect::Policy::none());
    build_client(builder.connect_timeout(connect_timeout), url).await
}

/// Finishes a client for `url`. It uses no proxy for loopback.
pub(crate) async fn build_client(builder: ClientBuilder, url: &Url) -> Result<Client> {
    let (mut builder, loopback) = (builder.http1_only(), is_loopback(url));
    if loopback {
        builder = builder.no_proxy();
    }
    // Reading the system's certificates is slow, and fails in a container that has none.
    #[cfg(feature = "tls")]
    if url.scheme() == "http" && loopback {
        builder = builder.tls_certs_only([]);
    }
    blocking(|| {
        builder.build().map_err(|error| {
            let message =
                format!("can't set up HTTP ({error:?}); check the system's CA certificates");
            Error::new(ErrorKind::InvalidConfig, message)
        })
    })
    .await
}

pub(crate) async fn dial(
    endpoint: &Endpoint,
    timeouts: Timeouts,
    secrets: &[Secret],
) -> Result<Arc<Connection>> {
    #[cfg(feature = "testing")]
    if let Some(stream) = crate::types::simulator::current().map(|simulator| simulator.dial()) {
        let (stream, version) = (stream.zip(Version::parse(LETTA_VERSION)))
            .ok_or_else(|| endpoint.unreachable("it is down"))?;
        let peer = Peer { backend: "local".to_owned(), version, is_local: false };
        let socket = WebSocketStream::from_raw_socket(stream, Role::Client, None).await;
        return Ok(Connection::run(socket, peer, timeouts, secrets.to_vec()));
    }
    let limit = timeouts.request.min(timeouts.silence);
    let url = endpoint.http_url()?;
    let client = http_client(&url, limit).await?;
    let handshake = async {
        let peer = endpoint.preflight(&client, &url).await?;
        Ok::<_, Error>((peer, endpoint.upgrade(&client, url).await?))
    };
    let Ok(handshake) = tokio::time::timeout(limit, handshake).await else {
        return Err(endpoint.unreachable(&format!("no answer within {limit:?}")));
    };
    let (peer, stream) = handshake?;
    let config = WebSocketConfig::default()
        .read_buffer_size(16 << 10)
        .max_frame_size(Some(MAX_FRAME_BYTES))
        .max_message_size(Some(MAX_FRAME_BYTES));
    let socket = WebSocketStream::from_raw_socket(stream, Role::Client, Some(config)).await;
    Ok(Connection::run(socket, peer, timeouts, secrets.to_vec()))
}
