use std::{sync::Arc, time::Duration};

use super::{
    PostgresStore,
    database::{Database, Schema},
    dial::Dialer,
    migrate,
    target::{Environment, Target},
};
use crate::{
    types::error::{Error, ErrorKind, Result},
    util::{secret::Secret, threads::blocking},
};

/// PostgreSQL counts its own timeouts in 32 bits of milliseconds.
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_POOL_SIZE: usize = 10_000;

/// Configures and connects a [`PostgresStore`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PostgresStoreBuilder {
    url: Secret,
    schema: String,
    pool_size: usize,
    timeout: Duration,
    roots: Vec<Vec<u8>>,
}

impl PostgresStoreBuilder {
    pub(super) fn new(url: String) -> Self {
        Self {
            url: Secret::new(url),
            schema: "letta_agent".to_owned(),
            pool_size: 10,
            timeout: Duration::from_secs(10),
            roots: Vec::new(),
        }
    }

    /// The schema that holds the tables, `letta_agent` by default: up to 63 of `a-z 0-9 _`.
    /// All replicas of one service share it.
    pub fn schema(self, schema: impl Into<String>) -> Self {
        Self { schema: schema.into(), ..self }
    }

    /// The most connections to open, 10 by default. A running turn doesn't keep one.
    pub fn pool_size(self, pool_size: usize) -> Self {
        Self { pool_size, ..self }
    }

    /// How long one call may take, with the wait for a connection. The default is 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(MAX_TIMEOUT), ..self }
    }

    /// Trusts the certificate authorities in this PEM text, like a file named by `sslrootcert`.
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.roots.push(pem.into());
        self
    }

    /// Connects, and creates or upgrades the schema. Any number of replicas can do so at once.
    ///
    /// A schema that is up to date needs no right to create anything.
    ///
    /// ```
    /// # use letta_agent::postgres::PostgresStore;
    /// # async fn example(url: &str) -> letta_agent::Result<()> {
    /// let store = PostgresStore::builder(url).schema("support").pool_size(20).connect().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidConfig`](ErrorKind::InvalidConfig), for the URL or an option, or if the login, a
    ///   right or the server's certificate is refused.
    /// - [`StoreUnavailable`](ErrorKind::StoreUnavailable), if the database can't be reached.
    /// - [`NewerFormat`](ErrorKind::NewerFormat), if a newer release has upgraded the schema.
    /// - [`Store`](ErrorKind::Store), if the database refuses for another reason.
    pub async fn connect(self) -> Result<PostgresStore> {
        let Self { url, schema, pool_size, timeout, roots } = self;
        if !(1..=MAX_POOL_SIZE).contains(&pool_size) || timeout.is_zero() {
            let message =
                format!("use a pool of 1 to {MAX_POOL_SIZE} connections, and a timeout above zero");
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        let schema = Schema::new(schema)?;
        let (config, dialer) = blocking(move || {
            let Target { config, security } = Target::new(&url, &Environment::of_host())?;
            Ok((config, Dialer::new(&security, roots)?))
        })
        .await?;
        let database = Database::new(config, dialer, schema, pool_size, timeout)?;
        migrate::run(&database).await?;
        Ok(PostgresStore(Arc::new(database)))
    }
}
