//! Opens the pool's connections, and listens to each for a commit that is in doubt.

use std::{
    error::Error as _,
    future::poll_fn,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use deadpool_postgres::Connect;
use futures::future::BoxFuture;
use tokio::task::JoinHandle;
use tokio_postgres::{AsyncMessage, Client, Config, config::SslMode, error::SqlState};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls::{self, Security};
use crate::types::error::Result;

/// If a commit's wait for its synchronous standby is cancelled, the statement succeeds, with only a
/// warning from this function of the server. The warning's words depend on the server's language.
const STANDBY_WAIT: &str = "SyncRepWaitForLSN";

type Dialled = Result<(Client, JoinHandle<()>), tokio_postgres::Error>;

pub(super) struct Dialer {
    tls: MakeRustlsConnect,
    /// Whether plain text will do where TLS is offered and doesn't work.
    may_fall_back: bool,
    /// How many connections were closed for a commit that the standby may not have.
    pub unreplicated: Arc<AtomicU64>,
}

impl Dialer {
    /// Reads files, so it belongs on a blocking thread.
    pub(super) fn new(security: &Security, roots: Vec<Vec<u8>>) -> Result<Self> {
        let has_root = !roots.is_empty() || security.roots.path.is_some();
        Ok(Self {
            may_fall_back: security.mode == SslMode::Prefer && !has_root,
            tls: MakeRustlsConnect::new(tls::client_config(security, roots)?),
            unreplicated: Arc::default(),
        })
    }

    async fn dial(&self, config: &Config) -> Dialled {
        let (client, mut connection) = config.connect(self.tls.clone()).await?;
        let unreplicated = Arc::clone(&self.unreplicated);
        let listen = async move {
            while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                if matches!(message, AsyncMessage::Notice(it) if it.routine() == Some(STANDBY_WAIT))
                {
                    // The rest of the answer is never read, so the write is in doubt as any that
                    // loses its connection is.
                    unreplicated.fetch_add(1, Ordering::SeqCst);
                    break;
                }
            }
        };
        Ok((client, tokio::spawn(listen)))
    }
}

impl Connect for Dialer {
    fn connect(&self, config: &Config) -> BoxFuture<'_, Dialled> {
        let mut config = config.clone();
        Box::pin(async move {
            match self.dial(&config).await {
                Err(error) if self.may_fall_back && may_be_for_tls(&error) => {
                    let plain = self.dial(config.ssl_mode(SslMode::Disable)).await;
                    plain.map_err(|second| if is_not_admitted(&second) { error } else { second })
                }
                dialled => dialled,
            }
        })
    }
}

/// The handshake failed, or the server may admit only plain text.
fn may_be_for_tls(error: &tokio_postgres::Error) -> bool {
    let cause = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::InvalidData) || is_not_admitted(error)
}

/// `pg_hba.conf` has no line for the connection.
fn is_not_admitted(error: &tokio_postgres::Error) -> bool {
    error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
}
