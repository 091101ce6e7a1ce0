//! Both stores on PostgreSQL, so that several replicas serve the same agents.
//!
//! ```no_run
//! use letta_agent::{Runtime, Server, postgres::PostgresStore};
//!
//! async fn start(database_url: &str, letta: Server) -> letta_agent::Result<Runtime> {
//!     let store = PostgresStore::connect(database_url).await?;
//!     Runtime::builder("my-app")
//!         .server(letta)
//!         .state_store(store.clone())
//!         .transcript_store(store)
//!         .replica_name("10.0.0.7:8080")
//!         .start()
//!         .await
//! }
//! ```

mod builder;
mod certificate;
mod database;
mod dial;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod import;
mod migrate;
mod passfile;
mod records;
mod renewals;
mod stores;
mod target;
#[cfg(test)]
mod tests;
mod tls;
mod url;

use std::{fmt, sync::Arc};

pub use builder::PostgresStoreBuilder;
pub use import::Imported;

use self::database::Database;
use crate::types::error::Result;

/// A [`StateStore`](crate::StateStore) and a [`TranscriptStore`](crate::TranscriptStore) in one
/// schema of a PostgreSQL database. Clones share a pool of connections.
///
/// Leases run by the database's clock, and each write checks its lease in the same transaction. No
/// lock is held while the database waits for a replica, so one that freezes blocks no other. While
/// the database is away, calls fail with [`StoreUnavailable`](crate::ErrorKind::StoreUnavailable);
/// they work again when it is back.
#[derive(Clone)]
pub struct PostgresStore(Arc<Database>);

impl PostgresStore {
    /// Connects with the [builder](Self::builder)'s defaults.
    ///
    /// ```
    /// # use letta_agent::{Runtime, postgres::PostgresStore};
    /// # async fn example(url: &str) -> letta_agent::Result<()> {
    /// let store = PostgresStore::connect(url).await?;
    /// let builder = Runtime::builder("my-app").state_store(store.clone()).transcript_store(store);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`PostgresStoreBuilder::connect`].
    pub async fn connect(url: impl Into<String>) -> Result<Self> {
        Self::builder(url).connect().await
    }

    /// Starts configuring a store at a URL like `postgres://user:password@host/database`.
    ///
    /// It is read as `psql` reads it. What it leaves out comes from the `PG…` variables, `~/.pgpass`
    /// and the certificates in `~/.postgresql`.
    ///
    /// | `sslmode` | Encrypted | The server's certificate |
    /// |---|---|---|
    /// | `disable` | no | |
    /// | `prefer`, `allow` | if the server can | as for `require` |
    /// | `require` | yes | is not checked, or as for `verify-ca` if a root is given |
    /// | `verify-ca` | yes | comes from the given root |
    /// | `verify-full` | yes | names the host, and comes from the given root or, with none, the system's |
    ///
    /// The default is `verify-full`, where that of `psql` is `prefer`. It is `prefer` only if every host is a
    /// socket or on loopback.
    ///
    /// `sslrootcert=system` turns every mode but `disable` into `verify-full`, and `ssl=true` is
    /// `require`. `sslcert` and `sslkey` name a client's certificate and its key, and `sslcrl` a list
    /// of revoked ones.
    ///
    /// What can't be obeyed is refused by name: an encrypted key, `service`, `require_auth`,
    /// `requirepeer`, `replication`, `sslcertmode=require` and `gssencmode=require`. Unlike `psql`,
    /// it refuses a named certificate file that is missing, and never falls back to plain text after
    /// a given root has refused the server.
    pub fn builder(url: impl Into<String>) -> PostgresStoreBuilder {
        PostgresStoreBuilder::new(url.into())
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore")
            .field("database", &self.0.place)
            .field("schema", &self.0.schema)
            .finish_non_exhaustive()
    }
}
