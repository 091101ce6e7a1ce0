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

/// A [gateway](crate::guide::gateway) that runs by itself, beside a remote Letta server. Dropping
/// it stops it.
///
/// Most hosts never need this type: a runtime has a gateway of its own for a server that it starts,
/// and the command `letta-agent-gateway` runs this one. Hosts use it through
/// [`Provider::through_gateway`].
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
